"""Ops that make tensors from scalars. They become broadcasts and index arithmetic, which fuse."""

from __future__ import annotations

import math

from distfuse.frontend.trace.promotion import converted
from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import Extents, ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.views import Broadcast
from distfuse.ir.simplify import constant_in


@operator
def full(b: Tracer, shape: Extents, fill_value: ScalarLike, dtype: DType) -> Value:
    return b.add(Broadcast(b.shape(shape), ()), *converted(b, [fill_value], dtype))


@operator
def iota(
    b: Tracer,
    length: ScalarLike,
    start: ScalarLike | None = None,
    step: ScalarLike | None = None,
    dtype: DType = DType.i64,
) -> Value:
    """start + i * step, for each i below `length`."""
    b.require_category(dtype, Category.INTEGER, Category.FLOAT)
    for scalar in (start, step):
        if scalar is not None and (given := b.value(scalar).dtype).category is not dtype.category:
            raise b.error(f"a start or step of {given.torch} does not suit a {dtype.torch} result")
    first, stride = converted(
        b, [0 if start is None else start, 1 if step is None else step], dtype.arithmetic
    )
    constants = [constant_in(first), constant_in(stride)]
    if b.is_abstract and (
        constants[1] == 0 or any(isinstance(c, float) and not math.isfinite(c) for c in constants)
    ):
        raise b.error("the start and the step must be finite, and the step not zero")
    (count,) = b.shape([length])
    steps = compose.apply(b, fn.MUL, compose.cast(b, b.add(Iota(count)), dtype.arithmetic), stride)
    return compose.cast(b, compose.apply(b, fn.ADD, first, steps), dtype)


@operator
def eye(b: Tracer, n: ScalarLike, m: ScalarLike | None = None, dtype: DType = DType.f32) -> Value:
    """Ones on the diagonal of n rows and m columns, by default n."""
    diagonals = compose.diagonals(b, b.shape([n, n if m is None else m]))
    return compose.cast(b, compose.apply(b, fn.EQ, diagonals, 0), dtype)
