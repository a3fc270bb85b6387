"""The slots in shared memory through which the operands of a product pass, in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import WARP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.matmul_operands import PANEL, Matmuls, Matrix
from distfuse.codegen.schedule import Axis, Binding, Memory
from distfuse.codegen.source import TmaTile
from distfuse.ir.expr import Int, symbols
from distfuse.ir.guards import specialise

_SWIZZLE_BYTES = 1024  # the pattern repeats after eight rows


@dataclass(frozen=True, slots=True)
class Operand:
    """Matrices whose tiles lie one after the other in a slot. The sizes are of the kept axis."""

    matrices: Sequence[Matrix]
    tile: int
    extent: Int
    corner: Int

    @property
    def size(self) -> int:
        return len(self.matrices) * self.tile * PANEL


class Ring:
    """The `turn` of a slot counts how many were filled before it."""

    def __init__(
        self,
        context: Context,
        left: Operand,
        right: Operand,
        matmuls: Matmuls,
        batch: Int,
        num_stages: int,
        readers: int,  # warps in each block
    ) -> None:
        self._context, self._matmuls, self._batch, self._slots = (
            context,
            matmuls,
            batch,
            num_stages,
        )
        self._by_boxes, self._rank = context.gpu.has_wgmma, context.parallel[Binding.CLUSTER]
        self._blocks, dtype = specialise(self._rank.extent), matmuls.left.base.dtype
        self._tiles = [
            (x, context.array(stem, dtype, Memory.SHARED, num_stages * x.size, _SWIZZLE_BYTES))
            for stem, x in (("lefts", left), ("rights", right))
        ]
        self._filled = context.gate_array("filled", num_stages, 1 if self._by_boxes else 2 * WARP)
        releases = readers * (self._blocks if self._by_boxes else WARP)
        self._free = context.gate_array("free", num_stages, releases)
        self.lane = Axis(context.name("lane"), WARP)

    def places(self, turn: Int) -> tuple[k.Array, Int, k.Array, Int]:
        (left, lefts), (right, rights) = self._tiles
        return lefts, turn % self._slots * left.size, rights, turn % self._slots * right.size

    def by_loaders(self, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
        """One thread asks for boxes. Without those, the whole warp copies."""
        return self._by_lanes(1, body) if self._by_boxes else body

    def fill(self, turn: Int, depth: Int) -> list[k.Statement]:
        """With the tiles that start at this place of the summed axis."""
        slot = turn % self._slots
        loads = [
            load
            for operand, tile in self._tiles
            for n, matrix in enumerate(operand.matrices)
            for load in self._loads(operand, matrix, tile, slot, n * operand.tile * PANEL, depth)
        ]
        if not self._by_boxes:  # a lane arrives for its stores, and again for its copies
            kinds = "arrive", "arrive_after_copies"
            arrivals = [k.Primitive(kind, (self._filled, slot)) for kind in kinds]
            return [self._await_free(turn), *loads, *arrivals]
        nbytes = sum(operand.size * tile.dtype.itemsize for operand, tile in self._tiles)
        arrival = k.Primitive("arrive_expecting", (self._filled, slot, nbytes))
        return [self._await_free(turn), arrival, *loads]

    def drain(self, end: Int) -> Sequence[k.Statement]:
        """A block must outlast its copies, and the arrivals from the others of its cluster."""
        late = Axis(self._context.name("k"), self._slots)
        return [k.For(late, False, [self._await_free(end + late.index)])]

    def await_filled(self, turn: Int) -> k.Statement:
        return k.Primitive(
            "await_gate", (self._filled, turn % self._slots, turn // self._slots % 2)
        )

    def release(self, turn: Int) -> Sequence[k.Statement]:
        """With wgmma a warp reads as one, and tells each block that loads for it."""
        gate = self._free, turn % self._slots
        if not self._by_boxes:
            return [k.Primitive("arrive", gate)]
        if self._blocks == 1:
            return self._by_lanes(1, [k.Primitive("arrive", gate)])
        return self._by_lanes(self._blocks, [k.Primitive("arrive_at", (*gate, self.lane.index))])

    def _await_free(self, turn: Int) -> k.Statement:
        parity = (turn // self._slots + 1) % 2
        return k.Primitive("await_gate", (self._free, turn % self._slots, parity))

    def _by_lanes(self, count: int, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
        return k.when((count - 1 - self.lane.index,), *body)

    def _loads(
        self, operand: Operand, matrix: Matrix, tile: k.Array, slot: Int, start: int, depth: Int
    ) -> Iterator[k.Statement]:
        """Blocks that need the same tile each load some rows of every panel, for all of them."""
        array = self._context.inputs[matrix.base]
        assert isinstance(array, k.Array)
        sharers = 1 if self._rank in symbols(operand.corner) else self._blocks
        width, height = self._matmuls.depth, operand.extent
        rows, corners = operand.tile, [(depth, operand.corner)]
        if matrix.transposed:
            width, height, rows = height, width, PANEL
            corners = [(operand.corner + n, depth) for n in range(0, operand.tile, PANEL)]
        share, batched = rows // sharers, matrix.batch_stride != 0
        skipped = self._rank.index * share if sharers > 1 else 0
        if self._by_boxes:
            extents = (width, height, *[self._matmuls.batches] * batched)
            strides = (matrix.pitch, *[matrix.batch_stride] * batched)
            box = TmaTile(array.dtype.itemsize, (PANEL, share, *[1] * batched), swizzled=True)
            name = self._context.name("map")
            mapped = k.TensorMap(name, array, matrix.offset, extents, strides, box)
            self._context.maps.append(mapped)
        for n, (column, row) in enumerate(corners):
            place = tile, slot * operand.size + start + (n * rows + skipped) * PANEL
            if self._by_boxes:
                corner = column, row + skipped, *[self._batch] * batched
                yield k.Primitive(
                    f"load_box<{sharers}>", (*place, mapped, self._filled, slot, *corner)
                )
            else:
                first = matrix.offset + self._batch * matrix.batch_stride + row * matrix.pitch
                source = array, first + column, matrix.pitch, height - row, width - column
                yield k.Primitive(f"copy_panel<{rows}>", (*place, *source))
