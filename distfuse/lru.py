"""The one least-recently-used cache, for every table that must not grow without bound.

It sits below all other modules. To remember a function's results, use `functools.lru_cache`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Item(Generic[K, V]):
    __slots__ = ("key", "value")

    def __init__(self, key: K, value: V) -> None:
        self.key, self.value = key, value


class LruCache(Generic[K, V]):
    """A mapping that drops its least recently used entries once it has more than `capacity`.

    The order is kept by identity, apart from the keys, so that a hit hashes its key only once. The
    key of a call is a long tuple, and hashing it is much of the cost of a warm call.

    Threads may share a cache without a lock, since each step is a single operation on a dictionary.
    At worst, a race drops an entry early.
    """

    def __init__(self, capacity: int, on_evict: Callable[[K, V], object] | None = None) -> None:
        self.capacity, self._on_evict = capacity, on_evict
        self._items: dict[K, _Item[K, V]] = {}
        self._order: OrderedDict[_Item[K, V], None] = OrderedDict()  # the least recent first

    def get(self, key: K) -> V | None:
        """Returns the value, or None, and makes its entry the most recently used."""
        try:
            item = self._items[key]
            self._order.move_to_end(item)
        except KeyError:
            return None
        return item.value

    def peek(self, key: K) -> V | None:
        """Returns the value, or None, and leaves the order of eviction as it is."""
        item = self._items.get(key)
        return item.value if item else None

    def put(self, key: K, value: V) -> V:
        self.pop(key)
        item = self._items[key] = _Item(key, value)
        self._order[item] = None
        while len(self._order) > self.capacity:
            try:
                oldest, _ = self._order.popitem(last=False)
            except KeyError:  # Another thread has emptied the cache.
                break
            self._items.pop(oldest.key, None)
            if self._on_evict:
                self._on_evict(oldest.key, oldest.value)
        return value

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        found = self.get(key)
        return self.put(key, make()) if found is None else found

    def pop(self, key: K) -> V | None:
        if (item := self._items.pop(key, None)) is None:
            return None
        self._order.pop(item, None)
        return item.value

    def items(self) -> list[tuple[K, V]]:
        """Returns a snapshot, from the least to the most recently used."""
        return [(item.key, item.value) for item in list(self._order)]

    def clear(self) -> None:
        self._order.clear()
        self._items.clear()

    def __len__(self) -> int:
        return len(self._items)
