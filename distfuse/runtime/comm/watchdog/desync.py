"""Checks that ranks make the same calls, with no round trip for a call that all have made before.

Ranks compare the running digests of their logs (`history`) in three ways:

- A rank to which a call is new opens a poll, and goes on when every rank of the call has voted for
  it. Others to which it is new find the poll themselves. The rest are sent a question, which their
  watchdogs answer from the log. No collective could do this: those ranks would not join it.
- In the background, each rank sends a neighbour a sample: the digest of its latest call.
- A rank that has finished sends both neighbours its final digest.

Where digests differ, the two ranks look for their first unequal call, to name it as the job ends.
"""

from __future__ import annotations

import json
import os
import sys
import textwrap
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from distfuse.ir.locations import user_location
from distfuse.runtime.comm.fingerprint import Fingerprint, difference, name_ranks
from distfuse.runtime.comm.groups import GroupRanks
from distfuse.runtime.comm.watchdog.call_log import REMEMBERED_CALLS, CallLog, History
from distfuse.runtime.comm.watchdog.in_flight import Channel, Counts, Ledger, Step, Wait
from distfuse.runtime.comm.watchdog.store_client import Board

_PATIENCE_SECONDS = 0.01  # for ranks to vote unasked
_CATCH_UP_SECONDS = 0.2  # for a rank to reach a call that it was asked about
_EXPLAINING_SECONDS = 1.0  # for the other rank to say which call differs
_MAX_PENDING = 4096  # questions per log, about calls that this rank has yet to reach

POLL, SAMPLE, REPLY, FINAL, DIGESTS, CALL = "poll", "sample", "reply", "final", "digests", "call"


class Question(NamedTuple):
    """Do your calls up to this number have the same digest as mine?"""

    kind: str
    asker: int
    channel: str
    number: int
    digest: int
    ranks: str = ""  # of a poll, in words
    counts: Counts | None = None  # the asker's, while it waits for votes


