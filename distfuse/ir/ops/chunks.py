"""The loop that runs a subgraph once for each chunk, to overlap compute with communication.

`mesh.overlap` decides on such loops, and `planner.comm_schedule` turns each into host IR.
"""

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
    """Runs `body` `count` times, with the chunk's number in `index`.

    The operands are the body's inputs. Each result stacks one of the body's outputs, with a flat
    row for each chunk.

    The loop is software-pipelined. `phases` has the phase of each communication in the body, and
    `last_phase` that of the work after them all. Chunk c runs phase p at tick c + p, so that one
    chunk computes while the next one communicates.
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
    """Pads a chunk's length, so that each row is aligned as a buffer of its own would be."""
    length, unit = product(chunk.shape), _ALIGNMENT // chunk.dtype.itemsize
    return length if divides(unit, length) else ceildiv(length, unit) * unit
