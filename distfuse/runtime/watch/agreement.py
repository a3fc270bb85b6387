"""Checks that ranks make the same calls, at no cost to the calls that all have made before.

A rank to which a call is new opens a poll, and goes on when every rank of the call has voted for
it. Others to which it is new find the poll themselves. The rest are sent a question, which their
watchdogs answer from the log of calls. No collective could do this: those ranks would not join it.
"""

from __future__ import annotations

import json
import os
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from distfuse.ir.locations import user_location
from distfuse.runtime.facts import Facts, difference, name_ranks
from distfuse.runtime.groups import Team
from distfuse.runtime.watch.board import Board
from distfuse.runtime.watch.ledger import Channel, Counts, Ledger, Step, Wait

_REMEMBERED_CALLS = 1 << 14  # per set of ranks; a rank that is further ahead is taken to agree
_REMEMBERED_TUPLES = 1024
_PATIENCE_SECONDS = 0.01  # for ranks to vote unasked


class Question(NamedTuple):
    """Is your call of this number the same as mine?"""

    asker: int
    channel: str
    number: int
    facts: Facts
    ranks: str  # in words
    counts: Counts | None  # the asker's, if it is waiting for votes

    @staticmethod
    def parse(fields: list[Any]) -> Question:
        question = Question(*fields)
        return question._replace(facts=tuple((label, text) for label, text in question.facts))


@dataclass(slots=True)
class _Log:
    """The calls on one set of ranks. One that was polled needs no other check, and is None."""

    channel: Channel
    calls: list[Facts | None] = field(default_factory=lambda: [None] * _REMEMBERED_CALLS)
    sampled: int = 0

    def call(self, number: int) -> Facts | None:
        return self.calls[number % _REMEMBERED_CALLS]

    def has_forgotten(self, number: int) -> bool:
        return self.channel.count + 1 - number >= _REMEMBERED_CALLS


class Agreement:
    def __init__(self, board: Board, ledger: Ledger, fail: Callable[[str], NoReturn]) -> None:
        self._board, self._ledger, self._fail = board, ledger, fail
        self._checks_all = os.environ.get("DISTFUSE_CHECK", "") not in ("", "0")
        self._logs: dict[Team, _Log] = {}
        self._logs_by_id: dict[int, tuple[Team, _Log]] = {}  # hashing thousands of ranks is slow
        self._questions: dict[tuple[str, int | None], Question] = {}  # about calls yet to come

    def announce(self, ranks: Team, facts: Facts, is_new: bool) -> None:
        _, log = self._logs_by_id.get(id(ranks)) or self._find_log(ranks)
        is_polled = is_new or self._checks_all
        log.calls[(log.channel.count + 1) % _REMEMBERED_CALLS] = None if is_polled else facts
        step = log.channel.step()  # only now may the watchdog read the call
        if is_polled:
            self._poll(step, facts)

    def gather(self, step: Step) -> None:
        """Wait until all of a channel's ranks have called this."""
        channel, number = step
        for _ in self._board.attend(_poll_name(channel.name, number), len(channel.ranks)):
            pass

    def receive(self, question: Question) -> None:
        """For the watchdog, as are the next two. A channel's latest sample replaces the last."""
        is_poll = question.counts is not None
        self._questions[question.channel, question.number if is_poll else None] = question

    def answer(self) -> None:
        """Answer the questions about calls that this rank has reached."""
        self._questions = {key: q for key, q in self._questions.items() if not self._answer(q)}

    def sample(self) -> None:
        """Have the next rank compare our latest call, in case it was new to neither."""
        for ranks, log in list(self._logs.items()):
            number = log.channel.count
            if number > log.sampled and (facts := log.call(number)):
                neighbour = ranks[ranks.index(self._board.rank) - 1]
                self._board.send([neighbour], self._question((log.channel, number), facts, None))
            log.sampled = number

    def _find_log(self, ranks: Team) -> tuple[Team, _Log]:
        if ranks not in self._logs:
            self._logs[ranks] = _Log(self._ledger.channel("calls", ranks))
        if len(self._logs_by_id) >= _REMEMBERED_TUPLES:
            self._logs_by_id.clear()
        return self._logs_by_id.setdefault(id(ranks), (ranks, self._logs[ranks]))

    def _poll(self, step: Step, facts: Facts) -> None:
        (channel, number), rank = step, self._board.rank
        poll = _poll_name(channel.name, number)
        with Wait(self._ledger, _describe(facts), [step]):
            ours = self._question(step, facts, self._ledger.counts())
            first = Question.parse(json.loads(self._board.first(f"{poll}/first", json.dumps(ours))))
            self._compare(first, facts)
            must_ask = first.asker == rank
            for waited in self._board.attend(poll, len(channel.ranks)):
                if must_ask and waited > _PATIENCE_SECONDS:
                    self._board.send(channel.ranks, ours)
                    must_ask = False

    def _question(self, step: Step, facts: Facts, counts: Counts | None) -> Question:
        channel, number = step
        ranks = name_ranks(channel.ranks)
        return Question(self._board.rank, channel.name, number, facts, ranks, counts)

    def _answer(self, question: Question) -> bool:
        skipped = self._skipped_by_asker(question)  # first, since this rank keeps moving
        log = next(
            (x for x in list(self._logs.values()) if x.channel.name == question.channel), None
        )
        if log is None or log.channel.count < question.number:
            if skipped is not None:
                label = "the ranks of their next call together"
                theirs, ours = ((label, question.ranks),), ((label, name_ranks(skipped.ranks)),)
                self._compare(question._replace(facts=theirs), ours)
            return False
        facts = log.call(question.number)
        if log.has_forgotten(question.number):
            facts = question.facts
        if facts is not None:
            self._compare(question, facts)
            if question.counts is not None:
                self._board.vote(_poll_name(question.channel, question.number))
        return True

    def _skipped_by_asker(self, question: Question) -> Channel | None:
        """Where this rank has made a call with the asker that the asker has not."""
        if question.counts is not None:
            for channel in [log.channel for log in list(self._logs.values())]:
                is_ahead = channel.count > question.counts.get(channel.name, 0)
                if is_ahead and question.asker in channel.ranks:
                    return channel
        return None

    def _compare(self, question: Question, facts: Facts) -> None:
        if problem := difference(question.asker, question.facts, self._board.rank, facts):
            self._fail(problem)


def _poll_name(channel: str, number: int) -> str:
    return f"poll/{channel}/{number}"


def _describe(facts: Facts) -> str:
    """The call that this thread is making, with the line of the program that made it."""
    named = dict(facts)
    what = named.get("the call", "a call")
    if location := user_location(sys._getframe()):
        what += f" at {location}"
    if communication := named.get("the communication"):
        what += f" with {textwrap.shorten(communication, 300)}"
    return what
