"""`LRUCache` and `LruFusionCache`, which give equal fusions one executor.

Plans and kernels are shared underneath in any case, by the older frontend's `FusionCache`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from distfuse.direct.definition import FusionDefinition
from distfuse.direct.executors import FusionExecutorCache
from distfuse.direct.fusion import Fusion
from distfuse.direct.values import checked
from distfuse.lru import LruCache


class LRUCache:
    def __init__(self, max_fusions: int = 16384) -> None:
        if not isinstance(max_fusions, int) or max_fusions < 1:
            raise ValueError(f"max_fusions must be a positive int, not {max_fusions!r}.")
        self._executors = LruCache[Hashable, FusionExecutorCache](max_fusions)
        self._lookups = self._hits = 0

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        key = checked(fusion, Fusion).recording.key
        found = self._executors.get(key)
        self._lookups, self._hits = self._lookups + 1, self._hits + (found is not None)
        return found or self._executors.put(key, FusionExecutorCache(fusion))

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        return (
            f"Fusions: {self.num_fusions()} of at most {self._executors.capacity}\n"
            f"Lookups: {self._hits} hits, {self._lookups - self._hits} misses\n"
        )


class LruFusionCache:
    """Decorates a function that returns a definition. The wrapper has `stats` and `num_fusions`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, function: Callable[..., FusionDefinition]) -> Callable[..., Any]:
        @functools.wraps(function)
        def cached(*args: Any, **kwargs: Any) -> FusionDefinition:
            fd = function(*args, **kwargs)
            fd.fec = self.cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached
