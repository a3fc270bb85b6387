"""Ops that query sizes, and ops that move elements without changing them.

The latter become views, which are index arithmetic inside whichever kernel reads them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from distfuse.codegen.elements import Element, walk
from distfuse.codegen.schedule import Axis
from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import Extents, ScalarLike, ScalarValue, Tracer, VectorValue
from distfuse.ir import compose
from distfuse.ir.expr import Int, product, symbols
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, differ, equal, less
from distfuse.ir.op import Pointwise, View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.copies import Boundary
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice

# Each element of a concatenation tests every piece, and each piece is a parameter of the kernel.
_MAX_PIECES = 32


@operator
def shape(b: Tracer, arg: Value) -> VectorValue:
    return VectorValue(tuple(tensor_sizes(b, arg)))


@operator
def tensor_sizes(b: Tracer, arg: Value) -> list[ScalarValue]:
    return [b.scalar(extent) for extent in arg.shape]


@operator
def size(b: Tracer, arg: Value, dim: int) -> ScalarValue:
    return b.scalar(arg.shape[b.axis(dim, arg.ndim)])


@operator
def at(b: Tracer, arg: Extents, index: int) -> ScalarValue:
    if not -len(arg) <= index < len(arg):
        raise b.error(f"a vector of {len(arg)} entries has no entry {index}")
    return ScalarValue(b.value(arg[index]))


@operator
def broadcast(b: Tracer, arg: Value, is_broadcast_dim: Sequence[bool]) -> Value:
    """Inserts an axis of size 1 for each True."""
    new = tuple(d for d, flag in enumerate(is_broadcast_dim) if flag)
    if len(is_broadcast_dim) - len(new) != arg.ndim:
        raise b.error(f"{list(is_broadcast_dim)} must have a False for each of {arg.ndim} axes")
    return compose.restore_axes(b, arg, new)


@operator
def broadcast_in_dim(b: Tracer, arg: Value, shape: Extents, broadcast_dims: Sequence[int]) -> Value:
    """Axis i of `arg` becomes axis `broadcast_dims[i]` of `shape`, where -1 keeps a size."""
    dims = tuple(broadcast_dims)
    if len(dims) != arg.ndim or dims != tuple(d for d in range(len(shape)) if d in dims):
        raise b.error(
            f"broadcast_dims must place each of {arg.ndim} axes, in rising order, among "
            f"{len(shape)} axes, which {list(dims)} does not"
        )
    own = dict(zip(dims, arg.shape))
    target = tuple(own.get(d, 1) if n == -1 else n for d, n in enumerate(b.shape(shape, lowest=-1)))
    return compose.broadcast_to(b, arg, target, dims)


@operator
def expand(b: Tracer, arg: Value, shape: Extents) -> Value:
    if len(shape) != arg.ndim:
        raise b.error(f"the shape has {len(shape)} sizes for {arg.ndim} axes")
    return broadcast_in_dim(b, arg, shape, range(arg.ndim))


@operator
def repeat(b: Tracer, arg: Value, repeats: Extents) -> Value:
    """Tiles the whole tensor, as `Tensor.repeat` does. Extra counts make new leading axes."""
    if len(repeats) < arg.ndim:
        raise b.error(f"{len(repeats)} counts are too few for {arg.ndim} axes")
    extents = (1,) * (len(repeats) - arg.ndim) + arg.shape
    pairs = list(zip(b.shape(repeats), extents))
    digits = tuple(n for pair in pairs for n in pair)
    own = tuple(range(len(digits) - 2 * arg.ndim + 1, len(digits), 2))
    tiled = tuple(b.computed(count * extent) for count, extent in pairs)
    return b.add(Reshape(tiled), b.add(Broadcast(digits, own), arg))


@operator
def squeeze(b: Tracer, arg: Value, dims: Sequence[int], squeeze_expanded: bool = False) -> Value:
    axes = b.axes(dims, arg.ndim)
    for axis in axes:
        if squeeze_expanded and (b.is_abstract or _is_expanded(arg, axis)):
            arg = b.add(Slice(axis, 0, 1), arg)
        elif differ(arg.shape[axis], 1):
            wanted = "is not expanded and " * squeeze_expanded + "does not have size 1"
            raise b.error(f"axis {axis} of {list(arg.shape)} {wanted}")
    return b.add(Reshape(tuple(n for d, n in enumerate(arg.shape) if d not in axes)), arg)


def _is_expanded(x: Value, axis: int) -> bool:
    """Whether the axis is not empty, and `x` provably reads the same elements all along it."""
    axes = [Axis(f"i{d}", extent) for d, extent in enumerate(x.shape)]

    def is_source(element: Element) -> bool:
        return not isinstance(element.value.node.op, View | Pointwise)

    for element, _ in walk([Element(x, tuple(a.index for a in axes))], is_source):
        value, index, mask = element
        op = value.node.op
        place = [op.layout.address(index)] if isinstance(op, Input) and op.layout else index
        if is_source(element) and any(axes[axis] in symbols(i) for i in (*place, *mask)):
            return False
    return less(0, x.shape[axis])


@operator
def reshape(b: Tracer, arg: Value, new_shape: Extents) -> Value:
    """Gives the tensor a new shape, in which one size may be -1 and is then inferred."""
    target, count = list(b.shape(new_shape, lowest=-1)), product(arg.shape)
    problem = f"cannot reshape {list(arg.shape)} to {target}"
    if -1 in target:
        free = target.index(-1)
        rest = product(target[:free] + target[free + 1 :])
        if target.count(-1) > 1 or equal(rest, 0):
            raise b.error(f"{problem}: the size that -1 stands for is ambiguous")
        target[free] = b.computed(count // rest)
    if differ(product(target), count):
        raise b.error(problem)
    return b.add(Reshape(tuple(target)), arg)


@operator
def permute(b: Tracer, arg: Value, dims: Sequence[int]) -> Value:
    return b.add(Permute(b.permutation(dims, arg.ndim)), arg)


@operator
def slice_(
    b: Tracer,
    arg: Value,
    start_indices: Extents,
    end_indices: Extents,
    strides: Extents | None = None,
    manual_normalization: bool = False,
) -> Value:
    """Slices each axis, with the bounds clamped to it.

    A negative bound counts from the end of the axis, but only if it is not a constant.
    """
    steps = (1,) * arg.ndim if strides is None else strides
    if not len(start_indices) == len(end_indices) == len(steps) == arg.ndim:
        raise b.error(
            f"the starts, ends and strides must each have an entry for each of {arg.ndim} axes"
        )
    for dim, extent in enumerate(arg.shape):
        start, end, step = (
            b.integer(start_indices[dim]),
            b.integer(end_indices[dim]),
            b.number(steps[dim]),
        )
        if step is not None and (not isinstance(step, int) or step < 1):
            raise b.error(f"the stride on axis {dim}, {step}, must be a positive integer")
        if b.is_abstract and (less(start, 0) or less(end, start)):
            raise b.error(
                f"the range {start}:{end} on axis {dim} must not start below 0 or after its end"
            )
        start = _clamped(start, 0, extent)
        length = (_clamped(end, start, extent) - start + (step or 1) - 1) // (step or 1)
        is_unknown = b.is_abstract and (step is None or not isinstance(extent, int))
        arg = b.add(
            Slice(dim, start, b.unknown() if is_unknown else b.computed(length), step or 1), arg
        )
    return arg


def _clamped(index: Int, low: Int, extent: Int) -> Int:
    index = index + extent if less(index, 0) else index
    return extent if at_most(extent, index) else low if less(index, low) else index


@operator
def pad(b: Tracer, arg: Value, pad_widths: Extents, value: ScalarLike | None = None) -> Value:
    """Pads by (before, after) widths, from the last axis backwards. Negative widths crop."""
    if len(pad_widths) % 2 or len(pad_widths) > 2 * arg.ndim:
        raise b.error(f"{len(pad_widths)} widths are not pairs for at most {arg.ndim} axes")
    fill = b.value(False if value is None else value)
    # A Scalar has a declared type, which must suit; a Python number only has to fit.
    given, wanted = fill.dtype.category, arg.dtype.category
    if given > wanted or (given < wanted and isinstance(value, ScalarValue)):
        raise b.error(
            f"a {arg.dtype.torch} tensor cannot be padded with a {fill.dtype.torch} value"
        )
    fill = compose.cast(b, fill, arg.dtype)
    widths = [b.integer(width) for width in pad_widths]
    for dim, before, after in zip(reversed(range(arg.ndim)), widths[::2], widths[1::2]):
        extent = before + arg.shape[dim] + after
        if less(extent, 0):
            raise b.error(
                f"the widths {before} and {after} crop more than "
                f"the {arg.shape[dim]} elements of axis {dim}"
            )
        grown = compose.pad(b, arg, dim, _positive(before), _positive(after), fill)
        arg = b.add(Slice(dim, _positive(-before), b.computed(extent)), grown)
    return arg


def _positive(width: Int) -> Int:
    return width if less(0, width) else 0


@operator
def cat(b: Tracer, tensors: Sequence[Value], dim: int = 0, manual_padding: bool = False) -> Value:
    """Concatenates. With `manual_padding`, each tensor is already zero-padded to the result."""
    if not tensors:
        raise b.error("there are no tensors to join")
    if len({x.ndim for x in tensors}) > 1:
        raise b.error(f"its operands must have one rank, not {[x.ndim for x in tensors]}")
    b.require_same_dtype(*tensors)
    axis = b.axis(dim, tensors[0].ndim)
    if manual_padding:
        return functools.reduce(functools.partial(b.add, fn.ADD), tensors)
    while len(tensors) > _MAX_PIECES:
        runs = [tensors[k : k + _MAX_PIECES] for k in range(0, len(tensors), _MAX_PIECES)]
        tensors = [b.add(Boundary(), _joined(b, run, axis)) for run in runs]
    return _joined(b, tensors, axis)


def _joined(b: Tracer, pieces: Sequence[Value], axis: int) -> Value:
    whole = b.add(Cat(axis), *pieces)
    return b.add(Slice(axis, 0, b.computed(whole.shape[axis])), whole)


@operator
def triu(b: Tracer, input: Value, diagonal: int = 0) -> Value:
    """Zeroes what lies below that diagonal of the last two axes."""
    if input.ndim < 2:
        raise b.error(f"it takes at least two axes, not {input.ndim}")
    kept = compose.apply(b, fn.GE, compose.diagonals(b, input.shape[-2:]), diagonal)
    return compose.apply(b, Where(), kept, input, 0)
