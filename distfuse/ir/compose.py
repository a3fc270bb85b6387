"""Operations that expand into several primitives, shared by the frontends and the passes.

Each function takes a `Builder` and values, and returns the result. Broadcasting is made explicit
here, since the primitives do none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from distfuse.ir.builder import Builder, mismatch
from distfuse.ir.dtypes import Category, DType, Number
from distfuse.ir.expr import Expr, Int, ceildiv, maximum, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import equal
from distfuse.ir.op import Combiner, Pointwise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.ops.grouped_matmul import GroupedMatmul
from distfuse.ir.ops.indexing import Gather, Scatter
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.library import Matmul
from distfuse.ir.ops.pointwise import Cast
from distfuse.ir.ops.random import Random
from distfuse.ir.ops.reduce import MAX, SUM, Reduce
from distfuse.ir.ops.seeds import DrawSeeds
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.placement import Mesh, Shard, Sharding
from distfuse.ir.shapes import Dims, Shape, with_entry
from distfuse.ir.simplify import is_empty


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else b.add(Cast(dtype), x)


def full(b: Builder, shape: Shape, number: Number | Expr, dtype: DType) -> Value:
    if isinstance(number, Expr):
        return b.add(Broadcast(shape, ()), cast(b, b.constant(number, DType.i64), dtype))
    return b.add(Broadcast(shape, ()), b.constant(number, dtype))


def positions(b: Builder, shape: Shape) -> Value:
    """Returns a tensor that holds each element's position in row-major order."""
    return b.add(Reshape(shape), b.add(Iota(product(shape))))


def diagonals(b: Builder, shape: Shape) -> Value:
    """Returns a matrix of column - row: how far each element lies above the main diagonal."""
    row, column = (b.add(Broadcast(shape, (d,)), b.add(Iota(n))) for d, n in enumerate(shape))
    return b.add(fn.SUB, column, row)


def library_dtype(dtype: DType) -> DType:
    """Returns the type in which to hand values to PyTorch, which has few float8 kernels."""
    return dtype.arithmetic if dtype.itemsize == 1 else dtype


def broadcast_to(b: Builder, x: Value, shape: Shape, dims: Dims | None = None) -> Value:
    """Stretches axes of extent 1. x's axes become `dims`, which default to the last ones."""
    if x.shape == shape:
        return x
    dims = tuple(range(len(shape) - x.ndim, len(shape))) if dims is None else dims
    kept = {d: n for d, n in zip(dims, x.shape, strict=True) if n == shape[d] or not equal(n, 1)}
    for d, extent in kept.items():
        if extent != shape[d]:
            b.require_equal(extent, shape[d], f"cannot broadcast {list(x.shape)} to {list(shape)}")
    squeezed = b.add(Reshape(tuple(shape[d] for d in kept)), x)
    return b.add(Broadcast(shape, tuple(kept)), squeezed)


def common_shape(b: Builder, shapes: Sequence[Shape]) -> Shape:
    """Returns the shape that these broadcast to, when aligned at their last axes."""
    common: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for d, extent in enumerate(shape, len(common) - len(shape)):
            if extent == common[d] or equal(extent, 1):
                continue
            if common[d] != 1:
                b.require_equal(common[d], extent, mismatch(shapes))
            if common[d] == 1 or isinstance(extent, int):
                common[d] = extent
    return tuple(common)


def apply(b: Builder, op: Pointwise, *operands: Value | Number | Expr) -> Value:
    """Applies `op` with broadcasting. Numbers take the type of the last tensor operand."""
    tensors = [x for x in operands if isinstance(x, Value)]
    shape = common_shape(b, [x.shape for x in tensors])
    return b.add(
        op,
        *(
            broadcast_to(b, x, shape)
            if isinstance(x, Value)
            else full(b, shape, x, tensors[-1].dtype)
            for x in operands
        ),
    )


def reduce(b: Builder, combiner: Combiner, x: Value, dims: Dims) -> Value:
    total = b.add(Reduce(combiner, tuple(sorted(dims))), cast(b, x, x.dtype.arithmetic))
    return cast(b, total, x.dtype)


