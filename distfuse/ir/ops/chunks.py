"""A graph that runs once for each chunk of some tensors."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.ir.expr import Int, Symbol, ceildiv, product
from distfuse.ir.graph import Graph
from distfuse.ir.guards import divides
from distfuse.ir.ops.collectives import NOTHING, Effect
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.tensor_type import TensorType

_ALIGNMENT = 16  # bytes


@dataclass(frozen=True, eq=False)
class ForEachChunk(Effect):
    """Its operands are the inputs of the `body`. Its results have a row for each chunk's output.

    The body's communications fall into `phases`. Chunk c runs phase p at tick c + p, so that one
    chunk computes while the next one communicates. `last_phase` has what follows them all.
    """

    body: Graph
    index: Symbol
    count: int
    phases: tuple[int, ...]
    last_phase: int

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rows = (TensorType(x.dtype, (self.count, _row_length(x.type))) for x in self.body.outputs)
        return tuple(rows) or (NOTHING,)

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return True

    __eq__, __hash__ = object.__eq__, object.__hash__


def _row_length(chunk: TensorType) -> Int:
    """Padded, so that each row is aligned as a buffer of its own would be."""
    length, unit = product(chunk.shape), _ALIGNMENT // chunk.dtype.itemsize
    return length if divides(unit, length) else ceildiv(length, unit) * unit
