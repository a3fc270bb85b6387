"""The statements that the consumers of every attention kernel are made of.

A warpgroup issues two kinds of matmul. *Dots* multiply its rows of a tile with a block's, which
gives scores. *Sums* add up a block's rows by weights that it holds in registers.

With ping-pong, the warpgroups take turns to issue their matmuls, so that one computes its weights
while another's matmuls run. Each has an mbarrier, on which the one before it arrives.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import WARP, WARPGROUP
from distfuse.codegen.lowering.attention.pipelines import WARPGROUP_ROWS, Pipeline, SmemTile
from distfuse.codegen.lowering.attention.scores import MASKED, ScoreLoop, ThreadRows, mask_band
from distfuse.codegen.lowering.attention.tiles import Tiles
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.matmul_operands import PANEL
from distfuse.codegen.schedule import Axis, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, minimum
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops.attention.formulas import Variable

_WARPS = WARPGROUP // WARP


class Consumer:
    """`tile` counts the tiles that the thread block has finished, and `start` their steps."""

    def __init__(
        self, context: Context, tiles: Tiles, pipelines: Sequence[Pipeline], tile: Int, start: Int
    ) -> None:
        self.context, self.tiles, self.tile, self.start = context, tiles, tile, start
        self.resident, self.first, self.second = pipelines
        self.op, self.config = tiles.op.of, tiles.config
        self._groups = self.config.rows // WARPGROUP_ROWS
        self.warp = Axis(context.name("warp"), self._groups * _WARPS)
        self.lane = Axis(context.name("lane"), WARP)
        self.rows, self._group = ThreadRows(tiles, self.warp, self.lane), self.warp.index // _WARPS
        takes_turns = self.config.ping_pong and self._groups > 1
        self._turns = context.mbarrier_array("turns", self._groups, _WARPS) if takes_turns else None

    def statements(self) -> list[k.Statement]:
        """Returns the work for one tile, which has arrived and must be released."""
        raise NotImplementedError

    def registers(self, stem: str, size: int, dtype: DType = DType.f32) -> k.Array:
        return self.context.array(stem, dtype, Memory.REGISTERS, size)

    def accumulators(self, stem: str, like: SmemTile) -> k.Array:
        return self.registers(stem, like.panels * PANEL // 2)

    def weights(self, stem: str) -> k.Array:
        """Allocates a block's weights, which are pairs of 16-bit numbers."""
        return self.registers(stem, self.config.columns // 4, DType.i32)

    def dots(self, into: k.Array, tile: SmemTile, block: SmemTile, iteration: Int) -> k.Statement:
        own = tile.offset(self.tile) + self._group * WARPGROUP_ROWS * PANEL
        operands = into, tile.array, own, block.array, block.offset(iteration)
        return k.Primitive(f"wgmma_dots<{tile.width}, {self.config.rows}>", operands)

    def sums(self, into: k.Array, weights: k.Array, block: SmemTile, iteration: Int) -> k.Statement:
        return k.Primitive("wgmma_sums", (into, weights, block.array, block.offset(iteration)))

    def wait(self, finished: k.Array, pending: int = 0) -> k.Statement:
        return k.Primitive(f"wait_for<{pending}>", (finished,))

    def finish(self, scores: k.Array, held: Pipeline, iteration: Int) -> list[k.Statement]:
        """Makes sure that the scores are computed before the next `wait`, and so beside its matmul.

        ptxas moves a wait to the start of its basic block. A loop ends the block, and the cheapest
        one waits again for a stage that has arrived, and that the warp still holds.
        """
        return [k.Primitive("pin", (scores,)), held.consumer_wait(iteration)]

    def rounded(self, weights: k.Array, exact: k.Array) -> k.Statement:
        dtype = self.tiles.operands.inputs[0].dtype
        return k.Primitive(f"round_weights<{dtype}>", (weights, exact))

    def release(self, pipeline: Pipeline, iteration: Int, when: Mask = ()) -> Sequence[k.Statement]:
        return k.when((-self.lane.index, *when), pipeline.consumer_arrive(iteration))

    def in_turn(self, iteration: Int, *matmuls: k.Statement) -> Sequence[k.Statement]:
        """The first warpgroup waits for the last one's turn in the iteration before."""
        if self._turns is None:
            return matmuls
        parity = (iteration + 1 + minimum(self._group, 1)) % 2
        wait = k.Primitive("mbarrier_wait", (self._turns, self._group, parity))
        pass_on = k.Primitive("mbarrier_arrive", (self._turns, (self._group + 1) % self._groups))
        return [wait, *matmuls, *k.when((-self.lane.index,), pass_on)]

    def loop(self, block: Int, head: Int = 0) -> ScoreLoop:
        return ScoreLoop(self.context, self.tiles, self.rows, block, head)

    def modify(self, scores: k.Array, block: Int, head: Int = 0) -> Sequence[k.Statement]:
        """Applies the score's formula, which includes the scale, if there is one."""
        if not self.op.score:
            return []
        loop = self.loop(block, head)
        loop.write(scores, loop.evaluate(self.op.score, {Variable.SCORE: loop.read(scores)}))
        return loop.body.statements()

    def mask(self, scores: k.Array, step: Int, block: Int, head: Int = 0) -> Sequence[k.Statement]:
        """Sets the scores that the mask excludes to -inf, unless the block is full."""
        statements = [*mask_band(self.tiles, self.rows, scores, block)]
        if residual := self.tiles.op.residual:
            loop = self.loop(block, head)
            choice = loop.evaluate(residual), loop.read(scores), MASKED
            loop.write(scores, loop.let("{0} ? {1} : {2}", *choice))
            statements += loop.body.statements()
        return [k.If(self.tiles.is_full(step, block), [], statements)] if statements else []

    def store(
        self, result: Value, acc: k.Array, factors: Sequence[k.ScalarExpr]
    ) -> list[k.Statement]:
        """Stores each of the thread's two rows, times its factor."""
        statements: list[k.Statement] = []
        for half, factor in enumerate(factors):
            array, address, exists = self.row_of(result, half, 0)
            wanted = k.Select(exists, *(k.Literal(x, DType.b8) for x in (True, False)))
            operands = acc, half, factor, wanted if exists else wanted.then, array, address
            statements.append(k.Primitive(f"store_row<{specialise(result.shape[-1])}>", operands))
        return statements

    def row_of(self, result: Value, half: int, *rest: Int) -> tuple[k.Array, Int, Mask]:
        """Returns where a row of a result lies, and the predicate that it exists."""
        head, row, exists = self.rows.at(half)
        index = *[self.tiles.split] * (self.config.splits > 1), self.tiles.batch, head, row, *rest
        return *self.tiles.element(result, index), exists
