"""Makes replicated values equal on the ranks of a parallelised model.

The compiled program assumes that they are. So initial weights and generator states are broadcast
from the first rank. replica_check.py checks what a script passes or changes afterwards.
"""

from __future__ import annotations

import torch
from torch import Tensor

from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

# The first axis, of one rank, of a mesh that holds some of a pipeline's stages.
STAGE_AXIS = "pipeline stage"


def from_first_rank(x: Tensor, mesh: Mesh, what: str) -> Tensor:
    """Returns the first rank's `x`. It is sent from the rank's device, so GPU jobs need no Gloo."""
    communicator = Communicator.instance()
    communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(what), is_new=False)
    (group,) = communicator.groups([mesh.ranks], communicator.device)
    copy = x.detach().to(communicator.device, memory_format=torch.contiguous_format, copy=True)
    group.broadcast(copy, mesh.ranks[0], what).wait()
    return copy.to(x.device)


def full_tensor(x: DistributedTensor) -> Tensor:
    """Gathers `x`. If one of a pipeline's meshes holds it, all ranks of the job get it."""
    if x.mesh.names[0] != STAGE_AXIS:
        return x.full_tensor()
    communicator = Communicator.instance()
    is_held = communicator.rank() in x.mesh.ranks
    ranks = (*range(communicator.size()),)
    what = f"sending a stage's {x.dtype}{list(x.shape)} to all ranks, which every rank must join"
    communicator.check_desync(ranks, Fingerprint.named(what), is_new=False)
    whole = x.full_tensor() if is_held else x.local.new_empty(x.shape)
    communicator.groups([ranks], whole.device)[0].broadcast(whole, x.mesh.ranks[0], what).wait()
    return whole
