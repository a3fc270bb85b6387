"""The trie of records, through which equal definitions share one fusion."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from distfuse.runtime.definition import Definition
from distfuse.runtime.fusion import Fusion
from distfuse.runtime.records import Record


@dataclass(frozen=True, slots=True)
class Entry:
    id: int
    records: tuple[Record, ...]
    fusion: Fusion


@dataclass(slots=True, eq=False)
class TrieNode:
    record: Record | None  # None at the root
    children: dict[str, TrieNode] = field(default_factory=dict)  # by every spelling of a record
    entry: Entry | None = None  # if a definition ends here


class FusionCache:
    """This process's definitions, each with its plans and kernels."""

    _instance: ClassVar[FusionCache | None] = None
    _lock: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self) -> None:
        self._root = TrieNode(None)
        self._entries: list[Entry] = []

    @classmethod
    def get(cls) -> FusionCache:
        with cls._lock:
            cls._instance = cls._instance or cls()
            return cls._instance

    @classmethod
    def reset(cls) -> None:
        """Forgets every definition. Those that a program still holds keep working."""
        cls._instance = None

    def num_fusions(self) -> int:
        return len(self._entries)

    def _finish(
        self, node: TrieNode, records: tuple[Record, ...], build: Callable[[], Definition]
    ) -> Entry:
        with self._lock:
            if node.entry is None:
                node.entry = Entry(len(self._entries), records, Fusion(build()))
                self._entries.append(node.entry)
            return node.entry
