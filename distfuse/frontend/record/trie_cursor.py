"""Follows one definition's calls down the trie, and traces only those that are not in it.

Calls go in, from the recorder or from stored records, and a `FusionEntry` comes out. The abstract
trace is lazy: it starts at the first new call, by catching up on the records before it.
"""

from __future__ import annotations

import contextlib
import functools
import typing
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from distfuse.frontend.record.fusion_table import (
    CachedFailure,
    FusionEntry,
    FusionTable,
    TracedDefinition,
)
from distfuse.frontend.record.portable import canonical_call
from distfuse.frontend.record.replay import Replay, definition_of
from distfuse.frontend.record.trie import ROOT, TrieNode
from distfuse.frontend.trace.records import Argument, Record
from distfuse.frontend.trace.registry import overload_of
from distfuse.frontend.trace.tracer import ScalarValue, Tracer
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.ir.graph import Origin


class TrieCursor:
    def __init__(self, table: FusionTable, max_length: float = float("inf")) -> None:
        self.node = ROOT
        self.records: list[Record] = []
        self._table, self._max_length = table, max_length
        # A record in the trie has the source line of the first definition that made it.
        self._locations: list[str] = []
        self._abstract: Replay | None = None

    def follow(self, child: TrieNode, location: str) -> Record:
        """Moves to a child that is in the trie already."""
        assert child.record
        if child.length > self._max_length:
            raise self._too_long(_origin(child.record.name, location))
        self.node = child
        self.records.append(child.record)
        self._locations.append(location)
        return child.record

    def step(self, name: str, arguments: dict[str, Argument], location: str) -> Record:
        """Moves on by a call whose arguments are all bound, and traces the call if it is new."""
        spelling, trie = canonical_call(name, arguments), self._table.trie
        child = trie.child(self.node, spelling) or trie.link(
            self.node, spelling, self._trace(name, arguments, location, spelling)
        )
        return self.follow(child, location)

    def finish(self) -> FusionEntry:
        return self._table.find(self.node) or self._table.add(self.traced())

    def traced(self) -> TracedDefinition:
        with self._remembering_failure(self.node.key_after(""), Origin("FusionDefinition")):
            abstract = self._take_abstract_replay()
            records = tuple(self.records)
            return TracedDefinition(self.node, records, definition_of(records, abstract))

    def _trace(
        self, name: str, arguments: dict[str, Argument], location: str, spelling: str
    ) -> TrieNode:
        key, origin = self.node.key_after(spelling), _origin(name, location)
        length = self.node.length + _length(name, arguments)
        if length > self._max_length:
            raise self._too_long(origin)
        with self._remembering_failure(key, origin):
            abstract = self._take_abstract_replay()
            results = abstract.apply(name, arguments, origin)
        self._abstract = abstract
        return TrieNode(self.node, Record(name, arguments, results, origin), key, length)

    def _take_abstract_replay(self) -> Replay:
        """Returns the abstract trace, brought up to date, and forgets it.

        The caller puts it back only on success, because an error leaves an op half traced.
        """
        abstract, self._abstract = self._abstract or Replay(Tracer()), None
        for k in range(abstract.length, len(self.records)):
            record, location = self.records[k], self._locations[k]
            if record.origin.location != location:
                self.records[k] = replace(record, origin=_origin(record.name, location))
        abstract.catch_up(self.records)
        return abstract

    @contextlib.contextmanager
    def _remembering_failure(self, key: bytes, origin: Origin) -> Iterator[None]:
        """Raises the error that is cached for this key, or else caches any that the body raises."""
        if known := self._table.failure(key):
            raise known.kind(known.message.replace(str(known.origin), str(origin)))
        try:
            yield
        except DistfuseError as error:
            self._table.add_failure(key, CachedFailure(type(error), str(error), origin, self.node))
            raise

    def _too_long(self, origin: Origin) -> DefinitionError:
        return DefinitionError(
            f"{origin}: the definition is longer than its max_length of {self._max_length} "
            "records. Pass a larger max_length to FusionDefinition."
        )


def _origin(name: str, location: str) -> Origin:
    return Origin(name.rpartition(".")[2], location)


def _length(name: str, arguments: Mapping[str, Argument]) -> int:
    """How much a call counts towards `max_length`.

    As in nvFuser, each int in a shape, where a scalar could stand, counts as one more record.
    """
    parameters = overload_of(name, arguments).signature.parameters
    return 1 + sum(
        isinstance(entry, int)
        for keyword, argument in arguments.items()
        if isinstance(argument, tuple) and _takes_scalars(parameters[keyword].annotation)
        for entry in argument
    )


@functools.cache
def _takes_scalars(hint: Any) -> bool:
    return hint is ScalarValue or any(map(_takes_scalars, typing.get_args(hint)))
