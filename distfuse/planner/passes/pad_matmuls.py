"""Pads large 16-bit matrix products whose rows are no whole vectors: cuBLAS is slow on those."""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir import compose
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current
from distfuse.ir.ops.library import Gemm, Linear
from distfuse.ir.ops.views import Permute, Slice
from distfuse.ir.specialise import Rebuilder

_VECTOR, _LINE = 8, 64  # once there is a copy, rows that start on cache lines are faster still
_MIN_EXTENT = 512  # of each axis, for the product to outweigh the copies


def pad_products(graph: Graph) -> Graph:
    return _Padder().rebuilt(graph) if any(any(_margins(n)) for n in graph.nodes) else graph


def _margins(node: Node) -> tuple[int, ...]:
    """What the rows, the summed axis and the columns lack. Rows matter only if they are fastest."""
    if not isinstance(node.op, Gemm) or any(x.ndim > 2 for x in node.args):
        return ()
    left = node.args[0]
    extents = (*left.shape, node.results[0].shape[-1])
    if left.dtype.itemsize != 2 or len(extents) < 3 or min(map(current, extents)) < _MIN_EXTENT:
        return ()
    rows, *others = (-n % _LINE if isinstance(n, int) and n % _VECTOR else 0 for n in extents)
    return (rows if isinstance(left.node.op, Permute) else 0, *others)


class _Padder(Rebuilder):
    def results_for(self, node: Node) -> Sequence[Value]:
        if not any(margins := _margins(node)):
            return super().results_for(node)
        m, k, n = margins
        wanted = [(m, k), (n, k), (n,)] if isinstance(node.op, Linear) else [(m, k), (k, n)]
        result = self.add(node.op, *map(self._padded, map(self.new.__getitem__, node.args), wanted))
        for dim, extent in enumerate(node.results[0].shape):
            result = self.add(Slice(dim, 0, extent), result)
        return [result]

    def _padded(self, x: Value, margins: Sequence[int]) -> Value:
        """Beneath a transpose, so that the two products of a backward pass share one copy."""
        if isinstance(x.node.op, Permute):
            return self.add(x.node.op, self._padded(x.node.args[0], margins[::-1]))
        for dim, margin in enumerate(margins):
            x = compose.pad(self, x, dim, 0, margin, self.constant(0, x.dtype))
        return x
