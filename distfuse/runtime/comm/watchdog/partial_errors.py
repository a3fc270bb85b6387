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
from distfuse.runtime.comm.watchdog.in_flight import Counts, InFlightLog, OpCounter
from distfuse.runtime.comm.watchdog.store_client import StoreClient

RAISED = "raised"

_REMEMBERED_ERRORS = 1024  # per group


class ErrorReport(NamedTuple):
    kind: str
    rank: int
    group: str  # the name of its collectives' counter, and a prefix of its transfers' counters
    number: int  # among the rank's errors in calls that use the group
    counts: Counts
    error: str


class PartialErrors:
    def __init__(
        self, store: StoreClient, in_flight: InFlightLog, fail: Callable[[str], NoReturn]
    ) -> None:
        self._store, self._in_flight, self._fail = store, in_flight, fail
        self._own: dict[str, deque[ErrorReport]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_ERRORS)
        )
        self._pending: list[ErrorReport] = []

    def report(self, group: OpCounter, peers: Iterable[int], error: str) -> None:
        """Tells the group's neighbour, and the `peers` of the call's transfers, of our error."""
        rank, own = self._store.rank, self._own[group.name]
        counts = {counter.name: counter.count for counter in self._counters(group.name)}
        own.append(
            ErrorReport(RAISED, rank, group.name, own[-1].number + 1 if own else 1, counts, error)
        )
        self._store.send({group.ranks[group.ranks.index(rank) - 1], *peers}, own[-1])

    def receive(self, theirs: ErrorReport) -> None:
        """Queues another rank's report for `check`. Both run on the watchdog's thread."""
        self._pending.append(theirs)

    def check(self) -> None:
        self._pending = [theirs for theirs in self._pending if not self._is_matched(theirs)]

    def _is_matched(self, theirs: ErrorReport) -> bool:
        shared = [c for c in self._counters(theirs.group) if theirs.rank in c.ranks]
        counts: Counts = {c.name: c.count for c in shared}  # first, since this rank keeps moving
        own = list(self._own[theirs.group])
        if own and own[0].number > theirs.number:
            return True
        ours = next((x for x in own if x.number == theirs.number), None)
        counts = ours.counts if ours else counts
        if any(counts.get(c.name, 0) > theirs.counts.get(c.name, 0) for c in shared):
            self._fail(partial_error(theirs.rank, theirs.error, self._store.rank))
        return ours is not None

    def _counters(self, group: str) -> list[OpCounter]:
        return [counter for counter in self._in_flight.counters() if counter.name.startswith(group)]
