"""Reductions and statistics."""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.frontend.registry import operator, recorded
from distfuse.frontend.tracer import Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.ops.reduce import MAX, MIN, PROD, SUM, Combiner
from distfuse.ir.shapes import Dims


def _reduction(combiner: Combiner) -> None:
    register = recorded(f"ops.{combiner.name}")

    @register
    def over_all(b: Tracer, arg: Value, dtype: DType | None = None) -> Value:
        return over_some(b, arg, range(arg.ndim), False, dtype)

    @register
    def over_one(
        b: Tracer, arg: Value, dim: int, keepdim: bool = False, dtype: DType | None = None
    ) -> Value:
        return over_some(b, arg, [dim], keepdim, dtype)

    @register
    def over_some(
        b: Tracer,
        arg: Value,
        dims: Sequence[int],
        keepdim: bool = False,
        dtype: DType | None = None,
    ) -> Value:
        if combiner in (MAX, MIN) and dtype:
            raise b.error("it keeps its operand's dtype, and takes no other")
        if combiner in (SUM, PROD) and arg.dtype.category < Category.FLOAT:
            dtype = dtype or DType.i64
        axes = _axes(b, arg, dims)
        x = compose.cast(b, arg, dtype or arg.dtype)
        return _shaped(b, compose.reduce(b, combiner, x, axes), axes, keepdim)


for _combiner in (SUM, PROD, MAX, MIN):
    _reduction(_combiner)


@operator
def var(
    b: Tracer, arg: Value, dims: Sequence[int], correction: int, keepdim: bool = False
) -> Value:
    return var_mean(b, arg, dims, correction, keepdim)[0]


@operator
def var_mean(
    b: Tracer, arg: Value, dims: Sequence[int], correction: int = 1, keepdim: bool = False
) -> tuple[Value, Value]:
    if correction < 0:
        raise b.error(f"the correction, {correction}, must not be negative")
    axes = _axes(b, arg, dims)
    x = compose.cast(
        b, arg, arg.dtype.arithmetic if arg.dtype.category >= Category.FLOAT else DType.f64
    )
    variance, mean = compose.variance_and_mean(b, x, axes, correction)
    return _shaped(b, variance, axes, keepdim), _shaped(b, mean, axes, keepdim)


def _axes(b: Tracer, x: Value, dims: Sequence[int]) -> Dims:
    if not dims:
        raise b.error("there is no axis to reduce")
    return tuple(sorted(b.axes(dims, x.ndim))) if x.ndim else ()


def _shaped(b: Tracer, result: Value, axes: Dims, keepdim: bool) -> Value:
    if axes:
        b.reduced.add(result)
    return compose.restore_axes(b, result, axes) if keepdim else result
