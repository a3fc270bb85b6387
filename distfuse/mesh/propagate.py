"""Sharding propagation: chooses how each node is sharded, and so which collectives a program has.

It takes a graph whose nodes have their meshes, and in which only the inputs and each `Reshard` have
shardings. It gives a `Strategy` for every node, from which `insert_reshards.py` builds the SPMD
program. It knows an op by its factor rule (`strategies.py`), and makes three sweeps:

1. Forward, each node greedily takes the strategy with the least transfer time: that of resharding
   its operands, and of reducing its result if it is partial.
2. Backward, the shardings that consumers need travel up to their producers as *preferences*.
3. Forward again, where the cost of a strategy includes resharding its result as is preferred.

For example, take `reshard(tanh(linear(x, w)), Shard(0))` with x and w in Shard(1), that is, along
the contracted axis:

              sweep 1                        sweep 2       sweep 3
    linear    Partial                        Shard(0)      Partial
    tanh      all-reduce, then Replicate     Shard(0)      reduce-scatter, then Shard(0)
    reshard   a local slice, to Shard(0)                   nothing to do

Sweep 1 finds that tanh cannot run on a partial sum, and all-reduces it. Sweep 3 knows
that only a shard of the result is wanted, and reduce-scatters, which moves half as much.

Gathering a matmul's weight is often the cheapest next step, and then costs more further on. So if
the result does that, the sweeps run again from a weight-stationary start, and the cheaper whole
program wins. Latency counts in that comparison (see `ReshardCost`), but not at each node. A greedy
step that saves a collective tends to replicate a tensor that then grows: training steps of small
Llama and GPT-2 models moved up to five times the bytes that way.

A model's parameters are never gathered along an axis of tensor parallelism, that is, one that does
not shard the batch. With enough tokens that would send less in the forward pass, which is all that
is seen here. But each whole weight would be saved for the backward pass, and so would the logits.

Costs are compared exactly, under guards, so a plan is the one that any call it serves would get.

A model repeats its layers. Nodes that are alike share one `ShardingRule`, and the choice among its
strategies is made once for each way in which their operands arrive and their result is wanted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from types import EllipsisType
from typing import TypeAlias

from distfuse.cost_model import Time
from distfuse.hardware import Hardware
from distfuse.ir.calling_convention import CallingConvention, Residual
from distfuse.ir.expr import Int
from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Pointwise
from distfuse.ir.ops.annotations import InChunks, InRowChunks, Relocate, Reshard
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.fallback import Fallback
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Gemm, Library
from distfuse.ir.ops.pointwise import CastTerms, Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Routed, Shard
from distfuse.mesh.context.rule import rule_for
from distfuse.mesh.mesh_assignment import MeshAssignment
from distfuse.mesh.reshard import ReshardCost, reshard_cost
from distfuse.mesh.send_recv import send_placements
from distfuse.mesh.shards import as_blocks, block_axes, block_counts, fits
from distfuse.mesh.strategies import AxisChoice, ShardingRule, Strategy

# The placements in which a value's consumers want it. None stands for no preference, or several.
Preference: TypeAlias = tuple[Placement | None, ...]
# What one consumer wants. It may also be `...`, which leaves the choice to the others.
Request: TypeAlias = tuple[Placement | EllipsisType | None, ...]
# For each value, its own placements and then those of its resharded copies.
Copies: TypeAlias = dict[Value, tuple[Placements, ...]]


def input_placements(mesh: Mesh, value: Value) -> Placements:
    assert isinstance(value.node.op, Input)
    sharding = value.node.op.sharding
    return sharding.placements if sharding else mesh.replicated


def propagate(
    assignment: MeshAssignment, convention: CallingConvention, hardware: Hardware
) -> dict[Node, Strategy]:
    """Chooses a strategy for every node, by the sweeps that the module's docstring describes."""
    sweeps = _Sweeps(assignment, convention, hardware)
    greedy = sweeps.forward(sweeps.backward(sweeps.forward({})))
    if not any(sweeps.moves_weight(node, greedy) for node in assignment.graph.nodes):
        return greedy
    stationary = sweeps.forward(sweeps.backward(sweeps.forward({}, weight_stationary=True)))
    return stationary if sweeps.total_cost(stationary) < sweeps.total_cost(greedy) else greedy


