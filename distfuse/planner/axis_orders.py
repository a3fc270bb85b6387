"""Propagates the memory order of axes from a graph's inputs to its other values.

A result follows its operands, so that a kernel reads and writes in the same order: the sum of two
channels-last tensors is channels-last. `layouts` gives buffers these orders, and `split_reductions`
uses them to tell a reduction of rows from one of columns.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Opaque, Pointwise
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.shapes import Dims, Shape, reshape_groups

# The slowest axis comes first. None is row-major, but gives way to another operand's order.
Order: TypeAlias = Dims | None
_ANY: Dims = ()  # of a value that fills no memory of its shape, such as a broadcast


def orders_of(node: Node, known: Mapping[Value, Order]) -> dict[Value, Order]:
    """Returns the orders of the node's results, given the `known` orders of its operands."""
    op, result = node.op, node.results[0]
    if isinstance(op, Opaque):
        return {value: op.result_order(k, value.ndim) for k, value in enumerate(node.results)}
    given = [known.get(x) if x.ndim else _ANY for x in node.args]
    inherited = next(filter(None, given), None if None in given else _ANY)
    order = None
    match op:
        case Input(layout=layout) if layout and layout.is_dense(result.shape):
            order = tuple(range(result.ndim))
        case Input(layout=layout) if layout:
            expanded = any(
                stride == 0 and n != 1 for n, stride in zip(result.shape, layout.strides)
            )
            order = _ANY if expanded else layout.order()
        case Copy(order=fixed) if fixed is not None:
            order = fixed
        case Broadcast(dims=dims) if any(
            n != 1 for d, n in enumerate(result.shape) if d not in dims
        ):
            order = _ANY
        case Permute() | Reshape() if inherited == _ANY:
            order = _ANY
        case Pointwise() | Slice() | Cat():
            order = inherited
        case Permute(dims):
            order = tuple(map(dims.index, inherited or range(len(dims))))
        case Reshape() if inherited:
            order = _reshaped(inherited, node.args[0].shape, result.shape)
        case Reduce() if inherited and type(op) is Reduce:
            kept = op.kept(len(inherited))
            order = tuple(kept.index(d) for d in inherited if d in kept)
    return {result: order}


def _reshaped(order: Dims, source: Shape, target: Shape) -> Order:
    """Puts each new axis where the fastest of the axes that it comes from was."""
    if order == tuple(range(len(order))):
        return None
    groups = reshape_groups(source, target)
    places = {d: max(map(order.index, old), default=0) for old, new in groups for d in new}
    if [*places.values()] == sorted(places.values()):
        return None
    return tuple(sorted(range(len(target)), key=lambda d: places.get(d, -1)))
