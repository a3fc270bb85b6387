"""The backward kernels' consumers, which recompute the weights from the log-sum-exp.

For a tile of queries, each step computes

    S = Q K.T       P = exp(S - shift)
    dP = dO V.T     dS = P * (dP - correction)      dQ += dS K

For a tile of keys, it computes the transposes of those, and then dK += dS.T Q and dV += P.T dO. Its
blocks come from each query head of the group in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.lowering.attention.consumer import Consumer
from distfuse.codegen.lowering.attention.scores import MASKED, ScoreLoop
from distfuse.codegen.schedule import Axis
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.ops.attention.formulas import Formula, Variable
from distfuse.ir.ops.attention.op import AttentionBackward

_SHIFTS, _CORRECTIONS = range(2)
_DV = 2  # among the pass's results


class _Step(NamedTuple):
    number: Int
    block: Int
    head: Int  # the query head of the block or of the tile
    iteration: Int  # of the pipelines
    is_last: Mask  # of the tile


class Backward(Consumer):
    def statements(self) -> list[k.Statement]:
        tiles, results = self.tiles, self.tiles.op.part.results
        size = self.config.columns // 2
        self._scores, self._gradients = (self.registers(x, size) for x in ("scores", "gradients"))
        self._has_gradients = results != (_DV,)
        # dQ and dK sum the first pipeline's blocks, and dV the second's.
        self._summed = [self.second if n == _DV else self.first for n in results]
        accs = [self.accumulators("acc", x.tiles[0]) for x in self._summed]
        statements = [*(k.Declare(x, zeroed=True) for x in accs), *self._load_statistics()]

        member = Axis(self.context.name("member"), tiles.members)
        number = Axis(self.context.name("step"), tiles.steps)
        find_block, block = tiles.block_at(number.index)
        done, head = member.index * tiles.steps + number.index, tiles.query_head + member.index
        is_last = (done + 1 - tiles.members * tiles.steps,)
        step = _Step(number.index, block, head, self.start + done, is_last)
        body = [find_block, *self._dots(step), *self._weights(step), *self._sums(step, accs)]
        statements.append(k.For(member, False, [k.For(number, False, body)]))
        statements += self.release(self.resident, self.tile, when=(-tiles.steps,))
        for acc, n, result in zip(accs, results, tiles.results):
            factor = k.Literal(1 if n == _DV else self.op.scale, DType.f32)
            statements += self.store(result, acc, [factor] * 2)
        return statements

    def _load_statistics(self) -> list[k.Statement]:
        """Loads the shifts and corrections of the thread's rows, if those are queries."""
        tiles, statements = self.tiles, list[k.Statement]()
        self._statistics = [self.registers(stem, 2) for stem in ("shifts", "corrections")]
        if tiles.is_transposed:
            return []
        for registers, value in zip(self._statistics, tiles.operands.statistics):
            statements.append(k.Declare(registers))
            for half in range(2):
                element = tiles.element(value, (tiles.batch, *self.rows.clamped(half)))
                statements.append(k.Write(registers, half, k.Read(*element)))
        return statements

    def _dots(self, step: _Step) -> list[k.Statement]:
        """Issues S and dP. dV alone needs no dP."""
        own, iteration = self.resident.tiles, step.iteration
        matmuls = [self.dots(self._scores, own[0], self.first.tiles[0], iteration)]
        if self._has_gradients:
            matmuls += (k.Declare(self._gradients), self.second.consumer_wait(iteration))
            matmuls.append(self.dots(self._gradients, own[1], self.second.tiles[0], iteration))
        arrival = self.first.consumer_wait(iteration)
        return [k.Declare(self._scores), arrival, *self.in_turn(iteration, *matmuls)]

    def _await_dots(self, step: _Step) -> list[k.Statement]:
        """Waits for dP, and releases what only the dots read."""
        statements = [self.wait(self._gradients)] if self._has_gradients else []
        statements += self.release(self.resident, self.tile, when=step.is_last)
        if self.second not in self._summed:
            statements += self.release(self.second, step.iteration)
        return statements

    def _sums(self, step: _Step, accs: Sequence[k.Array]) -> list[k.Statement]:
        statements = [] if self._has_gradients else [self.second.consumer_wait(step.iteration)]
        matmuls = []
        for acc, pipeline in zip(accs, self._summed):
            weights = self.weights("weights")
            exact = self._gradients if pipeline is self.first else self._scores
            statements += (k.Declare(weights), self.rounded(weights, exact))
            matmuls.append(self.sums(acc, weights, pipeline.tiles[0], step.iteration))
        statements += (*matmuls, *map(self.wait, accs))
        for pipeline in dict.fromkeys([self.first, *self._summed]):
            statements += self.release(pipeline, step.iteration)
        return statements

    def _weights(self, step: _Step) -> list[k.Statement]:
        """Turns S into P, after dropout, and dP into dS."""
        op, scores, gradients = self.op, self._scores, self._gradients
        assert isinstance(op, AttentionBackward)
        statements = [self.wait(scores, pending=int(self._has_gradients))]
        mask = self.mask(scores, step.number, step.block, step.head)
        loop = self.loop(step.block, step.head)
        if self._has_gradients and (op.score_gradient or op.dropout or self.tiles.op.capture_terms):
            self._differentiate(loop, step)
            return [*statements, *mask, *self._await_dots(step), *loop.body.statements()]

        weight = self._weight(loop, loop.read(scores), step)
        if op.dropout:
            weight = loop.let("{0} * {1}", weight, loop.dropout_factor())
        loop.write(scores, weight)
        statements += (*self.modify(scores, step.block, step.head), *mask, *loop.body.statements())
        if not self._has_gradients:
            return [*statements, *self._await_dots(step)]
        # P has been computed while the tensor cores computed dP.
        statements += (*self.finish(scores, self.first, step.iteration), *self._await_dots(step))
        loop = self.loop(step.block, step.head)
        terms = loop.read(scores), loop.read(gradients), self._statistic(loop, _CORRECTIONS, step)
        loop.write(gradients, loop.let("{0} * ({1} - {2})", *terms))
        return [*statements, *loop.body.statements()]

    def _differentiate(self, loop: ScoreLoop, step: _Step) -> None:
        """Computes P and dS in one pass, so that a formula and its derivative share their terms."""
        op, dot = self.op, loop.read(self._scores)
        assert isinstance(op, AttentionBackward)
        score, given = dot, {Variable.SCORE: dot}
        if op.score:
            score = loop.let("{0} == {1} ? {1} : {2}", dot, MASKED, loop.evaluate(op.score, given))
        weight = self._weight(loop, score, step)
        correction = self._statistic(loop, _CORRECTIONS, step)
        kept = loop.dropout_factor() if op.dropout else k.Literal(1, DType.f32)
        terms = weight, loop.read(self._gradients), kept, correction
        gradient = given[Variable.GRADIENT] = loop.let("{0} * ({1} * {2} - {3})", *terms)

        def where_weighted(formula: Formula) -> k.ScalarExpr:
            return loop.let("{0} == 0 ? 0 : cast<f32>({1})", weight, loop.evaluate(formula, given))

        for result, term in zip(self.tiles.results[1:], self.tiles.op.capture_terms):
            loop.store(result, where_weighted(term))
        if op.score_gradient:
            gradient = where_weighted(op.score_gradient)
        loop.write(self._gradients, gradient)
        loop.write(self._scores, loop.let("{0} * {1}", weight, kept))

    def _weight(self, loop: ScoreLoop, score: k.ScalarExpr, step: _Step) -> k.ScalarExpr:
        shift = self._statistic(loop, _SHIFTS, step)
        if self.op.score:
            return loop.let("fast_exp({0} - {1})", score, shift)
        scale = k.Literal(self.op.scale, DType.f32)
        return loop.let("exp2_approx(::fmaf({0}, {1} * LOG2_E, -{2}))", score, scale, shift)

    def _statistic(self, loop: ScoreLoop, which: int, step: _Step) -> k.ScalarExpr:
        """Reads a query's shift or correction. Those of a block come with its queries."""
        if not self.tiles.is_transposed:
            return k.Read(self._statistics[which], loop.half)
        tile = self.first.tiles[1 + which]
        return loop.body.load(tile.array, tile.offset(step.iteration) + loop.column, ()).scalar
