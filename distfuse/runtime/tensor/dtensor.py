"""PyTorch's meshes and DTensors, converted without copies. Importing this takes a second."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Mesh, Sharding
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.default_group import ensure_default_group, making_groups
from distfuse.runtime.comm.process_communicator import ProcessCommunicator
from distfuse.runtime.tensor.device_mesh import DeviceMesh, same_grid
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, absent_shape

_OURS = weakref.WeakKeyDictionary[TorchMesh, DeviceMesh]()


def mesh_from_torch(theirs: TorchMesh) -> DeviceMesh:
    if not isinstance(theirs, TorchMesh):
        raise TypeError(f"from_torch takes PyTorch's DeviceMesh, not a {type(theirs).__name__}.")
    if (mesh := _OURS.get(theirs)) is None:
        check_ranks()
        mesh = _OURS[theirs] = DeviceMesh(theirs.mesh, theirs.mesh_dim_names)
    _torch_meshes(dist.group.WORLD).setdefault((mesh, theirs.device_type), theirs)
    return mesh


def mesh_to_torch(mesh: DeviceMesh, device_type: str) -> TorchMesh:
    """One that came from the user is preferred: DTensors on unequal meshes cannot be combined."""
    communicator = Communicator.instance()
    if not isinstance(communicator, ProcessCommunicator):
        raise ShardingError("A simulated rank has no process group, which DTensor needs.")
    ensure_default_group(communicator._job)
    known, unnamed = _torch_meshes(dist.group.WORLD), _unnamed(mesh)
    for candidate in (mesh, unnamed):
        if (candidate, device_type) in known:
            return known[candidate, device_type]
    check_ranks()
    names = None if mesh == unnamed else mesh.names
    with making_groups(communicator._job):
        known[mesh, device_type] = TorchMesh(device_type, _grid(mesh), mesh_dim_names=names)
    return known[mesh, device_type]


def from_dtensor(x: DTensor) -> DistributedTensor:
    sharding = _sharding(mesh_from_torch(x.device_mesh), x.placements, x.ndim)
    local = x._local_tensor  # to_local() would add a node to the autograd graph
    if isinstance(local, AsyncCollectiveTensor):
        local = local.wait()
    if x.device_mesh.get_coordinate() is None:
        local = local.new_empty(absent_shape(x.ndim))
    return DistributedTensor(local, sharding, tuple(x.shape))


def to_dtensor(x: DistributedTensor, theirs: TorchMesh | None) -> DTensor:
    placements, device_type = _placements(x.sharding), x.local.device.type
    if theirs is None:
        theirs = mesh_to_torch(x.mesh, device_type)
    elif not same_grid(mesh_from_torch(theirs), x.mesh) or theirs.device_type != device_type:
        raise ShardingError(f"to_dtensor: a {device_type} tensor on {x.mesh} is not on {theirs}.")
    # DTensor decides from the global strides which views are possible.
    order = sorted(range(len(x.shape)), key=x.local.stride().__getitem__, reverse=True)
    whole = torch.empty_permuted(
        x.shape, sorted(order) if x.local.is_contiguous() else order, device="meta"
    )
    return DTensor.from_local(
        x.local, theirs, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )


@functools.lru_cache(maxsize=1024)
def _sharding(mesh: DeviceMesh, placements: Sequence[Placement], ndim: int) -> Sharding:
    entries: list[list[str]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        if type(placement) is Shard:
            _check_order(mesh, axis)
            entries[placement.dim].append(mesh.names[axis])
        elif not placement.is_replicate():
            raise ShardingError(
                f"A DTensor must be in Shard and Replicate placements, not {placement!r}. "
                "Call its redistribute() first."
            )
    return mesh.sharding(*entries)


@functools.lru_cache(maxsize=1024)
def _placements(sharding: Sharding) -> tuple[Placement, ...]:
    mesh = sharding.mesh
    placements: list[Placement] = [Replicate()] * len(mesh.shape)
    for dim in range(sharding.ndim):
        for axis in sharding.axes_on(dim):
            _check_order(mesh, axis)
            placements[axis] = Shard(dim)
        if (cuts := [a for a in sharding.axes_on(dim) if mesh.shape[a] > 1]) != sorted(cuts):
            raise ShardingError(
                f"DTensor cuts an axis by mesh axes in their own order, so it has no {sharding}. "
                "Reshard the tensor first."
            )
    return tuple(placements)


def _check_order(mesh: Mesh, axis: int) -> None:
    if (_grid(mesh).diff(dim=axis) < 0).any():
        raise ShardingError(
            f"PyTorch's process groups sort their ranks, so DTensor would misplace the shards "
            f"along {mesh.names[axis]!r} of the {mesh}. Use a mesh whose ranks rise along it."
        )


def check_ranks() -> None:
    communicator = Communicator.instance()
    ours, theirs = (
        (communicator.rank(), communicator.size()),
        (dist.get_rank(), dist.get_world_size()),
    )
    if ours != theirs:
        raise ShardingError(
            f"This process is rank {ours[0]} of {ours[1]} in the job, but rank {theirs[0]} of "
            f"{theirs[1]} in torch.distributed, so their meshes cannot be converted."
        )


@functools.lru_cache(maxsize=1)
def _torch_meshes(world: object) -> dict[tuple[DeviceMesh, str], TorchMesh]:
    """By mesh and device type. They last only as long as the default process group."""
    return {}


@functools.lru_cache(maxsize=1024)
def _unnamed(mesh: DeviceMesh) -> DeviceMesh:
    return DeviceMesh(_grid(mesh))


def _grid(mesh: Mesh) -> torch.Tensor:
    return torch.tensor(mesh.ranks, device="cpu").view(mesh.shape)
