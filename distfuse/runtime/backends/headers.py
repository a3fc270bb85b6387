"""Hashes the headers that kernels include, so that editing one invalidates the compiled code.

`nvrtc.py` and `host_compiler.py` put the digest in their cache keys.
"""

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
