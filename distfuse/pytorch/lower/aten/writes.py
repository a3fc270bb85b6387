"""Lowers a write to a part of an input as one scatter into the whole input.

Functionalisation spells `cache[0, :, pos] = k` as a write to a view, which is then put back:

    row = index_put(select(cache, 0, 0), [None, pos], k)
    new = select_scatter(cache, row, 0, 0)
    copy_(cache, new)

The rule for `index_put` calls `write`, which carries the coordinates of the written elements back
through the views, scatters into `cache` itself, and returns the same views of the result. The rule
for `select_scatter` then finds, by `put_back`, that nothing is left to do. So the graph has a chain
of scatters from the input to its `Update`, which planner/in_place.py runs in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import fx

from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Value, post_order
from distfuse.ir.guards import equal
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.leaves import Input, Iota
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.shapes import Dims, Shape, inverse, pick, reshape_groups
from distfuse.ir.simplify import is_empty
from distfuse.pytorch.fx.fx_meta import aten, operator_of, viewed
from distfuse.pytorch.lower.lowering import Lowering

_PUTTING_BACK = (aten.slice_scatter, aten.select_scatter)
_WRITES = (
    *_PUTTING_BACK,
    *(aten.index_put, aten._unsafe_index_put, aten.index_copy, aten.index_fill),
    *(aten.scatter, aten.scatter_add),
)
_ATOMIC = (DType.f32, DType.f64, DType.i32, DType.i64)  # the types that a scatter can add in


@dataclass(frozen=True)
class Window:
    """The coordinate `start + step * i`, where i runs along `axis` of the values, or is 0."""

    axis: int | None
    start: Int = 0
    step: int = 1


# Where each of the values goes along one axis. A tensor of indices broadcasts to the values' shape.
Coordinate: TypeAlias = Window | Value


def is_to_input(b: Lowering, x: Value) -> bool:
    """Returns whether `x` lies in an input, which ends up holding the current node's result."""
    root = _path(x)[-1]
    if not (isinstance(root.node.op, Input) or root in b.written_through):
        return False
    return any(node.target is aten.copy_.default for node, _ in post_order([b.node], _carriers))


def write(
    b: Lowering, x: Value, at: Sequence[Coordinate], values: Value, *, adds: bool = False
) -> Value | None:
    """Returns `x` with `values` at these coordinates, or None to ask for an ordinary scatter."""
    if is_empty(x) or is_empty(values) or (adds and x.dtype not in _ATOMIC):
        return None
    if not is_to_input(b, x):
        return None
    *views, root = _path(x)
    for view in views:
        at = _in_operand(b, view, at, values.shape)
    if (new := _scatter(b, root, at, values, adds)) is None:
        return None
    b.written_through[new] = path = _replayed(b, views, new)
    return path[0]


def put_back(b: Lowering, base: Value, place: Slice, part: Value) -> Value | None:
    """Returns `base` with `part` at `place`, if the write that made `part` has put it there."""
    (*views, old), new = _path(base), _path(part)[-1]
    if part not in b.written_through.get(new, ()) or new.node.args[0] is not old:
        return None
    result = _replayed(b, views, new)[0]
    return result if b.add(place, result) is part else None


def _carriers(node: fx.Node) -> list[fx.Node]:
    """Returns the users that pass the node's elements on, towards a write to an input."""
    return [
        user
        for user in node.users
        if viewed(user) is node
        or (operator_of(user) in _WRITES and user.args[0] is node)
        or (operator_of(user) in (*_PUTTING_BACK, aten.copy_) and user.args[1] is node)
    ]


def _path(x: Value) -> list[Value]:
    """Returns `x`, the value that it is a view of, and so on."""
    path = [x]
    while isinstance(path[-1].node.op, Permute | Reshape | Slice):
        path += path[-1].node.args
    return path


