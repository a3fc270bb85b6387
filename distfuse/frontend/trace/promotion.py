"""nvFuser's rules for the type that an op computes in."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from distfuse.frontend.trace.tracer import ScalarValue, TensorOrScalar, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value


def common(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    """Tensors with axes outrank those without, and both outrank scalars, within a category."""
    tiers: tuple[list[DType], ...] = ([], [], [])
    for x in operands:
        tier = 2 if not isinstance(x, Value) else 0 if x.ndim or x in b.reduced else 1
        tiers[tier].append(b.value(x).dtype)
    result, *lower = (functools.reduce(_promote, tier) for tier in tiers if tier)
    for dtype in lower:
        if dtype.category > result.category:
            result = _promote(result, dtype)
    return result


def promoted(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    """The common type, but never narrower than f32 if it is a float."""
    return common(b, operands).arithmetic


def floating(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    dtype = promoted(b, operands)
    return dtype if dtype.category >= Category.FLOAT else DType.f32


def converted(b: Tracer, operands: Sequence[TensorOrScalar], dtype: DType) -> list[Value]:
    return [compose.cast(b, b.value(x), dtype) for x in operands]


def like(result: Value, operands: Sequence[TensorOrScalar]) -> Value | ScalarValue:
    """Scalars alone give a scalar."""
    return result if any(isinstance(x, Value) for x in operands) else ScalarValue(result)


def _promote(a: DType, b: DType) -> DType:
    """As in PyTorch, which however refuses the 8-bit floats."""
    low, high = sorted((a, b), key=lambda dtype: (dtype.category, dtype.itemsize))
    if high.category is Category.COMPLEX:
        return _promote(low.real, high.real).as_complex
    if low is high or low.category is not high.category or low.itemsize < high.itemsize:
        return high
    return DType.i16 if high.category is Category.INTEGER else DType.f32  # neither holds the other
