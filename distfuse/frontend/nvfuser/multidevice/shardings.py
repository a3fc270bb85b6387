"""Derives each tensor's mesh and sharded axis from the hook's annotations, by nvFuser's rules.

These rules decide which shards the caller passes and gets back, so they must be nvFuser's rather
than those of `mesh/`. `translate.py` then writes the shardings into the definition.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.frontend.nvfuser.multidevice.annotated_tensor import AnnotatedTensor
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from distfuse.frontend.record.rewriting import operands
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.guards import differ
from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class Cut(NamedTuple):
    mesh_axis: int
    axis: int  # of the tensor


@dataclass(frozen=True, slots=True)
class TensorSharding:
    """A mesh, and how a tensor is cut into blocks over it."""

    mesh: DeviceMesh
    cuts: tuple[Cut, ...] = ()  # the outermost first; none if the tensor is replicated
    by_split: bool = False  # If so, consumers do not inherit the axis: splits are not replayed.
    stored: bool = True  # A split shards the storage only through set_allocation_as_loop.

    def sharding(self, ndim: int) -> Sharding:
        names = self.mesh.names
        entries = ([names[a] for a, axis in self.cuts if axis == d] for d in range(ndim))
        return self.mesh.sharding(*entries)

    def in_memory(self) -> TensorSharding:
        """The sharding in which an input is passed, or an output returned."""
        return self if self.stored else TensorSharding(self.mesh)


def tensor_operands(record: Record) -> list[Ref]:
    return [ref for ref in operands(record) if ref.kind == "T"]


def is_cpu_scalar(record: Record) -> bool:
    return bool(record.arguments.get("is_cpu"))


def propagate_shardings(
    graph: UnsimplifiedGraph, annotations: Mapping[Ref, AnnotatedTensor]
) -> dict[Ref, TensorSharding]:
    """Propagates forward from each op's first sharded operand, or else its first with a mesh.

    A backward pass then replicates each tensor that has no mesh on the mesh of its last consumer.
    """
    sharding_of: dict[Ref, TensorSharding] = {}
    for tensor in graph.producers:
        sharding = _inherited(graph, sharding_of, tensor)
        for link in annotations[tensor].rfactor_chain() if tensor in annotations else ():
            sharding = _annotated(link, graph, tensor, sharding)
        if sharding:
            sharding_of[tensor] = sharding
    for tensor, record in reversed(graph.producers.items()):
        for operand in tensor_operands(record) if tensor in sharding_of else ():
            if operand not in sharding_of and not is_cpu_scalar(graph.producers[operand]):
                sharding_of[operand] = TensorSharding(sharding_of[tensor].mesh)
    return sharding_of


def _inherited(
    graph: UnsimplifiedGraph, sharding_of: Mapping[Ref, TensorSharding], tensor: Ref
) -> TensorSharding | None:
    placed = [ref for ref in tensor_operands(graph.producers[tensor]) if ref in sharding_of]
    if not placed:
        return None
    leader = max(placed, key=lambda ref: len(sharding_of[ref].cuts))
    sharding = sharding_of[leader]
    if not sharding.cuts or sharding.by_split:
        return TensorSharding(sharding.mesh)
    axis = graph.result_axis(leader, sharding.cuts[0].axis, tensor)
    return TensorSharding(sharding.mesh, () if axis is None else (Cut(0, axis),))


def _annotated(
    annotated: AnnotatedTensor,
    graph: UnsimplifiedGraph,
    tensor: Ref,
    inherited: TensorSharding | None,
) -> TensorSharding | None:
    if (loop := annotated.sharded) is None:
        return TensorSharding(annotated.mesh) if annotated.mesh else inherited
    mesh = annotated.mesh or (inherited.mesh if inherited else None)
    if mesh is None:
        raise ScheduleError(
            f"{annotated} is on mesh_x, but has no mesh: call _set_device_mesh on it."
        )
    if loop.path and differ(loop.extent, mesh.size):
        raise ScheduleError(
            f"{annotated} is split in {loop.extent}, but its mesh has size {mesh.size}."
        )
    if not loop.dims:
        return TensorSharding(mesh)  # A sum over the shards is replicated.
    (axis,) = loop.dims
    extent = graph.shape(tensor)[axis]
    if extent == 1 and mesh.size > 1 and not loop.path:
        return TensorSharding(mesh)  # So is a broadcast.
    if differ(extent % mesh.size, 0):
        raise ScheduleError(
            f"{annotated}: {mesh.size} ranks cannot share {extent} elements evenly. "
            "For uneven shards, give define_tensor a sharding."
        )
    by_split = bool(loop.path)
    return TensorSharding(
        mesh, (Cut(0, axis),), by_split, stored=not by_split or loop in (annotated.allocation or ())
    )
