"""The desync check: ranks must make the same calls, and a warm call must cost no round trip.

Ranks compare the running digests of their logs (`call_log`) in three ways:

- A rank to which a call is new opens a poll, and goes on when every rank of the call has voted for
  it. Others to which it is new find the poll themselves. The rest are sent a query, which their
  watchdogs answer from the log. No collective could do this: those ranks would not join it.
- In the background, each rank sends a neighbour a sample: the digest of its latest call.
- A rank that has finished sends both neighbours its final digest.

Where digests differ, the two ranks look for their first unequal call, to name it as the job ends.
"""

from __future__ import annotations

import inspect
import json
import os
import sys
import textwrap
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from distfuse.ir.locations import user_location
from distfuse.runtime.comm.fingerprint import Fingerprint, difference, name_ranks, partial_error
from distfuse.runtime.comm.groups import GroupRanks
from distfuse.runtime.comm.watchdog.call_log import REMEMBERED_CALLS, CallLog, CallLogs
from distfuse.runtime.comm.watchdog.in_flight import (
    Counts,
    InFlightLog,
    InFlightOp,
    OpCounter,
    SeqNum,
)
from distfuse.runtime.comm.watchdog.store_client import StoreClient

_PATIENCE_SECONDS = 0.01  # for ranks to vote unasked
_CATCH_UP_SECONDS = 0.2  # for a rank to reach a call that it was asked about
_EXPLAINING_SECONDS = 1.0  # for the other rank to say which call differs
_BARRIER_SECONDS = 10.0  # for a rank to leave PyTorch's barrier, once another rank has
_MAX_DESCRIPTION = 160  # characters of a call that a poll carries
_MAX_PENDING = 4096  # queries per log, about calls that this rank has yet to reach

POLL, SAMPLE, REPLY, FINAL, ERROR = "poll", "sample", "reply", "final", "error"  # kinds of query
DIGESTS, CALL = "digests", "call"


class DigestQuery(NamedTuple):
    """Asks another rank whether its calls up to `number` have the asker's running digest."""

    kind: str
    asker: int
    counter: str
    number: int
    digest: int
    text: str = ""  # a poll's ranks in words, or the error that the asker raised in this call
    counts: Counts | None = None  # the asker's, while it waits for votes
    call: str = ""  # what a poll is about, in words


