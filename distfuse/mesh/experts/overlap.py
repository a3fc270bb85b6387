"""Reorders a rank's graph, so that other matmuls run while rows travel to experts and back.

`planner/comm_schedule.py` waits for a collective only when its result is read. So it is enough to
put work that does not depend on an all-to-all right behind it. In a forward pass that is a shared
expert, whether the model calls it before or after the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.collectives import Communication, Fence
from distfuse.ir.ops.library import Gemm
from distfuse.ir.ops.ragged import PaddedAllToAll, RaggedAllToAll


def overlap_exchanges(graph: Graph) -> Graph:
    """Nodes with effects keep their order."""
    exchanges = [
        node for node in graph.nodes if isinstance(node.op, PaddedAllToAll | RaggedAllToAll)
    ]
    if not exchanges:
        return graph
    nodes, start = [*graph.nodes], 0
    for exchange in exchanges:
        at = nodes.index(exchange, start)
        later = (
            k for k in range(at + 1, len(nodes)) if isinstance(nodes[k].op, Communication | Fence)
        )
        end = next(later, len(nodes))
        before, sunk = _without_spare_matmuls(nodes[start : at + 1])
        hoisted, after = _independent_first(nodes[at + 1 : end], exchange)
        nodes[start:end] = *before, *sunk, *hoisted, *after
        start += len(before) + len(sunk) + len(hoisted)
    return replace(graph, nodes=tuple(nodes))


def _without_spare_matmuls(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Parts the matmuls that no effect waits for, with their readers, from the other nodes."""
    needed: set[Value] = set()
    for node in reversed(nodes):
        if node.op.has_effects or not needed.isdisjoint(node.results):
            needed.update(node.args, node.results)
    kept, spare, made = list[Node](), list[Node](), set[Value]()
    for node in nodes:
        is_spare = isinstance(node.op, Gemm) and needed.isdisjoint(node.results)
        if is_spare or not made.isdisjoint(node.args):
            spare.append(node)
            made.update(node.results)
        else:
            kept.append(node)
    return kept, spare


def _independent_first(nodes: Sequence[Node], exchange: Node) -> tuple[list[Node], list[Node]]:
    """Parts the matmuls that need not wait for the exchange, with their operands, from the rest."""
    late, first = {*exchange.results}, set[Value]()
    for node in nodes:
        if node.op.has_effects or not late.isdisjoint(node.args):
            late.update(node.results)
    for node in reversed(nodes):
        is_free = isinstance(node.op, Gemm) and late.isdisjoint(node.results)
        if is_free or not first.isdisjoint(node.results):
            first.update(node.args, node.results)
    return (
        [node for node in nodes if not first.isdisjoint(node.results)],
        [node for node in nodes if first.isdisjoint(node.results)],
    )
