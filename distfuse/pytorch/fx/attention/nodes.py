"""Adds nodes to a traced graph, each with the fake tensor that later passes read."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

from torch import fx

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import example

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
            with _torch.detect_fake_mode(fakes), _torch.enable_python_dispatcher():
                self._examples[key] = target(*fakes[0], **fakes[1]), fakes
        node.meta["val"] = self._examples[key][0]
        return node

    def results(self, like: fx.Node, target: Any, *args: Any) -> list[fx.Node]:
        """Adds a call that has several results, and returns those."""
        node = self.call(like, target, *args)
        return [self.call(like, operator.getitem, node, k) for k in range(len(example(node)))]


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
