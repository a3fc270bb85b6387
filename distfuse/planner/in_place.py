"""Finds the scatters that can write straight into an argument, as the writes to a KV cache do.

The graph states such a write functionally, as a chain from an input to its `Update`:

    %3 = Scatter(%0, indices, values)
    %4 = Scatter(%3, other indices, other values)
    %5 = Update[position 0](%4)

`planner.plan` marks the chain before partitioning, so that it keeps the argument's sharding. Then
`layouts` turns each scatter into a `PartialUpdate`, and drops the `Update`.
"""

from __future__ import annotations

from dataclasses import replace

from distfuse.codegen.segment import Storage, strided_in
from distfuse.ir.expr import Int
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most
from distfuse.ir.op import View
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import Layout


def in_place_scatters(graph: Graph) -> dict[Node, int]:
    """Maps each scatter of such a chain to the position of the argument that it writes to."""
    found: dict[Node, int] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Update) or node.op.in_order:
            continue
        chain, value = [], node.args[0]
        while isinstance(value.node.op, Scatter):
            chain.append(value.node)
            value = value.node.args[0]
        if value is graph.inputs[node.op.position]:
            found.update(dict.fromkeys(chain, node.op.position))
    return found


def mark_in_place(graph: Graph) -> Graph:
    scatters = in_place_scatters(graph)

    def mark(b: Rewriter, node: Node) -> list[Value] | None:
        if node in scatters and isinstance(node.op, Scatter):
            return [*b.with_op(node, replace(node.op, in_place=True))]
        return None

    return rewrite(graph, mark) if scatters else graph


def as_slice(index: Value, dim: int, extent: Int) -> tuple[Int, Int] | None:
    """Returns (start, step) if the index is `start + step * i` along `dim`, and all in range.

    Such an index needs no memory and no check: it only changes the strides of the write.
    """
    source = index
    while isinstance(source.node.op, View):
        source = source.node.args[0]
    if not isinstance(source.node.op, Iota):
        return None
    # An iota's element equals its address, so the view's layout gives the index itself.
    if not (strided := strided_in({source: Storage(Layout((1,)))}, index)):
        return None
    start, steps = strided.layout.offset, strided.layout.strides
    moving = [d for d, n in enumerate(index.shape) if n != 1 and steps[d] != 0]
    if moving != [dim] * (index.shape[dim] != 1):
        return None
    step = steps[dim] if moving else 1
    return (start, step) if at_most(start + step * (index.shape[dim] - 1), extent - 1) else None
