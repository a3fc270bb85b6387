"""`DeviceMesh`: the grid of ranks as users build it, and the shardings that they make from it.

It is the IR's `Mesh`, with checks of the user's input and with this rank's coordinates.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Mesh, Placement, Replicate, Shard, Sharding
from distfuse.runtime.comm.communicator import Communicator

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh

_DEFAULT_NAMES = ("x", "y", "z", "w", "v", "u")


class DeviceMesh(Mesh):
    """Ranks on a grid with named axes: `DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))`.

    The order of the ranks is the order of the shards. Making a mesh communicates nothing.
    """

    __slots__ = ()

    def __init__(
        self, ranks: Sequence[Any] | torch.Tensor, names: Sequence[str] | None = None
    ) -> None:
        grid = _as_grid(ranks)
        flat = tuple(grid.flatten().tolist())
        if min(flat) < 0 or len(set(flat)) < len(flat):
            raise ShardingError(
                f"A mesh's ranks are distinct and not negative, unlike {list(flat)}."
            )
        names = (names,) if isinstance(names, str) else names
        names = _DEFAULT_NAMES[: grid.ndim] if names is None else tuple(names)
        if not (
            len(names) == len(set(names)) == grid.ndim and all(isinstance(n, str) for n in names)
        ):
            raise ShardingError(
                f"A mesh of shape {list(grid.shape)} needs {grid.ndim} different strings as names, "
                f"not {list(names)}."
            )
        super().__init__(flat, tuple(grid.shape), names)
        # Imported here, so that neither unsharded programs nor a fusion's first call pay for them.
        importlib.import_module("distfuse.mesh.partition")
        importlib.import_module("distfuse.runtime.comm.process_transport")

    @staticmethod
    def from_torch(mesh: TorchMesh) -> DeviceMesh:
        """The same grid as PyTorch's mesh, with its names if it has any."""
        from distfuse.runtime.tensor import torch_mesh

        return torch_mesh.from_torch(mesh, DeviceMesh)

    def to_torch(self, device_type: str | None = None) -> TorchMesh:
        """PyTorch's mesh, by default for this rank's device. At first, every rank must ask."""
        from distfuse.runtime.tensor import torch_mesh

        device_type = device_type or Communicator.instance().device.type
        return torch_mesh.to_torch(self, _with_default_names(self), device_type)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.ranks)

    def coordinate(self, name: str) -> int:
        """This rank's position along one axis."""
        return own_coordinates(self)[self._axis(name)]

    def sharding(self, *entries: str | Sequence[str] | None) -> Sharding:
        """Takes for each tensor axis None, or the mesh axes that shard it, the outermost first."""
        placements: list[Placement] = [Replicate()] * len(self.shape)
        for dim, entry in enumerate(entries):
            names = () if entry is None else entry if isinstance(entry, list | tuple) else (entry,)
            axes = [self._axis(name) for name in names]
            for k, axis in enumerate(axes):
                if placements[axis] != Replicate():
                    raise ShardingError(
                        f"sharding{entries} uses the mesh axis {self.names[axis]!r} twice."
                    )
                placements[axis] = Shard(dim, math.prod(self.shape[a] for a in axes[:k]))
        return Sharding(self, tuple(placements), len(entries))

    def shard_tensor(self, tensor: torch.Tensor, axis: int, device_id: int) -> torch.Tensor:
        """The even block along `axis` for that rank's position, or the first if it has none."""
        if not -tensor.ndim <= axis < tensor.ndim:
            raise ShardingError(f"shard_tensor: there is no axis {axis} among {tensor.ndim} axes.")
        length, rest = divmod(tensor.shape[axis], self.size)
        if rest or len(self.shape) > 1:
            raise ShardingError(
                f"shard_tensor cuts evenly over a mesh of one axis, which for axis {axis} of "
                f"{list(tensor.shape)} the {self} cannot. Use distfuse.distribute."
            )
        position = self.ranks.index(device_id) if device_id in self.ranks else 0
        return tensor.narrow(axis, position * length, length).contiguous()

    def _axis(self, name: object) -> int:
        if name not in self.names:
            raise ShardingError(f"The mesh has no axis {name!r}: its axes are {list(self.names)}.")
        return self.names.index(name)

    def __repr__(self) -> str:
        return f"DeviceMesh({self.grid().tolist()}, names={self.names})"


def same_grid(a: Mesh, b: Mesh) -> bool:
    """Whether two meshes place shards alike, whatever their axes are called."""
    return a.ranks == b.ranks and a.shape == b.shape


def coordinates_in(mesh: Mesh) -> tuple[int, ...] | None:
    """This rank's position, or None if it is outside the mesh."""
    communicator = Communicator.instance()
    if max(mesh.ranks) >= communicator.size():
        raise ShardingError(
            f"The {mesh} needs {max(mesh.ranks) + 1} ranks, but the job has {communicator.size()}. "
            "Start more with mpirun -np, or use a smaller mesh. To see its plan, give fd.explain "
            "global tensors on the meta device."
        )
    return mesh.coordinates(communicator.rank()) if communicator.rank() in mesh.ranks else None


def own_coordinates(mesh: Mesh) -> tuple[int, ...]:
    if (coordinates := coordinates_in(mesh)) is None:
        rank = Communicator.instance().rank()
        raise ShardingError(f"Rank {rank} is not in the {mesh}, so it has no shard.")
    return coordinates


def absent_shape(ndim: int) -> tuple[int, ...]:
    """The local shape on a rank outside the mesh. It has an axis, or it could not be empty."""
    return (0,) * max(ndim, 1)


@functools.lru_cache(maxsize=1024)
def _with_default_names(mesh: DeviceMesh) -> DeviceMesh:
    return DeviceMesh(mesh.grid())


def _as_grid(ranks: Sequence[Any] | torch.Tensor) -> torch.Tensor:
    problem = f"A mesh is a rectangular, nested list of integer ranks, which {ranks!r} is not."
    try:
        grid = torch.as_tensor(ranks, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShardingError(problem) from error
    if grid.ndim == 0 or grid.numel() == 0 or grid.dtype not in (torch.int32, torch.int64):
        raise ShardingError(problem)
    return grid