def _stationary_weights(
    assignment: MeshAssignment, convention: CallingConvention
) -> dict[Node, tuple[int, tuple[int, ...]]]:
    """For each matmul and lookup of a parameter: its operand, and the axes on which it stays."""
    graph, weights, by_batch = assignment.graph, set[Value](), set[int]()
    for x in graph.inputs:
        op = x.node.op
        assert isinstance(op, Input)
        if op.position in convention.weights:
            weights.add(x)
        elif op.sharding:
            by_batch.update(block_axes(op.sharding.mesh, op.sharding.placements, 0))
    found, numbers = {}, set[Value]()
    for node in graph.nodes if weights else ():
        # A view, a cast or FSDP's gather has one operand. Scaling for float8 has several.
        is_simple = len(node.args) <= 1 or isinstance(node.op, Pointwise)
        if is_simple and numbers.issuperset(node.args):
            numbers.update(node.results)
        elif is_simple and all(x in weights or x in numbers for x in node.args):
            weights.update(node.results)
        elif isinstance(node.op, Gemm | Gather):
            operand, shape = int(isinstance(node.op, Gemm)), assignment.mesh_of[node].shape
            if node.args[operand] in weights:
                found[node] = operand, tuple(a for a in range(len(shape)) if a not in by_batch)
    return found


def _merged(
    requests: set[Placement | EllipsisType | None], is_moved: bool
) -> Placement | EllipsisType | None:
    """A reshape need not keep its shards by an all-to-all, if some consumer gathers them anyway."""
    requests = requests - {...} or requests
    if len(requests) == 1:
        return requests.pop()
    return Replicate() if is_moved and Replicate() in requests else None


