"""The table through which equal definitions share one fusion.

A finished definition goes in, keyed by its last trie node, and its `FusionEntry` comes out. The
table also caches the errors of definitions that failed. `cache.py` holds the process's one table.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.frontend.record.trie import Trie, TrieNode
from distfuse.frontend.trace.records import Record
from distfuse.ir.errors import DistfuseError
from distfuse.ir.graph import Origin
from distfuse.lru import LruCache
from distfuse.runtime.cache.file_format import PackedDefinition
from distfuse.runtime.jit.definition import Definition
from distfuse.runtime.jit.fusion import Fusion

_MAX_FAILURES = 256


@dataclass(frozen=True, slots=True)
class FusionEntry:
    """A finished definition, with the runtime `Fusion` that holds its plans."""

    id: int
    records: tuple[Record, ...]
    fusion: Fusion


class TracedDefinition(NamedTuple):
    end: TrieNode
    records: tuple[Record, ...]
    definition: Definition


@dataclass(frozen=True, slots=True)
class CachedFailure:
    """An error from tracing. The exception is not kept: its traceback would keep tensors alive."""

    kind: type[DistfuseError]
    message: str
    origin: Origin
    after: TrieNode  # keeps the records that led to it in the trie


@dataclass(slots=True, eq=False)
class _Slot:
    """A place in the table. A definition from a file has only `packed` until it is first used."""

    id: int
    key: bytes
    packed: bytes | None = None
    entry: FusionEntry | None = None
    end: TrieNode | None = None  # keeps its records in the trie
    hits: int = 0

    def fill(self, traced: TracedDefinition) -> FusionEntry:
        self.entry = FusionEntry(self.id, traced.records, Fusion(traced.definition))
        self.key, self.end, self.packed = traced.end.key, traced.end, None
        return self.entry

    def pack(self, pack_records: Callable[[Sequence[Record]], bytes]) -> PackedDefinition:
        if self.packed is None:
            assert self.entry
            self.packed = pack_records(self.entry.records)
        return PackedDefinition(self.id, self.key, self.packed)


class FusionTable:
    """A thread-safe table that evicts the least recently used fusion when it is full."""

    def __init__(self, capacity: int) -> None:
        self.trie = Trie()
        self._slots: LruCache[int, _Slot] = LruCache(capacity, self._evicted)  # by id
        self._by_key: dict[bytes, _Slot] = {}
        self._failures: LruCache[bytes, CachedFailure] = LruCache(_MAX_FAILURES)
        self._next_id = 0
        self._counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int:
        return self._slots.capacity

    def __len__(self) -> int:
        return len(self._slots)

    def find(self, end: TrieNode) -> FusionEntry | None:
        with self._lock:
            slot = self._by_key.get(end.key)
            return self._hit(slot) if slot and slot.entry else None

    def by_id(
        self, fusion_id: int, trace: Callable[[bytes], TracedDefinition]
    ) -> FusionEntry | None:
        """Looks an entry up. If it is still packed, `trace` builds it from its stored records."""
        with self._lock:
            slot = self._slots.get(fusion_id)
            if slot and slot.entry is None:
                assert slot.packed is not None
                traced = trace(slot.packed)
                self._forget_key(slot)  # The file's key is stale if a default has changed.
                slot.fill(traced)
                self._by_key.setdefault(slot.key, slot)
            return self._hit(slot) if slot else None

    def add(self, traced: TracedDefinition) -> FusionEntry:
        with self._lock:
            slot = self._by_key.get(traced.end.key)
            if slot is None:
                slot = self._insert(_Slot(self._next_id, traced.end.key))
                self._counts["misses"] += 1
            else:
                self._hit(slot)
            return slot.entry or slot.fill(traced)

    def packed(self, pack_records: Callable[[Sequence[Record]], bytes]) -> list[PackedDefinition]:
        with self._lock:
            return [slot.pack(pack_records) for _, slot in self._slots.items()]

    def merge(self, definitions: Sequence[PackedDefinition]) -> None:
        """Adds a file's new definitions. Each keeps its id, unless that id has been given out."""
        with self._lock:
            first_free = self._next_id
            new = [packed for packed in definitions if packed.key not in self._by_key]
            self._next_id = max([first_free, *(packed.id + 1 for packed in new)])
            for stored_id, key, records in new:
                fusion_id = stored_id if stored_id >= first_free else self._next_id
                self._insert(_Slot(fusion_id, key, records))

    def failure(self, key: bytes) -> CachedFailure | None:
        with self._lock:
            if failure := self._failures.get(key):
                self._counts["repeats"] += 1
            return failure

    def add_failure(self, key: bytes, failure: CachedFailure) -> None:
        with self._lock:
            self._failures.put(key, failure)

    def resize(self, capacity: int) -> None:
        with self._lock:
            if capacity != self.capacity:
                old, self._slots = self._slots, LruCache(capacity, self._evicted)
                for fusion_id, slot in old.items():
                    self._slots.put(fusion_id, slot)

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

    def _hit(self, slot: _Slot) -> FusionEntry | None:
        self._slots.get(slot.id)  # This makes it the most recently used.
        slot.hits += 1
        self._counts["hits"] += 1
        return slot.entry

    def _insert(self, slot: _Slot) -> _Slot:
        self._by_key[slot.key] = self._slots.put(slot.id, slot)
        self._next_id = max(self._next_id, slot.id + 1)
        return slot

    def _evicted(self, fusion_id: int, slot: _Slot) -> None:
        self._forget_key(slot)
        self._counts["evictions"] += 1

    def _forget_key(self, slot: _Slot) -> None:
        if self._by_key.get(slot.key) is slot:
            del self._by_key[slot.key]
