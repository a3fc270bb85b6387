"""Differentiates a score's formula in reverse mode, for `AttentionBackward`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from distfuse.ir.dtypes import Category
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import Formula, Variable, apply, constant, variable
from distfuse.ir.ops.pointwise import Cast, Where


def gradients(result: Formula, leaves: Sequence[Formula]) -> list[Formula] | None:
    """Returns each leaf's gradient as a formula of `Variable.GRADIENT`, which is the result's.

    It returns None if an op on the way has no derivative here.
    """
    steps, varying = [*result.steps()], set(leaves)
    for x in steps:
        if x.dtype.category is Category.FLOAT and not varying.isdisjoint(x.args):
            varying.add(x)
    found = {result: variable(Variable.GRADIENT, result.dtype)}
    for x in reversed(steps):
        if x not in found or x not in varying or x in leaves:
            continue
        for k, arg in enumerate(x.args):
            if arg in varying:
                if (part := _gradient(x, k, found[x])) is None:
                    return None
                found[arg] = apply(fn.ADD, found[arg], part) if arg in found else part
    return [found.get(x) or constant(0, x.dtype) for x in leaves]


def _gradient(y: Formula, k: int, g: Formula) -> Formula | None:
    """Returns the gradient of operand `k` of `y`, whose own is `g`."""
    x, other = y.args[k], y.args[k - 1]
    match y.op:
        case Cast():
            return apply(Cast(x.dtype), g)
        case Where():
            return apply(Where(), y.args[0], *((g, 0) if k == 1 else (0, g)))
        case fn.ADD | fn.SUB | fn.NEG:
            return g if y.op == fn.ADD or (y.op, k) == (fn.SUB, 0) else apply(fn.NEG, g)
        case fn.MUL:
            return _times(g, other)
        case fn.DIV if k == 0:
            return apply(fn.DIV, g, other)
        case fn.DIV:
            return apply(fn.NEG, apply(fn.DIV, _times(g, y), x))
        case fn.POW if k == 0:
            return _times(g, _times(other, apply(fn.POW, x, apply(fn.SUB, other, 1))))
        case fn.RELU if k == 0:
            return apply(Where(), apply(fn.GT, x, other), g, 0)
        case fn.CLAMP_MIN | fn.CLAMP_MAX if k == 0:
            low, high = (other, x) if y.op == fn.CLAMP_MIN else (x, other)
            is_inside = apply(fn.LE if fn.CLAMP_TIES_GET_GRADIENT else fn.LT, low, high)
            return apply(Where(), is_inside, g, 0)
    return _times(g, _SLOPES[y.op](x, y)) if y.op in _SLOPES else None


def _times(a: Formula, b: Formula | float) -> Formula:
    return apply(fn.MUL, a, b)


# The derivative of y = f(x), from x and y.
_SLOPES: dict[object, Callable[[Formula, Formula], Formula]] = {
    fn.TANH: lambda x, y: apply(fn.SUB, 1, _times(y, y)),
    fn.SIGMOID: lambda x, y: _times(y, apply(fn.SUB, 1, y)),
    fn.EXP: lambda x, y: y,
    fn.EXP2: lambda x, y: _times(y, math.log(2)),
    fn.LOG: lambda x, y: apply(fn.RECIPROCAL, x),
    fn.SIN: lambda x, y: apply(fn.COS, x),
    fn.COS: lambda x, y: apply(fn.NEG, apply(fn.SIN, x)),
    fn.ABS: lambda x, y: apply(fn.SIGN, x),
    fn.SQRT: lambda x, y: apply(fn.DIV, 0.5, y),
    fn.RSQRT: lambda x, y: apply(fn.DIV, _times(y, -0.5), x),
    fn.RECIPROCAL: lambda x, y: apply(fn.NEG, _times(y, y)),
}
