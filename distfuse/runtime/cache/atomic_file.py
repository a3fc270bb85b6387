"""Files that end in their checksum and are replaced in one step, so no reader sees half of one."""

import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_intact(content: bytes) -> bool:
    body = memoryview(content)[:-_CHECKSUM_BYTES]
    return hashlib.sha256(body).digest() == content[-_CHECKSUM_BYTES:]


def write(path: Path, body: bytes) -> None:
    """For a path that the user has named, which may be a symbolic link, a pipe or a device."""
    if path.exists() and not path.is_file():
        path.write_bytes(_sealed(body))
    else:
        replace(Path(os.path.realpath(path)), body, mode=0o666)


def replace(path: Path, body: bytes, mode: int = 0o644) -> None:
    """Follows no link at `path`. If it raises, or the process dies, `path` is as it was."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(_sealed(body))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sealed(body: bytes) -> bytes:
    return body + hashlib.sha256(body).digest()