class DesyncCheck:
    def __init__(
        self,
        store: StoreClient,
        in_flight: InFlightLog,
        fail: Callable[[str], NoReturn],
        is_in_call: Callable[[], bool],
    ) -> None:
        self._store, self._in_flight, self._fail = store, in_flight, fail
        self._is_in_call = is_in_call
        self._checks_all = os.environ.get("DISTFUSE_CHECK", "") not in ("", "0")
        self._logs = CallLogs(in_flight)
        # By log. Each query has the time at which this rank replies if it is still behind.
        self._pending: dict[str, deque[tuple[DigestQuery, float | None]]] = {}
        self._finals: list[DigestQuery] = []
        self._mismatch: tuple[str, float] | None = None  # a general message, and when to show it
        self._barrier: tuple[FrameType, float] | None = None  # PyTorch's, and since when

    # For the program's thread.

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        log = self._logs.of(ranks)
        is_new = is_new or not log.counter.count  # the others may not even have this log
        is_polled = is_new or self._checks_all or log.needs_poll
        log.record(call, is_polled)
        if is_polled:
            self._poll(log, call)
            log.needs_poll = False

    def log_error(self, ranks: GroupRanks, error: Fingerprint, has_started: bool) -> None:
        """Logs an error without blocking. No later call runs until the other ranks confirm it."""
        log = self._logs.of(ranks)
        if has_started:
            # A rank that returns from this call might make no other, and wait in PyTorch instead.
            place = self._store.rank, log.counter.name, log.counter.count, log.digest
            self._store.send([self._neighbour(log, -1)], DigestQuery(ERROR, *place, error.error))
        log.record(error, is_polled=False)
        for other in self._logs.logs():
            other.needs_poll = True

    def barrier(self, seq_num: SeqNum) -> None:
        """Wait until all of a counter's ranks have called this."""
        counter, number = seq_num
        for _ in self._store.vote_and_wait(_poll_name(counter.name, number), len(counter.ranks)):
            pass

    def finish(self) -> None:
        """Tell the neighbours that this rank will make no more calls."""
        for log in self._logs.logs():
            self._ask(FINAL, log, {self._neighbour(log, -1), self._neighbour(log, 1)})

    def _poll(self, log: CallLog, call: Fingerprint) -> None:
        counter, rank = log.counter, self._store.rank
        poll, ranks = _poll_name(counter.name, counter.count), name_ranks(counter.ranks)
        place = rank, counter.name, counter.count, log.digest
        what = _describe(call, sys._getframe())
        ours = DigestQuery(POLL, *place, ranks, self._in_flight.counts(), what[:_MAX_DESCRIPTION])
        with InFlightOp(self._in_flight, what, [(counter, counter.count)]):
            first = DigestQuery(
                *json.loads(self._store.set_once(f"{poll}/first", json.dumps(ours)))
            )
            if first.digest != ours.digest:
                self._start_diagnosis(log, first)
                threading.Event().wait()  # for the watchdog to end the job
            must_ask = first.asker == rank
            for waited in self._store.vote_and_wait(poll, len(counter.ranks)):
                if must_ask and waited > _PATIENCE_SECONDS:
                    self._store.send(counter.ranks, ours)
                    must_ask = False

    # For the watchdog's thread.

    @property
    def has_mismatch(self) -> bool:
        return self._mismatch is not None

    def sample(self) -> None:
        """Have a neighbour compare our latest calls, which may have been new to neither."""
        for log in self._logs.logs():
            if log.needs_sample:
                log.needs_sample = False
                self._ask(SAMPLE, log, {self._neighbour(log, -1)})

    def receive(self, message: Sequence[Any]) -> None:
        kind, *fields = message
        if kind == DIGESTS:
            self._send_first_difference(*fields)
        elif kind == CALL:
            self._name_difference(*fields)
        else:
            query = DigestQuery(kind, *fields)
            reply_at = time.monotonic() + _CATCH_UP_SECONDS if kind in (POLL, SAMPLE) else None
            pending = self._pending.setdefault(query.counter, deque(maxlen=_MAX_PENDING))
            pending.append((query, reply_at))
            self._finals += [query] * (kind == FINAL)

    def answer(self) -> None:
        """Answer the queries about calls that this rank has reached."""
        if self._mismatch and time.monotonic() > self._mismatch[1]:
            self._fail(self._mismatch[0])
        for pending in self._pending.values():
            for query, reply_at in [pending.popleft() for _ in range(len(pending))]:
                if not self._answer(query):
                    pending.append((query, self._reply(query, reply_at)))
        for query in self._finals if self._mismatch is None else ():
            self._check_none_follows(query)
        self._check_not_in_barrier()

    def _check_not_in_barrier(self) -> None:
        """Ends the job if a rank waits for our vote while we wait for it in PyTorch's barrier.

        Scripts do that with `if rank == 0: model.save_pretrained(...)` and then `dist.barrier()`.
        """
        unanswered = (query for pending in self._pending.values() for query, _ in pending)
        poll = next((query for query in unanswered if query.kind == POLL), None)
        if poll is None or (frame := _barrier_of_all_ranks()) is None:
            self._barrier = None
        elif self._barrier is None or self._barrier[0] is not frame:
            self._barrier = frame, time.monotonic()
        elif time.monotonic() - self._barrier[1] > _BARRIER_SECONDS:
            self._fail(
                f"rank {self._store.rank} waits in torch.distributed.barrier() while rank "
                f"{poll.asker} waits for it in {poll.call}."
            )

    def _answer(self, query: DigestQuery) -> bool:
        skipped = self._skipped_by_asker(query)  # first, since this rank keeps moving
        log = self._logs.named(query.counter)
        if log is None or log.counter.count < query.number:
            if skipped is not None:
                label = "the ranks of their next call together"
                theirs = Fingerprint.of([(label, query.text)])
                ours = Fingerprint.of([(label, name_ranks(skipped.ranks))])
                self._fail(str(difference(query.asker, theirs, self._store.rank, ours)))
            return False
        entry = log.entry(query.number)  # if it is forgotten, a later digest will cover it
        if entry and entry.digest != query.digest:
            self._start_diagnosis(log, query)
        elif query.kind == ERROR and log.counter.count == query.number:
            # The count is read again, since a rank that raises logs that before it leaves the call.
            if not self._is_in_call() and log.counter.count == query.number:
                self._fail(partial_error(query.asker, query.text, self._store.rank))
            return False
        elif query.kind == POLL and not (entry and entry.is_polled):
            self._store.vote(_poll_name(query.counter, query.number))
        return True

    def _reply(self, query: DigestQuery, reply_at: float | None) -> float | None:
        """Sends our digest if we stay behind, in case we are stuck in a call that differs."""
        if reply_at is None or time.monotonic() < reply_at:
            return reply_at
        if log := self._logs.named(query.counter):
            self._ask(REPLY, log, {query.asker})
        return None

    def _skipped_by_asker(self, query: DigestQuery) -> OpCounter | None:
        """The counter of a log in which this rank has made a call that the asker has skipped."""
        if query.counts is None:
            return None
        ahead = (
            log.counter
            for log in self._logs.logs()
            if log.counter.count > query.counts.get(log.counter.name, 0)
            and query.asker in log.counter.ranks
        )
        return max(ahead, key=lambda counter: len(counter.ranks), default=None)

    def _check_none_follows(self, final: DigestQuery) -> None:
        log = self._logs.named(final.counter)
        if log is None or log.counter.count <= final.number:
            return
        entry, rank = log.entry(final.number + 1), self._store.rank
        if entry and entry.call.error:
            self._fail(partial_error(rank, entry.call.error, final.asker))
        if not (entry and entry.is_polled):  # or it waits, and `Watchdog` can say where
            self._fail(
                f"rank {final.asker} exited while rank {rank} went on to "
                f"{_describe(entry.call) if entry else 'more calls'}. The ranks disagree on how "
                "many sharded calls to make."
            )

    def _neighbour(self, log: CallLog, offset: int) -> int:
        ranks = log.counter.ranks
        return ranks[(ranks.index(self._store.rank) + offset) % len(ranks)]

    def _ask(self, kind: str, log: CallLog, ranks: set[int]) -> None:
        entry = log.entry(log.counter.count)
        number, digest = (entry.number, entry.digest) if entry else (0, 0)
        self._store.send(ranks, [kind, self._store.rank, log.counter.name, number, digest])

    # Finding the call that differs: we send our digests, and the other rank sends that call.

    def _start_diagnosis(self, log: CallLog, query: DigestQuery) -> None:
        if self._mismatch is not None:
            return
        rank, (low, high) = self._store.rank, sorted([self._store.rank, query.asker])
        message = f"Ranks {low} and {high} disagree on the sequence of their sharded calls."
        self._mismatch = message, time.monotonic() + _EXPLAINING_SECONDS
        if self._store.set_once("dispute", str(rank)) == str(rank):
            numbers = range(max(1, query.number - REMEMBERED_CALLS), query.number + 1)
            digests = [(x.number, x.digest) for x in map(log.entry, numbers) if x]
            self._store.send([query.asker], [DIGESTS, rank, query.counter, digests])

    def _send_first_difference(self, asker: int, counter: str, digests: list[list[int]]) -> None:
        log = self._logs.named(counter)
        assert log is not None
        for number, digest in digests:
            if (entry := log.entry(number)) and entry.digest != digest:
                self._store.send([asker], [CALL, self._store.rank, counter, number, entry.call])
                return

    def _name_difference(self, other: int, counter: str, number: int, call: list[Any]) -> None:
        log, (fields, digest, error) = self._logs.named(counter), call
        assert log is not None and self._mismatch is not None
        theirs = Fingerprint(tuple((label, text) for label, text in fields), digest, error)
        ours = log.entry(number)
        problem = ours and difference(self._store.rank, ours.call, other, theirs)
        self._fail(problem or self._mismatch[0])


def _poll_name(counter: str, number: int) -> str:
    return f"poll/{counter}/{number}"


def _barrier_of_all_ranks() -> FrameType | None:
    """The main thread's running call of `dist.barrier` on the default group, if it is in one."""
    code = inspect.unwrap(dist.barrier).__code__
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        if frame.f_code is code and frame.f_locals["group"] in (None, dist.group.WORLD):
            return frame
    return None


def _describe(call: Fingerprint, frame: FrameType | None = None) -> str:
    """A call, with the line of the program that is making it if `frame` is part of that."""
    named = dict(call.fields)
    what = named.get("the call", "a call")
    if frame and (location := user_location(frame)):
        what += f" at {location}"
    if communication := named.get("the communication"):
        what += f" with {textwrap.shorten(communication, 300)}"
    return what
