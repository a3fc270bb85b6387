"""This rank's log of sharded calls, with a running digest that other ranks can compare.

There is one log for each set of ranks. Two ranks have made the same first n calls on a set exactly
if their n-th running digests are equal, so comparing one number checks the whole sequence.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.comm.groups import GroupRanks
from distfuse.runtime.comm.watchdog.in_flight import InFlightLog, OpCounter

REMEMBERED_CALLS = 1 << 14  # per set of ranks

_REMEMBERED_TUPLES = 1024
_MODULUS, _MULTIPLIER = (1 << 61) - 1, 0x1F3D5B79A2C4E68


class LoggedCall(NamedTuple):
    number: int
    digest: int  # of this call and all before it
    call: Fingerprint
    is_polled: bool  # the calling thread votes on it, so the watchdog must not


@dataclass(slots=True, eq=False)
class CallLog:
    """The calls on one set of ranks. The program's thread appends, and the watchdog reads."""

    counter: OpCounter
    subsets: list[CallLog] = field(default_factory=list)  # the logs of subsets of its ranks
    digest: int = 0
    needs_sample: bool = False  # it has calls that no poll, sample or larger log covers
    needs_poll: bool = False  # this rank has raised since the others last confirmed the log
    _origin: CallLog | None = None  # the log of the ranks that made the latest call
    _entries: dict[int, LoggedCall] = field(default_factory=dict)

    def record(self, call: Fingerprint, is_polled: bool) -> None:
        for subset in self.subsets:
            subset._append(call, self, False)
        self._append(call, self, is_polled)

    def _append(self, call: Fingerprint, origin: CallLog, is_polled: bool) -> None:
        self.digest = (self.digest * _MULTIPLIER + call.digest + origin.counter.id) % _MODULUS
        number = self.counter.count + 1
        self._entries[number % REMEMBERED_CALLS] = LoggedCall(number, self.digest, call, is_polled)
        self.counter.advance()  # only now may the watchdog read the entry
        if origin is self or origin is not self._origin:
            self._origin, self.needs_sample = origin, not is_polled

    def entry(self, number: int) -> LoggedCall | None:
        """The call of this number, or None if it is yet to come or no longer remembered."""
        entry = self._entries.get(number % REMEMBERED_CALLS)
        return entry if entry and entry.number == number else None


class CallLogs:
    """All of this rank's logs. A call is also logged under each known subset of its ranks.

    The intersection of any two sets is known too. So ranks that make calls on two sets in different
    orders have a log in which they differ.
    """

    def __init__(self, in_flight: InFlightLog) -> None:
        self._in_flight = in_flight
        self._by_ranks: dict[GroupRanks, CallLog] = {}
        self._by_id: dict[
            int, tuple[GroupRanks, CallLog]
        ] = {}  # hashing thousands of ranks is slow

    def logs(self) -> list[CallLog]:
        return list(self._by_ranks.values())

    def named(self, counter: str) -> CallLog | None:
        return next((log for log in self.logs() if log.counter.name == counter), None)

    def of(self, ranks: GroupRanks) -> CallLog:
        if known := self._by_id.get(id(ranks)):
            return known[1]
        if len(self._by_id) >= _REMEMBERED_TUPLES:
            self._by_id.clear()
        log = self._by_ranks.get(ranks) or self._add(ranks)
        self._by_id[id(ranks)] = ranks, log
        return log

    def _add(self, ranks: GroupRanks) -> CallLog:
        others, members = self.logs(), set(ranks)
        log = self._by_ranks[ranks] = CallLog(self._in_flight.counter("calls", ranks))
        for other in others:
            shared = tuple(rank for rank in other.counter.ranks if rank in members)
            if shared == ranks:
                other.subsets.append(log)
            elif shared == other.counter.ranks:
                log.subsets.append(other)
            elif len(shared) > 1 and shared not in self._by_ranks:
                self._add(shared)
        return log
