"""Ends the job when an error stops a sharded call at different collectives on different ranks.

A rank that raises part of the way through a call never starts the call's remaining collectives. If
the program catches the error, a rank that did start one would wait for ever, or pair it with a
later step's. So the rank tells its neighbours how far it had got in each group. They may go on only
if they too raise, having started exactly as much.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from distfuse.runtime.comm.fingerprint import partial_error
from distfuse.runtime.comm.watchdog.in_flight import Channel, Counts, Ledger
from distfuse.runtime.comm.watchdog.store_client import Board

RAISED = "raised"

_REMEMBERED_ERRORS = 1024  # per group


class Raised(NamedTuple):
    kind: str
    rank: int
    group: str  # the name of its collectives' channel, with which those of its transfers begin
    number: int  # among the rank's errors in calls that use the group
    counts: Counts
    error: str


class PartialErrors:
    def __init__(self, board: Board, ledger: Ledger, fail: Callable[[str], NoReturn]) -> None:
        self._board, self._ledger, self._fail = board, ledger, fail
        self._own: dict[str, deque[Raised]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_ERRORS))
        self._pending: list[Raised] = []

    def report(self, group: Channel, peers: Iterable[int], error: str) -> None:
        """For the program's thread. `peers` are those with which the call has transfers."""
        rank, own = self._board.rank, self._own[group.name]
        counts = {channel.name: channel.count for channel in self._channels(group.name)}
        own.append(
            Raised(RAISED, rank, group.name, own[-1].number + 1 if own else 1, counts, error)
        )
        self._board.send({group.ranks[group.ranks.index(rank) - 1], *peers}, own[-1])

    def receive(self, theirs: Raised) -> None:
        """For the watchdog's thread, as is `check`."""
        self._pending.append(theirs)

    def check(self) -> None:
        self._pending = [theirs for theirs in self._pending if not self._is_matched(theirs)]

    def _is_matched(self, theirs: Raised) -> bool:
        shared = [c for c in self._channels(theirs.group) if theirs.rank in c.ranks]
        counts: Counts = {c.name: c.count for c in shared}  # first, since this rank keeps moving
        own = list(self._own[theirs.group])
        if own and own[0].number > theirs.number:
            return True
        ours = next((x for x in own if x.number == theirs.number), None)
        counts = ours.counts if ours else counts
        if any(counts.get(c.name, 0) > theirs.counts.get(c.name, 0) for c in shared):
            self._fail(partial_error(theirs.rank, theirs.error, self._board.rank))
        return ours is not None

    def _channels(self, group: str) -> list[Channel]:
        return [channel for channel in self._ledger.channels() if channel.name.startswith(group)]
