"""Builds the records of a new definition from those of an existing one.

`fd.segment`, `fd.check` and the hooks copy records through a `RecordWriter`, and pass the result to
`cache.entry_of`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from distfuse.frontend.trace.records import Argument, Record, RecordResult, Ref
from distfuse.frontend.trace.registry import resolve
from distfuse.ir.graph import Origin


class RecordWriter:
    """Collects the new records, and numbers their results afresh."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.renamed: dict[Ref, Ref] = {}  # from old refs to new ones
        self._indices = itertools.count()

    def copy(self, record: Record, instead: Mapping[Ref, Ref] | None = None) -> None:
        """Appends a copy of an old record. `instead` overrides the new refs of some operands."""
        arguments = {name: self._rename(x, instead or {}) for name, x in record.arguments.items()}
        self.renamed.update((r.ref, Ref(r.ref.kind, next(self._indices))) for r in record.results)
        results = tuple(RecordResult(self.renamed[r.ref], r.size) for r in record.results)
        self.records.append(Record(record.name, arguments, results, record.origin))

    def add(self, name: str, origin: Origin, *args: Argument, ndim: int | None = None) -> Any:
        """Appends a new call. With `ndim`, it has one tensor result, whose ref is returned."""
        results = () if ndim is None else (RecordResult(Ref("T", next(self._indices)), ndim),)
        self.records.append(Record(name, resolve(name, args, {}), results, origin))
        return results[0].ref if results else None

    def _rename(self, argument: Argument, instead: Mapping[Ref, Ref]) -> Argument:
        if isinstance(argument, tuple):
            return tuple(self._rename(entry, instead) for entry in argument)
        if isinstance(argument, Ref):
            return instead.get(argument) or self.renamed[argument]
        return argument


def operands(record: Record) -> Iterator[Ref]:
    for argument in record.arguments.values():
        entries = argument if isinstance(argument, tuple) else (argument,)
        yield from (entry for entry in entries if isinstance(entry, Ref))
