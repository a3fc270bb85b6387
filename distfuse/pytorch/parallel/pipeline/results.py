"""Gives every rank the results of a pipelined call, each of which one mesh has computed.

A scalar, such as the loss, is sent at once. Any other result is sent when it is first read, so the
logits and the key-value cache beside a loss cost nothing. Every rank must read it then, or none.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.errors import ArgumentError
from distfuse.ir.placement import Mesh, Replicate, Shard, Sharding
from distfuse.pytorch.parallel.pipeline.stages import moved
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.storage import Storage
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, own_shape

_READ = Fingerprint.named("a read of a pipelined model's result, which every rank must make")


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


@dataclass(eq=False)
class Unsent:
    """A result that only the mesh `owner` has so far. Calling it gives it to all ranks."""

    place: Place
    owner: int
    value: DistributedTensor | Tensor | None  # on that mesh
    like: Tensor  # with its shape, type and device

    def __call__(self) -> DistributedTensor | Tensor:
        place, like, x = self.place, self.like, self.value
        if like.ndim:
            Communicator.instance().check_desync(place.mesh.sorted_ranks, _READ, is_new=False)
        sharding = place.mesh.sharding(*[None] * like.ndim)
        if like.ndim and place.own.size > 1:
            sharding = self._sharding()
        if x is None:
            local = like.new_empty(own_shape(like.shape, sharding))
        else:
            local = (x.local if isinstance(x, DistributedTensor) else x).detach().contiguous()
        place.group(like.device).broadcast(local, place.peers[self.owner], "a result").wait()
        return DistributedTensor(local, sharding, (*like.shape,)) if like.ndim else local

    def _sharding(self) -> Sharding:
        """Tells the other meshes what the owner's program has chosen."""
        place, x = self.place, self.value
        own = x.sharding.placements if isinstance(x, DistributedTensor) else place.own.replicated
        pairs = [(p.dim, p.outer) if isinstance(p, Shard) else (-1, 0) for p in own]
        sent = torch.tensor(pairs, device=self.like.device)
        place.group(sent.device).broadcast(sent, place.peers[self.owner], "a result").wait()
        placements = (Replicate() if d < 0 else Shard(d, outer) for d, outer in sent.tolist())
        return Sharding(place.mesh, tuple(placements), self.like.ndim)

    def shared(self) -> Tensor:
        """Returns what the script gets for it."""
        if not self.like.ndim:
            result = self()
            assert isinstance(result, Tensor)
            return result.clone()
        made: Tensor = stand_ins.of(Storage(self.like, (*range(self.like.ndim),), compute=self))
        return made
