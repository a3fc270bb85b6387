"""Chooses what the forward pass saves: a minimum cut between the inputs and the tangents.

min_cut.py calls it on a joint graph. Saving a value costs its bytes, and recomputing one is free if
that will fuse into the backward pass's kernels. The costs and rules are those of PyTorch's min-cut
partitioner. But where that solves one large flow problem, this one splits at the values that cannot
be recomputed, and solves equal parts once.
"""

from __future__ import annotations

import functools
import heapq
import math
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import MATMULS, RESHAPES, aten, example, hint, operator_of
from distfuse.pytorch.fx.partition.halves import Passes
from distfuse.pytorch.fx.sizes import SYMBOLIC

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_LONGEST_CHAIN = 100  # nodes. Recomputing a longer one would make a huge kernel.
_STRONG_REDUCTION = 4  # A result that is this many times smaller than its operands is kept.
_COST_PER_STEP = 1.1  # Of two equal values, the one nearer to the backward pass is saved.


def is_recomputed(node: fx.Node) -> bool:
    """Returns whether a checkpoint or a pass of ours forbids saving the node."""
    return node.meta.get("recompute") in _RECOMPUTE


def choose(passes: Passes, free: Collection[fx.Node]) -> set[fx.Node]:
    """Returns the nodes to save. The `free` inputs live on anyway, as parameters do."""
    rules = _Rules(passes)
    kept = rules.never_recomputed()
    savable = dict.fromkeys(x for x in passes.early if not is_recomputed(x))
    # The flow ends at a value that the backward pass needs, and starts anew at one that is kept.
    gradients = {*passes.gradients}
    needed = {x for x in savable if x in gradients or any(y not in savable for y in rules.users[x])}
    edges = {
        x: [] if x in needed else [y for y in rules.users[x] if y not in kept] for x in savable
    }
    cut, saved = functools.cache(_minimum_cut), set[fx.Node]()
    for nodes in _components(edges):
        if kept.isdisjoint(nodes) or needed.isdisjoint(nodes):
            continue
        places = {x: k for k, x in enumerate(nodes)}
        costs = [0 if x in free else rules.cost(x) for x in nodes]
        network = tuple(
            _Vertex(cost, x in kept, x in needed, tuple(places[y] for y in edges[x]))
            for x, cost in zip(nodes, costs)
        )
        saved.update(nodes[k] for k in cut(network))
    return {_unflattened(x, savable) for x in saved}


def _unflattened(node: fx.Node, savable: Collection[fx.Node]) -> fx.Node:
    """Returns the view that gives a matmul's rows their batch axes back, or else the node.

    Both cost the same here. But on a mesh, only the view can be sharded by an uneven sequence.
    """
    user = next(iter(node.users), node)
    is_sole_view = node.target in MATMULS and len(node.users) == 1 and user.target in RESHAPES
    return user if is_sole_view and user in savable else node


def _components(edges: dict[fx.Node, list[fx.Node]]) -> Iterable[list[fx.Node]]:
    """Returns the connected components, each in the order of the graph."""
    parents = {x: x for x in edges}

    def root(x: fx.Node) -> fx.Node:
        while parents[x] is not x:
            parents[x] = x = parents[parents[x]]
        return x

    for x, users in edges.items():
        for user in users:
            parents[root(user)] = root(x)
    components: dict[fx.Node, list[fx.Node]] = {}
    for x in edges:
        components.setdefault(root(x), []).append(x)
    return components.values()


class _Vertex(NamedTuple):
    cost: float
    is_source: bool
    is_sink: bool
    users: tuple[int, ...]


def _minimum_cut(network: tuple[_Vertex, ...]) -> list[int]:
    """Returns the positions of the cheapest vertices that part the sources from the sinks."""
    if len(network) == 1:
        return [0]
    import networkx  # It takes a while to import, and inference never needs it.

    # Vertex k becomes an edge from 2k to 2k + 1. The other edges have no limit.
    graph = networkx.DiGraph()
    for k, vertex in enumerate(network):
        graph.add_edge(2 * k, 2 * k + 1, capacity=vertex.cost)
        graph.add_edges_from((2 * k + 1, 2 * user) for user in vertex.users)
        if vertex.is_source:
            graph.add_edge("source", 2 * k)
        if vertex.is_sink:
            graph.add_edge(2 * k + 1, "sink")
    _, (before, after) = networkx.minimum_cut(graph, "source", "sink")
    return [k for k in range(len(network)) if 2 * k in before and 2 * k + 1 in after]


