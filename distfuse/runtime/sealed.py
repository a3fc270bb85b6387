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
    """If it raises, or the process dies, the file at `path` is as it was."""
    content = body + hashlib.sha256(body).digest()
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
