"""Makes replicated values equal on the ranks of a parallelised model.

The compiled program assumes that they are. So initial weights and generator states are broadcast
from the first rank. replica_check.py checks what a script passes or changes afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.jit import rng


def from_first_rank(x: Tensor, mesh: Mesh, what: str) -> Tensor:
    """Returns the first rank's `x`. It is sent from the rank's device, so GPU jobs need no Gloo."""
    communicator = Communicator.instance()
    communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(what), is_new=False)
    (group,) = communicator.groups([mesh.ranks], communicator.device)
    copy = x.detach().to(communicator.device, memory_format=torch.contiguous_format, copy=True)
    group.broadcast(copy, mesh.ranks[0], what).wait()
    return copy.to(x.device)


@contextlib.contextmanager
def drawing_as_first_rank(mesh: Mesh, device: torch.device) -> Iterator[None]:
    """Makes every rank draw the first rank's random numbers inside the context.

    Afterwards, ranks that were seeded like the first are still in step with it, and the others get
    their own state back.
    """
    with contextlib.ExitStack() as afterwards:
        for g in dict.fromkeys(map(rng.default, (device, torch.device("cpu")))):
            own = g.get_state()
            first = from_first_rank(own, mesh, "generate, which every rank must call")
            if not torch.equal(own, first):
                afterwards.callback(g.set_state, own)
                g.set_state(first)
        yield
