"""Lowering rules for the attention operators that fx/attention/ puts in a graph.

The bias that an operator adds to the scores is split into a mask and what is left. Both become
formulas (formulas.py), so the nodes that would compute the dense bias are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from distfuse.ir import compose
from distfuse.ir.builder import mismatch
from distfuse.ir.graph import Value
from distfuse.ir.guards import roughly_at_most, specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import (
    Axis,
    Formula,
    Read,
    Variable,
    apply,
    variable,
)
from distfuse.ir.ops.attention.kernels import TOKEN_MAJOR, Hints, Kernel
from distfuse.ir.ops.attention.library import FINITE_FILL
from distfuse.ir.ops.attention.masks import CAUSAL, Band, all_of, conditions_of
from distfuse.ir.ops.attention.op import Attention, AttentionBackward
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.reduce import MAX, SUM
from distfuse.ir.ops.views import Reshape
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.attention.operators import Arguments
from distfuse.pytorch.fx.fx_meta import aten, example, order_of, views_under
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.lower.biases import meets_every_row, split_bias, within_mask, without_fills
from distfuse.pytorch.lower.formulas import FormulaFinder, Scores, cast
from distfuse.pytorch.lower.lowering import Lowering, lowers

_HUGE = FINITE_FILL / 2  # A larger bias is so far above any fill that the fill's weight is 0.
_MAX_UNSKIPPED = 512  # So few keys make too few blocks to pay for a list of them.


@lowers(operators.SCORES)
def scores(b: Lowering, q: Value, k: Value) -> Value:
    return b.add(Scores(b.shape, b.dtype))


@lowers(operators.FORWARD)
def forward(b: Lowering, *args: Any) -> Sequence[Value]:
    call = _Call(b, given := Arguments(*args))
    output, log_sum_exp = b.add_all(call.forward, *call.operands)
    if call.has_nan_rows:
        is_empty = compose.apply(b, fn.EQ, log_sum_exp, -math.inf)
        is_empty = compose.restore_axes(b, is_empty, (3,), output.shape)
        nans = compose.full(b, output.shape, math.nan, output.dtype)
        output = b.add(Where(), is_empty, nans, output)
    if not given.sinks:
        return output, log_sum_exp
    sinks = _by_row(b, given.sinks, log_sum_exp)
    top = b.add(fn.MAXIMUM, log_sum_exp, sinks)
    parts = (_exp_of_difference(b, x, top) for x in (log_sum_exp, sinks))
    total = b.add(fn.ADD, top, b.add(fn.LOG, b.add(fn.ADD, *parts)))
    share = compose.restore_axes(b, _exp_of_difference(b, log_sum_exp, total), (3,), output.shape)
    return b.add(fn.MUL, compose.cast(b, output, total.dtype), share), total


@lowers(operators.BACKWARD)
def backward(b: Lowering, *args: Any) -> Sequence[Value]:
    call = _Call(b, given := Arguments(*args[: operators.COUNT]))
    output, grad, log_sum_exp = saved = args[operators.COUNT :]
    grad_q, grad_k, grad_v, *others = b.add_all(call.backward(), *call.operands, *saved)
    results = [grad_q, *(compose.sum_of_repeats(b, x, given.k.shape[1]) for x in (grad_k, grad_v))]
    results += (b.add(Reshape(given.learned.shape), x) for x in others)
    if given.sinks:
        products = b.add(fn.MUL, *(compose.cast(b, x, log_sum_exp.dtype) for x in (output, grad)))
        weight = _exp_of_difference(b, _by_row(b, given.sinks, log_sum_exp), log_sum_exp)
        of_sinks = b.add(fn.NEG, b.add(fn.MUL, weight, compose.reduce(b, SUM, products, (3,))))
        results.append(b.add(Reshape(given.sinks.shape), of_sinks))
    return results


def _by_row(b: Lowering, sinks: Value, log_sum_exp: Value) -> Value:
    return compose.cast(b, b.add(Reshape(log_sum_exp.shape), sinks), log_sum_exp.dtype)


def _exp_of_difference(b: Lowering, x: Value, y: Value) -> Value:
    return b.add(fn.EXP, b.add(fn.SUB, x, y))


class _Call:
    """The forward op and its operands, from which the backward op follows."""

    def __init__(self, b: Lowering, given: Arguments) -> None:
        self._b, self._given, self._dtype = b, given, given.q.dtype.arithmetic
        shapes = [x.shape for x in given[:3]]
        for pair in ((shapes[0][0], shapes[1][0]), *zip(shapes[1][:3], shapes[2])):
            b.require_equal(*pair, mismatch(shapes))
        self._shape = shape = (*given.q.shape[:3], given.k.shape[2])
        self._finder = finder = b.formula_finders.setdefault(shape, FormulaFinder(shape))
        mask, score = self._formulas()
        # The op differentiates by an element of a capture, but a learned bias is a whole formula.
        # So its gradient is taken as that of zeros of its shape, which are never read.
        learned = None
        if given.learned and b.node.target is operators.BACKWARD:
            learned = finder.whole(compose.full(b, given.learned.shape, 0, self._dtype))

        # The op takes only the captures that it needs.
        reads = (x.op for formula in (mask, score, learned) if formula for x in formula.steps())
        used = [*dict.fromkeys(x.capture for x in reads if isinstance(x, Read))]
        mask, score, self._learned = (
            x and x.map(lambda op: Read(used.index(op.capture)) if isinstance(op, Read) else op)
            for x in (mask, score, learned)
        )
        captures = [finder.captures[n] for n in used]
        examples = [*map(example, b.node.args[:3])]  # type: ignore[arg-type]
        scale = 1 / math.sqrt(specialise(given.q.shape[3])) if given.scale is None else given.scale
        self.forward = Attention(
            scale if scale > 0 else 1,
            mask,
            score,
            (*(x.axes for x in captures), *[(Axis.BATCH, Axis.HEAD)] * bool(given.seeds)),
            given.dropout,
            hints=Hints(self._kernels(is_all_mask=not score), tuple(map(_order, b.node.args[:3]))),
        )
        q, k, v = given[:3]
        if (count := fallback_rules.key_repeats(b.node, *examples[:2])) > 1:
            k, v = (compose.repeat_heads(b, x, x.shape[1] * count) for x in (k, v))
        positions = (b.add(Iota(n)) for n in shape[2:])
        self.operands = [q, k, v, *positions, *(x.build(b, shape) for x in captures)]
        self.operands += [given.seeds] if given.seeds else []

    def backward(self) -> AttentionBackward:
        op = self.forward.backward(self._dtype)
        assert op, "fx/attention/ admits only what has a derivative"
        if not self._learned:
            return op
        of_learned = self._learned, variable(Variable.GRADIENT, self._dtype)
        return replace(op, capture_gradients=(of_learned,))

    def _formulas(self) -> tuple[Formula | None, Formula | None]:
        """Returns the mask and the modified score."""
        b, given, finder, dtype = self._b, self._given, self._finder, self._dtype
        causal = Band(high=self._shape[3] - self._shape[2]) if given.lower_right else CAUSAL
        mask, added = causal.formula() if given.causal else None, None
        if terms := [compose.cast(b, x, dtype) for x in (given.bias, given.learned) if x]:
            bias = compose.apply(b, fn.ADD, *terms) if terms[1:] else terms[0]
            formula = finder.formula(compose.broadcast_to(b, bias, self._shape))
            mask, added = split_bias(finder, formula, has_sinks=bool(given.sinks))
        self.has_nan_rows = (given.plain_softmax and not given.sinks) and bool(
            added or (mask and not meets_every_row(finder, conditions_of(mask)))
        )
        score = unchanged = variable(Variable.SCORE, dtype)
        if given.scores:
            scores = compose.broadcast_to(b, given.scores, self._shape)
            score = within_mask(cast(finder.of_scores(scores), dtype), mask)
        if given.scale is not None and given.scale <= 0:  # Kernels scale after they mask.
            score = score.substitute({unchanged: apply(fn.MUL, unchanged, given.scale)})
        if not added:
            return mask, None if score is unchanged else score
        added = finder.narrowed(b, added)
        score = apply(fn.ADD, score, added)
        if not given.exact_rows or given.sinks:
            return mask, score
        return self._with_huge_rows(finder.dense(b, formula), added, mask, score)

    def _with_huge_rows(
        self, bias: Value, added: Formula, mask: Formula | None, score: Formula
    ) -> tuple[Formula | None, Formula]:
        """Takes the largest bias off each row in which that is huge, such as `finfo.min`.

        The log-sum-exp would otherwise round away the number of keys, and the backward pass would
        get the weights wrong. In all other rows a huge bias is a mask, which can skip blocks.
        """
        b, finder = self._b, self._finder
        top = compose.restore_axes(b, compose.reduce(b, MAX, bias, (3,)), (3,))
        tests = (compose.apply(b, op, top, x) for op, x in ((fn.LT, _HUGE), (fn.GT, -math.inf)))
        is_huge = b.add(fn.BITWISE_AND, *tests)
        unfilled = all_of(without_fills(added, FINITE_FILL)[0])
        if unfilled and not roughly_at_most(self._shape[3], _MAX_UNSKIPPED):
            in_any_head = compose.restore_axes(b, compose.reduce(b, MAX, is_huge, (1,)), (1,))
            kept = apply(fn.BITWISE_OR, unfilled, finder.whole(in_any_head))
            mask = all_of([*conditions_of(mask), kept])
        shift = finder.whole(compose.apply(b, Where(), is_huge, top, 0))
        return mask, apply(fn.SUB, score, shift)

    def _kernels(self, *, is_all_mask: bool) -> tuple[Kernel, ...] | None:
        kernels = operators.kernels_named(self._given.kernels)
        if self._given.bias and is_all_mask and not all(isinstance(n, int) for n in self._shape):
            # cuDNN builds a plan for each new shape, so flash attention goes first if it now can.
            kernels.sort(key=lambda kernel: kernel is not Kernel.FLASH)
        return tuple(kernels) or None


def _order(node: Any) -> tuple[int, ...]:
    """Returns whether the heads or the tokens come first in memory, as the kernels take both.

    For a matmul, PyTorch copies operands whose tokens come first. Lowering drops that copy.
    """
    source = views_under(node)[0]
    while source.target is aten._to_copy.default:
        source = views_under(source.all_input_nodes[0])[0]
    if source.target is aten.clone.default:
        return TOKEN_MAJOR
    return (0, *(d for d in order_of(example(node)) if d in (1, 2)), 3)
