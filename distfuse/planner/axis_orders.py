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
from distfuse.ir.ops.views import Permute, Slice
from distfuse.ir.shapes import Dims

Order: TypeAlias = Dims | None  # slowest axis first; None if there is no preference


def orders_of(node: Node, known: Mapping[Value, Order]) -> dict[Value, Order]:
    """Returns the orders of the node's results, given the `known` orders of its operands."""
    op, result = node.op, node.results[0]
    if isinstance(op, Opaque):
        return {value: op.result_order(k, value.ndim) for k, value in enumerate(node.results)}
    inherited = next(filter(None, map(known.get, node.args)), None)
    order = None
    match op:
        case Input(layout=layout) if layout and layout.is_dense(result.shape):
            order = tuple(range(result.ndim))
        case Input(layout=layout) if layout:
            expanded = any(
                stride == 0 and n != 1 for n, stride in zip(result.shape, layout.strides)
            )
            order = None if expanded else layout.order()
        case Copy(order=fixed) if fixed is not None:
            order = fixed
        case Pointwise() | Slice():
            order = inherited
        case Permute(dims):
            order = tuple(map(dims.index, inherited or range(len(dims))))
        case Reduce() if inherited and type(op) is Reduce:
            kept = op.kept(len(inherited))
            order = tuple(kept.index(d) for d in inherited if d in kept)
    return {result: order}