def _replayed(b: Lowering, views: Sequence[Value], root: Value) -> list[Value]:
    """Returns the path of the same views, taken of another root."""
    path = [root]
    for view in reversed(views):
        path.append(b.add(view.node.op, path[-1]))
    return path[::-1]


def _in_operand(
    b: Lowering, view: Value, at: Sequence[Coordinate], shape: Shape
) -> list[Coordinate]:
    """Maps coordinates in a view to those in its operand. `shape` is that of the values."""
    op, (x,), result = view.node.op, view.node.args, list(at)
    if isinstance(op, Permute):
        return [at[d] for d in inverse(op.dims)]
    if isinstance(op, Slice):
        if isinstance(old := at[op.dim], Window):
            result[op.dim] = Window(old.axis, op.start + op.step * old.start, op.step * old.step)
        else:
            scaled = compose.apply(b, fn.MUL, old, op.step)
            result[op.dim] = compose.apply(b, fn.ADD, scaled, op.start)
        return result
    result = [Window(None)] * x.ndim
    for dims, inner in reshape_groups(view.shape, x.shape):
        if len(dims) == len(inner) == 1:
            result[inner[0]] = at[dims[0]]
            continue
        flat, *others = (_indices(b, at[d], view.shape[d], shape) for d in dims)
        for d, index in zip(dims[1:], others):
            flat = compose.apply(b, fn.ADD, compose.apply(b, fn.MUL, flat, view.shape[d]), index)
        for d in reversed(inner[1:]):
            result[d] = compose.apply(b, fn.MOD, flat, x.shape[d])
            flat = compose.apply(b, fn.DIV, flat, x.shape[d])
        result[inner[0]] = flat
    return result


def _indices(b: Lowering, at: Coordinate, extent: Int, shape: Shape) -> Value:
    """Returns a coordinate as a tensor, whose extent is 1 wherever it does not vary."""
    if isinstance(at, Value):
        return b.add(Reshape((1,) * (len(shape) - at.ndim) + at.shape), at)
    lengths = tuple(n if d == at.axis else 1 for d, n in enumerate(shape))
    window = b.add(Slice(0, at.start, product(lengths), at.step), b.add(Iota(extent)))
    return b.add(Reshape(lengths), window)


def _scatter(
    b: Lowering, root: Value, at: Sequence[Coordinate], values: Value, adds: bool
) -> Value | None:
    """Scatters into `root`, whose axes the values are first reshaped to follow.

    An axis that is written whole needs no index, so it stays a factor, which can be sharded.
    """
    shape, groups = values.shape, dict[int, Dims]()  # the values' axes that go along each of root's
    for d, c in enumerate(at):
        if isinstance(c, Window):
            axes = () if c.axis is None else (c.axis,)
            if equal(product(pick(shape, axes)), root.shape[d]):
                groups[d] = axes
    if not (dims := tuple(d for d in range(root.ndim) if d not in groups)):
        return None
    for d in dims:
        groups[d] = (c.axis,) if isinstance(c := at[d], Window) and c.axis is not None else ()
    others = [v for v in range(len(shape)) if not any(v in axes for axes in groups.values())]
    groups[next((d for d in dims if isinstance(at[d], Value)), dims[0])] += tuple(others)
    ordered = [groups[d] for d in range(root.ndim)]

    def arranged(x: Value) -> Value:
        spread = {v for axes in ordered if product(pick(x.shape, axes)) != 1 for v in axes}
        x = compose.broadcast_to(b, x, tuple(n if v in spread else 1 for v, n in enumerate(shape)))
        merged = tuple(product(pick(x.shape, axes)) for axes in ordered)
        return b.add(Reshape(merged), b.add(Permute(sum(ordered, ())), x))

    values = arranged(compose.cast(b, values, root.dtype))
    indices = (arranged(_indices(b, at[d], root.shape[d], shape)) for d in dims)
    spread = (compose.broadcast_to(b, index, values.shape) for index in indices)
    return b.add(Scatter(dims, adds), root, *spread, values)
