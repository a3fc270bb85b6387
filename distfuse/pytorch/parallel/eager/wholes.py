"""Converts between DTensors and whole tensors, and tells which DTensors this package serves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from distfuse import _torch
from distfuse.pytorch.parallel.replicas.broadcast import STAGE_AXIS, from_first_rank, full_tensor
from distfuse.runtime.tensor.device_mesh import DeviceMesh, absent_shape
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute, from_dtensor
from distfuse.runtime.tensor.dtensor import sharding_of

PLAIN = (Tensor, nn.Parameter)
REDISTRIBUTE: Any = DTensor.redistribute  # PyTorch's own, which stages.py replaces
SERVED_MESHES: set[TorchMesh] = set()


def is_served(x: DTensor) -> bool:
    """Returns whether `x` is on a parallelised model's mesh, and has data, unlike a traced one."""
    local = _torch.local_tensor(x)
    has_data = type(local) in (*PLAIN, _torch.AsyncCollectiveTensor) and not local.is_meta
    return has_data and x.device_mesh in SERVED_MESHES


def is_staged(x: Tensor) -> bool:
    """Returns whether `x` is on one of a pipeline's meshes (stages.py)."""
    names = x.device_mesh.mesh_dim_names if isinstance(x, DTensor) else None
    return names is not None and names[0] == STAGE_AXIS


def is_absent(x: Tensor) -> bool:
    return isinstance(x, DTensor) and x.device_mesh.get_coordinate() is None


def first_rank(x: DTensor) -> int:
    return DeviceMesh.from_torch(x.device_mesh).ranks[0]


def is_in_blocks(x: DTensor) -> bool:
    """Returns whether each rank has one block of final values: no partial sum, and no stripes."""
    return all(type(placement) in (Shard, Replicate) for placement in x.placements)


def is_replicated(x: DTensor) -> bool:
    return all(placement.is_replicate() for placement in x.placements)


def shard_lengths(x: DTensor) -> list[set[int]]:
    """Returns the longest and the shortest shards' lengths on each axis, alike on all ranks."""
    lengths = [{n} for n in x.shape]
    for ranks, placement in zip(x.device_mesh.shape, x.placements, strict=True):
        if isinstance(placement, Shard):
            blocks = ((n, -(-n // ranks)) for n in lengths[placement.dim])
            # The first rank has a whole block, and the last one what remains.
            lengths[placement.dim] = {
                m for n, full in blocks for m in (full, max(0, n - full * (ranks - 1)))
            }
    return lengths


def is_uneven(x: DTensor) -> bool:
    return any(len(lengths) > 1 for lengths in shard_lengths(x))


def has_empty_shard(x: DTensor) -> bool:
    return x.numel() > 0 and any(0 in lengths for lengths in shard_lengths(x))


def whole_of(x: Tensor, mesh: TorchMesh) -> Tensor:
    """Gathers a DTensor. Of a plain tensor it returns the first rank's, so replicas stay equal."""
    if not isinstance(x, DTensor):
        what = f"an operation on a parameter with a plain {x.dtype}{list(x.shape)}"
        return from_first_rank(x, DeviceMesh.from_torch(mesh), what)
    if not is_in_blocks(x):
        x = REDISTRIBUTE(x.detach(), placements=_replicate(x.device_mesh))
    return from_dtensor(x).full_tensor()


def on_every_rank(x: DTensor) -> Tensor:
    """Gathers a DTensor, also for the ranks of a pipeline's other meshes."""
    if not is_staged(x):
        return whole_of(x, x.device_mesh)
    whole = _torch.local_tensor(x) if is_absent(x) else whole_of(x, x.device_mesh)
    sharding = DeviceMesh.from_torch(x.device_mesh).sharding(*[None] * x.ndim)
    return full_tensor(DistributedTensor(whole, sharding, (*x.shape,)))


def absent(layout: Tensor, like: DTensor, local: Tensor | None = None) -> DTensor:
    """Returns a DTensor with the shape and type of `layout`, on a mesh that lacks this rank."""
    placements = like.placements if layout.ndim == like.ndim else _replicate(like.device_mesh)
    if local is None:
        local = torch.empty(absent_shape(layout.ndim), dtype=layout.dtype, device=like.device)
    return _wrapped(local, like.device_mesh, placements, layout)


def replicated(whole: Tensor, mesh: TorchMesh) -> DTensor:
    """Wraps a tensor that is equal on all ranks, without a copy."""
    return _wrapped(whole, mesh, _replicate(mesh), whole)


def sharded_like(whole: Tensor, like: DTensor) -> DTensor:
    """Copies this rank's part of `whole`, which is cut along the same axes as `like` if it can."""
    mesh, can = like.device_mesh, whole.ndim == like.ndim
    placements = tuple(p if can and type(p) is Shard else Replicate() for p in like.placements)
    sharding = sharding_of(DeviceMesh.from_torch(mesh), placements, whole.ndim)
    layout = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    return _wrapped(distribute(whole, sharding).local, mesh, placements, layout)


def _replicate(mesh: TorchMesh) -> tuple[Placement, ...]:
    return (Replicate(),) * mesh.ndim


def _wrapped(
    local: Tensor, mesh: TorchMesh, placements: Sequence[Placement], layout: Tensor
) -> DTensor:
    spec = _torch.new_dtensor_spec(mesh, placements, layout)
    return DTensor(local, spec, requires_grad=False)
