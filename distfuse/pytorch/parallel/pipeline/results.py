"""Gives every rank the results of a pipelined call, each of which one mesh has computed.

A scalar, such as the loss, is sent at once. Any other result is sent when it is first read, so the
logits and the key-value cache beside a loss cost nothing. Every rank must read it then, or none.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from distfuse.ir.placement import Replicate, Shard, Sharding
from distfuse.pytorch.parallel.pipeline.place import Place
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.storage import Storage
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, own_shape

_READ = Fingerprint.named("a read of a pipelined model's result, which every rank must make")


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
