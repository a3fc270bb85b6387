"""Turns a user's calls into records, and their results into handles."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType, NoneType
from typing import TYPE_CHECKING, Any

from distfuse.frontend.cache import fusion_table
from distfuse.frontend.data_type import DataType
from distfuse.frontend.handles import HANDLES, Handle
from distfuse.frontend.registry import OVERLOADS, resolve
from distfuse.frontend.walk import Walk
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import DefinitionError
from distfuse.ir.placement import Sharding
from distfuse.runtime.arguments import INT64_RANGE
from distfuse.runtime.fusion_cache import Entry
from distfuse.runtime.records import Argument, Record, canonical

if TYPE_CHECKING:
    from distfuse.frontend.fusion_definition import FusionDefinition

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SPELT_BY_REPR = frozenset({NoneType, bool, int, float, DataType})


class Recorder:
    def __init__(self, fd: FusionDefinition, max_length: int) -> None:
        table = fusion_table()
        self._fd, self._trie, self._walk = fd, table.trie, Walk(table, max_length)
        self.records: list[Record] = self._walk.records

    def record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call that is spelt as it was before is not even bound to its parameters."""
        spelling = name + self._spell(name, args)
        for keyword, argument in kwargs.items():
            spelling += f" {keyword}={self._spell(name, argument)}"
        parent = self._walk.node
        if child := self._trie.child(parent, spelling):
            record = self._walk.follow(child, _location())
        else:
            frozen = {keyword: _freeze(name, argument) for keyword, argument in kwargs.items()}
            arguments = resolve(name, [_freeze(name, argument) for argument in args], frozen)
            record = self._walk.step(name, arguments, _location())
            self._trie.link(parent, spelling, self._walk.node)
        handles = [HANDLES[result.ref.kind](self._fd, result) for result in record.results]
        packing = OVERLOADS[name][0].packing
        return packing(handles) if packing else handles[0] if handles else None

    def finish(self) -> Entry:
        return self._walk.finish()

    def _spell(self, name: str, argument: Any) -> str:
        if isinstance(argument, Handle):
            if argument._fd is not self._fd:
                raise DefinitionError(f"{argument} belongs to another FusionDefinition.")
            return argument._name
        if type(argument) in _SPELT_BY_REPR:
            return repr(argument)
        if isinstance(argument, (list, tuple)):
            return f"[{','.join([self._spell(name, entry) for entry in argument])}]"
        return canonical(_freeze(name, argument))  # another type's repr may leave digits out


def _freeze(name: str, argument: Any) -> Argument:
    match argument:
        case Handle():
            return argument._ref
        case DataType():
            dtype: DType | None = argument.value
            return dtype
        case list() | tuple() | range():
            return tuple(_freeze(name, entry) for entry in argument)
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


def _location() -> str:
    """The user's file and line."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (file := frame.f_code.co_filename).startswith(_PACKAGE):
        frame = frame.f_back
    return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}" if frame else ""
