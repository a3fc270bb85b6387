"""Edits a traced graph: adds, copies, replaces and erases nodes, which keep their fake tensors."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import aten, example, tensors_of

# What tells a node's source line, its pass and its checkpoint.
_INHERITED = ("stack_trace", "origin", "custom", "partitioner_tag", "recompute", "ac_graph_id")


class NodeMaker:
    """Equal layers share their fake tensors, so each call on those is made once."""

    def __init__(self) -> None:
        self._examples: dict[Hashable, tuple[Any, Any]] = {}  # with the arguments, kept alive

    def call(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a node just before the one that it is `like`, in the same pass and checkpoint."""
        with like.graph.inserting_before(like):
            node = like.graph.call_function(target, args, kwargs)
        node.meta.update({name: like.meta[name] for name in _INHERITED if name in like.meta})
        key = target, repr(fx.map_arg((args, kwargs), lambda x: id(example(x))))
        if key not in self._examples:
            fakes: Any = fx.map_arg((args, kwargs), example)
            with _torch.detect_fake_mode(tensors_of(like)), _torch.enable_python_dispatcher():
                self._examples[key] = target(*fakes[0], **fakes[1]), fakes
        node.meta["val"] = self._examples[key][0]
        return node

    def results(self, like: fx.Node, target: Any, *args: Any) -> list[fx.Node]:
        """Adds a call that has several results, and returns those."""
        node = self.call(like, target, *args)
        return [self.call(like, operator.getitem, node, k) for k in range(len(example(node)))]

    def cast(self, like: fx.Node, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_same = example(x).dtype is dtype
        return x if is_same else self.call(like, aten._to_copy.default, x, dtype=dtype)

    def number(self, like: fx.Node, value: float, dtype: torch.dtype) -> fx.Node:
        device = tensors_of(like)[0].device
        return self.call(like, aten.scalar_tensor.default, value, dtype=dtype, device=device)

    def with_four_axes(self, like: fx.Node, x: fx.Node) -> fx.Node:
        while example(x).ndim < 4:
            x = self.call(like, aten.unsqueeze.default, x, 0)
        return x

    def positions(self, like: fx.Node, x: fx.Node, axis: int) -> fx.Node:
        """Counts along an axis of the scores. `x` is the queries, or for the last one the keys."""
        count = self.size(like, x, min(axis, 2))
        indices = self.call(like, aten.arange.default, count, device=example(x).device)
        return self.call(
            like, aten.view.default, indices, [-1 if d == axis else 1 for d in range(4)]
        )

    def seeds(self, like: fx.Node, q: fx.Node) -> fx.Node:
        """Draws dropout's seed for each head, from the graph's own random numbers."""
        shape, device = [self.size(like, q, d) for d in range(2)], example(q).device
        draws = self.call(like, aten.rand.default, shape, dtype=torch.float64, device=device)
        return self.cast(like, self.call(like, aten.mul.Tensor, draws, 2.0**53), torch.int64)

    def size(self, like: fx.Node, x: fx.Node, dim: int) -> int | fx.Node:
        size = example(x).shape[dim]
        return size if isinstance(size, int) else self.call(like, aten.sym_size.int, x, dim)


def substitute(old: fx.Node, new: fx.Node) -> None:
    """The new node keeps the old strides, which views and the graph's outputs rely on."""
    old.replace_all_uses_with(new)
    new.meta["val"] = example(old)


def readers_of(node: fx.Node) -> list[fx.Node]:
    """Returns the users of a node and of its aliases."""
    return [
        y for x in node.users for y in (readers_of(x) if x.target is aten.alias.default else [x])
    ]


def items_of(node: fx.Node) -> dict[int, fx.Node] | None:
    """Returns the nodes that pick a call's results, by position, or None if it has other users."""
    items: dict[Any, fx.Node] = {x.args[1]: x for x in node.users if x.target is operator.getitem}
    return items if len(items) == len(node.users) else None


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def erase_with_users(node: fx.Node) -> None:
    """Erases a call that has been replaced. One that might draw random numbers is never dead."""
    while node.users:
        erase_with_users(next(iter(node.users)))
    node.graph.erase_node(node)


def copy_into(graph: fx.Graph, node: fx.Node, copies: Mapping[fx.Node, Any]) -> fx.Node:
    """Does what `Graph.node_copy` does, without its slow check of every argument."""
    copy = graph.create_node(node.op, node.target, name=node.name, type_expr=node.type)
    copy.args = fx.map_arg(node.args, copies.__getitem__)
    if node.kwargs:
        copy.kwargs = fx.map_arg(node.kwargs, copies.__getitem__)
    copy.meta = node.meta.copy()
    return copy


def erase_unused(graph: fx.Graph) -> None:
    """Does what `Graph.eliminate_dead_code` does, without its slow checks of every node."""
    for node in reversed(graph.nodes):
        if not node.users and not node.is_impure():
            graph.erase_node(node)


def duplicate(original: fx.Graph) -> fx.Graph:
    """Returns a copy of the graph, whose nodes have the same names."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in original.nodes:
        copies[node] = copy_into(graph, node, copies)
    return graph


def recompute(node: fx.Node) -> fx.Node:
    """Makes the backward pass compute the node again, and not save it."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)  # PyTorch's partitioner reads a checkpoint's number.
    return node
