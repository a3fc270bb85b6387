"""`ShardingAnnotator`, which receives the `fd.sched` calls of a `multidevice_schedule` hook.

The hook's calls go in, and an `AnnotatedTensor` for each tensor that they name comes out, for
`translate.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from distfuse.frontend.handles import HandleOwner, Tensor
from distfuse.frontend.nvfuser.multidevice.annotated_tensor import AnnotatedTensor, unannotated
from distfuse.frontend.nvfuser.scheduling_enums import ParallelType
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from distfuse.frontend.trace.records import RecordResult, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class ShardingAnnotator:
    """Collects annotations. It never changes the definition, which equal definitions share."""

    HOOK: ClassVar[str] = "multidevice_schedule"
    METHODS: ClassVar[tuple[str, ...]] = (
        *("_set_device_mesh", "parallelize", "split", "merge", "reorder", "rfactor"),
        *("reduction_factor", "set_allocation_as_loop", "tensors", "is_reduction", "to_string"),
    )

    def __init__(self, fd: HandleOwner, graph: UnsimplifiedGraph) -> None:
        self.annotations: dict[Ref, AnnotatedTensor] = {}  # of the tensors that the hook has named
        self._fd, self._graph = fd, graph
        self._added: list[Ref] = []

    def _set_device_mesh(self, tensor: Tensor, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"fd.sched._set_device_mesh takes a DeviceMesh, not {mesh!r}")
        if len(mesh.shape) != 1:
            raise ScheduleError(
                f"mesh_x needs a mesh of one axis. To use the {mesh}, give define_tensor a sharding"
            )
        self._annotated(tensor).mesh = mesh

    def parallelize(self, tensor: Tensor, axis: int, parallel_type: ParallelType) -> None:
        annotated = self._annotated(tensor)
        if parallel_type is ParallelType.mesh_x:
            annotated.shard(axis)
        elif parallel_type is not ParallelType.serial:
            raise ScheduleError(f"multidevice_schedule takes mesh_x or serial, not {parallel_type}")
        elif annotated.loops[annotated.position(axis)] is annotated.sharded:
            annotated.sharded = None

    def split(self, arg: Tensor, dim: int, factor: int, inner_split: bool = True) -> None:
        self._annotated(arg).split(dim, factor, inner_split)

    def merge(self, arg: Tensor, dim: int) -> None:
        self._annotated(arg).merge(dim)

    def reorder(self, arg: Tensor, old2new: Mapping[int, int]) -> None:
        self._annotated(arg).reorder(old2new)

    def rfactor(self, arg: Tensor, dims: Sequence[int]) -> Tensor:
        ref, annotated = Ref("T", self._graph.next_index + len(self._added)), self._annotated(arg)
        self.annotations[ref] = annotated.rfactor(dims, f"{ref}, the rfactor of {annotated.name}")
        self._added.append(ref)
        return self._handle(ref)

    reduction_factor = rfactor

    def set_allocation_as_loop(self, arg: Tensor) -> None:
        annotated = self._annotated(arg)
        annotated.allocation = tuple(annotated.loops)

    def tensors(self) -> list[Tensor]:
        return [self._handle(ref) for ref in (*self._graph.producers, *self._added)]

    def is_reduction(self, tensor: Tensor) -> bool:
        return any(loop.reduced for loop in self._annotated(tensor).loops)

    def to_string(self, tensor: Tensor) -> str:
        annotated = self._annotated(tensor)
        return f"{annotated} on the {annotated.mesh}" if annotated.mesh else str(annotated)

    def _annotated(self, tensor: Tensor) -> AnnotatedTensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"fd.sched takes a Tensor of the definition, not {tensor!r}")
        if tensor._fd is not self._fd:
            raise ScheduleError(f"{tensor} belongs to another FusionDefinition")
        if tensor._ref not in self.annotations:
            if tensor._ref not in self._graph.producers:
                raise ScheduleError(f"{tensor} is from an rfactor in an earlier call of the hook")
            self.annotations[tensor._ref] = unannotated(self._graph, tensor._ref)
        return self.annotations[tensor._ref]

    def _handle(self, ref: Ref) -> Tensor:
        annotated = self.annotations.get(ref) or unannotated(self._graph, ref)
        return Tensor(self._fd, RecordResult(ref, len(annotated.loops)))
