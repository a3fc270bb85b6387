"""The forward kernel's consumers: an online softmax over the blocks of keys.

The loop is software-pipelined as in FlashAttention-3. A step issues its own dots together with the
sums of the step before, and computes its weights while those sums run:

    step 0      S = Q K0        softmax
    step n      S = Q Kn, and O += P V(n-1)     softmax     wait for O, rescale it, P = S
    the end     O += P V(last)      normalise and store
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.lowering.attention.consumer import Consumer
from distfuse.codegen.lowering.attention.scores import MASKED
from distfuse.codegen.schedule import Axis
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int


class Forward(Consumer):
    def statements(self) -> list[k.Statement]:
        tiles, (values,) = self.tiles, self.second.tiles
        acc, weights = self.accumulators("acc", values), self.weights("weights")
        maxima, totals, factors = state = [
            self.registers(stem, 2) for stem in ("maxima", "totals", "factors")
        ]
        scale = k.Literal(1 if self.op.score else self.op.scale, DType.f32)

        def add_values(iteration: Int) -> list[k.Statement]:
            return [
                self.second.consumer_wait(iteration),
                self.sums(acc, weights, values, iteration),
            ]

        def await_values(iteration: Int) -> list[k.Statement]:
            return [self.wait(acc), *self.release(self.second, iteration)]

        later = Axis(self.context.name("step"), tiles.steps - 1)
        previous, last = self.start + later.index, self.start + tiles.steps - 1
        overlapped = add_values(previous), await_values(previous)
        rescale = k.Primitive("scale_rows", (acc, factors))
        mainloop = [
            *self._step(0, weights, (*state, scale)),
            k.For(
                later,
                False,
                [*self._step(later.index + 1, weights, (*state, scale), *overlapped), rescale],
            ),
            *add_values(last),
            *await_values(last),
        ]
        output, log_sum_exp = tiles.results
        statements: list[k.Statement] = [
            *(k.Declare(x, zeroed=x in (acc, totals)) for x in (acc, weights, *state)),
            *(k.Write(maxima, half, MASKED) for half in range(2)),
            k.If((tiles.steps - 1,), mainloop, self.release(self.resident, self.tile)),
            k.Primitive("finish_softmax", (*state, scale)),
            *self.store(output, acc, [k.Read(factors, half) for half in range(2)]),
        ]
        for half in range(2):
            array, address, exists = self.row_of(log_sum_exp, half)
            write = k.Write(array, address, k.Read(totals, half))
            statements += k.when((*exists, -self.rows.in_quad), write)
        return statements

    def _step(
        self,
        step: Int,
        weights: k.Array,
        state: Sequence[k.Array | k.ScalarExpr],
        add_values: Sequence[k.Statement] = (),
        await_values: Sequence[k.Statement] = (),
    ) -> list[k.Statement]:
        """Computes a block's weights. `state` is what `online_softmax` takes after the scores."""
        iteration, (find_block, block) = self.start + step, self.tiles.block_at(step)
        scores = self.registers("scores", self.config.columns // 2)
        dots = self.dots(scores, self.resident.tiles[0], self.first.tiles[0], iteration)
        is_biased = str(bool(self.op.score)).lower()
        return [
            find_block,
            k.Declare(scores),
            self.first.consumer_wait(iteration),
            *self.in_turn(iteration, dots, *add_values),
            self.wait(scores, pending=int(bool(add_values))),
            *self.release(self.first, iteration),
            *self.release(self.resident, self.tile, when=(step + 1 - self.tiles.steps,)),
            *self.modify(scores, block),
            *self.mask(scores, step, block),
            k.Primitive(f"online_softmax<{is_biased}>", (scores, *state)),
            *self._drop(scores, block),
            *(self.finish(scores, self.second, iteration - 1) if await_values else ()),
            *await_values,
            self.rounded(weights, scores),
        ]

    def _drop(self, scores: k.Array, block: Int) -> Sequence[k.Statement]:
        if not self.op.dropout:
            return []
        loop = self.loop(block)
        loop.write(scores, loop.let("{0} * {1}", loop.read(scores), loop.dropout_factor()))
        return loop.body.statements()
