"""`DeviceMesh` and `Sharding` as this frontend shows them, and the mesh axis of a parallel type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from distfuse.direct.enums import ParallelType
from distfuse.ir import placement
from distfuse.ir.errors import ScheduleError
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor import device_mesh

MESH_TYPES = (ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z)


class DeviceMesh(device_mesh.DeviceMesh):
    """Ranks on a grid. `mesh_x` is its last axis, `mesh_y` the one before, and then `mesh_z`."""

    __slots__ = ()

    def __init__(self, ranks: Sequence[Any] | torch.Tensor) -> None:
        grid = device_mesh.DeviceMesh(ranks).grid()
        names = [kind.name for kind in reversed(MESH_TYPES[: grid.ndim])]
        super().__init__(grid, names if len(names) == grid.ndim else None)

    def shard_tensor(
        self, tensor: torch.Tensor, axis: int, device_id: int | None = None
    ) -> torch.Tensor:
        """The calling rank's block along `axis`, for a mesh of one axis."""
        rank = Communicator.instance().rank() if device_id is None else device_id
        return super().shard_tensor(tensor, axis, rank)


class Sharding:
    """How an output is spread over its mesh."""

    def __init__(self, sharding: placement.Sharding) -> None:
        self.mesh, self._placements = DeviceMesh(sharding.mesh.grid()), sharding.placements

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The tensor's axis that is cut along that axis of the mesh, or -1 if none is."""
        own = dict(zip(MESH_TYPES, reversed(self._placements))).get(parallel_type)
        return own.dim if isinstance(own, placement.Shard) else -1


def mesh_axis(mesh: placement.Mesh, kind: ParallelType) -> int:
    if (axis := len(mesh.shape) - 1 - MESH_TYPES.index(kind)) < 0:
        raise ScheduleError(f"The {mesh} has too few axes for {kind.name}.")
    return axis
