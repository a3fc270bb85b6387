"""Turns what scheduling has said beyond one kernel into the definition that `execute` runs.

A snapshot goes in, and an entry comes out. Meshes become shardings, streams become `in_chunks`, and
allocation domains become strides. Loops and caches within a kernel do not count here, since the
automatic schedulers choose those.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from distfuse.direct.enums import ParallelType
from distfuse.direct.meshes import MESH_TYPES
from distfuse.direct.recording import Snapshot
from distfuse.direct.scheduling import Scheduling
from distfuse.direct.shardings import carried_axis, parts_of, propagate
from distfuse.frontend.nvfuser.multidevice.shardings import tensor_operands
from distfuse.frontend.nvfuser.multidevice.translate import Pins, Translation
from distfuse.frontend.nvfuser.scheduling.iter_domain import roots_of
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.shapes import Dims


def is_placed(scheduling: Scheduling) -> bool:
    """Whether any tensor has a mesh or a stream."""
    return any(x.mesh or x.parallel for x in scheduling.placements.values())


def placed_entry(snapshot: Snapshot, *, with_streams: bool = True) -> FusionEntry:
    if not snapshot.steps:
        return snapshot.entry
    scheduling = Scheduling(snapshot.entry.records, snapshot.steps)
    graph = UnsimplifiedGraph([_annotated(x, scheduling) for x in snapshot.entry.records])
    boundary = {ref for ref, x in graph.producers.items() if x.name == "define_tensor"}
    boundary |= {tensor_operands(x)[0] for x in graph.records if x.name == "add_output"}
    pins = Pins(*propagate(graph, scheduling, boundary))
    for tensor in graph.producers:
        own = scheduling.views[tensor]
        pins.memory_orders[tensor] = functools.partial(_memory_order, scheduling, own)
        if own.rfactors and (mesh := scheduling.placements[own.rfactors[0]].mesh):
            pins.computed_on[tensor] = mesh
        if with_streams and (chunks := _chunks(graph, scheduling, tensor)):
            pins.chunks[graph.producers[tensor].results[0].ref] = chunks
    return entry_of(Translation(graph, pins).records())


def _annotated(record: Record, scheduling: Scheduling) -> Record:
    """An output's allocation domain takes the place of its `stride_order`."""
    if record.name == "add_output" and record.arguments.get("stride_order"):
        own = scheduling.views[tensor_operands(record)[0]]
        if scheduling.placements[own].allocation is not None:
            return replace(record, arguments=record.arguments | {"stride_order": ()})
    return record


def _memory_order(scheduling: Scheduling, own: TensorView) -> Dims | None:
    """A shard's axes in memory, the slowest first. A mesh's loops have no place within a shard."""
    placement = scheduling.placements[own]
    if placement.allocation is None:
        return None
    cuts = {x for x, kind in placement.parallel.items() if kind in MESH_TYPES and x not in own.kept}
    local = [x for x in placement.allocation if x not in cuts and not x.reduced]
    roots = dict.fromkeys(root for axis in local for root in roots_of(axis))
    if not cuts:
        return replace(own, loops=local).order_of_loops()
    if local != [x for root in roots for x in parts_of(root, local) if x not in cuts]:
        raise ScheduleError(f"No strides describe {own}: the parts of a split are apart.")
    return tuple(own.kept.index(root) for root in roots)


def _chunks(
    graph: UnsimplifiedGraph, scheduling: Scheduling, tensor: Ref
) -> dict[Ref, tuple[int, int]]:
    """The operands that a tensor's op reads in chunks: by its own streams, or else by theirs."""
    operands = tensor_operands(graph.producers[tensor])
    if own := _stream(scheduling, tensor):
        axis, count = own
        return {
            operand: (a, count)
            for operand in operands
            for a in range(len(graph.shape(operand)))
            if carried_axis(graph, operand, a, tensor) == axis and graph.shape(operand)[a] != 1
        }
    inputs = (ref for ref in operands if graph.producers[ref].name == "define_tensor")
    return {ref: stream for ref in inputs if (stream := _stream(scheduling, ref))}


def _stream(scheduling: Scheduling, tensor: Ref) -> tuple[int, int] | None:
    """The axis that runs on streams, and in how many chunks. A free count makes no chunks."""
    own = scheduling.views[tensor]
    for loop, kind in scheduling.placements[own].parallel.items():
        if kind is ParallelType.stream and not loop.reduced and isinstance(loop.extent, int):
            return own.kept.index(roots_of(loop)[0]), loop.extent
    return None
