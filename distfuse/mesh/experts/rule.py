"""The strategies of the ops of a layer of experts, for `propagate.py`.

`Route` chooses which mesh axes shard the tokens, and the other ops follow its order:

    mesh axis                tokens      sorted rows           experts' weights   their gradients
    shards the experts       Shard(0)    Routed, dispatched    Shard(0)           Shard(0)
    shards only the tokens   Shard(0)    Routed                Replicate          Partial
    any other                as the factors of their features allow, as for a matmul
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from distfuse.cost_model import link_along, transfer_time
from distfuse.hardware import Hardware
from distfuse.ir.expr import Int
from distfuse.ir.graph import Node
from distfuse.ir.ops.collectives import AllToAll
from distfuse.ir.ops.experts import (
    EXPERT,
    FEATURE,
    ROW,
    TOKEN,
    Combine,
    Dispatch,
    Route,
    RoutingOp,
)
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.placement import Mesh, Partial, Placement, Replicate, Routed, Shard
from distfuse.mesh.shards import block_counts
from distfuse.mesh.strategies import AxisChoice, RoutedFactor, ShardFactor, ShardingRule, Strategy


class RoutingRule(ShardingRule):
    def __init__(self, mesh: Mesh, node: Node, outers: list[Int], hardware: Hardware) -> None:
        assert isinstance(node.op, RoutingOp)
        super().__init__(mesh, node, outers)
        self._node, self._routing, self._hardware = node, node.op.routing, hardware
        self._is_route = isinstance(node.op, Route)
        # The tensors of the order, of its inverse and of the bounds.
        *self._orders, self._bounds = (1, 2, 3) if self._is_route else range(self._arity)[-2:]

    def choice_for(self, tensor: int, placement: Placement | None) -> ShardFactor | None:
        choice = super().choice_for(tensor, placement)
        return choice if choice and choice.factor >= FEATURE else None

    def options(
        self, axis: int, operands: Sequence[Placement], preference: Placement | None
    ) -> list[AxisChoice]:
        if self._is_route:
            return self._ways_to_route(axis, operands[0])
        if isinstance(order := operands[-2], Routed):
            routed = tuple(k for k, p in enumerate(operands) if isinstance(p, Routed))
            return [self._by_token(axis, order.outer, routed)]
        of_experts = (k for k, labels in enumerate(self._factors.operands) if EXPERT in labels)
        kept = (self.choice_for(k, operands[k]) for k in of_experts)
        return [*filter(None, kept)] if axis in self._routing.feature_axes else []

    def _ways_to_route(self, axis: int, keys: Placement) -> list[AxisChoice]:
        """The tokens stay as they are if they can, and are otherwise cut into blocks."""
        if axis in self._routing.feature_axes or self._mesh.shape[axis] == 1:
            return [Replicate()]
        own = [keys.outer] if isinstance(keys, Shard) and keys.dim == 0 else []
        outers = dict.fromkeys([*own, *sorted(block_counts(self._mesh))])
        options: list[AxisChoice] = [self._by_token(axis, outer, ()) for outer in outers]
        is_whole = keys == Replicate() and axis not in self._routing.expert_axes
        return [Replicate()] if is_whole else options

    def _by_token(self, axis: int, outer: Int, operands: tuple[int, ...]) -> RoutedFactor:
        is_dispatched = axis in self._routing.expert_axes
        placement = Routed(0, outer, self._routing.per_token, is_dispatched)
        return RoutedFactor(ROW, outer, placement, operands)

    def _place(self, tensor: int, choice: AxisChoice, axis: int) -> Placement | None:
        labels, shape = self._labels[tensor], self._mesh.shape
        if tensor == self._bounds:
            return Shard(0, math.prod(shape[:axis]))
        if not isinstance(choice, RoutedFactor):
            return Replicate() if tensor in self._orders else super()._place(tensor, choice, axis)
        if tensor in self._orders:
            return replace(choice.placement, dispatched=False)
        if TOKEN in labels:
            return self._shard(0, choice.outer)
        if EXPERT not in labels:
            return super()._place(tensor, choice, axis)
        if axis in (axes := self._routing.expert_axes):
            return self._shard(0, math.prod(shape[a] for a in axes[: axes.index(axis)]))
        return Replicate() if tensor < self._arity else Partial(SUM)

    def _strategy(self, choices: tuple[AxisChoice, ...]) -> Strategy | None:
        if not (strategy := super()._strategy(choices)):
            return None
        if not moves_rows(self._node) or self._is_route:
            return strategy
        # With even routing, it sends as much as an all-to-all of the rows does.
        mesh, is_dispatch = self._mesh, isinstance(self._node.op, Dispatch)
        rows = self._node.results[0] if is_dispatch else self._node.args[0]
        ranks = (n for n, x in zip(mesh.shape, choices) if isinstance(x, ShardFactor))
        axes, share = self._routing.expert_axes, math.prod(ranks)
        link, members = link_along(self._hardware, mesh, min(axes)), (mesh.shape[a] for a in axes)
        time = transfer_time(link, AllToAll, math.prod(members), rows.type.nbytes)
        return replace(strategy, transfer=time / share)


def moves_rows(node: Node) -> bool:
    """Whether the ranks communicate within the node."""
    return isinstance(node.op, Route | Dispatch | Combine) and bool(node.op.routing.expert_axes)
