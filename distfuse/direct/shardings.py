"""Derives each tensor's mesh and sharded axes from the scheduling calls, by nvFuser's rules.

These rules decide which shards the caller passes and gets back, so they must be nvFuser's rather
than those of `mesh/`. A tensor with a mesh of its own is as its loops say. Any other takes each
mesh axis from the first operand that is sharded on it, and then from its readers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence, Set

from distfuse.direct.meshes import MESH_TYPES, mesh_axis
from distfuse.direct.scheduling import MATMULS, Scheduling
from distfuse.frontend.nvfuser.multidevice.shardings import (
    Cut,
    TensorSharding,
    is_cpu_scalar,
    tensor_operands,
)
from distfuse.frontend.nvfuser.scheduling.iter_domain import IterDomain, SplitAxis, ancestors
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from distfuse.frontend.trace.records import Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.guards import differ
from distfuse.runtime.tensor.device_mesh import DeviceMesh


def parts_of(axis: IterDomain, loops: Sequence[IterDomain]) -> Iterator[IterDomain]:
    """Yields the parts that splits have made of an axis, the outermost first."""
    made = (x for loop in loops for x in ancestors(loop))
    half = next((x for x in made if isinstance(x, SplitAxis) and x.whole == axis), None)
    if half is None:
        yield axis
        return
    for is_inner in (False, True):
        yield from parts_of(SplitAxis(axis, half.factor, half.inner_split, is_inner), loops)


def own_mesh(scheduling: Scheduling, own: TensorView) -> DeviceMesh | None:
    """The mesh that the tensor has been given, or else one of its rfactors."""
    meshes = (scheduling.placements[x].mesh for x in (own, *own.rfactors))
    return next(filter(None, meshes), None)


def propagate(
    graph: UnsimplifiedGraph, scheduling: Scheduling, boundary: set[Ref]
) -> tuple[dict[Ref, TensorSharding], set[Ref]]:
    """Returns the shardings, and the tensors whose own calls gave them theirs.

    `boundary` has the inputs and outputs, whose shards must be just as those calls say.
    """
    sharding_of: dict[Ref, TensorSharding] = {}
    annotated = set()
    for tensor in graph.producers:
        own, inherited = scheduling.views[tensor], _inherited(graph, sharding_of, tensor)
        mesh = own_mesh(scheduling, own)
        if mesh or any(x in MESH_TYPES for x in scheduling.placements[own].parallel.values()):
            if not (mesh := mesh or (inherited.mesh if inherited else None)):
                raise ScheduleError(f"{own} is sharded, but has no mesh: call set_device_mesh.")
            if (cuts := _cuts(graph, scheduling, tensor, mesh)) is not None:
                annotated.add(tensor)
            elif tensor in boundary:
                raise ScheduleError(
                    f"{own} is an input or an output, so its shards must be contiguous blocks: put "
                    "each mesh axis on the outermost part of an axis, as outer_split makes it."
                )
            sharding_of[tensor] = TensorSharding(mesh, cuts or ())
        elif inherited:
            sharding_of[tensor] = inherited
    for tensor, record in reversed(graph.producers.items()):
        for operand in tensor_operands(record) if tensor in sharding_of else ():
            if operand not in annotated and not is_cpu_scalar(graph.producers[operand]):
                sharding_of[operand] = _from_reader(graph, sharding_of, operand, tensor)
    return sharding_of, annotated


def carried_axis(graph: UnsimplifiedGraph, operand: Ref, axis: int, result: Ref) -> int | None:
    resized = graph.producers[result].name == "ops.reshape"
    return graph.result_axis(operand, axis, result, resized)


def _cuts(
    graph: UnsimplifiedGraph, scheduling: Scheduling, tensor: Ref, mesh: DeviceMesh
) -> tuple[Cut, ...] | None:
    """The cuts that the tensor's loops make, or None if its shards are not blocks.

    A mesh axis on a reduced loop makes none, since the sum over the shards is replicated.
    """
    own = scheduling.views[tensor]
    parallel = scheduling.placements[own].parallel.items()
    axes = {x: mesh_axis(mesh, kind) for x, kind in parallel if kind in MESH_TYPES}
    axes = {loop: a for loop, a in axes.items() if not loop.reduced}
    if len({*axes.values()}) < len(axes):
        raise ScheduleError(f"{own} has two axes on one axis of its mesh.")
    cuts = []
    for dim, (root, extent) in enumerate(zip(own.kept, graph.shape(tensor))):
        is_outermost, count = True, 1
        for part in parts_of(root, own.loops):
            if (a := axes.pop(part, None)) is None:
                is_outermost &= part.extent == 1
            elif part != root and differ(part.extent, mesh.shape[a]):
                raise ScheduleError(
                    f"{own} is split in {part.extent}, but that axis of its mesh has "
                    f"{mesh.shape[a]} ranks."
                )
            elif mesh.shape[a] > 1 and extent != 1:  # A broadcast is replicated.
                if not is_outermost:
                    return None
                cuts.append(Cut(a, dim))
                count *= mesh.shape[a]
        if differ(extent % count, 0):
            raise ScheduleError(f"{own}: {count} ranks cannot share {extent} elements evenly.")
    return None if axes else tuple(cuts)  # What is left is on a merged axis.


def _inherited(
    graph: UnsimplifiedGraph, sharding_of: Mapping[Ref, TensorSharding], tensor: Ref
) -> TensorSharding | None:
    """A matmul's right operand leads. Among any other op's, the one with the most cuts does."""
    record = graph.producers[tensor]
    operands, is_matmul = tensor_operands(record), record.name in MATMULS
    operands = [operands[1], operands[0], *operands[2:]] if is_matmul else operands
    placed = [ref for ref in operands if ref in sharding_of]
    if not is_matmul:
        placed.sort(key=lambda ref: -len(sharding_of[ref].cuts))
    if not placed:
        return None
    result, summed = TensorSharding(sharding_of[placed[0]].mesh), set()
    for ref in (ref for ref in placed if sharding_of[ref].mesh == result.mesh):
        for a, axis in (cut for cut in sharding_of[ref].cuts if cut.mesh_axis not in summed):
            if (carried := carried_axis(graph, ref, axis, tensor)) is not None:
                beside = {b for b, other in sharding_of[ref].cuts if other == axis}
                result = _with_cut(graph, tensor, result, Cut(a, carried), beside)
            elif is_matmul:
                summed.add(a)
    return result


def _from_reader(
    graph: UnsimplifiedGraph, sharding_of: Mapping[Ref, TensorSharding], tensor: Ref, reader: Ref
) -> TensorSharding:
    """An input takes only a mesh from its reader, since its caller passes it whole."""
    wanted = sharding_of[reader]
    result = sharding_of.get(tensor, TensorSharding(wanted.mesh))
    cuts = [cut for cut in wanted.cuts if all(cut.mesh_axis != a for a, _ in result.cuts)]
    if not cuts or result.mesh != wanted.mesh or graph.producers[tensor].name == "define_tensor":
        return result
    axes = reversed(range(len(graph.shape(tensor))))
    source = {carried_axis(graph, tensor, axis, reader): axis for axis in axes}
    for a, axis in cuts:
        if axis in source:
            beside = {b for b, other in wanted.cuts if other == axis}
            result = _with_cut(graph, tensor, result, Cut(a, source[axis]), beside)
    return result


def _with_cut(
    graph: UnsimplifiedGraph, tensor: Ref, sharding: TensorSharding, cut: Cut, beside: Set[int]
) -> TensorSharding:
    """Adds the cut, unless its mesh axis is in use or the shards would be uneven.

    `axis_sharded_on` does not tell how two cuts of one axis nest. So they follow the mesh's order,
    as a DTensor's do, unless they come from one tensor: `beside` has those of the cut's source.
    """
    later = {a for a, axis in sharding.cuts if axis == cut.axis and a > cut.mesh_axis}
    if not later <= beside:
        return sharding
    cuts, extent = (*sharding.cuts, cut), graph.shape(tensor)[cut.axis]
    count = math.prod(sharding.mesh.shape[a] for a, axis in cuts if axis == cut.axis)
    is_used = any(a == cut.mesh_axis for a, _ in sharding.cuts)
    return sharding if is_used or differ(extent % count, 0) else TensorSharding(sharding.mesh, cuts)
