"""Moves the shuffling of rows around a collective to the far side of a matrix product.

A product treats all rows alike, so it can read a gather's buffer as it lies, or write what is to be
scattered. The shuffle then fuses into a neighbouring kernel, and costs no copy.
"""

from __future__ import annotations

from collections.abc import Callable

from distfuse.ir.builder import Builder
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.collectives import Communication
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Product
from distfuse.ir.ops.views import Permute, Reshape


def shuffle_past_products(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Communication) for node in graph.nodes):
        return graph
    b, users, new = Builder(), graph.users(), dict[Value, Value]()

    def only_user(value: Value) -> Node | None:
        return users[value][0] if len(users[value]) == 1 and value not in graph.outputs else None

    for value in graph.inputs:
        assert isinstance(value.node.op, Input)
        b.origin = value.node.origin
        new[value] = b.input(value.node.op)
    for node in graph.nodes:
        b.origin, result = node.origin, node.results[0]
        if _treats_rows_alike(node) and (shuffle := _gathered(node.args[0])):
            rows = b.add(node.op, *(new[x] for x in (shuffle.args[0], *node.args[1:])))
            new[result] = b.add(Reshape(result.shape), b.add(shuffle.op, rows))
        elif (product := _scattered(node)) and _ends_in_collective(product.results[0], only_user):
            b.origin, (x, *others) = product.origin, map(new.__getitem__, product.args)
            split = b.add(Reshape((*node.args[0].shape[:-1], x.shape[-1])), x)
            new[result] = b.add(product.op, b.add(node.op, split), *others)
        else:
            new.update(zip(node.results, b.add_all(node.op, *map(new.__getitem__, node.args))))
    return b.finish([new[value] for value in graph.outputs])


def _treats_rows_alike(node: Node) -> bool:
    return isinstance(node.op, Product) and node.args[1].ndim == 2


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


def _ends_in_collective(value: Value, only_user: Callable[[Value], Node | None]) -> bool:
    while (user := only_user(value)) and isinstance(user.op, Reshape | Permute):
        value = user.results[0]
    return user is not None and isinstance(user.op, Communication)
