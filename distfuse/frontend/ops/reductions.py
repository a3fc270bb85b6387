"""Reductions and statistics, which become `Reduce` primitives, and scans such as `cumsum`."""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.frontend.trace.promotion import converted
from distfuse.frontend.trace.registry import operator, recorded
from distfuse.frontend.trace.tracer import ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.op import Combiner
from distfuse.ir.ops.reduce import MAX, MIN, PROD, SUM
from distfuse.ir.ops.scan_sort import Cumulative
from distfuse.ir.ops.views import Reshape
from distfuse.ir.shapes import Dims, pick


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
        if combiner in (SUM, PROD):
            dtype = dtype or _total_dtype(arg)
        elif dtype:
            raise b.error("it keeps its operand's dtype, and takes no other")
        else:
            b.require_category(arg.dtype, Category.BOOL, Category.INTEGER, Category.FLOAT)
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
    x, axes = _sample(b, arg, dims)
    variance, mean = compose.variance_and_mean(b, x, axes, correction)
    return _shaped(b, variance, axes, keepdim), _shaped(b, mean, axes, keepdim)


@operator
def welford(b: Tracer, arg: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """Returns the mean, the sum of squared deviations from it, and the number of elements."""
    x, axes = _sample(b, arg, dims)
    mean, squares = compose.mean_and_deviation(b, x, axes)
    if arg.dtype.category is Category.FLOAT:
        mean, squares = converted(b, [mean, squares], arg.dtype)
    count = compose.full(b, mean.shape, product(pick(x.shape, axes)), DType.i64)
    return _shaped(b, mean, axes), _shaped(b, squares, axes), count


@operator
def cumsum(b: Tracer, arg: Value, dim: int, init: ScalarLike | None = None) -> Value:
    """Returns running sums that start from `init`, in the type that `sum` gives."""
    return _scan(b, SUM, arg, dim, init, _total_dtype(arg))


@operator
def cumprod(b: Tracer, arg: Value, dim: int, init: ScalarLike | None = None) -> Value:
    """Returns running products that start from `init`, in the type that `prod` gives."""
    return _scan(b, PROD, arg, b.axis(dim, arg.ndim), init, _total_dtype(arg))


@operator
def cummax(b: Tracer, arg: Value, dim: int, init: ScalarLike | None = None) -> Value:
    """Returns running maxima that start from `init`. From a NaN on, they are NaN."""
    b.require_category(arg.dtype, Category.BOOL, Category.INTEGER, Category.FLOAT)
    return _scan(b, MAX, arg, b.axis(dim, arg.ndim), init, arg.dtype)


@operator
def cummin(b: Tracer, arg: Value, dim: int, init: ScalarLike | None = None) -> Value:
    """Returns running minima that start from `init`. From a NaN on, they are NaN."""
    b.require_category(arg.dtype, Category.BOOL, Category.INTEGER, Category.FLOAT)
    return _scan(b, MIN, arg, b.axis(dim, arg.ndim), init, arg.dtype)


def _scan(
    b: Tracer, combiner: Combiner, arg: Value, dim: int, init: ScalarLike | None, dtype: DType
) -> Value:
    x = compose.cast(b, b.add(Reshape(arg.shape or (1,)), arg), dtype.arithmetic)
    totals = b.add(Reshape(arg.shape), b.add(Cumulative(b.axis(dim, x.ndim), combiner), x))
    if init is not None:
        if (given := b.value(init).dtype).category > dtype.category:
            raise b.error(f"a {combiner} in {dtype.torch} cannot start from a {given.torch} value")
        totals = compose.apply(b, combiner.function, totals, *converted(b, [init], totals.dtype))
    return compose.cast(b, totals, dtype)


def _total_dtype(x: Value) -> DType:
    return x.dtype if x.dtype.category >= Category.FLOAT else DType.i64


def _sample(b: Tracer, x: Value, dims: Sequence[int]) -> tuple[Value, Dims]:
    """Casts `x` to the type of its statistics. A tensor without axes is a sample of one."""
    dtype = x.dtype.arithmetic if x.dtype.category >= Category.FLOAT else DType.f64
    return compose.cast(b, x, dtype), _axes(b, x, dims) if x.ndim else ()


def _axes(b: Tracer, x: Value, dims: Sequence[int]) -> Dims:
    if not dims:
        raise b.error("there is no axis to reduce")
    return tuple(sorted(b.axes(dims, x.ndim))) if x.ndim else ()


def _shaped(b: Tracer, result: Value, axes: Dims, keepdim: bool = False) -> Value:
    if axes:
        b.reduced.add(result)
    return compose.restore_axes(b, result, axes) if keepdim else result
