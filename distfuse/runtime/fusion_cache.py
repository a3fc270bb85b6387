"""The table through which equal definitions share one fusion."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass

from distfuse.ir.errors import DistfuseError
from distfuse.ir.graph import Origin
from distfuse.runtime.definition import Definition
from distfuse.runtime.fusion import Fusion
from distfuse.runtime.records import Record
from distfuse.runtime.trie import Trie, TrieNode

_MAX_FAILURES = 256


@dataclass(frozen=True, slots=True)
class Entry:
    id: int
    records: tuple[Record, ...]
    fusion: Fusion


@dataclass(frozen=True, slots=True)
class Failure:
    """Not the error itself, whose traceback would keep the caller's tensors alive."""

    kind: type[DistfuseError]
    message: str
    origin: Origin
    after: TrieNode  # keeps the records that led to it in the trie


@dataclass(slots=True, eq=False)
class _Slot:
    id: int
    key: bytes
    entry: Entry | None = None
    end: TrieNode | None = None  # keeps its records in the trie
    hits: int = 0


class FusionTable:
    """Threads may share it. When it is full, the fusion that was used longest ago goes."""

    def __init__(self, capacity: int) -> None:
        self.trie = Trie()
        self.capacity = capacity
        self._slots: OrderedDict[int, _Slot] = OrderedDict()  # by id, the latest used last
        self._by_key: dict[bytes, _Slot] = {}
        self._failures: OrderedDict[bytes, Failure] = OrderedDict()
        self._next_id = 0
        self._counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._slots)

    def find(self, end: TrieNode) -> Entry | None:
        with self._lock:
            slot = self._by_key.get(end.key)
            return self._hit(slot) if slot and slot.entry else None

    def by_id(self, fusion_id: int) -> Entry | None:
        with self._lock:
            slot = self._slots.get(fusion_id)
            return self._hit(slot) if slot else None

    def add(self, end: TrieNode, records: tuple[Record, ...], definition: Definition) -> Entry:
        with self._lock:
            slot = self._by_key.get(end.key)
            if slot is None:
                slot = self._insert(_Slot(self._next_id, end.key))
                self._counts["misses"] += 1
            else:
                self._hit(slot)
            if slot.entry is None:
                slot.entry, slot.end = Entry(slot.id, records, Fusion(definition)), end
            self._evict()
            return slot.entry

    def failure(self, key: bytes) -> Failure | None:
        with self._lock:
            if failure := self._failures.get(key):
                self._failures.move_to_end(key)
                self._counts["repeats"] += 1
            return failure

    def add_failure(self, key: bytes, failure: Failure) -> None:
        with self._lock:
            self._failures[key] = failure
            if len(self._failures) > _MAX_FAILURES:
                self._failures.popitem(last=False)

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            self._evict()

    def clear(self) -> None:
        with self._lock:
            for collection in (self._slots, self._by_key, self._failures, self._counts):
                collection.clear()
            self._next_id = 0

    def statistics(self) -> list[str]:
        with self._lock:
            counts = self._counts
            return [
                f"Fusions: {len(self)} of at most {self.capacity}, {counts['evictions']} evicted",
                f"Lookups: {counts['hits']} hits, {counts['misses']} misses",
                *(f"  id {k}: {slot.hits} hits" for k, slot in sorted(self._slots.items())),
                f"Failures: {len(self._failures)} remembered, {counts['repeats']} raised again",
                f"Trie: {len(self.trie)} records",
            ]

    def _hit(self, slot: _Slot) -> Entry | None:
        self._slots.move_to_end(slot.id)
        slot.hits += 1
        self._counts["hits"] += 1
        return slot.entry

    def _insert(self, slot: _Slot) -> _Slot:
        self._slots[slot.id] = self._by_key[slot.key] = slot
        self._next_id = max(self._next_id, slot.id + 1)
        return slot

    def _evict(self) -> None:
        while len(self._slots) > self.capacity:
            _, slot = self._slots.popitem(last=False)
            del self._by_key[slot.key]
            self._counts["evictions"] += 1