class _Rules:
    """Estimates what will fuse, and from that what is worth recomputing and what saving costs."""

    def __init__(self, passes: Passes) -> None:
        self._order = {x: k for k, x in enumerate(passes.forward)}
        self.users = {x: [y for y in x.users if y.op != "output"] for x in passes.early}
        kinds, operators = _torch.partitioner_op_kinds(), dict[fx.Node, object]()
        for node in (*passes.early, *passes.late):
            operators[node] = operator_of(node) or node.target
        self._views, self._cheap, self._fusible, self._cats = (
            {x for x, op in operators.items() if op in ops}
            for ops in (kinds.view_ops, kinds.recomputable_ops, kinds.fusible_ops, {aten.cat})
        )
        self._sizes: dict[int, int] = {}  # by the id of an example, which equal layers share
        self._distances: dict[fx.Node, int] = {}  # from the backward pass, up to `_LONGEST_CHAIN`
        for node in reversed(passes.forward):
            steps = (self._distances.get(x, 0) + 1 for x in self.users[node])
            self._distances[node] = min(min(steps, default=_LONGEST_CHAIN), _LONGEST_CHAIN)

    def cost(self, node: fx.Node) -> float:
        value = example(node)
        if isinstance(value, SYMBOLIC):
            return 4 if isinstance(value, torch.SymFloat) else 1
        if not isinstance(value, torch.Tensor):
            return math.inf
        cost = int(self._bytes(node) * _COST_PER_STEP ** self._distances.get(node, 1))
        # A value that is not in memory anyway has to be written as well as read.
        is_fused = node.op != "placeholder" and all(self._fuses(node, x) for x in node.users)
        return 2 * cost if is_fused and not any(self._far_users(node)) else cost

    def never_recomputed(self) -> set[fx.Node]:
        kept = {x for x in self._order if self._is_costly(x)}
        kept.update(x for node in self._order for x in self._far_users(node))
        kept = {*filter(self._can_keep, kept)}
        self._break_long_chains(kept)
        return kept

    def _can_keep(self, node: fx.Node) -> bool:
        is_free = node in self._views or isinstance(example(node), torch.SymFloat)
        return node.op == "placeholder" or not (is_free or is_recomputed(node))

    def _fuses(self, node: fx.Node, user: fx.Node) -> bool:
        return user in self._cats or (node in self._fusible and user in self._fusible)

    def _bytes(self, node: fx.Node) -> int:
        if (key := id(value := example(node))) not in self._sizes:
            parts = value if isinstance(value, list | tuple) else [value]
            tensors = (x for x in parts if isinstance(x, torch.Tensor))
            size = sum(math.prod(map(hint, x.shape)) * x.element_size() for x in tensors)
            self._sizes[key] = 1 if isinstance(value, SYMBOLIC) else size
        return self._sizes[key]

    def _is_costly(self, node: fx.Node) -> bool:
        if node.op != "call_function" or node.target is operator.getitem:
            return node.op == "placeholder"
        is_pinned = node.meta.get("partitioner_tag") == "must_be_in_forward"
        if is_pinned or node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
            return True
        if node in self._views or node.target is aten.lift_fresh_copy.default:
            return False
        if node not in self._cheap or self._backward_reads_from_memory(node):
            return True
        operands = sum(self._bytes(x) for x in node.args if isinstance(x, fx.Node))
        return _STRONG_REDUCTION * self._bytes(node) < operands

    def _backward_reads_from_memory(self, node: fx.Node) -> bool:
        """Returns whether the node or a view of it has a backward user that it cannot fuse with."""
        return any(
            (user not in self._order and not self._fuses(node, user))
            or (user in self._views and self._backward_reads_from_memory(user))
            for user in node.users
        )

    def _forward_users(self, node: fx.Node) -> list[fx.Node]:
        return [x for x in self.users[node] if x in self._order]

    def _far_users(self, node: fx.Node) -> Iterator[fx.Node]:
        """Yields the users that come after an unfusible node which an earlier user leads to.

        Such a user, like the addition that closes a residual block, is in a kernel of its own.
        """
        if len(users := self._forward_users(node)) > 1:
            gap = self._first_unfusible(users)
            yield from (x for x in users if self._order[x] > gap and self._fuses(node, x))

    def _first_unfusible(self, starts: list[fx.Node]) -> int:
        """Returns the place where fusion from these nodes first stops, or else that of the last."""
        order = self._order
        first, seen, pending = max(order[x] for x in starts), {*starts}, [*starts]
        while pending:
            for user in self._forward_users(node := pending.pop()):
                if order[user] < first and not self._fuses(node, user):
                    first = order[user]
                elif order[user] < first and user not in seen:
                    seen.add(user)
                    pending.append(user)
        return first

    def _break_long_chains(self, kept: set[fx.Node]) -> None:
        """Keeps a node where a long run of fusible nodes has narrowed to that one."""
        nodes, seen = [*self._order], set[int]()
        for start in range(len(nodes)):
            front = [start]
            while front:
                if (place := heapq.heappop(front)) in seen:
                    continue
                seen.add(place)
                node = nodes[place]
                if place > start + _LONGEST_CHAIN and not front:
                    kept.update(filter(self._can_keep, [node]))
                    break
                for user in self._forward_users(node):
                    if user not in kept and self._fuses(node, user):
                        heapq.heappush(front, self._order[user])
