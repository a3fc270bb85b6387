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


def from_first_rank(x: Tensor, mesh: Mesh, what: str) -> Tensor:
    """Returns the first rank's `x`. It is sent from the rank's device, so GPU jobs need no Gloo."""
    communicator = Communicator.instance()
    communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(what), is_new=False)
    (group,) = communicator.groups([mesh.ranks], communicator.device)
    copy = x.detach().to(communicator.device, memory_format=torch.contiguous_format, copy=True)
    group.broadcast(copy, mesh.ranks[0], what).wait()
    return copy.to(x.device)
