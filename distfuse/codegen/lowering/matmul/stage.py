"""Lowers a matmul stage into a warp-specialised mainloop.

`stages.py` passes in a stage that has a `MainloopConfig`, whose tile sizes `schedulers/matmul.py`
has chosen. The kernel gets three kinds of warps:

- One producer warp loads the K tiles of A and B into the smem pipeline (`smem_pipeline.py`). Four
  copy warps load those that TMA cannot, and one more trims those that it loads too much of.
- A consumer warpgroup for each 64 rows runs the MMAs. It then applies float8's scales, adds the
  bias, and stores the rounded accumulators to an output tile in shared memory.
- The epilogue warps run the schedule's later stages on that tile, while the consumers are already
  in the next tile's mainloop.

If A is gathered from other ranks, one more warp pulls it in (`pull.py`). If the result is scattered
to them, the epilogue paces its stores. `grouped.py` has what a grouped matmul adds.

Two mbarriers guard the output tile, as in a pipeline of depth one. For the block's tile number t:

    consumers: mainloop; wait for phase t - 1 of epilogue_empty; store; arrive on epilogue_full
    epilogue:  wait for phase t of epilogue_full; compute and store; arrive on epilogue_empty

The first of those waits returns at once for t = 0. The producer claims the block's tiles, and tells
the other warps (`tile_scheduler.py`). The device functions are in `include/matmul.cuh`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import WARP, WARPGROUP
from distfuse.codegen.lowering.buffers import Buffer, PairedTile
from distfuse.codegen.lowering.context import Context, OutputTile
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.lowered import LoweredStage, WarpRole
from distfuse.codegen.lowering.matmul.grouped import DepthGroups, RowGroups
from distfuse.codegen.lowering.matmul.smem_pipeline import KTile, OperandTile, SmemPipeline
from distfuse.codegen.lowering.peer import RECEIVERS, SENDERS, member_in
from distfuse.codegen.lowering.pull import Puller
from distfuse.codegen.lowering.tile_scheduler import TileScheduler
from distfuse.codegen.matmul_operands import find_matmuls
from distfuse.codegen.schedule import (
    Axis,
    Binding,
    GroupedTiles,
    MainloopConfig,
    Memory,
    Pairing,
    Stage,
)
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol, ceildiv, symbols
from distfuse.ir.guards import specialise

_WARPS = WARPGROUP // WARP
_ROWS = 64  # of one warpgroup


def lower_matmul(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    """Lowers a stage whose roots are batches, M and N, and whose two bulk loops span a tile."""
    return _MatmulLowering(context, stage, loops).lowered()


class _MatmulLowering:
    def __init__(self, context: Context, stage: Stage, loops: Loops) -> None:
        matmuls = find_matmuls(context.segment)
        assert matmuls
        assert isinstance(stage.mainloop, MainloopConfig)
        matmuls = matmuls.paired(stage.mainloop.pairing)
        self._context, self._stage, self._matmuls = context, stage, matmuls
        self._split_k, self._uses_wgmma = stage.mainloop.split_k, context.gpu.has_wgmma
        self._rows, self._columns = (specialise(loop.axis.extent) for loop in loops.own)
        self._warps = Axis(context.name("warp"), self._rows // _ROWS * _WARPS)
        self._k_tiles = ceildiv(matmuls.depth, matmuls.k_tile * self._split_k)
        self._k_split = Axis(context.name("k_split"), self._split_k)

        corner = loops.at(loops.own[0].axis, 0).at(loops.own[1].axis, 0)
        batch, self._row, self._column = (corner.resolve(root.index) for root in stage.nest.roots)
        # A section of a pulled A is the rows of one cluster's tile.
        span = self._rows * (1 + (context.parallel[Binding.CLUSTER] in symbols(self._row)))
        self._puller = Puller(context, span * matmuls.depth) if matmuls.pulled_from else None
        self._section = self._row // span
        self._groups = groups = self._find_groups(batch)
        self._batch, row_end = (groups.weight, groups.row_end) if groups else (batch, matmuls.rows)
        self._right = self._right_tile()
        self._pipeline = SmemPipeline(
            context,
            OperandTile(
                [matmuls.left], self._rows, matmuls.rows, self._row, matmuls.k_tile, row_end
            ),
            self._right,
            matmuls,
            self._batch,
            stage.mainloop.num_stages,
            consumer_warps=specialise(self._warps.extent),
        )
        self._buffers = [
            PairedTile.of(context, stage, x, loops)
            if matmuls.pairing
            else Buffer.allocate(context, stage, x, loops, None)
            for x in stage.targets
        ]
        self._width = self._columns * (2 if matmuls.pairing else 1)  # of each buffer
        epilogue_threads = specialise(context.parallel[Binding.BLOCK_X].extent)
        self._epilogue_full = context.mbarrier_array(
            "epilogue_full", 1, self._rows // _ROWS * WARPGROUP
        )
        self._epilogue_empty = context.mbarrier_array("epilogue_empty", 1, epilogue_threads)
        count = len(stage.targets) * self._width // 2
        self._acc = context.array("acc", DType.f32, Memory.REGISTERS, count)
        # The producer is up to one tile for each pipeline stage ahead of the consumers, and those
        # are up to two tiles ahead of the epilogue.
        self._scheduler = TileScheduler(
            context,
            stage.mainloop.persistent,
            depth=stage.mainloop.num_stages + 2,
            corner=(batch, self._row, self._column),
            order=groups if isinstance(groups, RowGroups) else None,
        )
        self._tiles_done = self._scheduler.done
        context.output_tile = OutputTile(self._row, self._column, self._columns, self._tiles_done)
        # The count of pipeline iterations runs on across output tiles.
        self._iterations_done = self._tiles_done * self._k_tiles
        if groups:  # Its tiles differ in their number.
            self._counter = context.array("iterations", DType.i32, Memory.REGISTERS, 1)
            self._counted = Symbol("iterations_done", 0)
            self._iterations_done, self._k_tiles = self._counted.expr, groups.working_k_tiles
        context.headers.append("matmul.cuh")

    def _find_groups(self, batch: Int) -> RowGroups | DepthGroups | None:
        context, matmuls = self._context, self._matmuls
        for step in self._stage.nest.steps:
            if isinstance(step, GroupedTiles):
                return RowGroups(context, matmuls, step)
        return DepthGroups(context, matmuls, batch) if matmuls.groups else None

    def _right_tile(self) -> OperandTile:
        """The halves of a paired result are a dual GEMM. Interleaved pairs are one wider tile."""
        matmuls, rights = self._matmuls, self._matmuls.rights
        times = 2 if matmuls.pairing is Pairing.INTERLEAVED else 1
        if matmuls.pairing is Pairing.HALVES:
            stride = 1 if rights[0].transposed else rights[0].pitch
            rights += (replace(rights[0], offset=rights[0].offset + matmuls.columns * stride),)
        extent, corner = times * matmuls.columns, times * self._column
        return OperandTile(rights, times * self._columns, extent, corner, matmuls.k_tile, extent)

    def lowered(self) -> LoweredStage:
        prologue, reduce_splits = self._serial_split_k() if self._split_k > 1 else ([], [])
        scheduler = self._scheduler
        roles = [WarpRole(Axis(self._context.name("warp"), 1), 1, self._producer())]
        if self._pipeline.has_copies:
            roles.append(WarpRole(self._pipeline.copy_warps, 1, self._helper(self._pipeline.copy)))
        if self._pipeline.landed:
            trim = self._helper(self._pipeline.trim)
            roles.append(WarpRole(Axis(self._context.name("warp"), 1), 1, trim))
        roles.append(
            WarpRole(self._warps, _WARPS, scheduler.each_tile(self._consumer(reduce_splits)))
        )
        if self._groups:
            prologue += [*self._groups.prologue(), k.Declare(self._counter, zeroed=True)]
        if self._puller:
            roles.insert(0, WarpRole(Axis(self._context.name("warp"), 1), 1, self._puller.pull()))
        if self._puller or self._matmuls.sent_to:  # The order of the tiles depends on the rank.
            prologue.append(member_in(SENDERS if self._puller else RECEIVERS))
        start = [
            k.Primitive("mbarrier_wait", (self._epilogue_full, 0, self._tiles_done % 2)),
            *scheduler.receive(),
        ]
        if self._matmuls.sent_to and scheduler.is_persistent:
            pacer = self._context.array("pacer", DType.i32, Memory.REGISTERS, 2)
            self._context.pacer = pacer
            prologue += [k.Declare(pacer), k.Primitive("pacer_init", (pacer,))]
            start.append(k.Primitive("pacer_start", (pacer, scheduler.has_next())))
        return LoweredStage(
            start,
            self._buffers,
            prologue=[k.LetIndex(self._pipeline.lane, k.CudaExpr("lane()", ())), *prologue],
            roles=roles,
            predicate=self._is_last_split,
            closing=[k.Primitive("mbarrier_arrive", (self._epilogue_empty, 0))],
            tile_scheduler=scheduler,
        )

    @property
    def _is_last_split(self) -> Mask:
        return (self._k_split.index - (self._split_k - 1),) * (self._split_k > 1)

    def _iteration(self, k_tile: Int) -> Int:
        return self._iterations_done + k_tile

    def _k_tile(self, number: Int) -> KTile:
        if self._groups:
            return self._groups.k_tile(number)
        first = (self._k_split.index * self._k_tiles + number) * self._matmuls.k_tile
        return KTile(first, 0, self._matmuls.depth)

    def _counting(self, tile: Sequence[k.Statement], *, is_uniform: bool) -> Sequence[k.Statement]:
        """Starts a grouped matmul's tile, and counts its iterations.

        wgmma's descriptors stay in uniform registers if the compiler knows that all lanes agree.
        """
        if not self._groups:
            return tile
        count = k.CudaExpr(
            "warp_uniform({0})" if is_uniform else "{0}", (k.Read(self._counter, 0),)
        )
        after = k.Write(self._counter, 0, k.Position(self._iteration(self._groups.k_tiles), None))
        return [*self._groups.enter(), k.LetIndex(self._counted, count), *tile, after]

    @property
    def _loaded_k_tiles(self) -> Int:
        return self._groups.k_tiles if self._groups else self._k_tiles

    def _pulled_rows(self) -> list[k.Statement]:
        return self._puller.wait(self._section) if self._puller else []

    def _producer(self) -> Sequence[k.Statement]:
        scheduler, pipeline, count = self._scheduler, self._pipeline, self._loaded_k_tiles
        loads = [*self._pulled_rows(), pipeline.produce(self._iteration(0), count, self._k_tile)]
        tile = [*scheduler.claim(), *loads, *scheduler.publish(), *scheduler.receive()]
        tail = pipeline.producer_tail(self._iteration(count))
        return pipeline.in_producer(
            scheduler.each_tile(self._counting(tile, is_uniform=False), tail)
        )

    def _helper(self, loop: Callable[..., list[k.Statement]]) -> Sequence[k.Statement]:
        """Returns the code of warps that help the producer, by this loop over K."""
        steps = loop(self._iteration(0), self._loaded_k_tiles, self._k_tile)
        tile = [*self._pulled_rows(), *steps, *self._scheduler.receive()]
        return self._scheduler.each_tile(self._counting(tile, is_uniform=True))

    def _consumer(self, reduce_splits: Sequence[k.Statement]) -> Sequence[k.Statement]:
        group = self._warps.index // _WARPS
        tile = self._working(group, reduce_splits)
        if not self._groups:
            return tile
        work = Symbol("work", -math.inf)
        amount = k.Position(self._groups.work_from(self._row + group * _ROWS), None)
        decide = k.LetIndex(work, k.CudaExpr("warp_uniform({0})", (amount,)))
        choice = k.If((work.expr - 1,), tile, self._idle(group, self._groups.k_tiles))
        return self._counting([decide, choice], is_uniform=True)

    def _idle(self, group: Int, k_tiles: Int) -> list[k.Statement]:
        """Keeps in step with the other warps, and stores zeros."""
        k_tile, pipeline = Axis(self._context.name("k"), k_tiles), self._pipeline
        iteration, pitch = self._iteration(k_tile.index), self._stage.padded(self._width)
        step = [
            pipeline.barriers.consumer_wait(iteration),
            k.Primitive("warp_barrier"),
            *pipeline.consumer_release(iteration),
        ]
        return [
            k.For(k_tile, False, step),
            *self._scheduler.receive(),
            self._acquire_output(),
            *(
                k.Primitive(f"clear_rows<{pitch}>", (x.array, group * _ROWS * pitch))
                for x in self._buffers
            ),
            k.Primitive("mbarrier_arrive", (self._epilogue_full, 0)),
        ]

    def _acquire_output(self) -> k.Statement:
        return k.Primitive("mbarrier_wait", (self._epilogue_empty, 0, (self._tiles_done + 1) % 2))

    def _working(self, group: Int, reduce_splits: Sequence[k.Statement]) -> list[k.Statement]:
        context, acc = self._context, self._acc
        loads, scaling = self._scaling(group)
        finish, pitch = [*scaling, self._acquire_output()], self._stage.padded(self._width)
        is_narrow = self._matmuls.results[0].dtype.itemsize == 2
        store = "stmatrix_accumulators" if self._uses_wgmma and is_narrow else "store_accumulators"
        for n, (buffer, bias) in enumerate(zip(self._buffers, self._matmuls.biases)):
            columns = f"{n * self._width}, {self._width}"
            if bias:
                array, size = context.inputs[bias.base], 2 * ceildiv(self._columns, 2 * WARP)
                registers = context.array("bias", bias.base.dtype, Memory.REGISTERS, size)
                span = bias.layout.offset + self._column, self._matmuls.columns - self._column
                loads += [
                    k.Declare(registers),
                    k.Primitive("load_columns", (registers, array, *span)),
                ]
                finish.append(k.Primitive(f"add_bias<{columns}>", (acc, registers)))
            place = buffer.array, group * _ROWS * pitch
            finish.append(k.Primitive(f"{store}<{columns}, {pitch}>", (acc, *place)))
        finish.append(k.Primitive("mbarrier_arrive", (self._epilogue_full, 0)))
        return [
            k.Declare(acc, zeroed=self._matmuls.promotes or not self._uses_wgmma),
            *loads,
            *self._mainloop(group),
            *reduce_splits,
            *k.when(self._is_last_split, *finish),
        ]

    def _scaling(self, group: Int) -> tuple[list[k.Statement], list[k.Statement]]:
        """Returns the loads of a float8 matmul's scales, and the statements that apply them."""
        context, matmuls = self._context, self._matmuls
        loads: list[k.Statement] = []
        scaling: list[k.Statement] = []
        width, is_halved = self._right.tile, matmuls.pairing is Pairing.HALVES
        for n, pair in enumerate(matmuls.scales * (1 + is_halved)):
            left, right = (context.inputs[x.base] for x in pair)
            rows = context.array("row_scales", DType.f32, Memory.REGISTERS, 2)
            loads.append(k.Declare(rows))
            scale = f"scale_accumulators<{n * width}, {width}>"
            if not pair[0].layout.strides:
                loads.append(k.Primitive("load_scales", (rows, left, right)))
                scaling.append(k.Primitive(scale, (self._acc, rows)))
                continue
            size, row = 2 * ceildiv(width, 2 * WARP), self._row + group * _ROWS
            columns = context.array("column_scales", DType.f32, Memory.REGISTERS, size)
            first_row, first_column = (
                x.layout.address((self._batch, at)[-len(x.layout.strides) :])
                for x, at in zip(pair, (row, self._right.corner + is_halved * n * matmuls.columns))
            )
            span = first_column, self._right.extent - self._right.corner
            loads += [
                k.Declare(columns),
                k.Primitive("load_rows", (rows, left, first_row, matmuls.rows - row)),
                k.Primitive("load_columns", (columns, right, *span)),
            ]
            scaling.append(k.Primitive(scale, (self._acc, rows, columns)))
        return loads, scaling

    def _mainloop(self, group: Int) -> Sequence[k.Statement]:
        k_tile = Axis(self._context.name("k"), self._k_tiles)
        pipeline, acc = self._pipeline, self._acc
        iteration, matmuls = self._iteration(k_tile.index), self._matmuls
        a_smem, a_offset, b_smem, b_offset = pipeline.addresses(iteration)
        operands = acc, a_smem, a_offset + group * _ROWS * matmuls.k_tile, b_smem, b_offset
        transposes = ", ".join(str(x.transposed).lower() for x in (matmuls.left, matmuls.rights[0]))
        if not self._uses_wgmma:
            mma = k.Primitive(f"mma_tile<{transposes}>", operands)
            body = [
                pipeline.barriers.consumer_wait(iteration),
                mma,
                *pipeline.consumer_release(iteration),
            ]
            return [k.For(k_tile, False, body), *self._scheduler.receive()]
        if matmuls.promotes:  # While a warpgroup adds, the other one has the tensor cores.
            part = self._context.array("part", DType.f32, Memory.REGISTERS, acc.size)
            body = [
                *pipeline.consumer_wait(iteration),
                k.Primitive(f"wgmma_tile<{transposes}>", (part, *operands[1:], 0)),
                k.Primitive("wgmma_wait<0>", (part,)),
                *pipeline.consumer_release(iteration),
                k.Primitive("promote", (acc, part)),
            ]
            return [k.Declare(part), k.For(k_tile, False, body), *self._scheduler.receive()]
        # One K tile's wgmmas run while the next one's are issued, so the release lags by one.
        body = [
            *pipeline.consumer_wait(iteration),
            k.Primitive(f"wgmma_tile<{transposes}>", (*operands, k_tile.index)),
            k.Primitive("wgmma_wait<1>", (acc,)),
            *k.when((k_tile.index - 1,), *pipeline.consumer_release(iteration - 1)),
        ]
        last = [
            *self._scheduler.receive(),  # while the tensor cores are still busy
            k.Primitive("wgmma_wait<0>", (acc,)),
            *pipeline.consumer_release(self._iteration(self._k_tiles - 1)),
        ]
        return [k.For(k_tile, False, body), *last]

    def _serial_split_k(self) -> tuple[list[k.Statement], list[k.Statement]]:
        """Returns the prologue in which a block claims a K split, and the reduction across splits.

        Each split adds the previous one's accumulators to its own, and only the last runs the
        epilogue. Blocks claim splits in the order in which they start, so that none waits for a
        block that is not yet running.
        """
        context, warps, tiles = self._context, self._warps, self._context.parallel[Binding.GRID_X]
        assert not self._scheduler.is_persistent, "split-K blocks have one tile each"
        context.parallel[Binding.GRID_Y] = Axis(Binding.GRID_Y.value, self._split_k)
        context.split_k_bindings.add(Binding.GRID_Y)
        warp_count = tiles.extent * warps.extent
        size = warp_count * WARP * self._acc.size
        partials = context.scratch_array("partials", DType.f32, size, zeroed=False)
        semaphores = context.scratch_array(
            "semaphores", DType.i32, warp_count + tiles.extent, zeroed=True
        )
        claimed = context.array("claimed_split", DType.i32, Memory.SHARED, 1)
        claim = k.Primitive("claim_k_split", (claimed, semaphores, warp_count + tiles.index))
        own = partials, semaphores, tiles.index * warps.extent + warps.index, self._k_split.index
        return (
            [claim, k.Barrier(), k.LetIndex(self._k_split, k.Read(claimed, 0))],
            [k.Primitive(f"serial_split_k_reduce<{self._split_k}>", (self._acc, *own))],
        )
