"""Converts between a DTensor and our form of it, a shard and a sharding, without a copy.

`distributed_tensor` imports this on first use, since DTensor takes a second to import.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from distfuse._torch import AsyncCollectiveTensor, local_tensor
from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Mesh, Sharding
from distfuse.runtime.tensor import torch_mesh
from distfuse.runtime.tensor.device_mesh import DeviceMesh, absent_shape, same_grid


def unwrap(x: DTensor) -> tuple[torch.Tensor, Sharding]:
    """This rank's shard of `x`, and its sharding."""
    sharding = sharding_of(torch_mesh.from_torch(x.device_mesh, DeviceMesh), x.placements, x.ndim)
    local = local_tensor(x)
    if isinstance(local, AsyncCollectiveTensor):
        local = local.wait()
    if x.device_mesh.get_coordinate() is None:
        local = local.new_empty(absent_shape(x.ndim))
    return local, sharding


def wrap(
    local: torch.Tensor, sharding: Sharding, shape: Sequence[int], theirs: TorchMesh | None
) -> DTensor:
    """A DTensor of the global `shape` around this rank's shard, on `theirs` if that is given."""
    mesh, placements, device_type = sharding.mesh, _placements(sharding), local.device.type
    assert isinstance(mesh, DeviceMesh)
    if theirs is None:
        theirs = mesh.to_torch(device_type)
    elif not same_grid(DeviceMesh.from_torch(theirs), mesh) or theirs.device_type != device_type:
        raise ShardingError(f"to_dtensor: a {device_type} tensor on {mesh} is not on {theirs}.")
    # `from_local` ignores a scalar's shape and uses the shard's, which is [0] outside the mesh.
    local = local.sum() if local.ndim and not shape else local
    # DTensor decides from the global strides which views are possible.
    order = sorted(range(len(shape)), key=local.stride().__getitem__, reverse=True)
    whole = torch.empty_permuted(
        shape, sorted(order) if local.is_contiguous() else order, device="meta"
    )
    return DTensor.from_local(
        local, theirs, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )


@functools.lru_cache(maxsize=1024)
def sharding_of(mesh: DeviceMesh, placements: Sequence[Placement], ndim: int) -> Sharding:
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
    if (mesh.grid().diff(dim=axis) < 0).any():
        raise ShardingError(
            f"PyTorch's process groups sort their ranks, so DTensor would misplace the shards "
            f"along {mesh.names[axis]!r} of the {mesh}. Use a mesh whose ranks rise along it."
        )
