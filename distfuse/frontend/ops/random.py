"""Ops that draw random numbers. They become a Philox draw for each element, which fuses.

The seed and the offset come from PyTorch's generator, unless the call gives its own.
"""

from __future__ import annotations

from distfuse.frontend.trace.promotion import converted
from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import Extents, ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.random import Normal, Random, Uniform
from distfuse.ir.shapes import Shape


@operator
def uniform(
    b: Tracer,
    minval: ScalarLike,
    maxval: ScalarLike,
    shape: Extents,
    *,
    rng_seed: ScalarLike | None = None,
    rng_offset: ScalarLike | None = None,
    dtype: DType = DType.f32,
) -> Value:
    """Draws uniformly from [minval, maxval)."""
    unit = _draw(b, Uniform, b.shape(shape), dtype, rng_seed, rng_offset)
    low, high = converted(b, [minval, maxval], unit.dtype)
    return _rounded(b, _scaled(b, unit, b.add(fn.SUB, high, low), low), low, high, dtype)


@operator
def normal(
    b: Tracer,
    mean: ScalarLike,
    std: ScalarLike,
    shape: Extents,
    *,
    rng_seed: ScalarLike | None = None,
    rng_offset: ScalarLike | None = None,
    dtype: DType = DType.f32,
) -> Value:
    unit = _draw(b, Normal, b.shape(shape), dtype, rng_seed, rng_offset)
    return compose.cast(b, _scaled(b, unit, *converted(b, [std, mean], unit.dtype)), dtype)


@operator
def rand_like(
    b: Tracer,
    arg: Value,
    *,
    rng_seed: ScalarLike | None = None,
    rng_offset: ScalarLike | None = None,
) -> Value:
    unit = _draw(b, Uniform, arg.shape, arg.dtype, rng_seed, rng_offset)
    return unit if unit.dtype is arg.dtype else _rounded(b, unit, 0, 1, arg.dtype)


@operator
def randn_like(
    b: Tracer,
    arg: Value,
    *,
    rng_seed: ScalarLike | None = None,
    rng_offset: ScalarLike | None = None,
) -> Value:
    return compose.cast(b, _draw(b, Normal, arg.shape, arg.dtype, rng_seed, rng_offset), arg.dtype)


def _draw(
    b: Tracer,
    distribution: type[Random],
    shape: Shape,
    dtype: DType,
    seed: ScalarLike | None,
    offset: ScalarLike | None,
) -> Value:
    """Draws from the standard distribution, in the type that `dtype` computes in."""
    b.require_category(dtype, Category.FLOAT)
    given = [b.value(x) for x in (seed, offset) if x is not None]
    if len(given) == 1 or any(x.dtype.category is not Category.INTEGER for x in given):
        raise b.error("rng_seed and rng_offset must both be integers, or both be left out")
    state = converted(b, given, DType.i64) or b.generator_state()
    return compose.draw(b, distribution(dtype.arithmetic), shape, *state)


def _scaled(b: Tracer, x: Value, factor: Value, shift: Value) -> Value:
    return compose.apply(b, fn.ADD, compose.apply(b, fn.MUL, x, factor), shift)


def _rounded(b: Tracer, x: Value, low: Value | int, high: Value | int, dtype: DType) -> Value:
    """Rounds to `dtype`. As in PyTorch, a value that rounds up to `high` becomes `low`."""
    x, low, high = converted(b, [x, low, high], dtype)
    return compose.apply(b, Where(), compose.apply(b, fn.EQ, x, high), low, x)
