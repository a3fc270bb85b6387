"""Pairs up what simulated ranks start, and finishes it no sooner than NCCL would."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.fingerprint import Fingerprint, difference, name_ranks
from distfuse.runtime.comm.groups import GroupRanks
from distfuse.runtime.comm.simulation.scheduler import Turns


@dataclass(slots=True, eq=False)
class Meeting:
    """One collective, transfer or announced call, as all of its ranks share it."""

    ranks: GroupRanks
    first: int  # the rank that came first, whose fingerprint the others must have
    fingerprint: Fingerprint
    what: str
    joined: set[int] = field(default_factory=set)
    operands: dict[int, torch.Tensor] = field(default_factory=dict)
    running: list[Launch] = field(default_factory=list)  # those at the heads of their streams

    def is_done(self) -> bool:
        return len(self.running) == len(self.ranks)

    def __str__(self) -> str:
        if absent := set(self.ranks) - self.joined:
            return f"{self.what}, not started by {name_ranks(absent)}"
        held_up = set(self.ranks) - {launch.rank for launch in self.running}
        return f"{self.what}, queued behind an earlier communication on {name_ranks(held_up)}"


@dataclass(slots=True, eq=False)
class Launch:
    """Meetings that a rank runs at once. Its stream, one per group, runs launches in order."""

    rank: int
    stream: deque[Launch]
    meetings: list[Meeting]

    def enqueue(self) -> None:
        self.stream.append(self)
        ready = [self] if len(self.stream) == 1 else []
        while ready:
            launch = ready.pop()
            for meeting in launch.meetings:
                meeting.running.append(launch)
                for member in meeting.running if meeting.is_done() else ():
                    if member.is_done():
                        member.stream.popleft()
                        ready += [member.stream[0]] if member.stream else []

    def is_done(self) -> bool:
        return all(meeting.is_done() for meeting in self.meetings)

    def __str__(self) -> str:
        return str(next(meeting for meeting in self.stream[0].meetings if not meeting.is_done()))


class Meetings:
    """The n-th thing that a rank starts on a channel meets the n-th of that channel's others."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._counts: Counter[tuple[Hashable, int]] = Counter()
        self._open: dict[tuple[Hashable, int], Meeting] = {}

    def join(
        self, channel: Hashable, ranks: GroupRanks, rank: int, fingerprint: Fingerprint, what: str
    ) -> Meeting:
        self._counts[channel, rank] += 1
        key = channel, self._counts[channel, rank]
        meeting = self._open.get(key) or self._open.setdefault(
            key, Meeting(ranks, rank, fingerprint, what)
        )
        if problem := difference(meeting.first, meeting.fingerprint, rank, fingerprint):
            self._turns.fail(f"{problem}\nRank {rank} was starting {what}.")
        meeting.joined.add(rank)
        if len(meeting.joined) == len(ranks):
            del self._open[key]
        return meeting

    def check_none_open(self) -> None:
        if meeting := next(iter(self._open.values()), None):
            raise CommunicatorError(
                f"The simulated ranks have returned, but {name_ranks(meeting.joined)} began "
                f"{meeting}."
            )
