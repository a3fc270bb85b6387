"""Chooses a strategy for every node, from the shardings of the inputs and of each `Reshard`.

A forward sweep gives each node the strategy that moves the fewest bytes. A backward sweep carries
what consumers then asked for up to their producers, as wishes. The second forward sweep grants a
wish where that is no dearer: so a sum that is needed in shards is scattered, not replicated.

Costs are compared exactly, under guards, so a plan is the one that any call it serves would get.
"""

from __future__ import annotations

import itertools
import math
from typing import TypeAlias

from distfuse.ir.expr import Int
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import less
from distfuse.ir.ops.collectives import Reshard
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.leaves import Input
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Shard
from distfuse.mesh.routes import cost
from distfuse.mesh.shards import as_blocks, fits
from distfuse.mesh.strategies import Choice, Rule, Strategy

Wish: TypeAlias = tuple[Placement | None, ...]
_SHARES = 12  # a resharded copy may serve several users, who each bear a share of its cost


def input_placements(mesh: Mesh, value: Value) -> Placements:
    assert isinstance(value.node.op, Input)
    sharding = value.node.op.sharding
    return sharding.placements if sharding else (Replicate(),) * len(mesh.shape)


def propagate(mesh: Mesh, graph: Graph) -> dict[Node, Strategy]:
    sweeps = _Sweeps(mesh, graph)
    return sweeps.forward(sweeps.backward(sweeps.forward({})))


class _Sweeps:
    def __init__(self, mesh: Mesh, graph: Graph) -> None:
        self.mesh, self.graph, self.users = mesh, graph, graph.users()
        subsets = itertools.product(*((1, ranks) for ranks in mesh.shape))
        outers: list[Int] = [*sorted(set(map(math.prod, subsets)))]  # as in users' shardings
        self.rules = {node: Rule(mesh, node, outers) for node in graph.nodes}
        self.no_wish: Wish = (None,) * len(mesh.shape)

    def forward(self, wishes: dict[Value, Wish]) -> dict[Node, Strategy]:
        # For each value, its own placements and then those of its resharded copies.
        held = {value: [input_placements(self.mesh, value)] for value in self.graph.inputs}
        strategies: dict[Node, Strategy] = {}
        for node in self.graph.nodes:
            strategy = strategies[node] = self._cheapest(node, held, wishes)
            for arg, placements in zip(node.args, strategy.operands, strict=True):
                if placements not in held[arg]:
                    held[arg].append(placements)
            held.update((v, [p]) for v, p in zip(node.results, strategy.results, strict=True))
        return strategies

    def backward(self, strategies: dict[Node, Strategy]) -> dict[Value, Wish]:
        wishes = dict.fromkeys(self.graph.outputs, self.no_wish)
        for node in reversed(self.graph.nodes):
            strategy, rule = strategies[node], self.rules[node]
            if not self._pinned(node):
                wish = wishes.get(node.results[0], self.no_wish)
                choices = [
                    choice if choice != Replicate() else rule.split_for(len(node.args), p) or choice
                    for choice, p in zip(strategy.choices, wish, strict=True)
                ]
                strategy = rule.strategy(choices) or strategy
            for arg, placements in zip(node.args, strategy.operands, strict=True):
                others = wishes.get(arg, placements)
                wishes[arg] = tuple(
                    p if p == q else None for p, q in zip(placements, others, strict=True)
                )
        return wishes

    def _pinned(self, node: Node) -> Placements | None:
        if isinstance(node.op, Update):
            return input_placements(self.mesh, self.graph.inputs[node.op.position])
        return node.op.sharding.placements if isinstance(node.op, Reshard) else None

    def _cheapest(
        self, node: Node, held: dict[Value, list[Placements]], wishes: dict[Value, Wish]
    ) -> Strategy:
        if pinned := self._pinned(node):
            return Strategy((), (pinned,), (pinned,))
        wish = wishes.get(node.results[0], self.no_wish)
        options = [self._options(node, held, axis, p) for axis, p in enumerate(wish)]
        best: tuple[Int, Strategy] | None = None
        for strategy in filter(None, map(self.rules[node].strategy, itertools.product(*options))):
            price = self._cost_of_operands(node, strategy, held) + _SHARES * self._cost_to_finish(
                node.results[0], strategy.results[0], wish
            )
            if best is None or less(price, best[0]):
                best = (price, strategy)
            if price == 0:
                break
        assert best is not None, "replicating everything always works"
        return best[1]

    def _options(
        self, node: Node, held: dict[Value, list[Placements]], axis: int, wish: Placement | None
    ) -> list[Choice]:
        """What the node might do with a mesh axis; of equally cheap ones, the first wins."""
        rule, operands = self.rules[node], [held[arg][0][axis] for arg in node.args]
        options: list[Choice | None] = []
        if operands and isinstance(pending := operands[0], Partial):
            alone = all(len(self.users[arg]) == 1 for arg in node.args)
            if alone and set(operands) == {pending} and node.op.commutes_with(pending.combiner):
                options.append(pending)
        options += [rule.split_for(k, placement) for k, placement in enumerate(operands)]
        options += [rule.split_for(len(operands), wish), Replicate()]
        return [option for option in dict.fromkeys(options) if option is not None]

    def _cost_of_operands(
        self, node: Node, strategy: Strategy, held: dict[Value, list[Placements]]
    ) -> Int:
        return sum(
            cost(self.mesh, arg.type, held[arg][0], wanted)
            * (_SHARES // min(len(self.users[arg]), 4))
            for arg, wanted in dict.fromkeys(zip(node.args, strategy.operands, strict=True))
            if wanted not in held[arg]
        )

    def _cost_to_finish(self, result: Value, placements: Placements, wish: Wish) -> Int:
        """Of granting the wish, and of completing what is partial."""
        if all(
            w is None and not isinstance(p, Partial) for p, w in zip(placements, wish, strict=True)
        ):
            return 0
        kept = (p if isinstance(p, Shard) else Replicate() for p in placements)
        target = tuple(w or p for p, w in zip(kept, wish, strict=True))
        if not fits(self.mesh, result.shape, target):
            target = as_blocks(self.mesh, target)
        return cost(self.mesh, result.type, placements, target)
