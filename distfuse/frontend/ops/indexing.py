"""Ops that take positions from a tensor. They become gathers and scatters, or a slice.

A gather at an index that is out of range reads zero, and a scatter there writes nothing.
"""

from __future__ import annotations

import math

from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import ScalarLike, TensorOrScalar, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, differ, equal, less
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.reduce import MAX, SUM
from distfuse.ir.ops.views import Reshape, Slice
from distfuse.ir.shapes import Shape, with_entry


@operator
def gather(b: Tracer, arg1: Value, index: Value, dim: int) -> Value:
    """As `torch.gather`: the result has the shape of `index`, which may be smaller than `arg1`."""
    axis = _indexed_axis(b, arg1, index, dim)
    return compose.gather(
        b, _cropped(b, arg1, with_entry(index.shape, axis, arg1.shape[axis])), index, axis
    )


@operator
def take_along_axis(b: Tracer, arg1: Value, index: Value, dim: int) -> Value:
    """Gathers along `dim`, and broadcasts the two operands along the other axes."""
    axis = _indexed_axis(b, arg1, index, dim)
    rest = compose.common_shape(b, [with_entry(x.shape, axis, 1) for x in (arg1, index)])
    table, index = (
        compose.broadcast_to(b, x, with_entry(rest, axis, x.shape[axis])) for x in (arg1, index)
    )
    return compose.gather(b, table, index, axis)


@operator
def index_select(b: Tracer, arg: Value, index: Value, dim: int) -> Value:
    axis = b.axis(dim, arg.ndim)
    b.require_category(index.dtype, Category.INTEGER)
    if index.ndim > 1 and (
        index.ndim != arg.ndim or any(differ(n, 1) for n in with_entry(index.shape, axis, 1))
    ):
        raise b.error(f"the index, of shape {list(index.shape)}, must run along one axis only")
    count = b.computed(product(index.shape))
    shape = with_entry(arg.shape, axis, count)
    return compose.gather(
        b, arg, compose.broadcast_to(b, b.add(Reshape((count,)), index), shape, (axis,)), axis
    )


@operator
def select(b: Tracer, arg: Value, index: ScalarLike, dim: int) -> Value:
    """Takes one entry of an axis, and drops the axis. A negative index counts from its end."""
    axis = b.axis(dim, arg.ndim)
    b.require_category(b.value(index).dtype, Category.INTEGER)
    position, extent = b.integer(index), arg.shape[axis]
    if at_most(extent, position) or less(position, -extent):
        raise b.error(f"axis {axis} of {list(arg.shape)} has no index {position}")
    entry = b.add(Slice(axis, position + extent if less(position, 0) else position, 1), arg)
    return b.add(Reshape(arg.shape[:axis] + arg.shape[axis + 1 :]), entry)


@operator
def scatter(b: Tracer, arg: Value, index: Value, src: TensorOrScalar, dim: int) -> Value:
    """As `torch.scatter`: of several values for one position, any may win."""
    return _scatter(b, arg, index, src, dim, adds=False)


@operator
def scatter_add(b: Tracer, arg: Value, index: Value, src: TensorOrScalar, dim: int) -> Value:
    """As `torch.scatter_add`: values for one position add up in no fixed order."""
    return _scatter(b, arg, index, src, dim, adds=True)


@operator
def embedding_fwd(
    b: Tracer,
    input: Value,
    weight: Value,
    padding_idx: ScalarLike | None = None,
    max_norm: ScalarLike | None = None,
    norm_type: ScalarLike | None = None,
    scale_grad_by_freq: ScalarLike | None = None,
    sparse: ScalarLike | None = None,
) -> Value:
    """Looks up rows of `weight`, scaled down to `max_norm`. The other options concern gradients."""
    if weight.ndim != 2:
        raise b.error(f"the weight must have 2 axes, not {weight.ndim}")
    rows = index_select(b, weight, b.add(Reshape((product(input.shape),)), input), 0)
    if max_norm is not None:
        order = b.number(2.0 if norm_type is None else norm_type)
        rows = _within_norm(b, rows, b.value(max_norm), 2.0 if order is None else order.real)
    return b.add(Reshape((*input.shape, weight.shape[1])), rows)


def _within_norm(b: Tracer, rows: Value, limit: Value, order: float) -> Value:
    b.require_category(rows.dtype, Category.FLOAT)
    if not order > 0:
        raise b.error(f"norm_type is {order}, but must be positive")
    x, limit = (compose.cast(b, value, rows.dtype.arithmetic) for value in (rows, limit))
    if math.isinf(order):
        norm = compose.reduce(b, MAX, b.add(fn.ABS, x), (1,))
    else:
        powers = compose.reduce(b, SUM, compose.apply(b, fn.POW, b.add(fn.ABS, x), order), (1,))
        norm = compose.apply(b, fn.POW, powers, 1 / order)
    shrink = compose.apply(b, fn.DIV, limit, compose.apply(b, fn.ADD, norm, 1e-7))
    scale = compose.apply(b, Where(), compose.apply(b, fn.GT, norm, limit), shrink, 1)
    return compose.cast(
        b, b.add(fn.MUL, x, compose.restore_axes(b, scale, (1,), x.shape)), rows.dtype
    )


def _scatter(
    b: Tracer, base: Value, index: Value, src: TensorOrScalar, dim: int, *, adds: bool
) -> Value:
    axis = _indexed_axis(b, base, index, dim)
    _cropped(b, base, with_entry(index.shape, axis, base.shape[axis]))
    if isinstance(src, Value):
        b.require_same_dtype(base, src)
        _indexed_axis(b, src, index, dim)
        values = _cropped(b, src, index.shape)
    else:
        values = compose.broadcast_to(b, compose.cast(b, b.value(src), base.dtype), index.shape)
    return compose.scatter(b, base, index, values, axis, adds=adds)


def _indexed_axis(b: Tracer, x: Value, index: Value, dim: int) -> int:
    b.require_category(index.dtype, Category.INTEGER)
    if index.ndim != x.ndim:
        raise b.error(f"the index has {index.ndim} axes, but the tensor has {x.ndim}")
    return b.axis(dim, x.ndim)


def _cropped(b: Tracer, x: Value, shape: Shape) -> Value:
    """Slices `x` to the part that an index of this shape covers."""
    for axis, extent in enumerate(shape):
        if less(x.shape[axis], extent):
            raise b.error(
                f"on axis {axis} the index has size {extent}, but the tensor only {x.shape[axis]}"
            )
        if not equal(x.shape[axis], extent):
            x = b.add(Slice(axis, 0, extent), x)
    return x
