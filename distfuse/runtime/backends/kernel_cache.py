"""Finds cubins by content hash: in memory, then in the cache directory, and only then from NVRTC.

`cuda.py` asks `KERNELS` for a `KernelSource`'s cubin. A saved fusion cache carries a snapshot of
it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from distfuse.codegen.source import KernelSource
from distfuse.lru import LruCache
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.cache.directory import cache_dir, fetch, store
from distfuse.runtime.cache.file_format import CacheFileError, Contents, Cubin, pack, unpack

_FOLDER_BYTES = 8 << 20  # there are 256 folders, so that a write has few files to look through


class KernelCache:
    """A thread-safe LRU cache of cubins, bounded by their total size."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._bytes = capacity_bytes, 0
        self._cubins: LruCache[bytes, Cubin] = LruCache(sys.maxsize)  # bounded by bytes, not count
        self._counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def get(self, source: KernelSource, arch: str) -> tuple[bytes, Cubin]:
        """Returns the kernel's key and its cubin. Several threads can compile at once."""
        key = nvrtc.key_of(source, arch)
        if cubin := self._cubins.peek(key):
            event = "found"
        elif cubin := _read(key):
            event = "read"
        else:
            event, cubin = "compiled", nvrtc.compile_cubin(source, arch)
            with contextlib.suppress(OSError):  # a full or read-only disk only costs time
                store(_path(key), pack(Contents((), {key: cubin})), _FOLDER_BYTES)
        with self._lock:
            self._counts[event] += 1
            self.update({key: cubin})
        return key, cubin

    def update(self, cubins: Mapping[bytes, Cubin]) -> None:
        with self._lock:
            for key, cubin in cubins.items():
                if self._cubins.get(key) is None:
                    self._bytes += len(self._cubins.put(key, cubin).image)
            if self._bytes > self._capacity_bytes:
                self._evict()

    def _evict(self) -> None:
        for key, cubin in self._cubins.items():  # the least recently used first
            if self._bytes <= self._capacity_bytes:
                break
            self._cubins.pop(key)
            self._bytes -= len(cubin.image)

    def snapshot(self) -> dict[bytes, Cubin]:
        with self._lock:
            return dict(self._cubins.items())

    def clear(self) -> None:
        """Empties the memory, and leaves the cache directory alone."""
        with self._lock:
            self._cubins.clear()
            self._counts.clear()
            self._bytes = 0

    def statistics(self) -> str:
        with self._lock:
            return (
                f"Kernels: {len(self._cubins)} in memory, {self._counts['read']} read from disk, "
                f"{self._counts['compiled']} compiled"
            )


KERNELS = KernelCache(capacity_bytes=256 << 20)


def _path(key: bytes) -> Path:
    return cache_dir() / "kernels" / key[:1].hex() / f"{key.hex()}.dfus"


def _read(key: bytes) -> Cubin | None:
    try:
        return unpack(fetch(_path(key))).kernels.get(key)
    except (OSError, CacheFileError):
        return None
