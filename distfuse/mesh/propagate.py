"""Chooses a strategy for every node, from the shardings of the inputs and of each `Reshard`.

A forward sweep gives each node the strategy that moves the fewest bytes. A backward sweep carries
what consumers then asked for up to their producers, as wishes. The second forward sweep grants a
wish where that is no dearer: so a sum that is needed in shards is scattered, not replicated.

Gathering a product's weight is often the cheapest next step, and then costs more further on. So a
plan that does it has a rival, whose first sweep leaves weights where they are.

Costs are compared exactly, under guards, so a plan is the one that any call it serves would get.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TypeAlias

from distfuse.ir.calling_convention import DEFAULT_CONVENTION, CallingConvention, Residual
from distfuse.ir.expr import Int
from distfuse.ir.graph import Node, Value
from distfuse.ir.guards import less
from distfuse.ir.ops.annotations import InChunks, Relocate, Reshard
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Gemm, Library
from distfuse.ir.ops.pointwise import CastTerms
from distfuse.ir.ops.views import Reshape
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Shard
from distfuse.mesh.mesh_assignment import Stages
from distfuse.mesh.reshard import cost
from distfuse.mesh.send_recv import departure
from distfuse.mesh.shards import as_blocks, block_counts, fits
from distfuse.mesh.strategies import Choice, Rule, Strategy

Wish: TypeAlias = tuple[Placement | None, ...]
_SHARES = 12  # a resharded copy may serve several users, who each bear a share of its cost


def input_placements(mesh: Mesh, value: Value) -> Placements:
    assert isinstance(value.node.op, Input)
    sharding = value.node.op.sharding
    return sharding.placements if sharding else mesh.replicated


def propagate(
    stages: Stages, convention: CallingConvention = DEFAULT_CONVENTION
) -> dict[Node, Strategy]:
    sweeps = _Sweeps(stages, convention)
    plan = sweeps.forward(sweeps.backward(sweeps.forward({})))
    if not any(sweeps.moves_weight(node, plan) for node in stages.graph.nodes):
        return plan
    rival = sweeps.forward(sweeps.backward(sweeps.forward({}, weights_stay=True)))
    return rival if less(sweeps.total_cost(rival), sweeps.total_cost(plan)) else plan


class _Sweeps:
    def __init__(self, stages: Stages, convention: CallingConvention) -> None:
        outputs = [(x, convention.output_layout(k)) for k, x in enumerate(stages.graph.outputs)]
        self.returned = [
            x for x, output_layout in outputs if not isinstance(output_layout, Residual)
        ]
        self.saved = {x for x, output_layout in outputs if output_layout is Residual.SAVED}
        self.stages, self.graph, self.users = stages, stages.graph, stages.graph.users()
        outers: list[Int] = [*sorted({n for mesh in stages.meshes for n in block_counts(mesh)})]
        self.rules = {node: Rule(stages.homes[node], node, outers) for node in self.graph.nodes}
        self._held_before: dict[Value, list[Placements]] = {}  # by the sweep that led to the wishes

    def moves_weight(self, node: Node, strategies: dict[Node, Strategy]) -> bool:
        """Which is what a product's second operand usually is."""
        if not isinstance(node.op, Gemm):
            return False
        own, used = self._own(node.args[1], strategies), strategies[node].operands[1]
        return any(isinstance(p, Shard) and p != q for p, q in zip(own, used))

    def total_cost(self, strategies: dict[Node, Strategy]) -> Int:
        homes = self.stages.homes
        copies = {
            (arg, wanted)
            for node, strategy in strategies.items()
            for arg, wanted in zip(node.args, strategy.operands)
        }
        moving = (cost(homes[x.node], x.type, self._own(x, strategies), p) for x, p in copies)
        finishing = (
            self._cost_to_finish(x, self._own(x, strategies), self._no_wish(x.node))
            for x in self.returned
            if x.node in strategies
        )
        return sum(moving) + sum(finishing)

    def forward(
        self, wishes: dict[Value, Wish], *, weights_stay: bool = False
    ) -> dict[Node, Strategy]:
        # For each value, its own placements and then those of its resharded copies.
        homes = self.stages.homes
        held = {
            v: [input_placements(homes[v.node], v)] for v in self.graph.inputs if v.node in homes
        }
        strategies: dict[Node, Strategy] = {}
        for node in self.graph.nodes:
            strategy = self._pinned(node, held) or self._cheapest(node, held, wishes, weights_stay)
            for arg, placements in zip(node.args, strategy.operands):
                if placements not in held[arg]:
                    held[arg].append(placements)
            held.update((v, [p]) for v, p in zip(node.results, strategy.results, strict=True))
            strategies[node] = strategy
        self._held_before = {} if wishes else held
        return strategies

    def backward(self, strategies: dict[Node, Strategy]) -> dict[Value, Wish]:
        wishes = {value: self._no_wish(value.node) for value in self.returned}
        for node in reversed(self.graph.nodes):
            strategy, rule = strategies[node], self.rules[node]
            if strategy.choices:
                wish = wishes.get(node.results[0], self._no_wish(node))
                choices = [
                    choice if choice != Replicate() else rule.split_for(len(node.args), p) or choice
                    for choice, p in zip(strategy.choices, wish, strict=True)
                ]
                strategy = rule.strategy(choices) or strategy
            for arg, placements in zip(node.args, strategy.operands):
                others = wishes.get(arg, placements)
                wishes[arg] = tuple(
                    p if p == q else None for p, q in zip(placements, others, strict=True)
                )
        return wishes

    def _own(self, value: Value, strategies: dict[Node, Strategy]) -> Placements:
        if isinstance(value.node.op, Input):
            return input_placements(self.stages.homes[value.node], value)
        return strategies[value.node].results[value.node.results.index(value)]

    def _no_wish(self, node: Node) -> Wish:
        return (None,) * len(self.stages.homes[node].shape)

    def _pinned(self, node: Node, held: dict[Value, list[Placements]]) -> Strategy | None:
        mesh = self.stages.homes[node]
        match node.op:
            case Update(position=position):
                target = input_placements(mesh, self.graph.inputs[position])
            case InChunks() | CastTerms():
                target = held[node.args[0]][0]
            case Reshard(sharding):
                target = sharding.placements
            case Relocate():
                source = self.stages.homes.get(node.args[0].node)
                is_alike = source and source.shape == mesh.shape
                target = as_blocks(mesh, held[node.args[0]][0]) if is_alike else mesh.replicated
            case _:
                return None
        source = self.stages.homes.get(node.args[0].node)
        if source is None:  # every rank has it
            return Strategy((), (), (target,))
        if source != mesh:
            return Strategy(
                (), (departure(source, held[node.args[0]][0], mesh, target),), (target,)
            )
        return Strategy((), (target,), (target,))

    def _cheapest(
        self,
        node: Node,
        held: dict[Value, list[Placements]],
        wishes: dict[Value, Wish],
        weights_stay: bool,
    ) -> Strategy:
        wish = wishes.get(node.results[0], self._no_wish(node))
        options = [self._options(node, held, axis, p) for axis, p in enumerate(wish)]
        if weights_stay and isinstance(node.op, Gemm):
            splits = [self.rules[node].split_for(1, p) for p in held[node.args[1]][0]]
            options = [[x, Replicate()] if x else others for x, others in zip(splits, options)]
        best: tuple[Int, Strategy] | None = None
        for strategy in self._candidates(node, options):
            price = self._cost_of_operands(node, strategy, held) + _SHARES * self._cost_to_finish(
                node.results[0], strategy.results[0], wish
            )
            if best is None or less(price, best[0]):
                best = (price, strategy)
            if price == 0:
                break
        assert best is not None, "replicating everything always works"
        return best[1]

    def _candidates(self, node: Node, options: list[list[Choice]]) -> Iterable[Strategy]:
        """No saving of bytes pays for every rank doing all of a library call's arithmetic."""
        possible = filter(None, map(self.rules[node].strategy, itertools.product(*options)))
        if not isinstance(node.op, Library):
            return possible
        repeats = {strategy: strategy.choices.count(Replicate()) for strategy in possible}
        fewest = min(repeats.values())
        return [strategy for strategy, n in repeats.items() if n == fewest]

    def _options(
        self, node: Node, held: dict[Value, list[Placements]], axis: int, wish: Placement | None
    ) -> list[Choice]:
        """What the node might do with a mesh axis; of equally cheap ones, the first wins."""
        rule, operands = self.rules[node], [held[arg][0][axis] for arg in node.args]
        if rule.leader is not None:
            return [rule.split_for(rule.leader, operands[rule.leader]) or Replicate()]
        options: list[Choice | None] = []
        if operands and isinstance(pending := operands[0], Partial):
            alone = all(len(self.users[arg]) == 1 and arg not in self.saved for arg in node.args)
            if alone and set(operands) == {pending} and node.op.commutes_with(pending.combiner):
                options.append(pending)
        kept = [rule.split_for(k, placement) for k, placement in enumerate(operands)]
        wished = rule.split_for(len(operands), wish)
        # Operands that are cut alike stay so: a row-parallel weight is not gathered for a wish.
        are_alike = len(kept) > 1 and kept[0] is not None and kept[0] == kept[1]
        options += [*kept, None if are_alike else wished]
        # A sum that is scattered for one reader need not be replicated for another.
        for k, arg in enumerate(node.args):
            if isinstance(operands[k], Partial):
                copies = (*held[arg], *self._held_before.get(arg, ()))
                options += (rule.split_for(k, copy[axis]) for copy in copies)
        options.append(Replicate())
        # An all-to-all or two move less than a gather, or than a product's all-reduce.
        is_stuck = isinstance(wish, Shard) and not wished and not any(kept)
        may_misalign = isinstance(node.op, Reshape) and wish != Replicate()
        if (is_stuck or may_misalign) and any(isinstance(p, Shard) for p in operands):
            options += (rule.split_for(0, Shard(dim)) for dim in range(node.args[0].ndim))
        if isinstance(node.op, Gemm) and kept[0] and not any(kept[1:]):
            options.append(rule.split_for(0, Shard(0)))
        return [option for option in dict.fromkeys(options) if option is not None]

    def _cost_of_operands(
        self, node: Node, strategy: Strategy, held: dict[Value, list[Placements]]
    ) -> Int:
        return sum(
            cost(self.stages.homes[node], arg.type, held[arg][0], wanted)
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
        mesh = self.stages.homes[result.node]
        kept = (p if isinstance(p, Shard) else Replicate() for p in placements)
        target = tuple(w or p for p, w in zip(kept, wish, strict=True))
        if not fits(mesh, result.shape, target):
            target = as_blocks(mesh, target)
        return cost(mesh, result.type, placements, target)
