"""`Place`: where this rank is in a pipeline, and how it reaches its peers in the other meshes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.errors import ArgumentError
from distfuse.ir.placement import Mesh, Sharding
from distfuse.pytorch.parallel.pipeline.stages import moved
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.groups import Group, Transfers, Work
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor


@dataclass(frozen=True)
class Place:
    """This rank's place in a pipeline. Without stages, `mesh` is the only one of the `meshes`."""

    mesh: DeviceMesh  # of all ranks
    meshes: tuple[DeviceMesh, ...]
    index: int  # of its own mesh
    peers: tuple[int, ...]  # the rank at its position in each mesh

    @staticmethod
    def of(mesh: DeviceMesh, meshes: tuple[DeviceMesh, ...]) -> Place:
        rank = Communicator.instance().rank()
        index = next(k for k, own in enumerate(meshes) if rank in own.ranks)
        position = meshes[index].ranks.index(rank)
        return Place(mesh, meshes, index, tuple(x.ranks[position] for x in meshes))

    @property
    def own(self) -> DeviceMesh:
        return self.meshes[self.index]

    def group(self, device: torch.device) -> Group:
        return Communicator.instance().groups([self.peers], device)[0]

    def transfer(
        self, device: torch.device, sends: Transfers, receives: Transfers, what: str
    ) -> Work:
        """Every rank comes here before its first pass, and so connects to its peers in time."""
        group = self.group(device)
        starts = [
            *(functools.partial(group.exchange, [], [x], what) for x in receives),
            *(functools.partial(group.exchange, [x], [], what) for x in sends),
        ]
        return group.together(starts, what)

    def on_own_mesh(self, x: Any, name: str) -> Any:
        """Returns the same shard as one on this rank's mesh. A plain tensor stays as it is."""
        if not isinstance(x, DistributedTensor):
            return x
        if not _holds_alike(x.sharding, self.own):
            raise ArgumentError(
                f"{name} is in {x.sharding}, whose shards are not those of the stages' meshes. "
                f"Shard it on the {self.mesh}."
            )
        return DistributedTensor(x.local, moved(x.sharding, self.own), x.shape)


@functools.lru_cache(maxsize=1024)
def _holds_alike(sharding: Sharding, own: Mesh) -> bool:
    """Returns whether the ranks of `own` have the same shards on either mesh."""
    mesh = sharding.mesh
    axes = [a for d in range(sharding.ndim) for a in sharding.axes_on(d)]
    sizes = dict(zip(own.names, own.shape))
    if not {*own.ranks} <= {*mesh.ranks} or any(
        sizes.get(mesh.names[a]) != mesh.shape[a] for a in axes
    ):
        return False
    return all(
        mesh.coordinates(rank)[a] == own.coordinates(rank)[own.names.index(mesh.names[a])]
        for rank in own.ranks
        for a in axes
    )
