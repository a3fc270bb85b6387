"""nvFuser's `multidevice` module, and `execute_with_dtensors`.

A fusion takes and returns each rank's shards as plain tensors. `shardings.py` says which they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from distfuse.direct.definition import FusionDefinition
from distfuse.direct.enums import CommunicatorBackend
from distfuse.direct.executors import FusionExecutorCache
from distfuse.direct.fusion import Fusion
from distfuse.direct.meshes import MESH_TYPES, DeviceMesh, Sharding, mesh_axis
from distfuse.direct.placements import placed_entry
from distfuse.direct.shardings import parts_of
from distfuse.direct.values import TensorView, checked
from distfuse.frontend.nvfuser.scheduling.iter_domain import RootAxis, replay_on
from distfuse.ir.errors import CommunicatorError, ShardingError
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit import fusion as runtime
from distfuse.runtime.tensor.device_mesh import DeviceMesh as NamedMesh
from distfuse.runtime.tensor.device_mesh import coordinates_in, same_grid
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, is_dtensor

__all__ = [
    "Communicator",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "shard_tensor",
]


@dataclass(slots=True)
class MultiDeviceExecutorParams:
    """`backend_type` chooses between NCCL and peer memory. The planner makes the other choices."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    use_allocation_cache: bool = False
    number_of_streams: int = 4
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    """Runs a fusion as `FusionDefinition.execute` does, but with a given backend."""

    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        params = checked(params or MultiDeviceExecutorParams(), MultiDeviceExecutorParams)
        if checked(params.backend_type, CommunicatorBackend) is CommunicatorBackend.ucc:
            raise CommunicatorError("distfuse has no UCC backend. Choose nccl or cuda.")
        self._executor = executor = FusionExecutorCache(fusion)
        is_cuda, entry = params.backend_type is CommunicatorBackend.cuda, executor.entry
        if is_cuda and entry.fusion.definition.meshes:
            # A loop over chunks would keep to NCCL. Peer memory overlaps inside the kernels.
            entry = placed_entry(executor.runner.snapshot, with_streams=False)
        definition = replace(entry.fusion.definition, peer_memory=is_cuda)
        executor.entry = replace(entry, fusion=runtime.Fusion(definition))

    def run(self, args: Sequence[Any]) -> list[Any]:
        return self._executor.execute(args)


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """Cuts this rank's shard out of a whole tensor, as the loops of `tv` say."""
    own = checked(tv, TensorView)._view
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard_tensor cuts a torch.Tensor, not a {type(tensor).__name__}.")
    placement = tv._fd.scheduling.placements[own]
    if tensor.ndim != len(own.kept):
        raise ShardingError(f"shard_tensor: {tv} has {len(own.kept)} axes, not {tensor.ndim}.")
    kinds = {x: kind for x, kind in placement.parallel.items() if kind in MESH_TYPES}
    kinds = {loop: kind for loop, kind in kinds.items() if not loop.reduced}
    if not kinds:
        return tensor
    if (mesh := placement.mesh) is None:
        raise ShardingError(f"shard_tensor: {tv} is sharded, but has no mesh.")
    coordinates = coordinates_in(mesh) or (0,) * len(mesh.shape)
    for dim, root in enumerate(own.kept):
        parts, length = [*parts_of(root, own.loops)], tensor.shape[dim]
        axes = {k: mesh_axis(mesh, kinds.pop(x)) for k, x in enumerate(parts) if x in kinds}
        if not axes or length == 1:  # A broadcast is replicated.
            continue
        sized = (replay_on(part, {root: RootAxis(dim, length)}) for part in parts)
        extents = [part.extent for part in sized if part]
        if parts == [root]:  # An axis that is not split is cut into blocks.
            extents = [mesh.shape[axes[0]], length // mesh.shape[axes[0]]]
        is_even = torch.Size(extents).numel() == length
        if not is_even or any(extents[k] != mesh.shape[a] for k, a in axes.items()):
            raise ShardingError(
                f"shard_tensor: {tv} cannot cut {list(tensor.shape)} evenly over the {mesh}."
            )
        tensor = tensor.unflatten(dim, extents)
        for k, a in axes.items():
            tensor = tensor.narrow(dim + k, coordinates[a], 1)
        tensor = tensor.flatten(dim, dim + len(extents) - 1)
    if kinds:
        raise ShardingError(f"shard_tensor: {tv} is sharded on an axis that was merged.")
    return tensor.contiguous()


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Iterable[Any]) -> list[Any]:
    """Runs a definition whose inputs have been sharded as these DTensors are. It returns DTensors.

    An output that is on the same ranks as an input has that input's mesh, with its axes' names.
    """
    inputs, executor = [*in_dtensors], fd._executor()
    if not executor.entry.fusion.definition.meshes:
        raise ShardingError("execute_with_dtensors: call set_device_mesh on the fusion's inputs.")
    results = executor.run(inputs)
    meshes = dict.fromkeys(x.device_mesh for x in inputs if is_dtensor(x))

    def wrapped(result: DistributedTensor, local: torch.Tensor) -> Any:
        mesh = next((x for x in meshes if same_grid(NamedMesh.from_torch(x), result.mesh)), None)
        return DistributedTensor(local, result.sharding, result.shape).to_dtensor(mesh)

    return [*map(wrapped, results, executor.runner.outputs([*results]))]
