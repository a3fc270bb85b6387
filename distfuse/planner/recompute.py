"""Decides which values are cheaper to recompute in each kernel that reads them than to store.

`layouts` asks about each node in turn. Views and widening casts are recomputed, and so is a short
pointwise chain that reads hardly more than its own result would take. `must_materialise` finds the
exceptions, for which recomputing could change a result.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from distfuse.ir.dtypes import Category
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current
from distfuse.ir.op import Opaque, Pointwise, View
from distfuse.ir.ops.leaves import Leaf
from distfuse.ir.ops.pointwise import COS, EQ, GE, GT, LE, LT, NE, SIN, TAN, Cast, Copy
from distfuse.ir.ops.reduce import MAX, MIN, Reduce
from distfuse.ir.ops.views import divides_indices
from distfuse.planner.axis_orders import is_widely_broadcast

MAX_DIVISIONS = 6  # reshapes that merge axes, on one path through one kernel
_MAX_OPS, _MAX_OUTER_OPS = 8, 64
# An outer product's bytes, and those per byte of its sources.
_LEAST_OUTER, _OUTER_RATIO = 1 << 18, 16


class RecomputeCost(NamedTuple):
    """What it takes to compute a value from the stored values in `sources`."""

    sources: frozenset[Value] = frozenset()
    ops: int = 0  # counted once for each path
    divisions: int = 0


class Recomputation:
    def __init__(self, stored: Container[Value]) -> None:
        self._stored = stored
        self._costs: dict[Value, RecomputeCost] = {}
        self._statistics: set[Value] = set()  # reductions, and what is computed from them alone

    def cost_of(self, value: Value) -> RecomputeCost:
        return (
            RecomputeCost(frozenset([value]))
            if value in self._stored
            else self._costs.get(value, RecomputeCost())
        )

    def try_recompute(self, node: Node) -> bool:
        """Decides whether every reader recomputes the node's result, so that it is never stored."""
        op, result, parts = node.op, node.results[0], [self.cost_of(arg) for arg in node.args]
        is_free = isinstance(op, Leaf) or _keeps_elements(node)
        cost = RecomputeCost(
            frozenset().union(*(part.sources for part in parts)),
            sum(part.ops for part in parts) + (not is_free),
            max((part.divisions for part in parts), default=0) + divides_indices(node),
        )
        own = current(result.type.nbytes)
        sizes = {source: current(source.type.nbytes) for source in cost.sources}
        # What follows a reduction is small, and best computed once, in that reduction's kernel.
        follows = any(
            source in self._statistics and 2 * size >= own for source, size in sizes.items()
        )
        # Reading the sources may cost an eighth more than reading the result, to allow for a bias.
        is_cheap = cost.ops <= _MAX_OPS and 0 < sum(sizes.values()) <= own * 9 // 8 and not follows
        # A mask that is computed from two vectors would take quadratic memory.
        is_outer = max(_LEAST_OUTER, _OUTER_RATIO * sum(sizes.values())) <= own
        is_exact = result.dtype.category in (Category.BOOL, Category.INTEGER)
        is_cheap = is_cheap or (is_outer and is_exact and cost.ops <= _MAX_OUTER_OPS)
        if is_free or (is_cheap and isinstance(op, Pointwise) and not isinstance(op, Copy)):
            self._costs[result] = cost
        elif follows or isinstance(op, Reduce):
            self._statistics.add(result)
        return result in self._costs


def must_materialise(graph: Graph) -> set[Value]:
    """Returns the floats that may be compared with one of their own elements: `x == max(x)`.

    They must be computed once, since two kernels may round the same expression differently.
    """

    def sources(values: Iterable[Value]) -> Iterator[Value]:
        for value in values:
            while _keeps_elements(value.node) or isinstance(value.node.op, Copy):
                value = value.node.args[0]
            if isinstance(value.node.op, Pointwise) and value.dtype.category is Category.FLOAT:
                yield value

    compared, reduced, passed = set[Value](), set[Value](), set[Value]()
    for node in graph.nodes:
        op = node.op
        if op in (EQ, NE, LT, LE, GT, GE):
            compared.update(sources(node.args))
        elif isinstance(op, Reduce) and op.combiner in (MAX, MIN):
            reduced.update(sources(node.args))
        elif isinstance(op, Opaque):  # such as topk
            passed.update(sources(node.args))
    # An output may be compared later, as a backward pass does.
    return compared & (reduced | passed) | reduced.intersection(sources(graph.outputs))


def broadcast_trigonometry(graph: Graph) -> set[Value]:
    """Returns the sines and the like that are broadcast widely, as RoPE's are over the heads.

    Each takes dozens of instructions, which would make its reader's kernel compute-bound.
    """
    found, latest = set[Value](), dict[Value, Value]()  # the last arithmetic behind each value
    for node in graph.nodes:
        result, behind = node.results[0], [latest[x] for x in node.args if x in latest]
        if _keeps_elements(node) or isinstance(node.op, View):
            if behind and is_widely_broadcast(behind[0], result):
                found.update(behind)
            elif behind:
                latest[result] = behind[0]
        elif isinstance(node.op, Pointwise) and (behind or node.op in (SIN, COS, TAN)):
            latest[result] = result
    return found


def _keeps_elements(node: Node) -> bool:
    if isinstance(op := node.op, Cast):
        return op.to.holds_all_of(node.args[0].dtype)
    return isinstance(op, View) and len(node.args) == 1
