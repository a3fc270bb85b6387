"""The integer program that gives each node a strategy, for one use of the mesh axes.

The axes that shard the batch need no choice, so the graph is that of one replica's share of the
batch. Each other axis gets a program of its own, in which the earlier axes' choices stand.

- Each set of tied nodes has a binary variable for each of its strategies, and takes one of them.
- Each operand has a variable for each pair of placements, the one that it has and the one that is
  wanted, at the price of the reshard between them. Readers that want the same one share that.
- A weight is never resharded, since propagation would not do so either. FSDP's all-gathers and the
  gradients' sums are priced by the parameter's placements.
- The weights and the optimiser's state must fit, with the saved values or with the gradients.
  Each group of blocks may give back saved bytes, at the price of its forward pass for all of them.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from distfuse.cost_model import link_along, memory_time, transfer_time
from distfuse.ir.graph import Node, Value
from distfuse.ir.guards import current
from distfuse.ir.ops.collectives import AllToAll
from distfuse.ir.ops.grouped_matmul import GroupedMatmul
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.placement import Partial, Placements, Replicate, Shard, Sharding
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.strategies import Strategy
from distfuse.pytorch.choosing.blocks import Blocks, Group
from distfuse.pytorch.choosing.highs import IntegerProgram, Linear
from distfuse.pytorch.choosing.joint import JointGraph
from distfuse.pytorch.choosing.options import Options, Strategies
from distfuse.pytorch.parallel import fsdp
from distfuse.pytorch.planning.optimizer import StateSizes
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_EXPOSED = 0.05  # of overlapping traffic, which at least starts and ends a pass
_TIE = 1e-3  # microseconds. Of equally fast annotations, the earlier option wins.
_DEAR_BYTE = 1e-2  # microseconds, a thousand times what recomputing a transformer's layer asks


@dataclass(frozen=True)
class Roles:
    """What the mesh's axes are for. The solver decides on those that do not shard the batch."""

    mesh: DeviceMesh
    batch: tuple[int, ...]
    fully_shard: int | None
    experts: int | None = None  # an axis of the batch that also shards the experts

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[a] for a in self.batch)

    @property
    def others(self) -> list[int]:
        return [a for a, n in enumerate(self.mesh.shape) if n > 1 and a not in self.batch]


class Solution(NamedTuple):
    """Its figures leave out buffers and waiting, so they tend to be too low."""

    strategies: Strategies
    seconds: float
    nbytes: float  # with as much recomputed as it takes to fit
    is_hidden: bool  # whether there is enough work to hide the traffic of the weights
    recomputable: list[Group]  # those that save the most bytes for their time come first


class _Slot(NamedTuple):
    """An operand or a result of a set of tied nodes."""

    node: Node
    tensor: int  # Operands are numbered first.


def expert_weights(graph: JointGraph) -> set[Value]:
    """Returns the parameters that hold a matrix for each expert, and the biases beside them."""
    found = set()
    for node in graph.forward:
        if isinstance(node.op, GroupedMatmul):
            x = node.args[1]
            while len(x.node.args) == 1:
                (x,) = x.node.args
            found.add(x)
    places = {x: (name.rpartition(".")[0], x.shape[:1]) for x, name in graph.parameters.items()}
    stacks = {places[x] for x in found if x in places and x.ndim == 3}
    return {x for x, place in places.items() if place in stacks and x.ndim > 1}