def restore_axes(b: Builder, reduced: Value, dims: Dims, shape: Shape | None = None) -> Value:
    """Puts reduced axes back, with extent 1 or with their extents in `shape`."""
    ndim = reduced.ndim + len(dims)
    extents = iter(reduced.shape)
    ones = tuple(1 if d in dims else next(extents) for d in range(ndim))
    return b.add(Broadcast(shape or ones, tuple(d for d in range(ndim) if d not in dims)), reduced)


def mean_and_deviation(b: Builder, x: Value, dims: Dims) -> tuple[Value, Value]:
    """Returns the mean and the sum of squared deviations, in two passes to avoid cancellation."""
    mean = apply(b, fn.DIV, reduce(b, SUM, x, dims), product(x.shape[d] for d in dims))
    deviation = b.add(fn.SUB, x, restore_axes(b, mean, dims, x.shape))
    return mean, reduce(b, SUM, _squared_magnitude(b, deviation), dims)


def _squared_magnitude(b: Builder, x: Value) -> Value:
    if x.dtype.category is not Category.COMPLEX:
        return b.add(fn.MUL, x, x)
    return b.add(fn.ADD, *(_squared_magnitude(b, b.add(part, x)) for part in (fn.REAL, fn.IMAG)))


def variance_and_mean(b: Builder, x: Value, dims: Dims, correction: int) -> tuple[Value, Value]:
    mean, squares = mean_and_deviation(b, x, dims)
    count = product(x.shape[d] for d in dims)
    return apply(b, fn.DIV, squares, maximum(count - correction, 0)), mean


def pad(b: Builder, x: Value, dim: int, before: Int, after: Int, fill: Value) -> Value:
    def margin(width: Int) -> Value:
        return b.add(Broadcast(with_entry(x.shape, dim, width), ()), fill)

    return b.add(Cat(dim), margin(before), x, margin(after))


def matmul(b: Builder, left: Value, right: Value) -> Value:
    """Multiplies by `torch.matmul`'s rules for vectors and for batch axes."""
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]
    batch = common_shape(b, [left.shape[:-2], right.shape[:-2]])
    if left.ndim == 1:
        left = b.add(Reshape((1, *left.shape)), left)
    if right.ndim == 1:
        right = b.add(Reshape((*right.shape, 1)), right)
    if right.ndim > 2:
        left, right = (broadcast_to(b, x, (*batch, *x.shape[-2:])) for x in (left, right))
    return b.add(Reshape((*batch, *rows, *columns)), b.add(Matmul(), left, right))


def grouped_matmul(
    b: Builder,
    left: Value,
    right: Value,
    offsets: Value,
    scales: Sequence[Value] = (),
    to: DType | None = None,
    fast_accum: bool = False,
    padding: int = 1,
) -> Value:
    """Multiplies as `torch._grouped_mm` does: the axis that `offsets` cuts follows from the ranks.

    `scales` are those of the result's rows and of its columns, in any shape of the right size.
    """
    if (left.ndim, right.ndim) == (3, 2):  # Cutting N is cutting the M of the transposes.
        x, y = b.add(Permute((1, 0)), right), b.add(Permute((0, 2, 1)), left)
        result = grouped_matmul(b, x, y, offsets, scales[::-1], to, fast_accum, padding)
        return b.add(Permute((1, 0)), result)
    op = GroupedMatmul(
        "m" if right.ndim == 3 else "k", to or left.dtype, fast_accum, padding=padding
    )
    (m, k), n, (groups,) = left.shape, right.shape[-1], offsets.shape
    b.require_equal(k, right.shape[-2], "the matrices differ in K")
    if op.cuts == "m":
        b.require_equal(groups, right.shape[0], "there must be one offset for each matrix")
    vectors = []
    for scale, shape in zip(scales, [(m,) if op.cuts == "m" else (groups, m), (groups, n)]):
        problem = "it takes a scale for each row and for each column, in each group"
        b.require_equal(product(scale.shape), product(shape), problem)
        vectors.append(b.add(Reshape(shape), scale))
    if is_empty(left) or is_empty(right) or is_empty(offsets):
        return full(b, (m, n) if op.cuts == "m" else (groups, m, n), 0, op.to)
    if offsets.dtype is not DType.i32:
        offsets = apply(b, fn.MINIMUM, apply(b, fn.MAXIMUM, offsets, 0), 2**31 - 1)
    return b.add(op, left, right, cast(b, offsets, DType.i32), *vectors)


