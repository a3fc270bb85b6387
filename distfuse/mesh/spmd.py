"""What all ranks do together, in the one order that each of them follows.

An itinerary speaks of global tensors alone. So whatever is decided on it is the same on every rank,
and since each rank communicates in its order, none can wait for another in a circle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.ir.calling_convention import CallingConvention, OutputLayout, Residual
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Node, Origin, Value
from distfuse.ir.guards import less
from distfuse.ir.ops.annotations import Relocate, Reshard
from distfuse.ir.ops.collectives import Collective
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.ir.ops.random import Random
from distfuse.ir.ops.reduce import MAX
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate
from distfuse.mesh.accumulate import local_dtype
from distfuse.mesh.mesh_assignment import Stages
from distfuse.mesh.propagate import input_placements, propagate
from distfuse.mesh.reshard import Step, cost, route
from distfuse.mesh.shards import as_blocks, reblocked
from distfuse.mesh.strategies import Choice, Strategy


class ShardedValue(NamedTuple):
    """One copy of a global tensor."""

    value: Value
    mesh: Mesh
    placements: Placements

    @property
    def dtype(self) -> DType:
        return local_dtype(*self)


@dataclass(frozen=True, eq=False)
class Leg:
    reads: tuple[ShardedValue, ...]
    writes: tuple[ShardedValue, ...]
    origin: Origin


@dataclass(frozen=True, eq=False)
class Compute(Leg):
    node: Node
    choices: tuple[Choice, ...]


@dataclass(frozen=True, eq=False)
class Move(Leg):
    """Within a mesh."""

    step: Step
    collective: type[Collective] | None


@dataclass(frozen=True, eq=False)
class Cross(Leg):
    """To another mesh."""


@dataclass(frozen=True, eq=False)
class Bundle(Leg):
    """Collectives that start as one."""

    moves: tuple[Move, ...]


@dataclass(frozen=True, eq=False)
class Chunked(Leg):
    """Legs that run once for each chunk, each with the cuts of its reads and then its writes."""

    count: int
    legs: dict[Leg, tuple[Placement, ...]]


@dataclass(frozen=True)
class SpmdProgram:
    inputs: dict[Value, ShardedValue]  # those that are on one mesh
    legs: list[Leg]
    outputs: tuple[ShardedValue, ...]


def communicates(leg: Leg) -> bool:
    return not isinstance(leg, Compute) and not (isinstance(leg, Move) and not leg.collective)


def itinerary_of(stages: Stages, convention: CallingConvention) -> SpmdProgram:
    """A pending sum is completed as soon as it exists; other copies are made when needed."""
    graph, homes, strategies = stages.graph, stages.homes, propagate(stages, convention)
    own = {v: input_placements(homes[v.node], v) for v in graph.inputs if v.node in homes}
    for node in graph.nodes:
        own.update(zip(node.results, strategies[node].results, strict=True))
    own.update(_unequal_generators(stages, strategies))

    def held(value: Value, placements: Placements | None = None) -> ShardedValue:
        return ShardedValue(value, homes[value.node], placements or own[value])

    made: set[ShardedValue] = set(map(held, own))
    eager = set(made)  # those that exist right after their value does
    early: dict[Value, list[Leg]] = defaultdict(list)

    def moves_to(wanted: ShardedValue, origin: Origin) -> Iterable[Leg]:
        value, mesh, target = wanted
        for step in () if wanted in made else route(mesh, value.shape, own[value], target):
            if (after := held(value, step.after)) not in made:
                made.add(after)
                before = held(value, step.before)
                move = Move((before,), (after,), origin, step, step.collective(mesh))
                if before in eager and any(isinstance(p, Partial) for p in step.before):
                    eager.add(after)
                    early[value].append(move)
                else:
                    yield move

    lazy: list[Leg] = []
    for node in graph.nodes:
        strategy = strategies[node]
        reads, writes = (
            tuple(map(held, node.args, strategy.operands)),
            tuple(map(held, node.results)),
        )
        for operand in reads:
            lazy += moves_to(operand, node.origin)
        if reads and reads[0].mesh != homes[node]:
            lazy.append(Cross(reads, writes, node.origin))
        else:
            lazy.append(Compute(reads, writes, node.origin, node, strategy.choices))
    read = {(x.value, x.mesh): x for leg in lazy if isinstance(leg, Compute) for x in leg.reads}

    def delivered(x: ShardedValue, output_layout: OutputLayout) -> ShardedValue:
        """What is saved goes as it was last read, so that no collective runs for it again."""
        if not isinstance(output_layout, Residual):
            return _returned(x)
        if output_layout is Residual.PENDING:
            return x
        x = read.get((x.value, x.mesh), x)
        whole = (Replicate() if isinstance(p, Partial) else p for p in x.placements)
        return x._replace(placements=tuple(whole))

    outputs = tuple(
        delivered(held(x), convention.output_layout(k)) for k, x in enumerate(graph.outputs)
    )
    for output in outputs:
        lazy += moves_to(output, output.value.node.origin)

    legs = [move for value in graph.inputs for move in early.pop(value, ())]
    for leg in lazy:
        legs += [leg, *(move for x in leg.writes for move in early.pop(x.value, ()))]
    return SpmdProgram({v: held(v) for v in graph.inputs if v in own}, legs, outputs)


def _returned(output: ShardedValue) -> ShardedValue:
    """Users hold whole sums, in plain blocks."""
    value, mesh, placements = output
    best = as_blocks(mesh, placements)
    for other in reblocked(mesh, value.shape, placements):
        if less(*(cost(mesh, value.type, placements, target) for target in (other, best))):
            best = other
    return ShardedValue(value, mesh, best)


def _unequal_generators(
    stages: Stages, strategies: dict[Node, Strategy]
) -> dict[Value, Placements]:
    """Ranks may be seeded apart, so replicas draw from their largest seed and offset."""

    def is_state(node: Node) -> bool:
        op = node.args[0].node.op if isinstance(node.op, Relocate) else node.op
        return isinstance(op, Input) and op.position in (SEED, OFFSET)

    shared: dict[Mesh, set[int]] = defaultdict(set)
    for node, strategy in strategies.items():
        is_replica = isinstance(node.op, Reshard) and is_state(node.args[0].node)
        if is_replica or isinstance(node.op, Random):
            axes = (axis for axis, p in enumerate(strategy.results[0]) if p == Replicate())
            shared[stages.homes[node]].update(axes)
    return {
        node.results[0]: tuple(
            Partial(MAX) if axis in shared[mesh] else Replicate() for axis in range(len(mesh.shape))
        )
        for node, mesh in stages.homes.items()
        if is_state(node)
    }
