"""nvFuser's type promotion: an op's operands go in, and the type that it computes in comes out.

Primitives never promote, so the functions in `ops/` pick a rule here and cast their operands.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from distfuse.frontend.trace.tracer import ScalarValue, TensorOrScalar, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value


def common(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    """The operands' common type, as in `torch.result_type`.

    There are three tiers: tensors with axes, tensors without, and scalars. A lower tier changes the
    result only if its category (bool, integer, float, complex) is higher.
    """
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
    """The common type, widened to f32 if it is a narrower float."""
    return common(b, operands).arithmetic


def floating(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    """The promoted type, or f32 if that is an integer or bool."""
    dtype = promoted(b, operands)
    return dtype if dtype.category >= Category.FLOAT else DType.f32


def converted(b: Tracer, operands: Sequence[TensorOrScalar], dtype: DType) -> list[Value]:
    return [compose.cast(b, b.value(x), dtype) for x in operands]


def like(result: Value, operands: Sequence[TensorOrScalar]) -> Value | ScalarValue:
    """Wraps the result as a scalar if none of the operands is a tensor."""
    return result if any(isinstance(x, Value) for x in operands) else ScalarValue(result)


def _promote(a: DType, b: DType) -> DType:
    """Promotes two types as PyTorch does, and also the 8-bit floats, which PyTorch refuses."""
    low, high = sorted((a, b), key=lambda dtype: (dtype.category, dtype.itemsize))
    if high.category is Category.COMPLEX:
        return _promote(low.real, high.real).as_complex
    if low is high or low.category is not high.category or low.itemsize < high.itemsize:
        return high
    return DType.i16 if high.category is Category.INTEGER else DType.f32  # neither holds the other
