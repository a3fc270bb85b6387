"""Moves the shuffling of rows around a collective to the far side of a matrix product.

A product treats all rows alike, so it can read a gather's buffer as it lies, or write what is to be
scattered. The shuffle then fuses into a neighbouring kernel, and costs no copy.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.collectives import Communication
from distfuse.ir.ops.library import Gemm
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.specialise import Rebuilder


def shuffle_past_products(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Communication) for node in graph.nodes):
        return graph
    return _Shuffler(graph).rebuilt(graph)


class _Shuffler(Rebuilder):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._users, self._outputs = graph.users(), graph.outputs

    def results_for(self, node: Node) -> Sequence[Value]:
        if _treats_rows_alike(node) and (shuffle := _gathered(node.args[0])):
            rows = self.add(node.op, *(self.new[x] for x in (shuffle.args[0], *node.args[1:])))
            return [self.add(Reshape(node.results[0].shape), self.add(shuffle.op, rows))]
        if (product := _scattered(node)) and self._ends_in_collective(product.results[0]):
            self.origin, (x, *others) = product.origin, map(self.new.__getitem__, product.args)
            split = self.add(Reshape((*node.args[0].shape[:-1], x.shape[-1])), x)
            return [self.add(product.op, self.add(node.op, split), *others)]
        return super().results_for(node)

    def _ends_in_collective(self, value: Value) -> bool:
        while len(users := self._users[value]) == 1 and value not in self._outputs:
            if not isinstance(users[0].op, Reshape | Permute):
                return isinstance(users[0].op, Communication)
            value = users[0].results[0]
        return False


def _treats_rows_alike(node: Node) -> bool:
    return isinstance(node.op, Gemm) and node.args[1].ndim == 2


def _shuffles_rows(node: Node, width: Value) -> bool:
    """Whether it is a permutation that keeps the last axis of `width` whole and in its place."""
    op = node.op
    keeps_last = isinstance(op, Permute) and op.dims[-1] == len(op.dims) - 1
    return keeps_last and node.results[0].shape[-1] == width.shape[-1]


def _unreshaped(value: Value) -> Value:
    return value.node.args[0] if isinstance(value.node.op, Reshape) else value


def _gathered(x: Value) -> Node | None:
    """The permutation by which `x` is the rows of a collective's result."""
    shuffle = _unreshaped(x).node
    if _shuffles_rows(shuffle, x) and isinstance(
        _unreshaped(shuffle.args[0]).node.op, Communication
    ):
        return shuffle
    return None


def _scattered(node: Node) -> Node | None:
    """The product whose rows this node shuffles."""
    if not isinstance(node.op, Permute):
        return None
    result = _unreshaped(node.args[0])
    return result.node if _treats_rows_alike(result.node) and _shuffles_rows(node, result) else None
