"""Spreads many adds into a small table over several copies of it, which are then summed.

Atomic adds to one cache line take turns, at about a nanosecond each. The gradient of a table of
relative positions or of token types sends most of its values to a few rows, and so would wait for
those. So consecutive values go to different copies.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir import compose
from distfuse.ir.expr import Int
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, depends_on_data, roughly_at_most
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.simplify import constant_in

_COPIES = (256, 16)
_MIN_ADDS, _MIN_ADDS_PER_ROW = 512, 16  # to one copy, so that summing the copies costs little


def spread_scatters(graph: Graph) -> Graph:
    return rewrite(graph, _spread) if any(map(_copies_for, graph.nodes)) else graph


def _copies_for(node: Node) -> int | None:
    if not isinstance(op := node.op, Scatter) or op.in_place or not op.adds or op.dims != (0,):
        return None
    base, index, _ = node.args
    if constant_in(base) != 0 or depends_on_data(index.shape):
        return None
    least, count = (_MIN_ADDS, _MIN_ADDS_PER_ROW * base.shape[0]), index.shape[0]
    suitable = (n for n in _COPIES if all(roughly_at_most(n * x, count) for x in least))
    return next((n for n in suitable if at_most(4 * n, count)), None)


def _spread(b: Rewriter, node: Node) -> Sequence[Value] | None:
    if not (copies := _copies_for(node)):
        return None
    base, *operands = (b.new[x] for x in node.args)
    count, *rest = operands[0].shape

    def part(start: Int, length: Int) -> list[Value]:
        return [b.add(Slice(0, start, length), x) for x in operands]

    # What does not fill a round is added last. It is never 0 or 1, which need plans of their own.
    rounds = count // copies - (count % copies != 0)
    spread = (b.add(Reshape((rounds, copies, *rest)), x) for x in part(0, rounds * copies))
    zeros = compose.full(b, (base.shape[0], copies, *base.shape[1:]), 0, base.dtype)
    total = compose.reduce(b, SUM, b.add(node.op, zeros, *spread), (1,))
    if (left := count - rounds * copies) == 0:
        return [total]
    return [b.add(node.op, total, *part(rounds * copies, left))]
