"""FSDP, which `parallelize(fully_shard=axis)` turns on."""

from __future__ import annotations

import torch
from torch import Tensor

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx.markers import AnnotationSpec, annotated
from distfuse.runtime.tensor.device_mesh import DeviceMesh


def stored_sharding(shape: torch.Size, sharding: Sharding, axis: str) -> Sharding:
    """Also cut by a mesh axis, along the first free tensor axis that it divides, or the longest."""
    mesh, entries = sharding.mesh, [*sharding.entries]
    assert isinstance(mesh, DeviceMesh)
    position = mesh.names.index(axis)
    free = [d for d, entry in enumerate(entries) if entry is None]
    if not free or sharding.placements[position] != mesh.replicated[position]:
        return sharding
    even = (d for d in free if shape[d] % mesh.shape[position] == 0)
    entries[next(even, max(free, key=shape.__getitem__))] = axis
    return mesh.sharding(*entries)


def all_gather(parameter: Tensor, name: str, in_use: Sharding) -> Tensor:
    spec = AnnotationSpec(Reshard(in_use), Origin(f"the parameter {name}"), recomputed=True)
    return annotated(parameter, spec)
