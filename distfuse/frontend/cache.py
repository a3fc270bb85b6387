"""`FusionCache`: the definitions that this process has recorded, and the files that keep them."""

from __future__ import annotations

import atexit
from collections.abc import Sequence

from distfuse.frontend.replay import Replay, definition_of
from distfuse.frontend.script import call
from distfuse.frontend.tracer import Tracer
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.runtime.fusion_cache import Entry, FusionCache, TrieNode
from distfuse.runtime.records import Record

__all__ = [
    "FusionCache",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "entry_by_id",
    "entry_of",
    "serialize",
]


def entry_by_id(fusion_id: int) -> Entry:
    entries = FusionCache.get()._entries
    if fusion_id not in range(len(entries)):
        raise DefinitionError(f"The FusionCache holds no fusion with id {fusion_id}.")
    return entries[fusion_id]


def entry_of(records: Sequence[Record]) -> Entry:
    """The entry of the definition that these records make, which is added if it is new."""
    cache, records = FusionCache.get(), tuple(records)
    node = cache._root
    for record in records:
        node = node.children.setdefault(call(record.name, record.arguments), TrieNode(record))
    return cache._finish(node, records, lambda: definition_of(records, Replay(Tracer())))


def serialize() -> None:
    """Writes the cache to this rank's default file."""
    raise DistfuseError("The FusionCache has no file format yet.")


def enable_automatic_serialization() -> None:
    """Calls `serialize` when the process exits."""
    atexit.unregister(serialize)
    atexit.register(serialize)


def disable_automatic_serialization() -> None:
    atexit.unregister(serialize)
