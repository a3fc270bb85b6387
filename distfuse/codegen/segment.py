"""The part of a graph that one kernel computes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.shapes import Layout


@dataclass(frozen=True, slots=True)
class Storage:
    """How a tensor lies in global memory."""

    layout: Layout
    alignment: int = MAX_ACCESS_BYTES  # of the buffer's address, in bytes


@dataclass(frozen=True)
class Segment:
    inputs: dict[Value, Storage | None]  # None for a number that is passed by value
    outputs: dict[Value, Storage]

    @cached_property
    def nodes(self) -> list[Node]:
        return upstream(self.outputs, self.inputs.__contains__)
