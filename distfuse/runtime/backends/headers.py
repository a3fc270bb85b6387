"""The headers that kernels include, as part of a cache's key."""

import functools
import hashlib

from distfuse.codegen.source import INCLUDE_DIR


@functools.cache
def headers_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(INCLUDE_DIR.rglob("*")):
        if path.is_file():
            digest.update(f"{path.relative_to(INCLUDE_DIR)}\0".encode() + path.read_bytes())
    return digest.hexdigest()
