"""Lowering rules for max pooling with small windows, as elementwise ops on shifted views.

So pooling fuses with the norm and the activation beside it, and its gradient needs no atomics: each
pixel looks at the few windows that cover it. Other windows are left to PyTorch.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.shapes import Dims, inverse, pick, with_entry
from distfuse.pytorch.fx.fx_meta import aten, example, order_of
from distfuse.pytorch.lower.lowering import Lowering, lowers

_MAX_WINDOW = 9  # elements


class _Window(NamedTuple):
    """The windows along one axis of the image."""

    dim: int  # among the axes in memory order
    size: int
    stride: int
    padding: int
    pixels: int
    windows: int


@lowers(aten.max_pool2d_with_indices.default)
def max_pool(b: Lowering, x: Value, *geometry: Any) -> Any:
    order = order_of(example(b.node)[0])
    if not (windows := _windows(x, b.shape, order, *geometry)):
        return NotImplemented
    x = b.add(Permute(order), x)
    padded, width = x, windows[1].pixels
    for w in windows:
        beyond = (w.windows - 1) * w.stride + w.size - w.padding - w.pixels
        fill = compose.full(b, (), -math.inf, x.dtype)
        padded = compose.pad(b, padded, w.dim, w.padding, max(beyond, 0), fill)

    # As in PyTorch, the first of equal numbers wins, and the last NaN. Padding never does.
    shape = pick(b.shape, order)
    starts = [_line(b, w.dim, w.windows, w.stride, -w.padding, shape) for w in windows]
    corner = _index(b, starts, width)
    index = _index(b, [compose.apply(b, fn.MAXIMUM, start, 0) for start in starts], width)
    best = compose.full(b, shape, -math.inf, x.dtype.arithmetic)
    for offsets in itertools.product(*(range(w.size) for w in windows)):
        tap = padded
        for w, offset in zip(windows, offsets):
            tap = b.add(Slice(w.dim, offset, w.windows, w.stride), tap)
        tap = compose.cast(b, tap, best.dtype)
        wins = b.add(fn.BITWISE_OR, b.add(fn.GT, tap, best), b.add(fn.NE, tap, tap))
        here = compose.apply(b, fn.ADD, corner, offsets[0] * width + offsets[1])
        best, index = b.add(Where(), wins, tap, best), b.add(Where(), wins, here, index)
    results = compose.cast(b, best, x.dtype), compose.cast(b, index, DType.i64)
    return [b.add(Permute(inverse(order)), y) for y in results]


@lowers(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(b: Lowering, grad: Value, x: Value, *rest: Any) -> Any:
    *geometry, index = rest
    order = order_of(example(b.node))
    if not (windows := _windows(x, grad.shape, order, *geometry)):
        return NotImplemented
    shape = pick(x.shape, order)
    grad, index = (b.add(Permute(order), y) for y in (grad, index))
    own = _index(b, [_line(b, w.dim, w.pixels, 1, 0, shape) for w in windows], windows[1].pixels)
    zero, shares = compose.full(b, shape, 0, grad.dtype.arithmetic), []
    for backs in itertools.product(*(range(-(-w.size // w.stride)) for w in windows)):
        share, winner = grad, index
        for w, back in zip(windows, backs):
            share, winner = (_at_pixels(b, y, w, back) for y in (share, winner))
        has_won = b.add(fn.EQ, compose.cast(b, winner, DType.i32), own)
        shares.append(b.add(Where(), has_won, compose.cast(b, share, zero.dtype), zero))
    total = functools.reduce(functools.partial(b.add, fn.ADD), shares)
    return b.add(Permute(inverse(order)), compose.cast(b, total, b.dtype))


def _windows(
    x: Value,
    pooled: Sequence[Int],
    order: Dims,
    size: Sequence[Int],
    stride: Sequence[Int] = (),
    padding: Sequence[Int] = (0,),
    dilation: Sequence[Int] = (1,),
    ceil_mode: bool = False,
) -> list[_Window] | None:
    """Returns the windows down and across, unless they are large, dilated or of symbolic sizes."""
    pairs = [[*numbers, *numbers][:2] for numbers in (size, stride or size, padding)]
    dims = [order.index(d) for d in range(x.ndim)[-2:]]
    fields: list[Any] = [*zip(dims, *pairs, x.shape[-2:], pooled[-2:])]
    if not all(isinstance(n, int) and n < 1 << 15 for numbers in fields for n in numbers):
        return None  # The limit keeps a pixel's index in 32 bits.
    down, across = windows = [_Window(*numbers) for numbers in fields]
    is_small = down.size * across.size <= _MAX_WINDOW and all(n == 1 for n in dilation)
    return windows if is_small and x.dtype.category is Category.FLOAT else None


def _line(b: Lowering, dim: int, count: int, step: int, start: int, shape: Sequence[Int]) -> Value:
    """Returns start, start + step, ... along `dim` of a tensor of this shape."""
    steps = compose.apply(b, fn.MUL, compose.cast(b, b.add(Iota(count)), DType.i32), step)
    return compose.broadcast_to(b, compose.apply(b, fn.ADD, steps, start), tuple(shape), (dim,))


def _index(b: Lowering, position: Sequence[Value], width: int) -> Value:
    return b.add(fn.ADD, compose.apply(b, fn.MUL, position[0], width), position[1])


def _at_pixels(b: Lowering, y: Value, w: _Window, back: int) -> Value:
    """Gives each pixel the `y` of the last window to start by it, or of one `back` before that.

    It is zero where there is no such window.
    """
    count = (w.pixels - 1 + w.padding) // w.stride + 1
    zero = compose.full(b, (), 0, y.dtype)
    y = compose.pad(b, y, w.dim, back, max(count - back - w.windows, 0), zero)
    before, (length, *after) = y.shape[: w.dim], y.shape[w.dim :]
    dims = tuple(d + (d > w.dim) for d in range(y.ndim))
    repeated = compose.broadcast_to(b, y, (*before, length, w.stride, *after), dims)
    merged = b.add(Reshape(with_entry(y.shape, w.dim, length * w.stride)), repeated)
    return b.add(Slice(w.dim, w.padding, w.pixels), merged)
