"""The trie of records, along which a known call is found without being traced again."""

from __future__ import annotations

import hashlib
import threading
import weakref
from dataclasses import dataclass

from distfuse.frontend.trace.records import Record


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class TrieNode:
    """A sequence of records: its parent's, and one more."""

    parent: TrieNode | None
    record: Record | None
    key: bytes  # equal for equal sequences, in every process
    length: int  # as `max_length` counts

    def key_after(self, canonical: str) -> bytes:
        return hashlib.sha256(self.key + canonical.encode()).digest()


ROOT = TrieNode(None, None, b"", 0)


class Trie:
    """A node holds its parent, and the trie holds no node.

    So a branch lasts just as long as something holds its end: a cached fusion, a remembered
    failure or a recording in progress. Nothing has to prune it.
    """

    def __init__(self) -> None:
        self._edges = weakref.WeakValueDictionary[tuple[bytes, str], TrieNode]()
        self._lock = threading.Lock()

    def child(self, parent: TrieNode, spelling: str) -> TrieNode | None:
        return self._edges.get((parent.key, spelling))

    def link(self, parent: TrieNode, spelling: str, child: TrieNode) -> TrieNode:
        """Returns `child`, or its equal if another thread was first."""
        with self._lock:
            return self._edges.setdefault((parent.key, spelling), child)

    def __len__(self) -> int:
        with self._lock:
            return len(set(self._edges.values()))
