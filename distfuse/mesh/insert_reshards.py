"""Builds the SPMD program from a graph whose nodes have their meshes.

It runs `propagate` for a strategy per node, and inserts reshards wherever a node needs an operand
in another sharding than its producer gave it. `partition.py` calls it, and then the passes of
`overlap/`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from distfuse.hardware import Hardware
from distfuse.ir.calling_convention import CallingConvention, OutputLayout, Residual
from distfuse.ir.graph import Node, Origin, Value
from distfuse.ir.ops.annotations import Relocate, Reshard
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.ir.ops.random import Random
from distfuse.ir.ops.reduce import MAX
from distfuse.ir.placement import Mesh, Partial, Placements, Replicate, Routed
from distfuse.mesh.context.rule import exchange_of
from distfuse.mesh.mesh_assignment import MeshAssignment
from distfuse.mesh.propagate import input_placements, propagate
from distfuse.mesh.reshard import reshard_cost, reshard_plan
from distfuse.mesh.shards import as_blocks, reblocked
from distfuse.mesh.spmd import (
    ComputeStep,
    ReshardStep,
    SendRecvStep,
    ShardedValue,
    SpmdProgram,
    SpmdStep,
)
from distfuse.mesh.strategies import Strategy


def insert_reshards(
    assignment: MeshAssignment, convention: CallingConvention, hardware: Hardware
) -> SpmdProgram:
    """Each resharded copy is made once, and serves all of its readers.

    A partial value is reduced right after it is computed, so that the collective can overlap what
    follows. Any other copy is made just before its first reader, to keep its lifetime short.
    """
    graph, mesh_of = assignment.graph, assignment.mesh_of
    strategies = propagate(assignment, convention, hardware)
    own = {v: input_placements(mesh_of[v.node], v) for v in graph.inputs if v.node in mesh_of}
    for node in graph.nodes:
        own.update(zip(node.results, strategies[node].results, strict=True))
    own.update(_rng_placements(assignment, strategies))

    def sharded(value: Value, placements: Placements | None = None) -> ShardedValue:
        return ShardedValue(value, mesh_of[value.node], placements or own[value])

    made: set[ShardedValue] = set(map(sharded, own))
    eager = set(made)  # the copies that are made right after their value
    early: dict[Value, list[SpmdStep]] = defaultdict(list)

    def reshards_to(wanted: ShardedValue, origin: Origin) -> Iterable[SpmdStep]:
        value, mesh, target = wanted
        for transition in (
            () if wanted in made else reshard_plan(mesh, value.shape, own[value], target)
        ):
            if (after := sharded(value, transition.after)) not in made:
                assert not isinstance(transition.before[transition.axis], Routed)
                made.add(after)
                before = sharded(value, transition.before)
                reshard = ReshardStep(
                    (before,), (after,), origin, transition, transition.collective(mesh)
                )
                if before in eager and any(isinstance(p, Partial) for p in transition.before):
                    eager.add(after)
                    early[value].append(reshard)
                else:
                    yield reshard

    lazy: list[SpmdStep] = []
    for node in graph.nodes:
        strategy = strategies[node]
        reads = tuple(map(sharded, node.args, strategy.operands))
        writes = tuple(map(sharded, node.results))
        for operand in reads:
            lazy += reshards_to(operand, node.origin)
        if reads and reads[0].mesh != mesh_of[node]:
            lazy.append(SendRecvStep(reads, writes, node.origin))
        else:
            exchange = exchange_of(mesh_of[node], node, strategy)
            lazy.append(ComputeStep(reads, writes, node.origin, node, strategy.choices, exchange))
    read = {
        (x.value, x.mesh): x for step in lazy if isinstance(step, ComputeStep) for x in step.reads
    }

    def as_output(x: ShardedValue, output_layout: OutputLayout) -> ShardedValue:
        """A saved value leaves as it was last read, so the backward pass need not reshard it."""
        if not isinstance(output_layout, Residual):
            return _as_returned(x, hardware)
        if output_layout is Residual.PENDING:
            return x
        x = read.get((x.value, x.mesh), x)
        whole = (Replicate() if isinstance(p, Partial) else p for p in x.placements)
        return x._replace(placements=tuple(whole))

    outputs = tuple(
        as_output(sharded(x), convention.output_layout(k)) for k, x in enumerate(graph.outputs)
    )
    for output in outputs:
        lazy += reshards_to(output, output.value.node.origin)

    steps = [reshard for value in graph.inputs for reshard in early.pop(value, ())]
    for step in lazy:
        steps += [step, *(reshard for x in step.writes for reshard in early.pop(x.value, ()))]
    return SpmdProgram({v: sharded(v) for v in graph.inputs if v in own}, steps, outputs)


def _as_returned(output: ShardedValue, hardware: Hardware) -> ShardedValue:
    """The cheapest sharding that a user can hold: in plain blocks, and not partial."""
    value, mesh, placements = output
    best = as_blocks(mesh, placements)
    for other in reblocked(mesh, value.shape, placements):
        new, old = (reshard_cost(hardware, mesh, value.type, placements, x) for x in (other, best))
        if new < old:
            best = other
    return ShardedValue(value, mesh, best)


def _rng_placements(
    assignment: MeshAssignment, strategies: dict[Node, Strategy]
) -> dict[Value, Placements]:
    """The placements of the RNG's seed and offset.

    Ranks may be seeded differently. Along a mesh axis that replicates random numbers, the state is
    therefore a partial maximum, which an all-reduce makes equal on those ranks.
    """

    def is_state(node: Node) -> bool:
        op = node.args[0].node.op if isinstance(node.op, Relocate) else node.op
        return isinstance(op, Input) and op.position in (SEED, OFFSET)

    shared: dict[Mesh, set[int]] = defaultdict(set)
    for node, strategy in strategies.items():
        is_replica = isinstance(node.op, Reshard) and is_state(node.args[0].node)
        if is_replica or isinstance(node.op, Random):
            axes = (axis for axis, p in enumerate(strategy.results[0]) if p == Replicate())
            shared[assignment.mesh_of[node]].update(axes)
    return {
        node.results[0]: tuple(
            Partial(MAX) if axis in shared[mesh] else Replicate() for axis in range(len(mesh.shape))
        )
        for node, mesh in assignment.mesh_of.items()
        if is_state(node)
    }
