"""Propagates the memory order of axes from a graph's inputs to its other values.

A result follows its operands, so that a kernel reads and writes in the same order: the sum of two
channels-last tensors is channels-last. `layouts` gives buffers these orders, and `split_reductions`
uses them to tell a reduction of rows from one of columns. Only a table that is broadcast widely
follows its readers instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from distfuse.ir.expr import product
from distfuse.ir.graph import Graph, Node, Value, upstream
from distfuse.ir.guards import current
from distfuse.ir.op import Opaque, Pointwise, View
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.shapes import Dims, Shape, reshape_groups

# The slowest axis comes first. None is row-major, but gives way to another operand's order.
Order: TypeAlias = Dims | None
_ANY: Dims = ()  # of a value that fills no memory of its shape, such as a broadcast
_LEAST_REPEATS, _LEAST_READS = 4, 1 << 18


def fastest_axis(shape: Shape, order: Order) -> int | None:
    """Axes of size 1 do not count."""
    return next((d for d in reversed(order or range(len(shape))) if shape[d] != 1), None)


def is_widely_broadcast(table: Value, result: Value) -> bool:
    own, reads = (current(product(x.shape)) for x in (table, result))
    return reads >= max(_LEAST_REPEATS * own, _LEAST_READS)


def orders_in(graph: Graph) -> dict[Value, Order]:
    orders: dict[Value, Order] = {}
    for node in (*(value.node for value in graph.inputs), *graph.nodes):
        orders.update(orders_of(node, orders))
    return orders


def orders_of_tables(graph: Graph, fixed: Iterable[Value]) -> dict[Value, Dims]:
    """Returns their readers' orders, for the widely broadcast values that would lie across those.

    RoPE's sines come from a transposed product, and every head would read them with a stride. What
    the `fixed` values take their order from stays as it is.
    """
    orders, wanted = orders_in(graph), dict[Value, Dims]()

    for node in reversed(graph.nodes):
        result = node.results[0]
        if result in wanted:
            for x in node.args:
                if (order := _of_operand(node, x, wanted[result])) is not None:
                    wanted.setdefault(x, order)
        elif isinstance(node.op, Pointwise) and orders[result] != _ANY:
            order = orders[result] or tuple(range(result.ndim))
            wanted.update((x, order) for x in node.args if _is_table(x, order))

    def has_own_order(x: Value) -> bool:
        is_fixed = isinstance(op := x.node.op, Copy) and op.order is not None
        return is_fixed or orders[x] == _ANY or not isinstance(op, Pointwise | View)

    kept = {*upstream(fixed, stop=has_own_order)}
    across = (
        x for x in wanted if fastest_axis(x.shape, wanted[x]) != fastest_axis(x.shape, orders[x])
    )
    return {x: wanted[x] for x in across if not has_own_order(x) and x.node not in kept}


def _is_table(x: Value, order: Dims) -> bool:
    """Whether `x` is a wide broadcast that varies along the fastest axis, unlike a row's mean."""
    if not isinstance(op := x.node.op, Broadcast) or len(op.dims) < 2:
        return False
    return fastest_axis(x.shape, order) in op.dims and is_widely_broadcast(x.node.args[0], x)


def _of_operand(node: Node, x: Value, order: Dims) -> Dims | None:
    """Returns the order of the operand `x` that suits this order of the node's result."""
    match node.op:
        case Copy(order=fixed) if fixed is not None:
            return None
        case Pointwise() | Slice() | Cat() if x.ndim == len(order):
            return order
        case Broadcast(dims=dims):
            return tuple(dims.index(d) for d in order if d in dims)
        case Permute(dims):
            return tuple(dims[d] for d in order)
        case Reshape():
            return _reshaped(order, node.results[0].shape, x.shape) or tuple(range(x.ndim))
    return None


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
