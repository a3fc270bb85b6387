"""Lowering rules for the attention operators that fx/attention/ puts in a graph.

The bias that an operator adds to the scores is split into a mask and what is left. Both become
formulas (formulas.py), so the nodes that would compute the dense bias are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import Formula, Read, Variable, apply, variable
from distfuse.ir.ops.attention.kernels import Hints, Kernel
from distfuse.ir.ops.attention.library import FINITE_FILL
from distfuse.ir.ops.attention.masks import CAUSAL, all_of, band_of, conditions_of
from distfuse.ir.ops.attention.op import Attention
from distfuse.ir.ops.leaves import Constant, Iota
from distfuse.ir.ops.pointwise import Cast, Where
from distfuse.ir.ops.views import Reshape
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.fx_meta import example, order_of
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.lower.formulas import FormulaFinder, negated
from distfuse.pytorch.lower.lowering import Lowering, lowers


@lowers(operators.FORWARD)
def forward(
    b: Lowering, q: Value, k: Value, v: Value, bias: Value | None, *options: Any
) -> Sequence[Value]:
    op, operands, _ = _attention(b, q, k, v, bias, *options)
    return b.add_all(op, *operands)


@lowers(operators.BACKWARD)
def backward(b: Lowering, *args: Any) -> Sequence[Value]:
    _, k, _, bias, *_ = shared = args[:-4]
    *saved, of_bias = args[-4:]
    op, operands, reads = _attention(b, *shared, of_bias=of_bias)
    reverse = op.backward(k.dtype, reads)
    assert reverse
    grad_q, grad_k, grad_v, *others = b.add_all(reverse, *operands, *saved)
    summed = (compose.sum_of_repeats(b, x, k.shape[1]) for x in (grad_k, grad_v))
    return [grad_q, *summed, *(b.add(Reshape(bias.shape), x) for x in others)]


def _attention(
    b: Lowering,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    causal: bool,
    scale: float | None,
    kernels: str,
    *,
    of_bias: bool = False,
) -> tuple[Attention, list[Value], list[Formula]]:
    """Returns the forward op, its operands, and the read of the bias if that has a gradient."""
    shape, examples = (*q.shape[:3], k.shape[2]), [example(x) for x in b.node.args[:3]]  # type: ignore[arg-type]
    finder = b.formula_finders.setdefault(shape, FormulaFinder(shape))
    mask, added = CAUSAL.formula() if causal else None, None
    if bias and of_bias:
        added = finder.whole(bias)
    elif bias:
        mask, added = _split(finder, finder.formula(compose.broadcast_to(b, bias, shape)))
    score = variable(Variable.SCORE, q.dtype.arithmetic)
    modified = added and apply(fn.ADD, score, _cast(added, score.dtype))
    allowed = operators.kernels_named(kernels)
    if bias and not added and not all(isinstance(n, int) for n in shape):
        # cuDNN builds a plan for each new shape, so flash attention goes first if it now can.
        allowed = sorted(allowed, key=lambda kernel: kernel is not Kernel.FLASH)

    # The op takes only the captures that it reads.
    parts = (x.op for formula in (mask, modified) if formula for x in formula.steps())
    used = [*dict.fromkeys(x.capture for x in parts if isinstance(x, Read))]
    mask, modified, added = (
        x and x.map(lambda op: Read(used.index(op.capture)) if isinstance(op, Read) else op)
        for x in (mask, modified, added)
    )
    captures = [finder.captures[n] for n in used]
    op = Attention(
        1 / math.sqrt(specialise(q.shape[3])) if scale is None else scale,
        mask,
        modified,
        tuple(x.axes for x in captures),
        hints=Hints(tuple(allowed) or None, tuple(map(_order, examples))),
    )
    if (count := fallback_rules.key_repeats(b.node, *examples[:2])) > 1:
        k, v = (compose.repeat_heads(b, x, x.shape[1] * count) for x in (k, v))
    positions = (b.add(Iota(n)) for n in shape[2:])
    operands = [q, k, v, *positions, *(x.build(b, shape) for x in captures)]
    return op, operands, [added] if added and of_bias else []


def _order(example: Any) -> tuple[int, ...]:
    """Returns whether the heads or the tokens come first in memory, as the kernels take both."""
    order = order_of(example)
    return (0, *(d for d in order if d in (1, 2)), 3)


def _cast(x: Formula, dtype: DType) -> Formula:
    return x if x.dtype is dtype else apply(Cast(dtype), x)


def _split(finder: FormulaFinder, bias: Formula) -> tuple[Formula | None, Formula | None]:
    """Returns the mask that a bias applies, and what else it adds.

    A huge finite bias is a mask only if each row has a key without it, since a row that has it
    everywhere averages the values.
    """
    conditions, added = _conditions(bias, FINITE_FILL)
    queries, keys = finder.shape[2:]
    if added or not any(_has_diagonal(finder, conditions, x) for x in (0, keys - queries)):
        conditions, added = _conditions(bias, -math.inf)
    return all_of(conditions), added


def _conditions(bias: Formula, limit: float) -> tuple[list[Formula], Formula | None]:
    """Returns the conditions under which the bias is above `limit`, and what it then is."""

    def is_fill(x: Formula) -> bool:
        return isinstance(x.op, Constant) and isinstance(x.op.value, float) and x.op.value <= limit

    match bias.op, bias.args:
        case Constant(0), _:
            return [], None
        case Where(), (test, chosen, other) if is_fill(chosen) != is_fill(other):
            test, chosen = (negated(test), other) if is_fill(chosen) else (test, chosen)
            conditions, added = _conditions(chosen, limit)
            return [*conditions_of(test), *conditions], added
        case Cast(dtype), (x,) if x.dtype.category is Category.FLOAT:
            conditions, added = _conditions(x, limit)
            return conditions, added and _cast(added, dtype)
        case fn.ADD, (x, y):
            (first, a), (second, b) = _conditions(x, limit), _conditions(y, limit)
            return first + second, apply(fn.ADD, a, b) if a and b else a or b
    return [], bias


def _has_diagonal(finder: FormulaFinder, conditions: Sequence[Formula], offset: Int) -> bool:
    """Whether every query has a key at this offset, for which all the conditions hold."""

    def holds(x: Formula) -> bool:
        if (band := band_of(x)).exact:
            is_above = band.low is None or at_most(band.low, offset)
            return is_above and (band.high is None or at_most(offset, band.high))
        is_reflexive = x.op in (fn.EQ, fn.LE, fn.GE)
        return is_reflexive and finder.are_equal_on_diagonal(x.args[0], x.args[1], offset)

    queries, keys = finder.shape[2:]
    return at_most(0, offset) and at_most(queries + offset, keys) and all(map(holds, conditions))
