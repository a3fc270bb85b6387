"""What a grouped matmul adds to the matmul kernel: tiles and K ranges that depend on the offsets.

Each block first reads the offsets into a table in shared memory (`include/grouped.cuh`).

- If M is cut, each group's rows make whole tiles, the last of them ragged. So the number of tiles
  is known only now, and the `TileScheduler` looks up where each lies. The rows past the last offset
  are one more group, which is idle.
- If K is cut, the groups are the batches, and each has its own range of K. An empty one is idle.

An idle tile is stored as zeros, with no arithmetic, and so is a warpgroup's part of a tile that
lies past its group's end. An idle tile still takes one step of the smem pipeline, which keeps the
producer from running further ahead than the tile scheduler allows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.matmul.smem_pipeline import KTile
from distfuse.codegen.matmul_operands import Matmuls
from distfuse.codegen.schedule import GroupedTiles, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol, ceildiv, maximum, minimum


class _Groups:
    """`span` is the number of rows in a cluster's tile."""

    def __init__(self, context: Context, matmuls: Matmuls, span: Int) -> None:
        assert matmuls.groups
        self._context, self._matmuls, self._groups = context, matmuls, matmuls.groups
        self._count, self._span = matmuls.groups.count, span
        context.headers.append("grouped.cuh")

    @cached_property
    def _table(self) -> k.Array:
        """It comes late, since the pipeline's aligned buffers would need padding after it."""
        return self._context.array("groups", DType.i32, Memory.SHARED, 2 * (self._count + 2))

    def _tabulate(self, extent: Int) -> list[k.Statement]:
        offsets = self._groups.offsets
        source = self._context.inputs[offsets.base], offsets.layout.offset, extent
        name = f"tabulate_groups<{self._count}, {self._span}>"
        return [k.Primitive(name, (self._table, *source)), k.Barrier()]


class RowGroups(_Groups):
    """The groups of a matmul whose M is cut. It is the `TileOrder` of its tile scheduler."""

    def __init__(self, context: Context, matmuls: Matmuls, step: GroupedTiles) -> None:
        super().__init__(context, matmuls, step.within.extent)
        self._step, self._down = step, Symbol("row_tiles", 1)
        self._place = context.array("place", DType.i32, Memory.REGISTERS, 4)
        self._is_real = minimum(self._count - step.group.expr, 1)
        self.tiles: Int = self._down.expr * step.across.extent
        self.weight: Int = minimum(step.group.expr, self._count - 1)  # which of the right operands
        self.row_end: Int = step.end.expr
        self.working_k_tiles = ceildiv(matmuls.depth, matmuls.k_tile)
        self.k_tiles: Int = 1 + self._is_real * (self.working_k_tiles - 1)

    def prologue(self) -> list[k.Statement]:
        count = k.LetIndex(self._down, k.Read(self._table, self._table.size - 1))
        return [*self._tabulate(self._matmuls.rows), count, k.Declare(self._place, zeroed=True)]

    def locate(self, tile: k.ScalarExpr) -> Sequence[k.Statement]:
        name = f"locate_tile<{self._count}, {self._span}, {self._step.band}>"
        return [k.Primitive(name, (self._place, self._table, tile, self._step.across.extent))]

    def bind(self) -> Sequence[k.Statement]:
        found = self._step.group, self._step.start, self._step.end, self._step.column
        return [k.LetIndex(x, k.Read(self._place, n)) for n, x in enumerate(found)]

    def enter(self) -> Sequence[k.Statement]:
        return []

    def work_from(self, row: Int) -> Int:
        """Returns a number that is positive if the tile has work from this row on."""
        return self._is_real * (self.row_end - row)

    def k_tile(self, number: Int) -> KTile:
        return KTile(number * self._matmuls.k_tile, 0, self._matmuls.depth)


class DepthGroups(_Groups):
    """The groups of a matmul whose K is cut, at the tile of one `batch`."""

    def __init__(self, context: Context, matmuls: Matmuls, batch: Int) -> None:
        super().__init__(context, matmuls, matmuls.k_tile)
        self._start, self._end = (Symbol(x, 0, matmuls.depth) for x in ("start", "end"))
        self._batch, self.weight, self.row_end = batch, batch, matmuls.rows
        self._has_windows = context.gpu.has_wgmma and matmuls.suits_tma and not matmuls.trims
        # Along a contiguous K, a tile must start on a vector, and is faster from half a cache line.
        unit = 1 if self._has_windows else matmuls.k_tile // 2
        self._first = self._start.expr // unit * unit
        self.k_tiles = maximum(ceildiv(self._end.expr - self._first, matmuls.k_tile), 1)
        self.working_k_tiles = self.k_tiles

    def prologue(self) -> list[k.Statement]:
        return self._tabulate(self._matmuls.depth)

    def enter(self) -> Sequence[k.Statement]:
        """Starts a tile, in the producer or in the consumers. All lanes need not take part."""
        limits = enumerate((self._start, self._end))
        return [k.LetIndex(x, k.Read(self._table, 2 * (self._batch + n))) for n, x in limits]

    def work_from(self, row: Int) -> Int:
        return self._end.expr - self._start.expr

    def k_tile(self, number: Int) -> KTile:
        """TMA fills in zeros only past the edge of its tensor, and a group may end anywhere.

        So unless its tiles are trimmed, it sees an operand as overlapping windows of a tile's K,
        one starting at each row, and a ragged tile sticks out of the window that starts with its
        rows. Near the operand's end there is no such window, and it sticks out of the one that ends
        with them.
        """
        size, start, end = self._matmuls.k_tile, self._start.expr, self._end.expr
        if not self._has_windows:
            return KTile(self._first + number * size, start, end)
        low = start + number * size
        high = minimum(end, low + size)
        shift = minimum(maximum(low + size - self._matmuls.depth, 0), 1) * (low + size - high)
        return KTile(high - size + shift, low, high, window=low - shift)