class _Sweeps:
    def __init__(
        self, assignment: MeshAssignment, convention: CallingConvention, hardware: Hardware
    ) -> None:
        self.graph, self.mesh_of, self._hardware = assignment.graph, assignment.mesh_of, hardware
        self.users = self.graph.users()
        outputs = [(x, convention.output_layout(k)) for k, x in enumerate(self.graph.outputs)]
        self.returned = [x for x, layout in outputs if not isinstance(layout, Residual)]
        self.saved = {x for x, layout in outputs if layout is Residual.SAVED}
        outers: list[Int] = [*sorted({n for mesh in assignment.meshes for n in block_counts(mesh)})]
        self._stationary = _stationary_weights(assignment, convention)
        self.rules: dict[Node, ShardingRule] = {}
        shared: dict[tuple[object, ...], ShardingRule] = {}
        for node in self.graph.nodes:
            if (rule := shared.get(key := self._likeness(node))) is None:
                rule = shared[key] = rule_for(self.mesh_of[node], node, outers, hardware)
            self.rules[node] = rule
        self._first_copies: Copies = {}  # of the forward sweep that led to the preferences
        self._chosen: dict[Hashable, Strategy] = {}

    def _likeness(self, node: Node) -> tuple[object, ...]:
        """All that `_cheapest` reads of a node and of its place in the graph.

        A fallback op or a copy equals no other, but only its factor rule matters here.
        """
        op, args = node.op, node.args
        is_unique = isinstance(op, Fallback | Copy)
        return (
            self.mesh_of[node],
            self._stationary.get(node),
            (type(op), op.factors(*[x.shape for x in args])) if is_unique else op,
            *[(x.type, args.index(x), len(self.users[x]), x in self.saved) for x in args],
            *[x.type for x in node.results],
        )

    def moves_weight(self, node: Node, strategies: dict[Node, Strategy]) -> bool:
        """Whether the node is a matmul that reshards its second operand, usually the weight."""
        if not isinstance(node.op, Gemm):
            return False
        own, used = self._own(node.args[1], strategies), strategies[node].operands[1]
        return any(isinstance(p, Shard) and p != q for p, q in zip(own, used))

    def total_cost(self, strategies: dict[Node, Strategy]) -> ReshardCost:
        needed = {
            (arg, wanted)
            for node, strategy in strategies.items()
            for arg, wanted in zip(node.args, strategy.operands)
            if wanted != self._own(arg, strategies)
        }
        operands = (self._cost(x, self._own(x, strategies), wanted) for x, wanted in needed)
        outputs = (
            self._cost_to_finish(x, self._own(x, strategies), self._no_preference(x.node))
            for x in self.returned
            if x.node in strategies
        )
        within = ReshardCost(sum((x.transfer for x in strategies.values()), Time()))
        return sum((*operands, *outputs), within)

    def forward(
        self, preferences: dict[Value, Preference], *, weight_stationary: bool = False
    ) -> dict[Node, Strategy]:
        """With `weight_stationary`, a matmul keeps the shards of its weight if it can."""
        mesh_of = self.mesh_of
        copies: Copies = {
            v: (input_placements(mesh_of[v.node], v),)
            for v in self.graph.inputs
            if v.node in mesh_of
        }
        strategies: dict[Node, Strategy] = {}
        for node in self.graph.nodes:
            strategy = self._choose(
                node, copies, preferences.get(node.results[0]), weight_stationary
            )
            for arg, placements in zip(node.args, strategy.operands):
                if placements not in copies[arg]:
                    copies[arg] += (placements,)
            for value, placements in zip(node.results, strategy.results):
                copies[value] = (placements,)
            for value, placements in zip(node.results, strategy.handed_on):
                copies[value] = (*dict.fromkeys((placements, *copies[value])),)
            strategies[node] = strategy
        self._first_copies = {} if preferences else copies
        return strategies

    def backward(self, strategies: dict[Node, Strategy]) -> dict[Value, Preference]:
        """A value's preference along an axis is the placement that all its consumers want."""
        requests: dict[Value, list[Request]] = {
            x: [self._no_preference(x.node)] for x in self.returned
        }
        merged: dict[Value, Request] = {}
        for node in reversed(self.graph.nodes):
            request: Request = self._no_preference(node)
            if (result := node.results[0]) in requests:
                is_moved = self._moves_operand(node, strategies)
                request = merged[result] = tuple(
                    _merged({*x}, is_moved) for x in zip(*requests[result])
                )
            for arg, wanted in zip(node.args, self._requests(node, strategies[node], request)):
                requests.setdefault(arg, []).append(wanted)
        # Routed rows are never resharded, so nothing prefers them.
        return {
            x: tuple(None if p is ... or isinstance(p, Routed) else p for p in request)
            for x, request in merged.items()
        }

    def _requests(self, node: Node, strategy: Strategy, request: Request) -> Sequence[Request]:
        """A node wants its operands as it had them, or passes `request` on if it was replicated."""
        rule, is_permute = self.rules[node], isinstance(node.op, Permute)
        if not is_permute and Replicate not in map(type, strategy.choices):
            return strategy.operands
        choices: list[AxisChoice] = []
        for choice, p in zip(strategy.choices, request, strict=True):
            if is_permute and isinstance(p, Replicate) and not isinstance(choice, Partial):
                choices.append(p)  # What is gathered after it may as well be before it.
            elif isinstance(choice, Replicate) and isinstance(p, Shard):
                choices.append(rule.choice_for(len(node.args), p) or choice)
            else:
                choices.append(choice)
        strategy = rule.strategy(tuple(choices)) or strategy
        # A reduction is no reason to gather anything, since its result is smaller.
        is_free = [
            isinstance(x, Replicate) and (p is ... or isinstance(node.op, Reduce))
            for x, p in zip(strategy.choices, request, strict=True)
        ]
        return [tuple(... if free else p for p, free in zip(x, is_free)) for x in strategy.operands]

    def _moves_operand(self, node: Node, strategies: dict[Node, Strategy]) -> bool:
        """Whether the node is a reshape that takes its operand from one shard to another."""
        if not isinstance(node.op, Reshape):
            return False
        pairs = zip(self._own(node.args[0], strategies), strategies[node].operands[0])
        return any(isinstance(p, Shard) and isinstance(q, Shard) and p != q for p, q in pairs)

    def _own(self, value: Value, strategies: dict[Node, Strategy]) -> Placements:
        """The placements in which the value is produced."""
        if isinstance(value.node.op, Input):
            return input_placements(self.mesh_of[value.node], value)
        return strategies[value.node].results[value.node.results.index(value)]

    def _no_preference(self, node: Node) -> Preference:
        return (None,) * len(self.mesh_of[node].shape)

    def _choose(
        self, node: Node, copies: Copies, preference: Preference | None, weight_stationary: bool
    ) -> Strategy:
        key = (
            self.rules[node],
            preference,
            weight_stationary,
            *map(copies.get, node.args),
            *map(self._first_copies.get, node.args),
        )
        if strategy := self._chosen.get(key) or self._pinned(node, copies):
            return strategy
        preference = preference or self._no_preference(node)
        self._chosen[key] = strategy = self._cheapest(node, copies, preference, weight_stationary)
        return strategy

    def _pinned(self, node: Node, copies: Copies) -> Strategy | None:
        """The strategy of a node that has no choice, such as an annotation. Otherwise None."""
        mesh = self.mesh_of[node]
        match node.op:
            case Update(position=position):
                target = input_placements(mesh, self.graph.inputs[position])
            case InChunks() | InRowChunks() | CastTerms():
                target = copies[node.args[0]][0]
            case Reshard(sharding):
                target = sharding.placements
            case Relocate():
                source = self.mesh_of.get(node.args[0].node)
                is_alike = source and source.shape == mesh.shape
                target = as_blocks(mesh, copies[node.args[0]][0]) if is_alike else mesh.replicated
            case _:
                return None
        source = self.mesh_of.get(node.args[0].node)
        if source is None:  # an input that belongs to no mesh, which every rank has whole
            return Strategy((), (), (target,))
        if source != mesh:
            return Strategy(
                (), (send_placements(source, copies[node.args[0]][0], mesh, target),), (target,)
            )
        return Strategy((), (target,), (target,))

    def _cheapest(
        self, node: Node, copies: Copies, preference: Preference, weight_stationary: bool
    ) -> Strategy:
        options = [self._options(node, copies, axis, p) for axis, p in enumerate(preference)]
        if weight_stationary and isinstance(node.op, Gemm):
            own_choices = [self.rules[node].choice_for(1, p) for p in copies[node.args[1]][0]]
            options = [[x, Replicate()] if x else others for x, others in zip(own_choices, options)]
        best: tuple[Time, Strategy] | None = None
        arrivals = [copies[x][0] for x in node.args]
        for strategy in self._keeping_weight(node, copies, options) or self._candidates(
            node, options
        ):
            time, result = self._time_for_operands(node, strategy, copies), strategy.results[0]
            strategy = self.rules[node].handed_on(strategy, arrivals)
            if strategy.handed_on:
                way_back = self._cost(node.results[0], result, strategy.handed_on[0])
                time, result = time + strategy.transfer + way_back.transfer, strategy.handed_on[0]
            time += self._cost_to_finish(node.results[0], result, preference).transfer
            if best is None or time < best[0]:
                best = (time, strategy)
            if time.is_zero:
                break
        assert best is not None, "replicating everything always works"
        return best[1]

    def _keeping_weight(
        self, node: Node, copies: Copies, options: list[list[AxisChoice]]
    ) -> list[Strategy]:
        """The strategies that leave a parameter's shards in place, if the node reads one."""
        if node not in self._stationary:
            return []
        (operand, axes), kept = self._stationary[node], [*options]
        for axis in axes:
            if own := self.rules[node].choice_for(operand, copies[node.args[operand]][0][axis]):
                kept[axis] = [own]
        return [*self._candidates(node, kept)]

    def _candidates(self, node: Node, options: list[list[AxisChoice]]) -> Iterable[Strategy]:
        """The valid strategies. A library call gets only those that replicate it least."""
        possible = filter(None, map(self.rules[node].strategy, itertools.product(*options)))
        if not isinstance(node.op, Library):
            return possible
        repeats = {strategy: strategy.choices.count(Replicate()) for strategy in possible}
        fewest = min(repeats.values(), default=0)
        return [strategy for strategy, n in repeats.items() if n == fewest]

    def _options(
        self, node: Node, copies: Copies, axis: int, preference: Placement | None
    ) -> list[AxisChoice]:
        """What the node might do with one mesh axis. Of equally cheap options, the first wins."""
        rule, operands = self.rules[node], [copies[arg][0][axis] for arg in node.args]
        if own := rule.options(axis, operands, preference):
            return own
        options: list[AxisChoice | None] = []
        if operands and isinstance(partial := operands[0], Partial):
            # A partial that something else reads is reduced anyway, so it does not pass through.
            terms = {x: operands[k] for k, x in enumerate(node.args) if k not in rule.scales}
            is_sole_user = all(len(self.users[x]) == 1 and x not in self.saved for x in terms)
            are_all_partial = set(terms.values()) == {partial}
            if is_sole_user and are_all_partial and node.op.commutes_with(partial.combiner):
                options.append(partial)
        kept = [rule.choice_for(k, placement) for k, placement in enumerate(operands)]
        preferred = rule.choice_for(len(operands), preference)
        # Operands that are sharded alike stay so. A row-parallel weight is not gathered merely
        # because a consumer prefers another sharding.
        are_alike = len(kept) > 1 and kept[0] is not None and kept[0] == kept[1]
        options += [*kept, None if are_alike else preferred]
        # A partial that is reduce-scattered for one reader need not be all-reduced for another.
        for k, arg in enumerate(node.args):
            if isinstance(operands[k], Partial):
                known = (*copies[arg], *self._first_copies.get(arg, ()))
                options += (rule.choice_for(k, copy[axis]) for copy in known)
        options.append(Replicate())
        # One or two all-to-alls move less than an all-gather, or than a matmul's all-reduce.
        is_stuck = isinstance(preference, Shard) and not preferred and not any(kept)
        may_misalign = isinstance(node.op, Reshape) and preference != Replicate()
        if (is_stuck or may_misalign) and any(isinstance(p, Shard) for p in operands):
            options += (rule.choice_for(0, p) for p in self._blocks(node, copies, axis))
        if isinstance(node.op, Gemm) and kept[0] and not any(kept[1:]):
            options.append(rule.choice_for(0, Shard(0)))
        return [option for option in dict.fromkeys(options) if option is not None]

    def _blocks(self, node: Node, copies: Copies, axis: int) -> Iterable[Shard]:
        """Plain blocks of each axis of the first operand, within those that it has already."""
        mesh, x = self.mesh_of[node], node.args[0]
        for dim in range(x.ndim):
            others = (a for a in block_axes(mesh, copies[x][0], dim) if a != axis)
            yield Shard(dim, math.prod(mesh.shape[a] for a in others))

    def _time_for_operands(self, node: Node, strategy: Strategy, copies: Copies) -> Time:
        """The time to reshard the operands.

        An existing copy is free, and a new one's cost is divided among the users of its value.
        """
        shares = (
            self._cost(arg, copies[arg][0], wanted).transfer / len(self.users[arg])
            for arg, wanted in dict.fromkeys(zip(node.args, strategy.operands, strict=True))
            if wanted not in copies[arg]
        )
        return sum(shares, Time())

    def _cost_to_finish(
        self, result: Value, placements: Placements, preference: Preference
    ) -> ReshardCost:
        """The cost of resharding a result as preferred, and of reducing it if it is partial."""
        if all(
            w is None and not isinstance(p, Partial)
            for p, w in zip(placements, preference, strict=True)
        ):
            return ReshardCost()
        mesh = self.mesh_of[result.node]
        kept = (Replicate() if isinstance(p, Partial) else p for p in placements)
        target = tuple(w or p for p, w in zip(kept, preference, strict=True))
        if not fits(mesh, result.shape, target):
            target = as_blocks(mesh, target)
        return self._cost(result, placements, target)

    def _cost(self, value: Value, source: Placements, target: Placements) -> ReshardCost:
        mesh = self.mesh_of[value.node]
        return reshard_cost(self._hardware, mesh, value.type, source, target)
