"""Records a definition's calls along the cache's trie. Those found there are not traced again."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from distfuse.frontend import script
from distfuse.frontend.data_type import DataType
from distfuse.frontend.handles import HANDLES, Handle
from distfuse.frontend.registry import OVERLOADS, resolve
from distfuse.frontend.replay import Replay, definition_of
from distfuse.frontend.tracer import Tracer
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import DefinitionError
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding
from distfuse.runtime.arguments import INT64_RANGE
from distfuse.runtime.fusion_cache import Entry, FusionCache, TrieNode
from distfuse.runtime.records import Argument, Record

if TYPE_CHECKING:
    from distfuse.frontend.fusion_definition import FusionDefinition

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Recorder:
    def __init__(self, fd: FusionDefinition, max_length: int) -> None:
        self._fd, self._max_length = fd, max_length
        self._cache = FusionCache.get()
        self._node = self._cache._root
        self._draft: Replay | None = None
        self.records: list[Record] = []

    def record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if len(self.records) >= self._max_length:
            raise DefinitionError(
                f"{_origin(name)}: the definition is longer than "
                f"its max_length of {self._max_length} records."
            )
        spelling = name + self._spell(args)
        for keyword, argument in kwargs.items():
            spelling += f" {keyword}={self._spell(argument)}"
        self._node = self._node.children.get(spelling) or self._extend(spelling, name, args, kwargs)
        record = self._node.record
        assert record
        self.records.append(record)
        handles = [HANDLES[result.ref.kind](self._fd, result) for result in record.results]
        packing = OVERLOADS[name][0].packing
        return packing(handles) if packing else handles[0] if handles else None

    def finish(self) -> Entry:
        records = tuple(self.records)
        return self._cache._finish(
            self._node, records, lambda: definition_of(records, self._take_draft())
        )

    def _extend(
        self, spelling: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TrieNode:
        frozen = {keyword: _freeze(name, argument) for keyword, argument in kwargs.items()}
        arguments = resolve(name, [_freeze(name, argument) for argument in args], frozen)
        children, canonical = self._node.children, script.call(name, arguments)
        if canonical not in children:
            draft, origin = self._take_draft(), _origin(name)
            record = Record(name, arguments, draft.apply(name, arguments, origin), origin)
            self._draft = draft
            children.setdefault(canonical, TrieNode(record))
        return children.setdefault(spelling, children[canonical])

    def _take_draft(self) -> Replay:
        """It is handed back only if no error interrupts an op, which would leave it half done."""
        draft, self._draft = self._draft or Replay(Tracer()), None
        draft.catch_up(self.records)
        return draft

    def _spell(self, argument: Any) -> str:
        if isinstance(argument, Handle):
            if argument._fd is not self._fd:
                raise DefinitionError(f"{argument} belongs to another FusionDefinition.")
            return argument._name
        if isinstance(argument, list | tuple):
            return f"[{','.join(map(self._spell, argument))}]"
        return repr(argument)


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


def _origin(name: str) -> Origin:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    location = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
    return Origin(name.removeprefix("ops."), location)
