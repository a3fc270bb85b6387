"""The trie of records, in which a known call is found without being traced again.

A path from the root is a definition's calls so far. The `FusionTable` owns the trie, and a
`TrieCursor` moves through it.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from dataclasses import dataclass

from distfuse.frontend.trace.records import Record


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class TrieNode:
    """A sequence of records: those of its parent, followed by `record`."""

    parent: TrieNode | None
    record: Record | None
    key: bytes  # a hash of the sequence, which is the same in every process
    length: int  # of the sequence, as `max_length` counts it

    def key_after(self, canonical: str) -> bytes:
        return hashlib.sha256(self.key + canonical.encode()).digest()


ROOT = TrieNode(None, None, b"", 0)


class Trie:
    """Maps a node and the text of a call to the child node. Several spellings may share a child.

    A node holds its parent, but the trie holds its nodes only weakly. So a branch lasts just as
    long as something holds its end: a cached fusion, a cached failure or a recording in progress.
    Nothing has to prune it.
    """

    def __init__(self) -> None:
        self._edges = weakref.WeakValueDictionary[tuple[bytes, str], TrieNode]()
        self._lock = threading.Lock()

    def child(self, parent: TrieNode, spelling: str) -> TrieNode | None:
        return self._edges.get((parent.key, spelling))

    def link(self, parent: TrieNode, spelling: str, child: TrieNode) -> TrieNode:
        """Adds an edge and returns `child`, or the equal node that another thread linked first."""
        with self._lock:
            return self._edges.setdefault((parent.key, spelling), child)

    def __len__(self) -> int:
        with self._lock:
            return len(set(self._edges.values()))
