"""Classes the blocks of an attention mask as partial, full or empty, on the device.

`flash_attention.py` asks for this where a mask is more than a band. One reduction evaluates the
mask without storing it, and counts its true elements in squares of 64. Each kernel's list follows
from those counts. They are all ordinary nodes, so the builder shares them among the kernels and the
layers that have the same mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.expand_formula import expand
from distfuse.ir.expr import ceildiv
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.flash import FlashConfig, Part
from distfuse.ir.ops.attention.formulas import Axes, Axis, Read, Variable
from distfuse.ir.ops.attention.op import FIRST_CAPTURE, AttentionPass
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.scan_sort import ArgSort
from distfuse.ir.ops.views import Broadcast, Permute, Reshape

_SQUARE = 64
_EMPTY = 2  # The class of a partial block is 0, and that of a full one 1.


def block_list(
    b: Builder, op: AttentionPass, args: Sequence[Value], part: Part, config: FlashConfig
) -> list[Value]:
    """Returns the two tensors that `flash.Operands` describes. `args` are the pass's operands."""
    sides = (config.rows // config.heads, config.columns)[:: -1 if part.is_transposed else 1]
    square = [math.gcd(_SQUARE, side) for side in sides]
    mask = dense_mask(b, op, args, square)
    counts = _sums(b, compose.cast(b, mask, DType.i32), 1, *square)
    # A tile that has several heads of a group needs the blocks that any of them does.
    heads = 1
    if counts.shape[1] != 1 and (part.is_transposed or config.heads > 1):
        heads = specialise(args[0].shape[1]) // specialise(args[1].shape[1])
    counts = _sums(b, counts, heads, *(side // n for side, n in zip(sides, square)))
    if part.is_transposed:
        counts = b.add(Permute((0, 1, 3, 2)), counts)
    is_used = compose.apply(b, fn.GT, counts, 0)
    is_full = compose.apply(b, fn.EQ, counts, heads * math.prod(sides))
    classes = compose.apply(b, Where(), is_used, compose.cast(b, is_full, DType.i32), _EMPTY)
    shape = (*classes.shape[:3], 2, classes.shape[3])
    limits = b.add(Broadcast(shape, (3,)), compose.cast(b, b.add(Iota(2)), DType.i32))
    is_within = b.add(fn.LE, b.add(Broadcast(shape, (0, 1, 2, 4)), classes), limits)
    totals = compose.reduce(b, SUM, compose.cast(b, is_within, DType.i32), (4,))
    return [b.add(ArgSort(3, descending=False, stable=True), classes), totals]


def dense_mask(
    b: Builder, op: AttentionPass, args: Sequence[Value], multiples: Sequence[int] = (1, 1)
) -> Value:
    """Returns the mask as a value, with one sample and one head unless it depends on them.

    It is padded with false to `multiples` of queries and keys. What it reads is padded for that,
    since a padded mask would be stored.
    """
    assert op.mask
    steps = dict(zip((Axis.QUERY, Axis.KEY), multiples))

    def widened(x: Value, axes: Axes) -> Value:
        for dim, axis in enumerate(axes):
            x = padded(b, x, dim, steps.get(axis, 1))
        return x

    read = {a for x in op.mask.steps() if isinstance(x.op, Read) for a in op.captures[x.op.capture]}
    leading = (args[0].shape[axis] if axis in read else 1 for axis in (Axis.BATCH, Axis.HEAD))
    queries, keys = (widened(x, (axis,)) for x, axis in zip(args[3:], steps))
    shape = (*leading, *queries.shape, *keys.shape)
    captures = [(widened(x, axes), axes) for x, axes in zip(args[FIRST_CAPTURE:], op.captures)]
    mask = expand(b, op.mask, shape, {Variable.QUERY: queries, Variable.KEY: keys}, captures)
    for dim, length in ((2, args[0].shape[2]), (3, args[1].shape[2])):
        if shape[dim] != length:
            exists = compose.apply(b, fn.LT, b.add(Iota(shape[dim])), length)
            mask = b.add(fn.BITWISE_AND, mask, b.add(Broadcast(shape, (dim,)), exists))
    return mask


def padded(b: Builder, x: Value, dim: int, multiple: int) -> Value:
    """Appends zeros up to a multiple.

    A symbolic length gets at least two, since a margin of 0 or 1 would need a plan of its own.
    """
    length = x.shape[dim]
    if length % multiple == 0:
        return x
    whole = ceildiv(length, multiple) if isinstance(length, int) else length // multiple + 2
    return compose.pad(b, x, dim, 0, whole * multiple - length, b.constant(0, x.dtype))


def _sums(b: Builder, x: Value, *sides: int) -> Value:
    """Sums boxes with these sides along the heads, the queries and the keys."""
    for dim, side in enumerate(sides, 1):
        x = padded(b, x, dim, side)
    boxes = (n for length, side in zip(x.shape[1:], sides) for n in (length // side, side))
    return compose.reduce(b, SUM, b.add(Reshape((x.shape[0], *boxes)), x), (2, 4, 6))