class Solver:
    def __init__(
        self, options: Options, blocks: Blocks, roles: Roles, state: StateSizes | None
    ) -> None:
        self.options, self.blocks, self.roles, self.state = options, blocks, roles, state
        self.experts = expert_weights(options.graph) if roles.experts is not None else set()

    def solve(self, memory: float | None, *, overlaps: bool) -> Solution | None:
        """Returns the fastest that fits, or without a `memory` the one that takes the least.

        With `overlaps`, the weights' traffic is taken to hide behind the work.
        """
        exposed = _EXPOSED if overlaps else 1
        chosen, shape = self.options.replicated(), self.roles.mesh.shape
        unsharded = _Program(self, {x: [y] for x, y in chosen.items()})
        prices = unsharded.prices_of_recomputation()
        links = {
            a: link_along(self.options.hardware, self.roles.mesh, a) for a in self.roles.others
        }
        axes = sorted(links, key=lambda a: (-links[a].bandwidth, -a))
        if not axes:
            return unsharded.solve(memory, prices, exposed)
        for k, axis in enumerate(axes):  # The later axes are trusted to share the memory out.
            room = memory and memory * math.prod(shape[a] for a in axes[k + 1 :])
            program = _Program(self, self.options.along(axis, chosen))
            if (solution := program.solve(room, prices, exposed)) is None:
                break
            chosen = solution.strategies
        return solution

    def in_use(self, parameter: Value, strategy: Strategy) -> Sharding:
        mesh, axis = self.roles.mesh, self.roles.experts
        sharding = Sharding(mesh, strategy.results[0], parameter.ndim)
        axes = [{*sharding.axes_on(d)} for d in range(parameter.ndim)]
        if parameter in self.experts and axis is not None:
            axes[0].add(axis)
        return mesh.sharding(*([mesh.names[a] for a in sorted(x)] for x in axes))

    def stored(self, parameter: Value, strategy: Strategy) -> Sharding:
        sharding, axis = self.in_use(parameter, strategy), self.roles.fully_shard
        if axis is None:
            return sharding
        shape = torch.Size([*map(current, parameter.shape)])
        return fsdp.stored_sharding(shape, sharding, self.roles.mesh.names[axis])


