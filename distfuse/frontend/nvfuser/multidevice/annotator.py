"""What `fd.sched` is inside `multidevice_schedule`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from distfuse.frontend.handles import Tensor
from distfuse.frontend.nvfuser.multidevice.loops import Nest, nest_of
from distfuse.frontend.nvfuser.multidevice.outline import Outline
from distfuse.frontend.nvfuser.scheduling_enums import ParallelType
from distfuse.frontend.record.records import Ref, Result
from distfuse.ir.errors import ScheduleError
from distfuse.runtime.tensor.device_mesh import DeviceMesh

if TYPE_CHECKING:
    from distfuse.frontend.fusion_definition import FusionDefinition


class Annotator:
    """Takes notes, and leaves the definition, which equal ones share, as it is."""

    HOOK = "multidevice_schedule"
    METHODS = (
        *("_set_device_mesh", "parallelize", "split", "merge", "reorder", "rfactor"),
        *("reduction_factor", "set_allocation_as_loop", "tensors", "is_reduction", "to_string"),
    )

    def __init__(self, fd: FusionDefinition, outline: Outline) -> None:
        self.nests: dict[Ref, Nest] = {}  # of the tensors that the hook has named
        self._fd, self._outline = fd, outline
        self._added: list[Ref] = []

    def _set_device_mesh(self, tensor: Tensor, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"fd.sched._set_device_mesh takes a DeviceMesh, not {mesh!r}")
        if len(mesh.shape) != 1:
            raise ScheduleError(
                f"mesh_x needs a mesh of one axis. To use the {mesh}, give define_tensor a sharding"
            )
        self._nest(tensor).mesh = mesh

    def parallelize(self, tensor: Tensor, axis: int, parallel_type: ParallelType) -> None:
        nest = self._nest(tensor)
        if parallel_type is ParallelType.mesh_x:
            nest.shard(axis)
        elif parallel_type is not ParallelType.serial:
            raise ScheduleError(f"multidevice_schedule takes mesh_x or serial, not {parallel_type}")
        elif nest.loops[nest.position(axis)] is nest.sharded:
            nest.sharded = None

    def split(self, arg: Tensor, dim: int, factor: int, inner_split: bool = True) -> None:
        self._nest(arg).split(dim, factor, inner_split)

    def merge(self, arg: Tensor, dim: int) -> None:
        self._nest(arg).merge(dim)

    def reorder(self, arg: Tensor, old2new: Mapping[int, int]) -> None:
        self._nest(arg).reorder(old2new)

    def rfactor(self, arg: Tensor, dims: Sequence[int]) -> Tensor:
        ref, nest = Ref("T", self._outline.count + len(self._added)), self._nest(arg)
        self.nests[ref] = nest.factor(dims, f"{ref}, the rfactor of {nest.name}")
        self._added.append(ref)
        return self._handle(ref)

    reduction_factor = rfactor

    def set_allocation_as_loop(self, arg: Tensor) -> None:
        nest = self._nest(arg)
        nest.allocation = tuple(nest.loops)

    def tensors(self) -> list[Tensor]:
        return [self._handle(ref) for ref in (*self._outline.makers, *self._added)]

    def is_reduction(self, tensor: Tensor) -> bool:
        return any(loop.reduced for loop in self._nest(tensor).loops)

    def to_string(self, tensor: Tensor) -> str:
        nest = self._nest(tensor)
        return f"{nest} on the {nest.mesh}" if nest.mesh else str(nest)

    def _nest(self, tensor: Tensor) -> Nest:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"fd.sched takes a Tensor of the definition, not {tensor!r}")
        if tensor._fd is not self._fd:
            raise ScheduleError(f"{tensor} belongs to another FusionDefinition")
        if tensor._ref not in self.nests:
            if tensor._ref not in self._outline.makers:
                raise ScheduleError(f"{tensor} is from an rfactor in an earlier call of the hook")
            self.nests[tensor._ref] = nest_of(self._outline, tensor._ref)
        return self.nests[tensor._ref]

    def _handle(self, ref: Ref) -> Tensor:
        nest = self.nests.get(ref) or nest_of(self._outline, ref)
        return Tensor(self._fd, Result(ref, len(nest.loops)))
