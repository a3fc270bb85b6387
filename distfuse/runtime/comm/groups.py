"""The collectives that a host program can start among some ranks, whatever carries them.

`Group` is the interface that the executor's generated code calls. `torch_group` implements it with
NCCL and Gloo, `simulation.group` with threads, and `SoloGroup` for a single rank.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.arena import Arena

GroupRanks = tuple[int, ...]  # global ranks, in mesh order
Transfers = Sequence[tuple[Tensor, int]]  # each with the rank at its other end


class Work(Protocol):
    """A collective in flight. Its tensors must be left alone until `wait`."""

    def wait(self) -> object:
        """Make the result visible: to this thread on a CPU, to the current stream on a GPU."""


class Group(ABC):
    """One member's handle on a set of ranks. All start their communications in one global order.

    Tensors are contiguous. Roots and peers are global ranks. `what` names the communication in
    messages. A combiner is "sum", "prod", "max" or "min" and means what it does in PyTorch: NaN
    survives "max" and "min", integers wrap, and a sum of bools is their "or".
    """

    def __init__(self, group_ranks: GroupRanks, rank: int) -> None:
        self.group_ranks, self._rank = group_ranks, rank
        self._positions = {member: position for position, member in enumerate(group_ranks)}
        self.arena: Arena | None = None  # its peer memory, for the collectives that kernels run

    @property
    def position(self) -> int:
        return self._positions[self._rank]

    @abstractmethod
    def all_gather(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        """Set `out[i]` to the `x` of rank `group_ranks[i]`."""

    @abstractmethod
    def all_reduce(self, x: Tensor, combiner: str, what: str = "") -> Work:
        """Replace `x` by the combination of every member's `x`."""

    @abstractmethod
    def reduce_scatter(self, out: Tensor, x: Tensor, combiner: str, what: str = "") -> Work:
        """Set the `out` of rank `group_ranks[i]` to the combination of every member's `x[i]`."""

    @abstractmethod
    def all_to_all(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        """Set the `out[i]` of rank `group_ranks[j]` to the `x[j]` of rank `group_ranks[i]`."""

    def ragged_all_to_all(
        self, out: Tensor, x: Tensor, sent: Sequence[int], received: Sequence[int], what: str = ""
    ) -> Work:
        """Send the next `sent[i]` rows of `x` to member i, whose `received[i]` follow in `out`.

        Either tensor may have rows to spare at its end.
        """
        outs, xs = out[: sum(received)].split([*received]), x[: sum(sent)].split([*sent])
        outs[self.position].copy_(xs[self.position])
        sends, receives = (
            [pair for pair in zip(parts, self.group_ranks) if pair[1] != self._rank]
            for parts in (xs, outs)
        )
        return self.exchange(sends, receives, what)

    @abstractmethod
    def broadcast(self, x: Tensor, root: int, what: str = "") -> Work:
        """Replace `x` by the root's."""

    @abstractmethod
    def reduce(self, x: Tensor, root: int, combiner: str, what: str = "") -> Work:
        """Replace the root's `x` by the combination of every member's, and clobber the others'."""

    @abstractmethod
    def exchange(self, sends: Transfers, receives: Transfers, what: str = "") -> Work:
        """Send and receive at once, at most one tensor each way per peer. Only peers take part."""

    @abstractmethod
    def together(self, starts: Sequence[Callable[[], Work]], what: str = "") -> Work:
        """Coalesce the operations that `starts` begin into one launch. They must be independent."""

    def shift(self, out: Tensor, x: Tensor, by: int, what: str = "") -> Work:
        """Set `out` to the `x` of the member `by` places before this one, or to 0 if none is."""
        here, members = self._positions[self._rank], dict(enumerate(self.group_ranks))
        sends = [(x, members[here + by])] if here + by in members else []
        receives = [(out, members[here - by])] if here - by in members else []
        if not receives:
            as_bytes(out).zero_()
        return self.exchange(sends, receives, what)

    def all_gather_coalesced(
        self, outs: Sequence[Tensor], xs: Sequence[Tensor], what: str = ""
    ) -> Work:
        """An `all_gather` for each pair, in one launch."""
        start = functools.partial(self.all_gather, what=what)
        return self.together([functools.partial(start, *pair) for pair in zip(outs, xs)], what)

    def reduce_scatter_coalesced(
        self, outs: Sequence[Tensor], xs: Sequence[Tensor], combiner: str, what: str = ""
    ) -> Work:
        """A `reduce_scatter` for each pair, in one launch."""
        start = functools.partial(self.reduce_scatter, combiner=combiner, what=what)
        return self.together([functools.partial(start, *pair) for pair in zip(outs, xs)], what)

    def abandon(self, error: BaseException, peers: Iterable[int]) -> None:  # noqa: B027
        """Reports that a call has raised, and will not start its remaining communications here.

        `peers` are the ranks with which the call has transfers.
        """

    def _position(self, rank: int) -> int:
        if rank not in self._positions:
            raise CommunicatorError(f"Rank {rank} is not in the group {list(self.group_ranks)}.")
        return self._positions[rank]

    def _nonempty(self, transfers: Transfers) -> Transfers:
        """Checks the peers of `transfers`, and returns those that move any elements."""
        peers = [peer for _, peer in transfers]
        if self._rank in peers or len({*map(self._position, peers)}) < len(peers):
            raise CommunicatorError(
                f"Rank {self._rank} can exchange one tensor each way with each other rank, but "
                f"was given the peers {peers}."
            )
        return [transfer for transfer in transfers if transfer[0].numel()]


class SoloGroup(Group):
    """A group of one rank, which needs no connection."""

    def all_gather(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        as_bytes(out).copy_(as_bytes(x))
        return DONE

    def all_reduce(self, x: Tensor, combiner: str, what: str = "") -> Work:
        check_reduction(x.dtype, combiner)
        return DONE

    def reduce_scatter(self, out: Tensor, x: Tensor, combiner: str, what: str = "") -> Work:
        check_reduction(x.dtype, combiner)
        return self.all_gather(out, x)

    def all_to_all(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        return self.all_gather(out, x)

    def broadcast(self, x: Tensor, root: int, what: str = "") -> Work:
        self._position(root)
        return DONE

    def reduce(self, x: Tensor, root: int, combiner: str, what: str = "") -> Work:
        self._position(root)
        return self.all_reduce(x, combiner)

    def exchange(self, sends: Transfers, receives: Transfers, what: str = "") -> Work:
        self._nonempty([*sends, *receives])  # refuses any, as there is no other rank
        return DONE

    def together(self, starts: Sequence[Callable[[], Work]], what: str = "") -> Work:
        return WorkList([start() for start in starts])


@dataclass(slots=True)
class WorkList:
    """Several communications, awaited as one."""

    parts: Sequence[Work]

    def wait(self) -> None:
        for part in self.parts:
            part.wait()


DONE = WorkList(())


def combine(parts: Tensor, combiner: str) -> Tensor:
    """The combination of `parts[0]`, `parts[1]` and so on, rounded once."""
    return _COMBINE[combiner](parts.to(_accumulator(parts.dtype)), 0).to(parts.dtype)


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    """A dtype that PyTorch can reduce on any device, and that holds the values of `dtype`."""
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int64


def check_reduction(dtype: torch.dtype, combiner: str) -> None:
    if combiner not in _COMBINE:
        raise CommunicatorError(f"Unknown combiner {combiner!r}: use one of {list(_COMBINE)}.")
    if combiner in ("max", "min") and (dtype.is_complex or dtype == torch.uint64):
        raise CommunicatorError(
            f"Cannot take the {combiner} of {dtype} across ranks, as PyTorch cannot order it. "
            "Cast it to a real or signed dtype first."
        )


def flat(x: Tensor) -> Tensor:
    assert x.is_contiguous()
    return x.as_strided((x.numel(),), (1,))  # `view` would keep a lone element's odd stride


def as_bytes(x: Tensor) -> Tensor:
    return flat(x).view(torch.uint8)


_COMBINE: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}