def repeat_heads(b: Builder, x: Value, heads: Int) -> Value:
    """Repeats each head of attention's keys or values, so that there are `heads` in all."""
    batch, own, *rest = x.shape
    copies = b.add(Broadcast((batch, own, heads // own, *rest), (0, 1, 3, 4)), x)
    return b.add(Reshape(with_entry(x.shape, 1, heads)), copies)


def sum_of_repeats(b: Builder, x: Value, own: Int) -> Value:
    """Undoes `repeat_heads` for a gradient. Copies on several ranks leave a partial sum."""
    batch, heads, *rest = x.shape
    if equal(heads, own):
        return x
    return reduce(b, SUM, b.add(Reshape((batch, own, heads // own, *rest)), x), (2,))


def gather(b: Builder, table: Value, index: Value, axis: int) -> Value:
    if is_empty(table) or is_empty(index):
        return full(b, index.shape, 0, table.dtype)
    return b.add(Gather(axis), table, index)


def take(b: Builder, x: Value, index: Value) -> Value:
    """Returns `x[index]`, in which an index out of range reads zeros."""
    flat = b.add(Reshape((product(index.shape),)), index)
    spread = b.add(Broadcast((*flat.shape, *x.shape[1:]), (0,)), flat)
    return b.add(Reshape((*index.shape, *x.shape[1:])), gather(b, x, spread, 0))


def scatter(
    b: Builder, base: Value, index: Value, values: Value, axis: int, *, adds: bool
) -> Value:
    if is_empty(base) or is_empty(index):
        return base
    if not adds:
        return b.add(Scatter((axis,), adds=False), base, index, values)
    if base.dtype.category is Category.COMPLEX:
        parts = (
            scatter(b, b.add(f, base), index, b.add(f, values), axis, adds=True)
            for f in (fn.REAL, fn.IMAG)
        )
        return b.add(fn.COMPLEX, *parts)
    wide = base.dtype.arithmetic if base.dtype.arithmetic.itemsize >= 4 else DType.i32
    total = b.add(Scatter((axis,), adds=True), cast(b, base, wide), index, cast(b, values, wide))
    return cast(b, total, base.dtype)


def draw(b: Builder, op: Random, shape: Shape, seed: Value, offset: Value) -> Value:
    """Returns a tensor of random numbers, each of which is a function of its position.

    Dividing the position by `op.group` gives the Philox subsequence and the place within it. The
    quotient and the remainder are built as views of iotas, so they become index arithmetic, from
    which code generation can prove that the lanes of a vector share one subsequence.
    """
    count = product(shape)
    table = (ceildiv(count, op.group), op.group)
    digits = (b.add(Broadcast(table, (d,)), b.add(Iota(n))) for d, n in enumerate(table))
    flat = (b.add(Reshape((product(table),)), digit) for digit in digits)
    parts = [b.add(Reshape(shape), b.add(Slice(0, 0, count), x)) for x in flat]
    return apply(b, op, *parts, seed, offset)


def common_seed(b: Builder, mesh: Mesh) -> Value:
    """Returns a seed that all ranks share, new in each call: the largest that any of them draws."""
    shards = tuple(Shard(0, math.prod(mesh.shape[:axis])) for axis in range(len(mesh.shape)))
    ranks = b.add(Reshard(Sharding(mesh, shards, 1)), b.add(Iota(len(mesh.ranks))))
    return b.add(Reduce(MAX, (0,)), b.add(DrawSeeds(), ranks))
