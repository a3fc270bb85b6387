"""Converts between our meshes and PyTorch's `DeviceMesh`, on which DTensors live.

DTensors on two equal but separate PyTorch meshes cannot be combined, so each conversion is
remembered, and a mesh that came from the user is given back in preference to a new one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator

M = TypeVar("M", bound=Mesh)
MakeMesh = Callable[[torch.Tensor, Sequence[str] | None], M]  # from a grid of ranks, and names

_Known = dict[tuple[Mesh, str], TorchMesh]

_OURS = weakref.WeakKeyDictionary[TorchMesh, Mesh]()
_THEIRS = weakref.WeakKeyDictionary[Communicator, tuple[object, _Known]]()


def from_torch(theirs: TorchMesh, make: MakeMesh[M]) -> M:
    if not isinstance(theirs, TorchMesh):
        raise TypeError(f"from_torch takes PyTorch's DeviceMesh, not a {type(theirs).__name__}.")
    if (mesh := _OURS.get(theirs)) is None:
        check_ranks()
        mesh = _OURS[theirs] = make(theirs.mesh, theirs.mesh_dim_names)
    _torch_meshes().setdefault((mesh, theirs.device_type), theirs)
    return cast(M, mesh)


def to_torch(mesh: Mesh, unnamed: Mesh | None, device_type: str) -> TorchMesh:
    """`unnamed` is the same grid under the default names, as a mesh without names converts to.

    Without it, the result has the names of `mesh`, and so converts back to an equal one.
    """
    transport = Communicator.instance().transport
    transport.ensure_default_group()
    known = _torch_meshes()
    for candidate in (mesh, unnamed):
        if candidate and (candidate, device_type) in known:
            return known[candidate, device_type]
    check_ranks()
    names = None if mesh == unnamed else mesh.names
    known[mesh, device_type] = transport.torch_mesh(device_type, mesh.grid(), names)
    return known[mesh, device_type]


def check_ranks() -> None:
    """Raises unless `torch.distributed` numbers the ranks as the job does."""
    communicator = Communicator.instance()
    ours = (communicator.rank(), communicator.size())
    theirs = (dist.get_rank(), dist.get_world_size())
    if ours != theirs:
        raise ShardingError(
            f"This process is rank {ours[0]} of {ours[1]} in the job, but rank {theirs[0]} of "
            f"{theirs[1]} in torch.distributed, so their meshes cannot be converted."
        )


def _torch_meshes() -> _Known:
    """PyTorch's meshes by ours and their device type. They last as long as the default group."""
    communicator, world = Communicator.instance(), dist.group.WORLD
    if (entry := _THEIRS.get(communicator)) is None or entry[0] is not world:
        entry = _THEIRS[communicator] = world, {}
    return entry[1]
