"""Rewrites a formula for a kernel, where each instruction runs once for every score.

`scores.py` passes in each formula before it lowers it. For example, soft-capping,
`tanh(score / 50) * 50`, becomes `tanh(dot * (scale / 50)) * 50`.
"""

from __future__ import annotations

from dataclasses import replace

from distfuse.ir.dtypes import DType
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import Formula, Read, Variable, apply
from distfuse.ir.ops.leaves import Constant

_VARIABLES = (Variable.SCORE, Variable.GRADIENT)
# It takes one special-function instruction instead of two, and those limit the kernel's speed. Its
# error is a quarter of what rounding its result to bfloat16 would add.
_COARSE_TANH = replace(fn.TANH, name="tanh_approx", cuda_form="tanh_approx({0})")


def for_kernel(formula: Formula, scale: float, dtype: DType) -> Formula:
    """Returns a formula in which `Variable.SCORE` is the plain dot product of operands of `dtype`.

    Only what depends on the score or its gradient changes, so a mask is the same as everywhere.
    """
    varying = set[Formula]()

    def step(x: Formula, args: list[Formula]) -> Formula:
        if x.dtype is not DType.f32 or (x.op not in _VARIABLES and varying.isdisjoint(x.args)):
            return _with_args(x, args)
        varying.add(x)
        match x.op:
            case Variable.SCORE:
                return _times(x, scale)
            case fn.MUL | fn.DIV if factor := _moderate_constant(args[1]):
                return _times(args[0], factor if x.op == fn.MUL else 1 / factor)
            case fn.TANH if dtype is DType.bf16:
                return apply(_COARSE_TANH, *args)
        return _with_args(x, args)

    return formula.fold(step)


def _with_args(x: Formula, args: list[Formula]) -> Formula:
    return x if isinstance(x.op, Variable | Constant | Read) else apply(x.op, *args)


def _times(x: Formula, factor: float) -> Formula:
    if x.op == fn.MUL and (inner := _moderate_constant(x.args[1])):
        return apply(fn.MUL, x.args[0], factor * inner)
    return apply(fn.MUL, x, factor)


def _moderate_constant(x: Formula) -> float | None:
    """Returns a constant whose reciprocal, or product with another such, cannot overflow."""
    value = x.op.value if isinstance(x.op, Constant) else None
    return value if isinstance(value, float) and 2**-60 < abs(value) < 2**60 else None
