"""Where each tensor lives, by nvFuser's rules. They decide what the caller passes and gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from distfuse.frontend.nvfuser.multidevice.loops import Nest
from distfuse.frontend.nvfuser.multidevice.outline import Outline
from distfuse.frontend.record.records import Record, Ref
from distfuse.frontend.record.rewriting import operands
from distfuse.ir.errors import ScheduleError
from distfuse.ir.guards import differ
from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.device_mesh import DeviceMesh


@dataclass(frozen=True, slots=True)
class Home:
    mesh: DeviceMesh
    axis: int | None = None  # that is sharded
    by_split: bool = False  # splits are not replayed, so consumers do not inherit it
    stored: bool = True  # a split shards storage only through set_allocation_as_loop

    def sharding(self, ndim: int) -> Sharding:
        (name,) = self.mesh.names
        return self.mesh.sharding(*(name if d == self.axis else None for d in range(ndim)))

    def in_memory(self) -> Home:
        return self if self.stored else Home(self.mesh)


def tensor_operands(record: Record) -> list[Ref]:
    return [ref for ref in operands(record) if ref.kind == "T"]


def is_cpu_scalar(record: Record) -> bool:
    return bool(record.arguments.get("is_cpu"))


def find_homes(outline: Outline, nests: Mapping[Ref, Nest]) -> dict[Ref, Home]:
    """Forward from the operand that is most sharded; then backward, replicated."""
    homes: dict[Ref, Home] = {}
    for tensor in outline.makers:
        home = _inherited(outline, homes, tensor)
        for stage in nests[tensor].stages() if tensor in nests else ():
            home = _annotated(stage, outline, tensor, home)
        if home:
            homes[tensor] = home
    for tensor, record in reversed(outline.makers.items()):
        for operand in tensor_operands(record) if tensor in homes else ():
            if operand not in homes and not is_cpu_scalar(outline.makers[operand]):
                homes[operand] = Home(homes[tensor].mesh)
    return homes


def _inherited(outline: Outline, homes: Mapping[Ref, Home], tensor: Ref) -> Home | None:
    placed = [ref for ref in tensor_operands(outline.makers[tensor]) if ref in homes]
    if not placed:
        return None
    leader = max(placed, key=lambda ref: homes[ref].axis is not None)
    home = homes[leader]
    if home.axis is None or home.by_split:
        return Home(home.mesh)
    return Home(home.mesh, outline.follow(leader, home.axis, tensor))


def _annotated(nest: Nest, outline: Outline, tensor: Ref, inherited: Home | None) -> Home | None:
    if (loop := nest.sharded) is None:
        return Home(nest.mesh) if nest.mesh else inherited
    mesh = nest.mesh or (inherited.mesh if inherited else None)
    if mesh is None:
        raise ScheduleError(f"{nest} is on mesh_x, but has no mesh: call _set_device_mesh on it.")
    if loop.path and differ(loop.extent, mesh.size):
        raise ScheduleError(f"{nest} is split in {loop.extent}, but its mesh has size {mesh.size}.")
    if not loop.dims:
        return Home(mesh)  # a sum over the shards is replicated
    (axis,) = loop.dims
    extent = outline.shape(tensor)[axis]
    if extent == 1 and mesh.size > 1 and not loop.path:
        return Home(mesh)  # and so is a broadcast
    if differ(extent % mesh.size, 0):
        raise ScheduleError(
            f"{nest}: {mesh.size} ranks cannot share {extent} elements evenly. For uneven shards, "
            "give define_tensor a sharding."
        )
    by_split = bool(loop.path)
    return Home(mesh, axis, by_split, stored=not by_split or loop in (nest.allocation or ()))
