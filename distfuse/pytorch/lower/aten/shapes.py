"""Lowering rules for views, and for operators that only move elements.

They become the IR's `Reshape`, `Permute`, `Slice`, `Broadcast` and `Cat`. Most take their result's
shape from the traced node (`Lowering.shape`) instead of from their arguments.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from distfuse.ir import compose
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, equal, less
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.shapes import Shape
from distfuse.ir.simplify import is_empty
from distfuse.pytorch.fx import strides
from distfuse.pytorch.fx.fx_meta import aten, example, prims
from distfuse.pytorch.lower.aten import writes
from distfuse.pytorch.lower.lowering import Lowering, Operand, lowers


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
@lowers(aten.alias, aten.detach, aten.lift_fresh)
def reshape(b: Lowering, x: Value, *args: Any) -> Value:
    return b.add(Reshape(b.shape), x)


@lowers(aten.as_strided.default)
def as_strided(b: Lowering, x: Value, *args: Any, **options: Any) -> Any:
    return reshape(b, x) if strides.is_reshape(b.node) else NotImplemented


@lowers(aten.expand)
def expand(b: Lowering, x: Value, *args: Any, **options: Any) -> Value:
    return compose.broadcast_to(b, x, b.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(b: Lowering, x: Value, shape: Shape, dims: Sequence[int]) -> Value:
    return compose.broadcast_to(b, x, b.shape, tuple(dims))


@lowers(aten.permute)
def permute(b: Lowering, x: Value, dims: Sequence[int]) -> Value:
    return b.add(Permute(tuple(d % x.ndim for d in dims)), x)


@lowers(aten.t)
def transpose(b: Lowering, x: Value) -> Value:
    return permute(b, x, range(x.ndim)[::-1])


@lowers(aten.slice.Tensor)
def slice_(
    b: Lowering, x: Value, dim: int = 0, start: Int | None = None, end: Any = None, step: int = 1
) -> Any:
    if not isinstance(step, int):
        return NotImplemented
    dim %= x.ndim
    start = _clamped(start, x.shape[dim])
    if _interleaves(b, x, dim, start, b.shape[dim], step):
        parts = b.add(Reshape(_with_axis(b.shape, dim + 1, step)), x)
        return reshape(b, b.add(Slice(dim + 1, start, 1), parts))
    return b.add(Slice(dim, start, b.shape[dim], step), x)


def _interleaves(b: Lowering, x: Value, dim: int, start: Int, length: Int, step: int) -> bool:
    """Returns whether a slice should go through a new axis that numbers interleaved parts.

    On a mesh, that lets the axis stay sharded, as when gates alternate with values.
    """
    is_part = step > 1 and x.shape[dim] == length * step and isinstance(start, int) and start < step
    return is_part and bool(b.meshes) and not writes.is_to_input(b, x)


@lowers(aten.select.int)
def select(b: Lowering, x: Value, dim: int, index: Int) -> Value:
    return reshape(b, b.add(Slice(dim % x.ndim, _clamped(index, x.shape[dim]), 1), x))


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split)
def split(b: Lowering, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    dim %= x.ndim
    shapes = [*map(b.shape_of, example(b.node))]
    if _stacks(b, shapes) and not writes.is_to_input(b, x):
        stack = b.add(Reshape(_with_axis(shapes[0], dim, len(shapes))), x)
        return [b.add(Reshape(s), b.add(Slice(dim, k, 1), stack)) for k, s in enumerate(shapes)]
    starts = itertools.accumulate((shape[dim] for shape in shapes), initial=0)
    return [b.add(Slice(dim, start, shape[dim]), x) for start, shape in zip(starts, shapes)]


@lowers(aten.cat.default)
def cat(b: Lowering, tensors: Sequence[Value], dim: int = 0) -> Value:
    if not (parts := [compose.cast(b, x, b.dtype) for x in tensors if not is_empty(x)]):
        return compose.full(b, b.shape, 0, b.dtype)
    dim %= parts[0].ndim
    if not _stacks(b, [x.shape for x in parts]):
        return b.add(Cat(dim), *parts)
    rows = (b.add(Reshape(_with_axis(x.shape, dim, 1)), x) for x in parts)
    return reshape(b, b.add(Cat(dim), *rows))


def _stacks(b: Lowering, shapes: Sequence[Shape]) -> bool:
    """Returns whether a split or cat should go through a new axis that numbers its equal parts.

    On a mesh, that lets a packed qkv be sharded within each part (fx/parameters/packed_qkv.py).
    """
    return bool(b.meshes) and len(set(shapes)) == 1


@lowers(aten.constant_pad_nd)
def pad(b: Lowering, x: Value, widths: Sequence[Int], value: Operand = 0) -> Value:
    assert not isinstance(value, Value)
    fill = compose.full(b, (), value, x.dtype)
    for k, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
        dim, (left, right) = x.ndim - k, (-n if less(n, 0) else 0 for n in (before, after))
        padded = compose.pad(b, x, dim, before + left, after + right, fill)
        x = b.add(Slice(dim, left, b.shape[dim]), padded)
    return x


@lowers(aten.slice_scatter)
def slice_scatter(
    b: Lowering,
    base: Value,
    part: Value,
    dim: int = 0,
    start: Int | None = None,
    end: Any = None,
    step: Int = 1,
) -> Any:
    if not isinstance(step, int):
        return NotImplemented
    dim, extent, part = dim % base.ndim, base.shape[dim], compose.cast(b, part, base.dtype)
    start = _clamped(start, extent)
    if is_empty(part):
        return base
    if _interleaves(b, base, dim, start, part.shape[dim], step):
        return _weave(b, base, part, dim, start, step)
    if not equal(part.shape[dim], extent):
        place = Slice(dim, start, part.shape[dim], step)
        at = [writes.Window(d) for d in range(base.ndim)]
        at[dim] = writes.Window(dim, start, step)
        if result := writes.put_back(b, base, place, part) or writes.write(b, base, at, part):
            return result
    if step > 1 and equal(part.shape[dim] * step, extent):
        return _weave(b, base, part, dim, start, step)
    if step > 1 and less(1, count := part.shape[dim]):
        # Each entry but the last is followed by those of the base that it steps over.
        rows = _with_axis((*part.shape[:dim], step, *part.shape[dim + 1 :]), dim, count - 1)
        covered = b.add(Slice(dim, start, (count - 1) * step), base)
        gaps = b.add(Slice(dim + 1, 1, step - 1), b.add(Reshape(rows), covered))
        most = b.add(Slice(dim, 0, count - 1), part)
        woven = b.add(Cat(dim + 1), b.add(Reshape(_with_axis(most.shape, dim + 1, 1)), most), gaps)
        last = b.add(Slice(dim, count - 1, 1), part)
        part = b.add(Cat(dim), b.add(Reshape(covered.shape), woven), last)
    end = start + part.shape[dim]
    before, after = b.add(Slice(dim, 0, start), base), b.add(Slice(dim, end, extent - end), base)
    return b.add(Cat(dim), before, part, after)


def _weave(b: Lowering, base: Value, part: Value, dim: int, start: Int, step: int) -> Value:
    """Replaces one entry of every `step` in `base`, along the whole axis."""
    parts = b.add(Reshape(_with_axis(part.shape, dim + 1, step)), base)
    ahead, behind = Slice(dim + 1, 0, start), Slice(dim + 1, start + 1, step - start - 1)
    entry = b.add(Reshape(_with_axis(part.shape, dim + 1, 1)), part)
    woven = b.add(Cat(dim + 1), b.add(ahead, parts), entry, b.add(behind, parts))
    return b.add(Reshape(base.shape), woven)


@lowers(aten.select_scatter)
def select_scatter(b: Lowering, base: Value, part: Value, dim: int, index: Int) -> Any:
    entry = b.add(Reshape(_with_axis(part.shape, dim % base.ndim, 1)), part)
    return slice_scatter(b, base, entry, dim, index)


@lowers(aten.slice_backward)
def slice_backward(b: Lowering, gradient: Value, shape: Shape, *place: Any) -> Any:
    return slice_scatter(b, compose.full(b, b.shape, 0, b.dtype), gradient, *place)


@lowers(aten.select_backward)
def select_backward(b: Lowering, gradient: Value, shape: Shape, *place: Any) -> Any:
    return select_scatter(b, compose.full(b, b.shape, 0, b.dtype), gradient, *place)


@lowers(aten.repeat)
def repeat(b: Lowering, x: Value, counts: Sequence[Int]) -> Value:
    extents = (1,) * (len(counts) - x.ndim) + x.shape
    tiled = tuple(itertools.chain(*zip(counts, extents)))
    axes = tuple(range(1, len(tiled), 2))
    return reshape(b, b.add(Broadcast(tiled, axes), b.add(Reshape(extents), x)))


def _with_axis(shape: Shape, dim: int, extent: Int) -> Shape:
    return (*shape[:dim], extent, *shape[dim:])


def _clamped(position: Int | None, extent: Int) -> Int:
    """Resolves a slice's start as Python does: negative from the end, and within the extent."""
    if position is None:
        return 0
    if less(position, 0):
        return position + extent if at_most(0, position + extent) else 0
    return position if at_most(position, extent) else extent
