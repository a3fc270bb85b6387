"""The multi-stage shared-memory pipeline between a producer warp and its consumer warps.

`stage.py` asks a `SmemPipeline` for the statements of each side. Its stages hold one K tile of A
and of B, which the producer loads by TMA. What TMA cannot load, such as gathered rows, or anything
on a GPU before Hopper, a warpgroup of *copy warps* loads by `cp.async`. If a grouped matmul's
groups cut a contiguous K, a *trimming warp* clears what TMA loaded of other groups. The two sides
synchronise as `pipeline_barriers.py` describes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import SWIZZLE_BYTES, WARP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.pipeline_barriers import PipelineBarriers
from distfuse.codegen.matmul_operands import PANEL, Matmuls, Matrix
from distfuse.codegen.schedule import Axis, Binding, Memory
from distfuse.codegen.source import TmaTile
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, symbols
from distfuse.ir.guards import specialise

_PANEL_VECTORS = 8  # in a panel's row, which as many threads copy
_COPY_WARPS = 4
_COPY_STEP = _COPY_WARPS * WARP // _PANEL_VECTORS  # between the rows that one thread copies

_Place: TypeAlias = tuple[k.Array, Int]  # in shared memory


class KTile(NamedTuple):
    """Where along K a tile starts. It holds zeros before `start`, and from `end` on."""

    first: Int
    start: Int
    end: Int
    window: Int | None = None  # for TMA, if those are not the operands' edges (see grouped.py)


@dataclass(frozen=True, slots=True)
class OperandTile:
    """One operand's part of a pipeline stage. In a dual GEMM, B's has two matrices."""

    matrices: Sequence[Matrix]
    tile: int  # the tile's M or N
    extent: Int  # the matrices' M or N
    corner: Int  # where along that axis the block's current tile starts
    depth: int  # the tile's K
    end: Int  # where along that axis the part ends that matters to the current tile

    @property
    def size(self) -> int:
        return len(self.matrices) * self.tile * self.depth


class SmemPipeline:
    """Allocates the pipeline's buffers and mbarriers, and emits the operations on them."""

    def __init__(
        self,
        context: Context,
        left: OperandTile,
        right: OperandTile,
        matmuls: Matmuls,
        batch: Int,
        num_stages: int,
        consumer_warps: int,  # in each block
    ) -> None:
        self._context, self._matmuls = context, matmuls
        self._batch, self._num_stages = batch, num_stages
        self._uses_wgmma = context.gpu.has_wgmma
        self._uses_tma = context.gpu.has_wgmma and matmuls.suits_tma
        self._block_in_cluster = context.parallel[Binding.CLUSTER]
        self._blocks = specialise(self._block_in_cluster.extent)
        self._tiles = [
            (x, context.array(stem, dtype, Memory.SHARED, num_stages * x.size, SWIZZLE_BYTES))
            for stem, x in (("a_smem", left), ("b_smem", right))
            for dtype in [x.matrices[0].base.dtype]
        ]
        self.lane = Axis(context.name("lane"), WARP)
        self.copy_warps = Axis(context.name("warp"), _COPY_WARPS)
        self._copy_row = (self.copy_warps.index * WARP + self.lane.index) // _PANEL_VECTORS
        self._gathered = next((x for x in (left, right) if x.matrices[0].gather), None)
        self.has_copies = matmuls.needs_cp_async(context.gpu)
        # A copy warp arrives once for its plain stores, and each lane for its `cp.async`s.
        fills = 1 + self.has_copies * _COPY_WARPS * (1 + WARP)
        self.landed: k.Array | None = None  # Then TMA signals this, and the trimming warp "full".
        if self._uses_tma and matmuls.trims:
            self.landed, fills = context.mbarrier_array("landed", num_stages, 1), WARP
        releases = consumer_warps * (self._blocks if self._uses_wgmma else WARP)
        self.barriers = PipelineBarriers(context, num_stages, fills, releases)

    def addresses(self, iteration: Int) -> tuple[k.Array, Int, k.Array, Int]:
        """Returns A's array and its offset in this iteration, and then B's."""
        (left, a_smem), (right, b_smem) = self._tiles
        index = iteration % self._num_stages
        return a_smem, index * left.size, b_smem, index * right.size

    def in_producer(self, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
        return self._by_lanes(1, body)

    def produce(self, first: Int, count: Int, k_tile: Callable[[Int], KTile]) -> k.Statement:
        """The producer's part of an output tile's `count` iterations, from `first` on."""
        step, barriers = Axis(self._context.name("k"), count), self.barriers
        iteration, loads, nbytes = first + step.index, list[k.Statement](), 0
        index = iteration % self._num_stages
        for operand, matrix, place in self._matrices(index):
            if self._uses_tma and not matrix.gather:
                loads += self._tma_loads(operand, matrix, place, index, k_tile(step.index))
                nbytes += operand.tile * operand.depth * matrix.base.dtype.itemsize
        arrive = (
            k.Primitive("mbarrier_arrive_expect_tx", (self.landed or barriers.full, index, nbytes))
            if loads
            else k.Primitive("mbarrier_arrive", (barriers.full, index))
        )
        return k.For(step, False, [barriers.producer_acquire(iteration), arrive, *loads])

    def copy(self, first: Int, count: Int, k_tile: Callable[[Int], KTile]) -> list[k.Statement]:
        """The copy warps' part of the same iterations."""
        step = Axis(self._context.name("k"), count)
        iteration, gathered = first + step.index, self._gathered
        if not gathered:
            return [k.For(step, False, self._copies(iteration, k_tile(step.index), None))]
        is_along_k = gathered.matrices[0].transposed
        size = (PANEL if is_along_k else gathered.tile) // _COPY_STEP
        rows, ahead = (
            self._context.array("rows", DType.i32, Memory.REGISTERS, size) for _ in range(2)
        )
        body = self._copies(iteration, k_tile(step.index), rows)
        if not is_along_k:
            indices = self._load_indices(gathered, rows, KTile(gathered.corner, 0, gathered.end))
            return [k.Declare(rows), indices, k.For(step, False, body)]
        # The indices change with each K tile, and are loaded one tile ahead.
        entry = Axis(self._context.name("k"), size)
        move = k.unrolled([entry], [k.Write(rows, entry.index, k.Read(ahead, entry.index))])
        indices, following = (
            self._load_indices(gathered, ahead, k_tile(n)) for n in (0, step.index + 1)
        )
        return [
            k.Declare(ahead),
            indices,
            k.For(step, False, [k.Declare(rows), *move, following, *body]),
        ]

    def trim(self, first: Int, count: Int, k_tile: Callable[[Int], KTile]) -> list[k.Statement]:
        """The trimming warp's part: it clears what TMA has loaded of other groups' K."""
        assert self.landed
        step, stages = Axis(self._context.name("k"), count), self._num_stages
        iteration, (at, start, end, _) = first + step.index, k_tile(step.index)
        index, body = iteration % stages, list[k.Statement]()
        body.append(k.Primitive("mbarrier_wait", (self.landed, index, iteration // stages % 2)))
        for operand, _, place in self._matrices(index):
            body.append(k.Primitive(f"trim_panel<{operand.tile}>", (*place, start - at, end - at)))
        body.append(k.Primitive("mbarrier_arrive", (self.barriers.full, index)))
        return [k.For(step, False, body)]

    def _matrices(self, index: Int) -> Iterator[tuple[OperandTile, Matrix, _Place]]:
        """Yields each matrix, with its place in a pipeline stage."""
        for operand, tile in self._tiles:
            for n, matrix in enumerate(operand.matrices):
                yield (
                    operand,
                    matrix,
                    (tile, index * operand.size + n * operand.tile * operand.depth),
                )

    def _copies(self, iteration: Int, k_tile: KTile, rows: k.Array | None) -> list[k.Statement]:
        """Waits for an empty pipeline stage, and copies what TMA does not load."""
        index = iteration % self._num_stages
        body, full = [self.barriers.producer_acquire(iteration)], (self.barriers.full, index)
        for operand, matrix, place in self._matrices(index):
            if rows and matrix.gather:
                body.append(self._gather(operand, matrix, place, k_tile, rows))
            elif not self._uses_tma:
                body += self._panel_copies(operand, matrix, place, k_tile)
        return [
            *body,
            k.Primitive("cp_async_mbarrier_arrive", full),
            k.Primitive("warp_barrier"),
            *self._by_lanes(1, [k.Primitive("mbarrier_arrive", full)]),
        ]

    def producer_tail(self, end: Int) -> Sequence[k.Statement]:
        """Waits until the pipeline is empty.

        A block must not exit while its loads, or arrivals from its cluster, are still in flight.
        """
        late = Axis(self._context.name("k"), self._num_stages)
        return [k.For(late, False, [self.barriers.producer_acquire(end + late.index)])]

    def consumer_wait(self, iteration: Int) -> list[k.Statement]:
        """wgmma reads through the async proxy, and `cp.async` writes through the generic one."""
        fences = [k.Primitive("fence_proxy_async")] * (self.has_copies and self._uses_wgmma)
        return [self.barriers.consumer_wait(iteration), *fences]

    def consumer_release(self, iteration: Int) -> Sequence[k.Statement]:
        """Arrives on the "empty" mbarrier of an iteration whose operands have been read.

        With wgmma, each warp arrives once in every block of the cluster, since they multicast into
        this block. With `mma.sync`, every thread arrives.
        """
        if not self._uses_wgmma:
            return [self.barriers.consumer_arrive(iteration)]
        if self._blocks == 1:
            return self._by_lanes(1, [self.barriers.consumer_arrive(iteration)])
        mbarrier = self.barriers.empty, iteration % self._num_stages
        return self._by_lanes(
            self._blocks, [k.Primitive("mbarrier_arrive_remote", (*mbarrier, self.lane.index))]
        )

    def _by_lanes(self, count: int, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
        return k.when((count - 1 - self.lane.index,), *body)

    def _array(self, matrix: Matrix) -> k.Array:
        array = self._context.inputs.get(matrix.base) or self._context.outputs[matrix.base]
        assert isinstance(array, k.Array)
        return array

    def _tma_loads(
        self, operand: OperandTile, matrix: Matrix, place: _Place, index: Int, k_tile: KTile
    ) -> Iterator[k.Statement]:
        """Yields the loads of one matrix's K tile, one for each swizzled panel.

        Blocks of a cluster that need the same tile each load some of its rows, and multicast them.
        """
        array, matmuls, (tile, start) = self._array(matrix), self._matmuls, place
        sharers = 1 if self._block_in_cluster in symbols(operand.corner) else self._blocks
        width, height = matmuls.depth, operand.extent
        rows, corners = _panels(operand, matrix, k_tile)
        width, height = (height, width) if matrix.transposed else (width, height)
        outer: list[tuple[Int, Int, Int]] = []  # an axis's extent, its stride and the tile's place
        if k_tile.window is not None:
            outer, height = [(height - rows + 1, matrix.pitch, k_tile.window)], rows
            corners = [(column, row - k_tile.window) for column, row in corners]
        elif matrix.batch_stride != 0:
            batches = matmuls.groups.count if matmuls.groups else matmuls.batches
            outer = [(batches, matrix.batch_stride, self._batch)]
        share = rows // sharers
        skipped = self._block_in_cluster.index * share if sharers > 1 else 0
        extents = (width, height, *(x[0] for x in outer))
        strides = (matrix.pitch, *(x[1] for x in outer))
        tma_tile = TmaTile(
            array.dtype.itemsize, (operand.depth, share, *[1] * len(outer)), swizzled=True
        )
        name = self._context.name("tensor_map")
        tensor_map = k.TensorMap(name, array, matrix.offset, extents, strides, tma_tile)
        self._context.tensor_maps.append(tensor_map)
        for n, (column, row) in enumerate(corners):
            target = tile, start + (n * rows + skipped) * operand.depth
            corner = column, row + skipped, *(x[2] for x in outer)
            yield k.Primitive(
                f"tma_load<{sharers}>",
                (*target, tensor_map, self.landed or self.barriers.full, index, *corner),
            )

    def _panel_copies(
        self, operand: OperandTile, matrix: Matrix, place: _Place, k_tile: KTile
    ) -> Iterator[k.Statement]:
        """Yields the same loads by `cp.async`."""
        (tile, start), (rows, corners) = place, _panels(operand, matrix, k_tile)
        along_k = k_tile.start - k_tile.first, k_tile.end - k_tile.first
        for n, (column, row) in enumerate(corners):
            target = tile, start + n * rows * operand.depth, self._copy_row
            first = matrix.offset + self._batch * matrix.batch_stride + row * matrix.pitch + column
            limits: tuple[Int, ...]
            if matrix.transposed:
                limits = *along_k, 0, operand.end - column
            else:
                limits = 0, operand.end - row, *along_k
            source = self._array(matrix), first, matrix.pitch, *limits
            yield k.Primitive(f"cp_async_panel<{rows}, {_COPY_STEP}>", (*target, *source))

    def _load_indices(self, operand: OperandTile, registers: k.Array, rows: KTile) -> k.Statement:
        gather = operand.matrices[0].gather
        assert gather
        indices, own = gather[0], rows.first + self._copy_row
        source = self._context.inputs[indices.base], indices.layout.offset
        name = f"load_row_indices<{_COPY_STEP}>"
        return k.Primitive(name, (registers, *source, own, rows.start, rows.end))

    def _gather(
        self, operand: OperandTile, matrix: Matrix, place: _Place, k_tile: KTile, rows: k.Array
    ) -> k.Statement:
        assert matrix.gather
        _, corners = _panels(operand, matrix, k_tile)
        column, end = corners[0][0], operand.end if matrix.transposed else k_tile.end
        table = self._array(matrix), matrix.offset + column, matrix.pitch, matrix.gather[1]
        own = self._copy_row, rows
        name = f"gather_panels<{_COPY_STEP}, {len(corners)}>"
        return k.Primitive(name, (*place, *own, *table, end - column))


def _panels(
    operand: OperandTile, matrix: Matrix, k_tile: KTile
) -> tuple[int, list[tuple[Int, Int]]]:
    """Returns the rows of a tile's panels, and the column and row at which each starts."""
    if matrix.transposed:
        return PANEL, [(operand.corner + n, k_tile.first) for n in range(0, operand.tile, PANEL)]
    return operand.tile, [(k_tile.first, operand.corner)]
