"""What the ranks of a parallelised model must have in common, for their replicas to be equal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from distfuse.ir.errors import ArgumentError
from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit import rng


def from_first_rank(x: Tensor, mesh: Mesh, what: str) -> Tensor:
    """It travels on the rank's own device, so that a GPU job needs no Gloo connections."""
    communicator = Communicator.instance()
    (group,) = communicator.groups([mesh.ranks], communicator.device)
    copy = x.detach().to(communicator.device, memory_format=torch.contiguous_format, copy=True)
    group.broadcast(copy, mesh.ranks[0], what).wait()
    return copy.to(x.device)


def check_whole(tensors: Sequence[Tensor], mesh: Mesh) -> None:
    """Scripts written for DDP pass each rank's own batch."""
    if (k := _first_unequal(tensors, mesh, "arguments")) is not None:
        raise ArgumentError(
            f"The ranks passed different values for a tensor of shape {list(tensors[k].shape)}. A "
            "plain tensor is the whole batch: wrap this rank's part in "
            "distfuse.from_local(batch, sharding)."
        )


def check_added(parameters: Mapping[str, Tensor], mesh: Mesh) -> None:
    """Of those that `parallelize` did not see, each rank has made its own."""
    if (k := _first_unequal([*parameters.values()], mesh, "added parameters")) is not None:
        raise ArgumentError(
            f"The ranks have different values for {[*parameters][k]}, which was added after "
            "parallelize. Add it before, or make it from the same seed on every rank."
        )


def _first_unequal(tensors: Sequence[Tensor], mesh: Mesh, kind: str) -> int | None:
    """Every rank gets the same answer."""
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
    """The draws are those of one process. Ranks that were seeded alike, or apart, stay so."""
    with contextlib.ExitStack() as afterwards:
        for g in dict.fromkeys(map(rng.default, (device, torch.device("cpu")))):
            own = g.get_state()
            first = from_first_rank(own, mesh, "generate, which every rank must call")
            if not torch.equal(own, first):
                afterwards.callback(g.set_state, own)
                g.set_state(first)
        yield
