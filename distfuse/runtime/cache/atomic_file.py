"""Writes files that end in their SHA-256 checksum, and replaces them atomically.

No reader sees half of a file, and `is_intact` detects one that was damaged later. Saved fusion
caches and all entries of the cache directory are written through here.
"""

import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_intact(content: bytes) -> bool:
    body = memoryview(content)[:-_CHECKSUM_BYTES]
    return hashlib.sha256(body).digest() == content[-_CHECKSUM_BYTES:]


def write(path: Path, body: bytes) -> None:
    """Writes to a path that the user named, which may be a symbolic link, a pipe or a device."""
    if path.exists() and not path.is_file():
        path.write_bytes(_with_checksum(body))
    else:
        replace(Path(os.path.realpath(path)), body, mode=0o666)


def replace(path: Path, body: bytes, mode: int = 0o644) -> None:
    """Renames a temporary file to `path`, and so follows no symbolic link there.

    If it raises, or the process dies, `path` is as it was.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(_with_checksum(body))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _with_checksum(body: bytes) -> bytes:
    return body + hashlib.sha256(body).digest()