class _Program:
    """Each account is a time or a number of bytes, as a linear function of the variables."""

    def __init__(self, solver: Solver, strategies: Mapping[Node, Sequence[Strategy]]) -> None:
        self._solver, self._options, self._graph = solver, solver.options, solver.options.graph
        self._program = IntegerProgram()
        self._accounts = defaultdict[Hashable, Linear](lambda: defaultdict(float))
        self._variables = {
            node: {x: self._program.variable(is_binary=True) for x in options}
            for node, options in strategies.items()
        }
        for variables in self._variables.values():
            self._program.equal(dict.fromkeys(variables.values(), 1), 1)
        self._add_work()
        self._add_reshards()
        self._add_parameters()
        self._add_saved_values()

    def _choices(self, node: Node) -> Mapping[Strategy, int]:
        return self._variables[self._graph.tied[node]]

    def _slot(self, value: Value) -> _Slot:
        """A saved value leaves the forward pass as it was last read there."""
        graph, saved = self._graph, self._graph.saved.get(value)
        if saved and (readers := graph.users[saved]):
            return _Slot(graph.tied[readers[-1]], readers[-1].args.index(saved))
        node = (value := saved or value).node
        return _Slot(graph.tied[node], len(node.args) + node.results.index(value))

    def _placements(self, slot: _Slot) -> dict[Placements, list[int]]:
        """Returns the placements that it may have, with the variables that give it each."""
        found: dict[Placements, list[int]] = {}
        for strategy, x in self._variables[slot.node].items():
            found.setdefault((*strategy.operands, *strategy.results)[slot.tensor], []).append(x)
        return found

    def _add_work(self) -> None:
        graph, options, copies = self._graph, self._options, Counter[Node]()
        for node in graph.nodes:
            copies[graph.tied[node]] += graph.copies[node]
        for node, count in copies.items():
            is_annotation = node in graph.boundaries or node.results[0] in graph.parameters
            for k, (strategy, x) in enumerate(self._variables[node].items()):
                time = count * options.work_time(node, strategy)
                self._accounts["work"][x] += time + k * _TIE * is_annotation
                if node in graph.forward:
                    self._accounts["forward", graph.group.get(node)][x] += time
                within = strategy.transfer.microseconds(current) + self._dispatch(node, strategy)
                self._accounts["waiting"][x] += count * within
        for value in graph.returned:
            for own, variables in self._placements(self._slot(value)).items():
                whole = (*(Replicate() if isinstance(p, Partial) else p for p in own),)
                for x in variables:
                    self._accounts["waiting"][x] += options.reshard_time(value.type, own, whole)

    def _dispatch(self, node: Node, strategy: Strategy) -> float:
        """Under expert parallelism, rows go to a first grouped matmul and come from a last one."""
        roles = self._solver.roles
        if roles.experts is None or not isinstance(node.op, GroupedMatmul) or node.op.cuts != "m":
            return 0
        sides = zip((node.args[0], node.results[0]), (strategy.operands[0], strategy.results[0]))
        nbytes = min(self._options.nbytes(x.type, p) for x, p in sides)
        link = link_along(self._options.hardware, roles.mesh, roles.experts)
        time = transfer_time(link, AllToAll, roles.mesh.shape[roles.experts], nbytes)
        return time.microseconds(current) + link.latency

    def _add_reshards(self) -> None:
        graph = self._graph
        values = Counter[tuple[_Slot, tuple[_Slot, ...], TensorType, bool]]()
        for value, users in graph.users.items():
            if users:
                readers = dict.fromkeys(
                    _Slot(graph.tied[user], k)
                    for user in users
                    for k, x in enumerate(user.args)
                    if x is value
                )
                alike = self._slot(value), (*readers,), value.type, value in graph.weights
                values[alike] += min(map(graph.copies.__getitem__, users))
        for (source, targets, tensor, is_weight), count in values.items():
            wanted: dict[tuple[Placements, Placements], list[int]] = {}
            for target in targets:
                for pair, x in self._pairs(source, target, stays=is_weight):
                    wanted.setdefault(pair, []).append(x)
            for pair, variables in wanted.items():
                if time := self._options.reshard_time(tensor, *pair):
                    self._accounts["waiting"][self._any_of(variables)] += count * time

    def _pairs(
        self, source: _Slot, target: _Slot, *, stays: bool
    ) -> Iterator[tuple[tuple[Placements, Placements], int]]:
        """Yields a variable for each pair of their placements, which is 1 if they have both."""
        owns, wants = (
            {p: dict.fromkeys(variables, -1.0) for p, variables in self._placements(slot).items()}
            for slot in (source, target)
        )
        for own, wanted in ((p, q) for p in owns for q in wants):
            if all(
                p == q or (p == Replicate() if isinstance(q, Partial) else not stays)
                for p, q in zip(own, wanted)
            ):
                x = self._program.variable()
                owns[own][x] = wants[wanted][x] = 1
                yield (own, wanted), x
        for terms in (*owns.values(), *wants.values()):
            self._program.equal(terms)

    def _any_of(self, variables: list[int]) -> int:
        if len(variables) == 1:
            return variables[0]
        either = self._program.variable()
        for x in variables:
            self._program.at_most({x: 1, either: -1})
        return either

    def _add_parameters(self) -> None:
        solver, graph, options = self._solver, self._graph, self._options
        gradients = {y: x for x, y in graph.gradients.items()}
        for parameter, name in graph.parameters.items():
            if graph.tied[parameter.node] is not parameter.node:
                continue
            count, gradient = solver.blocks.copies[name], gradients.get(parameter)
            reads = (user.results[0] for user in graph.users[parameter])
            casts = (x.type for x in reads if x in graph.weights and x.shape == parameter.shape)
            gathered, stored = next(casts, parameter.type), {}
            for strategy, x in self._choices(parameter.node).items():
                in_use = solver.in_use(parameter, strategy).placements
                own = stored[strategy.results[0]] = solver.stored(parameter, strategy).placements
                passes = 2 if graph.saved else 1
                time = passes * options.reshard_time(gathered, own, in_use, True)
                self._accounts["traffic"][x] += count * time
                self._add_state(x, parameter.type, own, count, is_trained=gradient is not None)
            if gradient:
                slots = self._slot(gradient), self._slot(parameter)
                for (terms, in_use), x in [*self._pairs(*slots, stays=False)]:
                    terms = self._over_batch(terms, parameter)
                    time = options.reshard_time(gradient.type, terms, stored[in_use], True)
                    self._accounts["traffic"][x] += count * time

    def _over_batch(self, placements: Placements, parameter: Value) -> Placements:
        """Returns those of a gradient, which the graph has only for one replica."""
        roles, result = self._solver.roles, [*placements]
        for axis in roles.batch:
            is_own = axis == roles.experts and parameter in self._solver.experts
            result[axis] = Shard(0) if is_own else Partial(SUM)
        return (*result,)

    def _add_state(
        self, x: int, tensor: TensorType, stored: Placements, count: int, *, is_trained: bool
    ) -> None:
        nbytes, sizes = self._options.nbytes(tensor, stored), self._solver.state
        shape = self._options.shard_shape(tensor, stored)
        state = sizes.nbytes(shape, tensor.dtype.torch) if sizes and is_trained else 0
        self._accounts["state"][x] += count * (nbytes + state)
        self._accounts["gradients"][x] += count * nbytes * is_trained
        if sizes and is_trained:
            step = memory_time(self._options.hardware.gpu, 3 * nbytes + 2 * state)
            self._accounts["optimiser"][x] += count * step.microseconds(current)

    def _add_saved_values(self) -> None:
        graph, seen = self._graph, set[Value]()
        for value, base in graph.saved.items():
            while isinstance(base.node.op, Reshape | Permute):
                (base,) = base.node.args
            is_gathered_again = base in graph.weights and self._solver.roles.fully_shard is not None
            if base in seen or not base.node.args or is_gathered_again:
                continue
            seen.add(base)
            block = None if base.node in graph.boundaries else graph.group.get(base.node)
            for placements, variables in self._placements(self._slot(value)).items():
                nbytes = graph.copies[base.node] * self._options.nbytes(value.type, placements)
                for x in variables:
                    self._accounts["saved"][x] += nbytes
                    self._accounts["saved", block][x] += nbytes

    def prices_of_recomputation(self) -> dict[Group, float]:
        """Returns microseconds a byte, cheapest first. Sharding a block shrinks both alike."""
        prices = {
            group: sum(self._accounts["forward", group].values()) / saved
            for group in self._solver.blocks.groups
            if (saved := sum(self._accounts["saved", group].values()))
            and (len(group.members) > 1 or [*group.members[0].children()])
        }
        return dict(sorted(prices.items(), key=lambda x: x[1]))

    def solve(
        self, memory: float | None, prices: Mapping[Group, float], exposed: float
    ) -> Solution | None:
        """Bytes are counted in a large unit here, which keeps the coefficients near 1."""
        program, accounts, unit = self._program, self._accounts, memory or 1e9
        for group, price in prices.items():
            freed = program.variable()
            program.at_most(self._sum({("saved", group): -1 / unit}) | {freed: 1})
            accounts["saved"][freed], accounts["work"][freed] = -unit, price * unit
        costs: dict[Hashable, float] = {"work": 1, "optimiser": 1, "waiting": 1, "traffic": exposed}
        for kind in ("saved", "gradients"):
            if memory:
                program.at_most(self._sum({"state": 1 / unit, kind: 1 / unit}), 1)
            else:
                costs["state"] = costs[kind] = _DEAR_BYTE
        if (values := program.minimise(self._sum(costs))) is None:
            return None

        def total(account: str) -> float:
            return sum(values[x] * coefficient for x, coefficient in accounts[account].items())

        work, traffic = total("work"), total("traffic")
        overlapping = max(work, traffic) + _EXPOSED * min(work, traffic)
        return Solution(
            {x: max(y, key=lambda s: values[y[s]]) for x, y in self._variables.items()},
            (overlapping + total("waiting") + total("optimiser")) / 1e6,
            total("state") + max(total("saved"), total("gradients")),
            traffic <= work,
            [*prices],
        )

    def _sum(self, factors: Mapping[Hashable, float]) -> Linear:
        terms: Linear = defaultdict(float)
        for account, factor in factors.items():
            for x, coefficient in self._accounts[account].items():
                terms[x] += factor * coefficient
        return terms
