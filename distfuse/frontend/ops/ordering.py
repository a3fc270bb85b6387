"""Ops that rank the elements along an axis. NaN counts as the largest, except in `argmin`.

`argmax` and `argmin` become two reductions, which fuse. `topk` and `argsort` do not fuse.
"""

from __future__ import annotations

from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.guards import equal, less
from distfuse.ir.op import Combiner
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.reduce import MAX, MIN
from distfuse.ir.ops.scan_sort import ArgSort, TopK
from distfuse.ir.ops.views import Broadcast, Reshape
from distfuse.ir.shapes import pick


@operator
def argmax(b: Tracer, arg: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first position of the largest element, or of a NaN. Without `dim`, in row-major order."""
    return _position_of(b, MAX, arg, dim, keepdim)


@operator
def argmin(b: Tracer, arg: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first position of the least element, or of a NaN. Without `dim`, in row-major order."""
    return _position_of(b, MIN, arg, dim, keepdim)


def _position_of(
    b: Tracer, combiner: Combiner, arg: Value, dim: int | None, keepdim: bool
) -> Value:
    _require_order(b, arg)
    axes = tuple(range(arg.ndim))
    if dim is not None:
        axes = axes[b.axis(dim, max(arg.ndim, 1)) :][:1]
    extents = pick(arg.shape, axes)
    if equal(product(extents), 0):
        raise b.error(f"there is no element to choose along axes {list(axes)} of {list(arg.shape)}")
    x = compose.cast(b, arg, arg.dtype.arithmetic)
    best = compose.restore_axes(b, compose.reduce(b, combiner, x, axes), axes, x.shape)
    found = b.add(fn.EQ, x, best)
    if x.dtype.category is Category.FLOAT:
        found = b.add(fn.BITWISE_OR, found, b.add(fn.ISNAN, x))
    positions = b.add(Broadcast(x.shape, axes), compose.positions(b, extents))
    candidates = compose.apply(b, Where(), found, positions, product(extents) - 1)
    first = compose.reduce(b, MIN, candidates, axes)
    return compose.restore_axes(b, first, axes) if keepdim else first


@operator
def topk(
    b: Tracer, arg: Value, k: ScalarLike, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[Value, Value]:
    """Returns the `k` largest or smallest values along `dim`, and their indices."""
    x, (count,) = _sortable(b, arg), b.shape([k])
    axis = b.axis(dim, x.ndim)
    if less(x.shape[axis], count):
        raise b.error(f"k is {count}, but axis {axis} has only {x.shape[axis]} elements")
    values, indices = b.add_all(TopK(axis, count, bool(largest), bool(sorted)), x)
    if not arg.ndim:
        b.require_equal(count, 1, "k must be 1 for a tensor without axes")
        values, indices = b.add(Reshape(()), values), b.add(Reshape(()), indices)
    return compose.cast(b, values, arg.dtype), indices


@operator
def argsort(
    b: Tracer, arg: Value, dim: int, descending: bool = False, stable: bool = False
) -> Value:
    x = _sortable(b, arg)
    indices = b.add(ArgSort(b.axis(dim, x.ndim), bool(descending), bool(stable)), x)
    return b.add(Reshape(arg.shape), indices)


def _sortable(b: Tracer, x: Value) -> Value:
    """Gives `x` at least one axis, and a type that PyTorch can sort."""
    _require_order(b, x)
    dtype = DType.u8 if x.dtype is DType.b8 else compose.library_dtype(x.dtype)
    return compose.cast(b, b.add(Reshape(x.shape or (1,)), x), dtype)


def _require_order(b: Tracer, x: Value) -> None:
    b.require_category(x.dtype, Category.BOOL, Category.INTEGER, Category.FLOAT)
