"""The partitioner: turns a graph of global tensors into the graph that one rank runs on its shards.

`planner/planner.py` calls `partition`, which runs this package's passes to get the SPMD program,
and then has `rank_builder.py` lower each step. To see each form for a graph on one mesh:

    print(graph)
    print(spmd_program(graph, (mesh,), H100_CLUSTER))
    print(partition(graph, MeshCoordinates((mesh,), {mesh: (0,)}), H100_CLUSTER).graph)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from distfuse.hardware import Hardware
from distfuse.ir.calling_convention import DEFAULT_CONVENTION, CallingConvention
from distfuse.ir.graph import Graph
from distfuse.ir.guards import specialise
from distfuse.ir.placement import Mesh, Placement, Routed, Shard, Sharding
from distfuse.mesh.arithmetic import arithmetic_of
from distfuse.mesh.experts.lookups import route_lookups
from distfuse.mesh.experts.overlap import overlap_exchanges
from distfuse.mesh.experts.rows import Padding
from distfuse.mesh.insert_reshards import insert_reshards
from distfuse.mesh.mesh_assignment import assign_meshes
from distfuse.mesh.narrow_gathers import narrow_gathers
from distfuse.mesh.overlap.bucketing import bucket_collectives
from distfuse.mesh.overlap.chunking import chunk_for_overlap
from distfuse.mesh.overlap.peer_matmuls import NO_PEER_MATMULS, PeerMatmuls, mark_peer_matmuls
from distfuse.mesh.overlap.slack import mark_slack
from distfuse.mesh.overlap.weight_buckets import bucket_weights
from distfuse.mesh.partial_sums import regroup_partial_sums
from distfuse.mesh.partition_types import MeshCoordinates, Partitioned
from distfuse.mesh.rank_builder import RankBuilder
from distfuse.mesh.replicas import free_layouts
from distfuse.mesh.spmd import (
    BucketStep,
    ComputeStep,
    LoopStep,
    ReshardStep,
    ShardedValue,
    SpmdProgram,
    SpmdStep,
    communicates,
)


def spmd_program(
    graph: Graph,
    meshes: tuple[Mesh, ...],
    hardware: Hardware,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    overlap_unasked: bool = True,
) -> SpmdProgram:
    """The program that all ranks share. `hardware` must be the same on all of them."""
    return _with_program(graph, meshes, hardware, convention, overlap_unasked)[1]


def _with_program(
    graph: Graph,
    meshes: tuple[Mesh, ...],
    hardware: Hardware,
    convention: CallingConvention,
    overlap_unasked: bool,
    peer_matmuls: PeerMatmuls = NO_PEER_MATMULS,
) -> tuple[Graph, SpmdProgram]:
    """Returns the graph, which passes may have rewritten, and the program that computes it."""
    program = insert_reshards(assign_meshes(graph, meshes), convention, hardware)
    if (routed := route_lookups(graph, program, convention)) is not graph:
        graph = routed
        program = insert_reshards(assign_meshes(graph, meshes), convention, hardware)
    if (regrouped := regroup_partial_sums(graph, program)) is not graph:
        program = insert_reshards(assign_meshes(regrouped, meshes), convention, hardware)
    program = replace(program, free_layouts=free_layouts(program))
    program = mark_peer_matmuls(program, peer_matmuls)
    program = chunk_for_overlap(program, meshes, hardware, unasked=overlap_unasked)
    steps = mark_slack(bucket_collectives(bucket_weights(program)))
    return regrouped, replace(program, steps=steps)


def partition(
    graph: Graph,
    coordinates: MeshCoordinates,
    hardware: Hardware,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    overlap_unasked: bool = True,
    peer_matmuls: PeerMatmuls | None = None,
    peer_bytes: Mapping[tuple[Mesh, int], int] | None = None,
) -> Partitioned:
    """The graph of the rank at `coordinates`, with local shapes and explicit collectives.

    `peer_bytes` is the room for an exchange, along each mesh axis that has peer memory.
    """
    meshes, graph = coordinates.meshes, narrow_gathers(graph)
    graph, program = _with_program(
        graph, meshes, hardware, convention, overlap_unasked, peer_matmuls or NO_PEER_MATMULS
    )
    rank = RankBuilder(coordinates, program, Padding(convention.cuda_graphs, peer_bytes or {}))
    for value in graph.inputs:
        rank.add_input(value, program.inputs.get(value))
    for step in program.steps:
        rank.add_step(step)
    local = overlap_exchanges(rank.b.finish([rank.output(x) for x in program.outputs]))
    shardings = [*map(_sharding_of_output, program.outputs)]
    communications = tuple(_described(program.steps))
    return Partitioned(
        local,
        shardings,
        communications,
        program.notes,
        program.free_layouts,
        arithmetic_of(program),
    )


def _sharding_of_output(x: ShardedValue) -> Sharding:
    """A saved value may be a strided shard. The plan that reads it knows none of our symbols."""

    def constant(p: Placement, ranks: int) -> Placement:
        if not isinstance(p, Shard | Routed) or isinstance(p.outer, int):
            return p
        return replace(p, outer=specialise(p.outer) if ranks > 1 else 1)

    return Sharding(x.mesh, tuple(map(constant, x.placements, x.mesh.shape)), x.value.ndim)


def _described(steps: Sequence[SpmdStep]) -> Iterator[str]:
    """The communications in order, as text that the ranks compare in the desync check."""
    for step in filter(communicates, steps):
        if isinstance(step, ReshardStep):
            yield str(step.collective_op()) + " with its matmul" * step.with_matmul
        elif isinstance(step, BucketStep):
            yield f"Coalesced[{', '.join(_described(step.reshards))}]"
        elif isinstance(step, LoopStep):
            yield f"{step.count} x [{', '.join(_described([*step.steps]))}]"
        elif isinstance(step, ComputeStep):
            yield f"{type(step.node.op).__name__}[{step.exchange}]"
        else:
            yield f"SendRecv[to {step.writes[0].mesh}]"
