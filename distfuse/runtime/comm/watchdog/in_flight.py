"""What this rank has started with other ranks, and what of that it is still waiting for."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.groups import GroupRanks

Counts = Mapping[str, int]  # a rank's count on each channel, by name

_DIAGNOSIS_SECONDS = 3.0


@dataclass(slots=True, eq=False)
class Channel:
    """Steps that some ranks all take in one order, such as a group's collectives."""

    name: str  # the same on each of them
    ranks: GroupRanks
    id: int  # a digest of the ranks
    count: int = 0  # of those that this rank has started

    def step(self) -> Step:
        self.count += 1
        return self, self.count


Step = tuple[Channel, int]


class Wait:
    """Steps that need other ranks. As a context, it marks this thread as blocked in them."""

    __slots__ = ("_ledger", "_outcome", "since", "steps", "what")

    def __init__(self, ledger: Ledger, what: str, steps: Sequence[Step]) -> None:
        self._ledger, self.what, self.steps = ledger, what, steps
        self._outcome: torch.Future[int] | None = None
        self.since = 0.0

    def __enter__(self) -> None:
        self.since = time.monotonic()
        self._ledger.open[self] = None

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, RuntimeError) and not isinstance(error, CommunicatorError):
                # A transport sees only that a connection broke. The watchdog may know why.
                time.sleep(_DIAGNOSIS_SECONDS)
                raise CommunicatorError(f"Failed in {self.what}: {error}") from error
        finally:
            self._ledger.open.pop(self, None)

    def follow(self, outcome: torch.Future[int]) -> None:
        """The GPU waits instead of this thread, until `outcome` is 0, which is success.

        PyTorch's own watchdog sets it. So we hold no tensor, and make no call into CUDA that
        could spoil another thread's graph capture.
        """
        self._outcome = outcome
        self.__enter__()

    def is_over(self) -> bool:
        outcome = self._outcome
        return outcome is not None and outcome.done() and outcome.value() == 0

    def ranks(self) -> set[int]:
        return {rank for channel, _ in self.steps for rank in channel.ranks}

    def lacks(self, rank: int, counts: Counts) -> bool:
        """Whether a rank with these counts has yet to start its part."""
        return any(counts.get(c.name, 0) < number and rank in c.ranks for c, number in self.steps)


class Ledger:
    """The program's thread writes it and the watchdog's read it, each in single dict operations."""

    def __init__(self) -> None:
        self.open: dict[Wait, None] = {}  # the oldest first
        self.captured: dict[Channel, Wait] = {}  # in CUDA graphs, whose replays we cannot see
        self._channels: list[Channel] = []

    def channel(self, kind: str, ranks: GroupRanks) -> Channel:
        digest = hashlib.blake2b(repr(ranks).encode(), digest_size=8).hexdigest()
        self._channels.append(channel := Channel(f"{kind}/{digest}", ranks, int(digest, 16)))
        return channel

    def channels(self) -> list[Channel]:
        return list(self._channels)

    def counts(self) -> Counts:
        return {channel.name: channel.count for channel in self.channels()}

    def waits(self) -> list[Wait]:
        """Those not over, each timed from the end of those before: a GPU runs them in turn."""
        remaining: list[Wait] = []
        has_advanced = False
        for wait in list(self.open):
            if wait.is_over():
                self.open.pop(wait, None)
                has_advanced = True
            else:
                wait.since = time.monotonic() if has_advanced else wait.since
                remaining.append(wait)
        return remaining