class Agreement:
    def __init__(self, board: Board, ledger: Ledger, fail: Callable[[str], NoReturn]) -> None:
        self._board, self._ledger, self._fail = board, ledger, fail
        self._checks_all = os.environ.get("DISTFUSE_CHECK", "") not in ("", "0")
        self._history = History(ledger)
        # By channel. Each question has the time at which this rank replies if it is still behind.
        self._pending: dict[str, deque[tuple[Question, float | None]]] = {}
        self._finals: list[Question] = []
        self._dispute: tuple[str, float] | None = None  # a general message, and when to show it

    # For the program's thread.

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        log = self._history.of(ranks)
        is_new = is_new or not log.channel.count  # the others may not even have this log
        is_polled = not call.error and (is_new or self._checks_all or log.is_in_doubt)
        for subset in log.subsets:
            subset.append(call, log, False)
        log.append(call, log, is_polled)
        if is_polled:
            self._poll(log, call)
            log.is_in_doubt = False
        elif call.error:
            # The error is not held up. But no later call may run until the others confirm it.
            for other in self._history.logs():
                other.is_in_doubt = True

    def gather(self, step: Step) -> None:
        """Wait until all of a channel's ranks have called this."""
        channel, number = step
        for _ in self._board.attend(_poll_name(channel.name, number), len(channel.ranks)):
            pass

    def finish(self) -> None:
        """Tell the neighbours that this rank will make no more calls."""
        for log in self._history.logs():
            self._ask(FINAL, log, {self._neighbour(log, -1), self._neighbour(log, 1)})

    def _poll(self, log: CallLog, call: Fingerprint) -> None:
        channel, rank = log.channel, self._board.rank
        poll, ranks = _poll_name(channel.name, channel.count), name_ranks(channel.ranks)
        place = rank, channel.name, channel.count, log.digest
        ours = Question(POLL, *place, ranks, self._ledger.counts())
        with Wait(self._ledger, _describe(call, sys._getframe()), [(channel, channel.count)]):
            first = Question(*json.loads(self._board.first(f"{poll}/first", json.dumps(ours))))
            if first.digest != ours.digest:
                self._open_dispute(log, first)
                threading.Event().wait()  # for the watchdog to end the job
            must_ask = first.asker == rank
            for waited in self._board.attend(poll, len(channel.ranks)):
                if must_ask and waited > _PATIENCE_SECONDS:
                    self._board.send(channel.ranks, ours)
                    must_ask = False

    # For the watchdog's thread.

    @property
    def is_in_dispute(self) -> bool:
        return self._dispute is not None

    def sample(self) -> None:
        """Have a neighbour compare our latest calls, which may have been new to neither."""
        for log in self._history.logs():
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
            question = Question(kind, *fields)
            reply_at = time.monotonic() + _CATCH_UP_SECONDS if kind in (POLL, SAMPLE) else None
            pending = self._pending.setdefault(question.channel, deque(maxlen=_MAX_PENDING))
            pending.append((question, reply_at))
            self._finals += [question] * (kind == FINAL)

    def answer(self) -> None:
        """Answer the questions about calls that this rank has reached."""
        if self._dispute and time.monotonic() > self._dispute[1]:
            self._fail(self._dispute[0])
        for pending in self._pending.values():
            for question, reply_at in [pending.popleft() for _ in range(len(pending))]:
                if not self._answer(question):
                    pending.append((question, self._reply(question, reply_at)))
        for question in self._finals if self._dispute is None else ():
            self._check_none_follows(question)

    def _answer(self, question: Question) -> bool:
        skipped = self._skipped_by_asker(question)  # first, since this rank keeps moving
        log = self._history.named(question.channel)
        if log is None or log.channel.count < question.number:
            if skipped is not None:
                label = "the ranks of their next call together"
                theirs = Fingerprint.of([(label, question.ranks)])
                ours = Fingerprint.of([(label, name_ranks(skipped.ranks))])
                self._fail(str(difference(question.asker, theirs, self._board.rank, ours)))
            return False
        entry = log.entry(question.number)  # if it is forgotten, a later digest will cover it
        if entry and entry.digest != question.digest:
            self._open_dispute(log, question)
        elif question.kind == POLL and not (entry and entry.is_polled):
            self._board.vote(_poll_name(question.channel, question.number))
        return True

    def _reply(self, question: Question, reply_at: float | None) -> float | None:
        """A rank that stays behind may be stuck in a call that differs. The asker can tell."""
        if reply_at is None or time.monotonic() < reply_at:
            return reply_at
        if log := self._history.named(question.channel):
            self._ask(REPLY, log, {question.asker})
        return None

    def _skipped_by_asker(self, question: Question) -> Channel | None:
        """Where this rank has made a call with the asker that the asker has not."""
        if question.counts is None:
            return None
        ahead = (
            log.channel
            for log in self._history.logs()
            if log.channel.count > question.counts.get(log.channel.name, 0)
            and question.asker in log.channel.ranks
        )
        return max(ahead, key=lambda channel: len(channel.ranks), default=None)

    def _check_none_follows(self, final: Question) -> None:
        log = self._history.named(final.channel)
        if log is None or log.channel.count <= final.number:
            return
        entry, rank = log.entry(final.number + 1), self._board.rank
        if entry and entry.call.error:
            self._fail(str(difference(rank, entry.call, final.asker, Fingerprint.named("none"))))
        if not (entry and entry.is_polled):  # or it waits, and `Watchdog` can say where
            self._fail(
                f"rank {final.asker} exited while rank {rank} went on to "
                f"{_describe(entry.call) if entry else 'more calls'}. The ranks disagree on how "
                "many sharded calls to make."
            )

    def _neighbour(self, log: CallLog, offset: int) -> int:
        ranks = log.channel.ranks
        return ranks[(ranks.index(self._board.rank) + offset) % len(ranks)]

    def _ask(self, kind: str, log: CallLog, ranks: set[int]) -> None:
        entry = log.entry(log.channel.count)
        number, digest = (entry.number, entry.digest) if entry else (0, 0)
        self._board.send(ranks, [kind, self._board.rank, log.channel.name, number, digest])

    # Finding the call that differs: we send our digests, and the other rank sends that call.

    def _open_dispute(self, log: CallLog, question: Question) -> None:
        if self._dispute is not None:
            return
        rank, (low, high) = self._board.rank, sorted([self._board.rank, question.asker])
        message = f"Ranks {low} and {high} disagree on the sequence of their sharded calls."
        self._dispute = message, time.monotonic() + _EXPLAINING_SECONDS
        if self._board.first("dispute", str(rank)) == str(rank):
            numbers = range(max(1, question.number - REMEMBERED_CALLS), question.number + 1)
            digests = [(x.number, x.digest) for x in map(log.entry, numbers) if x]
            self._board.send([question.asker], [DIGESTS, rank, question.channel, digests])

    def _send_first_difference(self, asker: int, channel: str, digests: list[list[int]]) -> None:
        log = self._history.named(channel)
        assert log is not None
        for number, digest in digests:
            if (entry := log.entry(number)) and entry.digest != digest:
                self._board.send([asker], [CALL, self._board.rank, channel, number, entry.call])
                return

    def _name_difference(self, other: int, channel: str, number: int, call: list[Any]) -> None:
        log, (facts, digest, error) = self._history.named(channel), call
        assert log is not None and self._dispute is not None
        theirs = Fingerprint(tuple((label, text) for label, text in facts), digest, error)
        ours = log.entry(number)
        problem = ours and difference(self._board.rank, ours.call, other, theirs)
        self._fail(problem or self._dispute[0])


def _poll_name(channel: str, number: int) -> str:
    return f"poll/{channel}/{number}"


def _describe(call: Fingerprint, frame: FrameType | None = None) -> str:
    """A call, with the line of the program that is making it if `frame` is part of that."""
    named = dict(call.facts)
    what = named.get("the call", "a call")
    if frame and (location := user_location(frame)):
        what += f" at {location}"
    if communication := named.get("the communication"):
        what += f" with {textwrap.shorten(communication, 300)}"
    return what
