"""Pairs up the collectives that simulated ranks start, and decides when each is complete.

As in NCCL, a rank runs one group's launches in order, and a collective completes only once it is at
the head of every member's queue. So a program that would deadlock on GPUs deadlocks here.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.fingerprint import Fingerprint, difference, name_ranks
from distfuse.runtime.comm.groups import GroupRanks
from distfuse.runtime.comm.simulation.scheduler import CooperativeScheduler


@dataclass(slots=True, eq=False)
class MatchedCollective:
    """One collective, transfer or sharded call, as all of its ranks share it."""

    ranks: GroupRanks
    first: int  # the rank that came first, whose fingerprint the others must have
    fingerprint: Fingerprint
    what: str
    joined: set[int] = field(default_factory=set)
    operands: dict[int, torch.Tensor] = field(default_factory=dict)
    running: list[GroupLaunch] = field(default_factory=list)  # those at the heads of their streams

    def is_done(self) -> bool:
        return len(self.running) == len(self.ranks)

    def __str__(self) -> str:
        if absent := set(self.ranks) - self.joined:
            return f"{self.what}, not started by {name_ranks(absent)}"
        held_up = set(self.ranks) - {launch.rank for launch in self.running}
        return f"{self.what}, queued behind an earlier communication on {name_ranks(held_up)}"


@dataclass(slots=True, eq=False)
class GroupLaunch:
    """The collectives that a rank launches at once. Each group's stream runs launches in order."""

    rank: int
    stream: deque[GroupLaunch]
    collectives: list[MatchedCollective]

    def enqueue(self) -> None:
        self.stream.append(self)
        ready = [self] if len(self.stream) == 1 else []
        while ready:
            launch = ready.pop()
            for collective in launch.collectives:
                collective.running.append(launch)
                for member in collective.running if collective.is_done() else ():
                    if member.is_done():
                        member.stream.popleft()
                        ready += [member.stream[0]] if member.stream else []

    def is_done(self) -> bool:
        return all(collective.is_done() for collective in self.collectives)

    def __str__(self) -> str:
        return str(next(x for x in self.stream[0].collectives if not x.is_done()))


class CollectiveMatcher:
    """Matches the n-th operation that a rank starts on a channel with its peers' n-th."""

    def __init__(self, scheduler: CooperativeScheduler) -> None:
        self._scheduler = scheduler
        self._counts: Counter[tuple[Hashable, int]] = Counter()
        self._open: dict[tuple[Hashable, int], MatchedCollective] = {}

    def join(
        self, channel: Hashable, ranks: GroupRanks, rank: int, fingerprint: Fingerprint, what: str
    ) -> MatchedCollective:
        self._counts[channel, rank] += 1
        key = channel, self._counts[channel, rank]
        collective = self._open.get(key) or self._open.setdefault(
            key, MatchedCollective(ranks, rank, fingerprint, what)
        )
        if problem := difference(collective.first, collective.fingerprint, rank, fingerprint):
            self._scheduler.fail(f"{problem}\nRank {rank} was starting {what}.")
        collective.joined.add(rank)
        if len(collective.joined) == len(ranks):
            del self._open[key]
        return collective

    def check_none_open(self) -> None:
        if collective := next(iter(self._open.values()), None):
            raise CommunicatorError(
                f"The simulated ranks have returned, but {name_ranks(collective.joined)} began "
                f"{collective}."
            )
