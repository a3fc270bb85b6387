"""Keeps replicated values equal on the ranks of a parallelised model.

The compiled program assumes that they are. So initial weights and generator states are broadcast
from the first rank, and runner.py checks the plain tensors that a script passes or adds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from distfuse.ir.errors import ArgumentError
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


def check_whole(tensors: Sequence[Tensor], mesh: Mesh) -> None:
    """Refuses plain arguments that differ between ranks, as those of a script for DDP would."""
    if (k := _first_unequal(tensors, mesh, "arguments")) is not None:
        raise ArgumentError(
            f"The ranks passed different values for a tensor of shape {list(tensors[k].shape)}. A "
            "plain tensor is the whole batch: wrap this rank's part in "
            "distfuse.from_local(batch, sharding)."
        )


def check_added(parameters: Mapping[str, Tensor], mesh: Mesh) -> None:
    """Refuses parameters that were added after `parallelize` and differ between the ranks."""
    if (k := _first_unequal([*parameters.values()], mesh, "added parameters")) is not None:
        raise ArgumentError(
            f"The ranks have different values for {[*parameters][k]}, which was added after "
            "parallelize. Add it before, or make it from the same seed on every rank."
        )


def _first_unequal(tensors: Sequence[Tensor], mesh: Mesh, kind: str) -> int | None:
    """Returns, on every rank, the position of the first tensor that differs on any, or None."""
    what = f"the check that the ranks' {kind} are equal"
    differs = torch.zeros(len(tensors), device=Communicator.instance().device)
    for k, x in enumerate(x.detach().cpu() for x in tensors):
        ours = x.to(torch.complex128 if x.is_complex() else torch.float64)
        slack = 1e-3 * x.is_floating_point()  # the ranks may have rounded differently
        theirs = from_first_rank(ours, mesh, what)
        differs[k] = not torch.allclose(ours, theirs, slack, slack, equal_nan=True)
    (group,) = Communicator.instance().groups([mesh.ranks], differs.device)
    group.all_reduce(differs, "max", what).wait()
    return int(differs.argmax()) if differs.any() else None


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
