"""Turns a user's calls into records, and their results into handles.

`FusionDefinition` keeps a `Recorder` while its `with` block is open. The recorder converts Python
arguments to plain data, and moves a `TrieCursor` one step for each call.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

from distfuse.frontend.data_type import DataType
from distfuse.frontend.handles import HANDLES, Handle, HandleOwner
from distfuse.frontend.record.cache import fusion_table
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.trie_cursor import TrieCursor
from distfuse.frontend.trace.records import Argument, Record, RecordResult, canonical
from distfuse.frontend.trace.registry import OVERLOADS, resolve
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import DefinitionError
from distfuse.ir.locations import user_location
from distfuse.ir.placement import Sharding
from distfuse.runtime.jit.arguments import INT64_RANGE

_SPELT_BY_REPR = frozenset({NoneType, bool, int, float, DataType})


class Recorder:
    def __init__(
        self, fd: HandleOwner, max_length: int, handles: Mapping[str, type[Handle]] = HANDLES
    ) -> None:
        """`handles` has the class of the handles for each kind of `Ref`."""
        table, self._handles = fusion_table(), handles
        self._fd, self._trie, self._cursor = fd, table.trie, TrieCursor(table, max_length)
        self.records: list[Record] = self._cursor.records

    @property
    def key(self) -> bytes:
        """A hash of the records so far."""
        return self._cursor.node.key

    def record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records a call, and returns the handles of its results.

        The trie is first searched for the call's spelling, the text of its arguments as they were
        passed. If it is there, the call is neither bound to its parameters nor traced.
        """
        spelling = name + self._spell(name, args)
        if kwargs:
            spelling += f" {' '.join(kwargs)} {self._spell(name, kwargs.values())}"
        parent, location = self._cursor.node, user_location(sys._getframe(2))  # past `_record`
        if child := self._trie.child(parent, spelling):
            record = self._cursor.follow(child, location)
        else:
            keywords = {
                keyword: _to_argument(name, argument) for keyword, argument in kwargs.items()
            }
            arguments = resolve(name, [_to_argument(name, argument) for argument in args], keywords)
            record = self._cursor.step(name, arguments, location)
            self._trie.link(parent, spelling, self._cursor.node)
        if packing := OVERLOADS[name][0].packing:
            return packing(map(self._handle, record.results))
        return self._handle(record.results[0]) if record.results else None

    def finish(self) -> FusionEntry:
        return self._cursor.finish()

    def _handle(self, result: RecordResult) -> Handle:
        return self._handles[result.ref.kind](self._fd, result)

    def _spell(self, name: str, arguments: Iterable[Any]) -> str:
        words = []
        for argument in arguments:
            if isinstance(argument, Handle):
                if argument._fd is not self._fd:
                    raise DefinitionError(f"{argument} belongs to another FusionDefinition.")
                words.append(argument._ref.name)
            elif type(argument) in _SPELT_BY_REPR:
                words.append(repr(argument))
            elif isinstance(argument, (list, tuple)):
                words.append(self._spell(name, argument))
            else:  # Another type's repr may leave digits out.
                words.append(canonical(_to_argument(name, argument)))
        return f"[{','.join(words)}]"


def _to_argument(name: str, argument: Any) -> Argument:
    """Converts a Python argument to the immutable data that a record holds."""
    match argument:
        case Handle():
            return argument._ref
        case DataType():
            dtype: DType | None = argument.value
            return dtype
        case list() | tuple() | range():
            return tuple(_to_argument(name, entry) for entry in argument)
        case None | bool() | Sharding():
            return argument
        case numbers.Integral() if int(argument) not in INT64_RANGE:
            raise TypeError(f"fd.{name}: {argument} does not fit in 64 bits")
        case numbers.Integral():
            return int(argument)
        case numbers.Real():
            return float(argument)
        case numbers.Complex():
            return complex(argument)
    raise TypeError(
        f"fd.{name} cannot take a {type(argument).__module__}.{type(argument).__name__}"
    )
