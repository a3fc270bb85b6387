"""The planner's driver: from a graph of global tensors to one rank's host program.

`runtime/jit/planning.py` calls `plan`, and the executor runs the result. The passes, in order:

1. `mesh/partition.py` gives the rank's graph, if anything is sharded.
2. `passes/` rewrite that graph, and `layouts.py` gives its tensors their strides.
3. `fusion/` groups the nodes into segments, and `kernels.py` generates a kernel for each.
4. `emitter.py` emits the host steps, and `comm_schedule.py` moves communication to overlap them.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace

from distfuse.hardware import H100_CLUSTER, GpuSpec, Hardware
from distfuse.ir.calling_convention import DEFAULT_CONVENTION, CallingConvention, Residual
from distfuse.ir.expr import Int, Symbol
from distfuse.ir.graph import Graph
from distfuse.ir.ops.annotations import InChunks, OnStreams
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.placement import Mesh
from distfuse.ir.specialise import with_sizes
from distfuse.mesh.partition_types import MeshCoordinates, Partitioned
from distfuse.planner import host_ir as h
from distfuse.planner.emitter import Segmented, emit
from distfuse.planner.fusion.epilogue_reductions import epilogue_reductions, left_apart
from distfuse.planner.fusion.matmul_policy import MatmulMode, insists, policy_for
from distfuse.planner.fusion.segmenter import Segmenter
from distfuse.planner.fusion.skinny import fuse_skinny_matmuls
from distfuse.planner.in_place import mark_in_place
from distfuse.planner.kernels import Kernels
from distfuse.planner.layouts import lay_out
from distfuse.planner.passes.chunk_rows import chunk_rows
from distfuse.planner.passes.flash_attention import (
    AttentionMode,
    flash_attention,
    is_short_and_biased,
)
from distfuse.planner.passes.gather_in_loads import gather_in_loads
from distfuse.planner.passes.library_attention import library_attention
from distfuse.planner.passes.merge_checks import merge_checks
from distfuse.planner.passes.pad_matmuls import pad_matmuls
from distfuse.planner.passes.peer_collectives import NO_PEER_MEMORY, PeerMemory, peer_collectives
from distfuse.planner.passes.scans_and_sorts import scans_and_sorts
from distfuse.planner.passes.short_scatters import short_scatters
from distfuse.planner.passes.sink_permutes import sink_permutes
from distfuse.planner.passes.split_reductions import split_reductions
from distfuse.planner.passes.spread_scatters import spread_scatters


def plan(
    graph: Graph,
    gpu: GpuSpec,
    coordinates: MeshCoordinates | None = None,
    fixed: Mapping[Symbol, Int] | None = None,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    hardware: Hardware = H100_CLUSTER,
    overlap_unasked: bool = True,
    matmuls: MatmulMode = MatmulMode.AUTO,
    attention: AttentionMode = AttentionMode.AUTO,
    on_gpu: bool = True,
    peer_memory: PeerMemory = NO_PEER_MEMORY,
) -> h.Program:
    """The host program of the rank at `coordinates`, which is None if nothing is sharded.

    Kernels are scheduled for the local `gpu`. Collectives are chosen for `hardware`, which must be
    the same on all ranks, as must `peer_memory`. For the same reason, the `fixed` sizes become
    constants only once the collectives are chosen.
    """
    is_sharded = coordinates is not None
    if not is_sharded and _has_streams(graph):  # The partitioner makes the loops over chunks.
        alone = Mesh((0,), (1,), ("x",))
        coordinates = MeshCoordinates((alone,), {alone: (0,)})
    if coordinates:
        from distfuse.mesh.overlap.peer_matmuls import PeerMatmuls
        from distfuse.mesh.partition import partition  # making a `DeviceMesh` has loaded it

        graph, is_forced = mark_in_place(graph), matmuls is MatmulMode.FUSED
        # GPUs with peer memory are of one kind, and the desync check covers the settings.
        fuses = overlap_unasked and (is_forced or (matmuls is MatmulMode.AUTO and gpu.has_wgmma))
        # This choice shapes the program of all ranks, and only a mesh's own know what it has.
        everyone = {rank for mesh in coordinates.meshes for rank in mesh.ranks}
        axes = frozenset(x for x in peer_memory.axes if everyone <= {*x[0].ranks})
        allowed = PeerMatmuls(axes, peer_memory.capacity, is_forced) if fuses else None
        part = partition(
            graph,
            coordinates,
            hardware,
            convention,
            overlap_unasked=overlap_unasked,
            peer_matmuls=allowed,
            peer_bytes=dict.fromkeys(peer_memory.axes, peer_memory.capacity),
        )
        # A collective or a loop may now come after the copy that gave an output its order.
        orders = (op.order if isinstance(op := x.node.op, Copy) else None for x in graph.outputs)
        convention = replace(convention, output_layouts=convention.output_layouts or tuple(orders))
    else:
        part = _unsharded(graph)
    sized = with_sizes(part.graph, fixed) if fixed else part.graph
    kernels = Kernels(gpu)
    segment = functools.partial(_segmented, kernels, matmuls, attention, on_gpu=on_gpu)
    segmented = segment(chunk_rows(sized), convention, peer_memory)
    local, shapes = segmented.graph, (value.shape for value in graph.outputs)
    updated = (local.inputs[n.op.position] for n in local.nodes if isinstance(n.op, Update))
    kept = {*(updated if convention.donates_inputs else local.inputs), *local.outputs}
    steps = emit(segmented, kernels, functools.partial(segment, in_loop=True), kept)
    residuals = (
        isinstance(convention.output_layout(k), Residual) for k in range(len(local.outputs))
    )
    shardings = (x if is_sharded else None for x in part.shardings)
    outputs = tuple(map(h.Output, local.outputs, shapes, shardings, residuals))
    return h.Program(
        local.inputs,
        steps,
        outputs,
        part.communications,
        (*part.notes, *segmented.notes),
        convention.donates_inputs,
        part.free_layouts,
        part.arithmetic,
    )


def _has_streams(graph: Graph) -> bool:
    """A loop reorders steps, so there is none if arguments share memory that is written to."""
    ops = [node.op for node in graph.nodes]
    in_order = any(isinstance(op, Update) and op.in_order for op in ops)
    return not in_order and any(isinstance(op, OnStreams) for op in ops)


def _unsharded(graph: Graph) -> Partitioned:
    requests = (node.origin for node in graph.nodes if isinstance(node.op, InChunks))
    notes = tuple(f"{origin} is not applied: nothing is sharded." for origin in requests)
    return Partitioned(graph, [None] * len(graph.outputs), notes=notes)


def _segmented(
    kernels: Kernels,
    matmuls: MatmulMode,
    attention: AttentionMode,
    graph: Graph,
    convention: CallingConvention = DEFAULT_CONVENTION,
    peer_memory: PeerMemory = NO_PEER_MEMORY,
    *,
    on_gpu: bool,
    in_loop: bool = False,
) -> Segmented:
    """Runs the passes, layout assignment and the segmenter on a rank's graph or a loop's body.

    A body has no peer memory, since its chunks run on two streams, and a group's exchanges must run
    one after another.
    """
    gpu = kernels.gpu
    policies = matmuls.policies(gpu)
    graph = merge_checks(graph)
    graph = scans_and_sorts(graph, gpu)
    graph = short_scatters(graph)
    graph = spread_scatters(graph)
    if attention is AttentionMode.AUTO and on_gpu:
        graph = library_attention(graph, convention, on_gpu=True, only=is_short_and_biased)
    graph = flash_attention(graph, gpu, attention, on_gpu=on_gpu)
    graph = library_attention(graph, convention, on_gpu=on_gpu)
    graph = sink_permutes(graph)
    graph, notes = peer_collectives(graph, peer_memory)
    graph = gather_in_loads(graph, lambda node: bool(policy_for(node, policies)))
    if matmuls is not MatmulMode.FUSED:
        graph = pad_matmuls(graph)

    # Only the segmenter knows which reductions can join a matmul. The others are not split again.
    refused = set[Hashable]()
    while True:
        split = split_reductions(epilogue_reductions(graph, policies, refused), gpu)
        laid_out, memory = lay_out(
            split, convention, in_loop=in_loop, must_align=lambda x: insists(x, policies)
        )
        parts = Segmenter(laid_out, memory, kernels, policies).parts()
        if not (apart := left_apart(parts)):
            break
        assert refused.isdisjoint(apart)
        refused |= apart
    if matmuls is MatmulMode.AUTO:
        return Segmented(laid_out, memory, fuse_skinny_matmuls(parts, gpu, in_loop=in_loop), notes)
    return Segmented(laid_out, memory, parts, notes)
