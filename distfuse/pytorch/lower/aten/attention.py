"""Lowering rules for the attention operators that fx/attention/ puts in a graph.

The bias that an operator adds to the scores is split into a mask and what is left. Both become
formulas (formulas.py), so the nodes that would compute the dense bias are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from distfuse.ir import compose
from distfuse.ir.builder import mismatch
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import (
    Axis,
    Formula,
    Read,
    Variable,
    apply,
    constant,
    variable,
)
from distfuse.ir.ops.attention.kernels import Hints, Kernel
from distfuse.ir.ops.attention.library import FINITE_FILL
from distfuse.ir.ops.attention.masks import CAUSAL, conditions_of
from distfuse.ir.ops.attention.op import Attention, AttentionBackward
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.reduce import MAX, SUM
from distfuse.ir.ops.views import Reshape
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.attention.operators import Arguments, HugeBias
from distfuse.pytorch.fx.fx_meta import example, order_of
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.lower.biases import meets_every_row, split_bias
from distfuse.pytorch.lower.formulas import FormulaFinder, Scores, cast
from distfuse.pytorch.lower.lowering import Lowering, lowers

_LARGEST_SCORE = 64  # A bias is huge if scores below this vanish in its rounding.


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
        mask, added = CAUSAL.formula() if given.causal else None, None
        if given.bias:
            bias = finder.formula(compose.broadcast_to(b, given.bias, shape))
            mask, added = split_bias(finder, bias, has_sinks=bool(given.sinks))
        learned = given.learned and finder.whole(given.learned)
        terms = [cast(x, self._dtype) for x in (added, learned) if x]
        added = apply(fn.ADD, *terms) if terms[1:] else next(iter(terms), None)
        self.has_nan_rows = (given.plain_softmax and not given.sinks) and bool(
            added or (mask and not meets_every_row(finder, conditions_of(mask)))
        )
        score = unchanged = variable(Variable.SCORE, self._dtype)
        if given.scores:
            score = cast(
                finder.of_scores(compose.broadcast_to(b, given.scores, shape)), self._dtype
            )
        score = differentiated = apply(fn.ADD, score, added) if added else score
        if added and given.huge_bias and not given.sinks:
            score = self._with_huge_rows(score, added)
        if given.huge_bias == HugeBias.FILLED_IN:
            differentiated = score

        # The op takes only the captures that it reads.
        reads = (x.op for formula in (mask, score) if formula for x in formula.steps())
        used = [*dict.fromkeys(x.capture for x in reads if isinstance(x, Read))]
        mask, self._score, self._differentiated, self._learned = (
            x.map(lambda op: Read(used.index(op.capture)) if isinstance(op, Read) else op)
            if x and x is not unchanged
            else None
            for x in (mask, score, differentiated, learned)
        )
        captures = [finder.captures[n] for n in used]
        examples = [*map(example, b.node.args[:3])]  # type: ignore[arg-type]
        self.forward = Attention(
            1 / math.sqrt(specialise(given.q.shape[3])) if given.scale is None else given.scale,
            mask,
            self._score,
            (*(x.axes for x in captures), *[(Axis.BATCH, Axis.HEAD)] * bool(given.seeds)),
            given.dropout,
            hints=Hints(self._kernels(is_all_mask=not added), tuple(map(_order, examples))),
        )
        q, k, v = given[:3]
        if (count := fallback_rules.key_repeats(b.node, *examples[:2])) > 1:
            k, v = (compose.repeat_heads(b, x, x.shape[1] * count) for x in (k, v))
        positions = (b.add(Iota(n)) for n in shape[2:])
        self.operands = [q, k, v, *positions, *(x.build(b, shape) for x in captures)]
        self.operands += [given.seeds] if given.seeds else []

    def backward(self) -> AttentionBackward:
        reads = [self._learned] if self._learned else []
        op = replace(self.forward, score=self._differentiated).backward(self._dtype, reads)
        assert op, "fx/attention/ admits only what has a derivative"
        return replace(op, score=self._score)

    def _kernels(self, *, is_all_mask: bool) -> tuple[Kernel, ...] | None:
        kernels = operators.kernels_named(self._given.kernels)
        if self._given.bias and is_all_mask and not all(isinstance(n, int) for n in self._shape):
            # cuDNN builds a plan for each new shape, so flash attention goes first if it now can.
            kernels.sort(key=lambda kernel: kernel is not Kernel.FLASH)
        return tuple(kernels) or None

    def _with_huge_rows(self, score: Formula, added: Formula) -> Formula:
        """Gives equal weights to the keys of a row whose scores vanish in its largest bias.

        Rounding does that too, but it also drops the number of those keys from the log-sum-exp.
        """
        b, given, dtype = self._b, self._given, self._dtype
        terms = [compose.cast(b, x, dtype) for x in (given.bias, given.learned) if x]
        total = compose.apply(b, fn.ADD, *terms) if terms[1:] else terms[0]
        total = b.add(Reshape((*[1] * (4 - total.ndim), *total.shape)), total)
        top = self._finder.whole(compose.restore_axes(b, compose.reduce(b, MAX, total, (3,)), (3,)))
        epsilon = torch.finfo(dtype.torch).eps
        limit = FINITE_FILL if given.huge_bias == HugeBias.FILLED_IN else -_LARGEST_SCORE / epsilon
        is_huge = apply(fn.BITWISE_AND, apply(fn.LE, top, limit), apply(fn.GT, top, -math.inf))
        # Two kernels may round the same bias differently.
        is_top = apply(fn.GE, apply(fn.MUL, added, 1 - 8 * epsilon), top)
        return apply(Where(), is_huge, apply(Where(), is_top, constant(0, dtype), -math.inf), score)


def _order(example: Any) -> tuple[int, ...]:
    """Returns whether the heads or the tokens come first in memory, as the kernels take both."""
    return (0, *(d for d in order_of(example) if d in (1, 2)), 3)
