"""Cubins by content hash: in memory, or else from NVRTC."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping

from distfuse.codegen.source import KernelSource
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.backends.nvrtc import Cubin


class KernelCache:
    """Threads may share it. When it is full, the cubin that was used longest ago goes."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._bytes = capacity_bytes, 0
        self._cubins: OrderedDict[bytes, Cubin] = OrderedDict()  # the latest used last
        self._counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def get(self, source: KernelSource, arch: str) -> tuple[bytes, Cubin]:
        """The kernel's key and its cubin. Threads compile at once."""
        key = nvrtc.key_of(source, arch)
        if cubin := self._cubins.get(key):
            event = "found"
        else:
            event, cubin = "compiled", nvrtc.compile_cubin(source, arch)
        with self._lock:
            self._counts[event] += 1
            self.update({key: cubin})
        return key, cubin

    def update(self, cubins: Mapping[bytes, Cubin]) -> None:
        with self._lock:
            for key, cubin in cubins.items():
                if key not in self._cubins:
                    self._cubins[key] = cubin
                    self._bytes += len(cubin.image)
                self._cubins.move_to_end(key)
            while self._bytes > self._capacity_bytes:
                self._bytes -= len(self._cubins.popitem(last=False)[1].image)

    def snapshot(self) -> dict[bytes, Cubin]:
        with self._lock:
            return dict(self._cubins)

    def clear(self) -> None:
        """Leaves the cache directory alone."""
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
