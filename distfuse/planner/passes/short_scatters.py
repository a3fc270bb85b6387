"""Turns a scatter of a few values into each short row of a constant tensor into comparisons.

The gradient of a top-k is such a scatter. Each element of the result compares its position with
every index of its row, in order. That needs no atomics and no buffer, and fuses with its readers.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Broadcast, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.simplify import constant_in

_MAX_VALUES, _MAX_WIDTH = 10, 512


def short_scatters(graph: Graph) -> Graph:
    return rewrite(graph, _as_comparisons) if any(map(_is_short, graph.nodes)) else graph


def _is_short(node: Node) -> bool:
    if not isinstance(op := node.op, Scatter) or op.in_place:
        return False
    base, index, *_ = node.args
    if op.dims != (base.ndim - 1,) or base.shape[:-1] != index.shape[:-1]:
        return False
    limits = (index.shape[-1], _MAX_VALUES), (base.shape[-1], _MAX_WIDTH)
    return constant_in(base) is not None and all(isinstance(n, int) and n <= x for n, x in limits)


def _as_comparisons(b: Rewriter, node: Node) -> Sequence[Value] | None:
    if not _is_short(node):
        return None
    assert isinstance(node.op, Scatter)
    result, index, values = (b.new[x] for x in node.args)
    index, dim, count = compose.cast(b, index, DType.i64), result.ndim - 1, index.shape[-1]
    assert isinstance(count, int)
    positions = b.add(Broadcast(result.shape, (dim,)), b.add(Iota(result.shape[dim])))
    for k in range(count):
        at, value = (b.add(Slice(dim, k, 1), x) for x in (index, values))
        value = compose.apply(b, fn.ADD, result, value) if node.op.adds else value
        result = compose.apply(b, Where(), compose.apply(b, fn.EQ, positions, at), value, result)
    return [result]
