"""The threads that end a job when this rank waits for one that will not come."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap import launcher_detection
from distfuse.runtime.comm.bootstrap.job import Job, timeout
from distfuse.runtime.comm.fingerprint import name_ranks
from distfuse.runtime.comm.watchdog.desync import Agreement
from distfuse.runtime.comm.watchdog.in_flight import Counts, Ledger, Wait
from distfuse.runtime.comm.watchdog.liveness import Lifeline
from distfuse.runtime.comm.watchdog.partial_errors import RAISED, PartialErrors, Raised
from distfuse.runtime.comm.watchdog.store_client import Board, StoreLost

_TICK_SECONDS = 0.05  # between looks at this rank's own progress, which cost no traffic
_ROUND_SECONDS = 0.5  # between looks for departed ranks
_SAMPLE_SECONDS = 0.8  # between samples of calls. It bounds how long a divergence goes unnoticed
_ROLL_CALL, _VERDICT, _FLUSH, _STOP = "roll call", "verdict", "flush", "stop"
_HANG_UP_SECONDS = 20.0


class Watchdog:
    """Every rank of a job must make one, at about the same time."""

    def __init__(self, job: Job) -> None:
        assert isinstance(job.store, c10d.TCPStore)
        self._rank, self._timeout = job.rank, timeout().total_seconds()
        self._roll_call_seconds = 1.5 + job.size / 1000
        self._board = Board(job.store, job.rank, job.size)
        self._lifeline = Lifeline(self._board, job.store.host, job.on_one_host)
        self.ledger = Ledger()
        self.agreement = Agreement(self._board, self.ledger, self.fail)
        self.errors = PartialErrors(self._board, self.ledger, self.fail)
        self._messages: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._flushed = threading.Event()
        self._ended: list[int] = []  # ranks whose end the lifeline has shown, yet to be recorded
        self._fates: dict[int, Counts | None] = {}  # of departed ranks: None is death
        self._failing, self._stopped = threading.Lock(), threading.Event()
        self._is_verdict_known = False
        self._errands: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]] = (
            queue.SimpleQueue()
        )
        launcher_detection.last_words.append(self._spread)
        self._server, self._receiver = _start(self._serve), _start(self._receive)
        for duty in (self._listen, self._back_up, self._run_errands):
            _start(duty)
        step = self.ledger.channel("joining", tuple(range(job.size))).step()
        with Wait(self.ledger, "Communicator.instance()", [step]):
            self.agreement.gather(step)

    def fail(self, problem: str) -> NoReturn:
        self._failing.acquire()  # for good: the first failure is the one to show
        launcher_detection.end_job(f"distfuse: {problem}")

    def attempt(self, errand: Callable[[], None], seconds: float) -> None:
        """Run what might hang, on a thread that exists already: none can start as Python exits."""
        done = threading.Event()
        self._errands.put((errand, done))
        done.wait(seconds)

    def linger(self) -> None:
        """This rank has finished. The others may still need its answers, or its connections."""
        with contextlib.suppress(StoreLost):
            self.agreement.finish()
            self._board.record_departure(self._rank, self.ledger.counts())
            next(_ for _ in self._board.pauses() if self._board.have_all_departed())
            # Every final digest has been sent by now. No rank exits before all have been compared.
            self._board.send_to_self([_FLUSH])
            self._flushed.wait(_HANG_UP_SECONDS)
            self._board.await_all_clear(_HANG_UP_SECONDS)
        next(_ for _ in self._board.pauses() if not self.ledger.waits())

    def stop(self) -> None:
        self._stopped.set()
        self._server.join()
        with contextlib.suppress(StoreLost):
            self._board.send_to_self([_STOP])
        self._receiver.join(_HANG_UP_SECONDS)
        with self._failing, contextlib.suppress(StoreLost):
            self._board.hang_up(_HANG_UP_SECONDS)

    def _receive(self) -> None:
        with contextlib.suppress(StoreLost):
            while (message := self._board.receive()) != [_STOP]:
                if message[0] == _VERDICT:
                    self._follow(message[1])
                self._messages.put(message)

    def _serve(self) -> None:
        next_round = next_sample = 0.0
        # Once the job is ending, the store may go at any moment, and using it would log an error.
        while not self._stopped.is_set() and not self._failing.locked():
            with contextlib.suppress(StoreLost):
                self._read_messages()
                if time.monotonic() >= next_sample:
                    next_sample = time.monotonic() + _SAMPLE_SECONDS
                    self.agreement.sample()
            if time.monotonic() >= next_round:
                next_round = time.monotonic() + _ROUND_SECONDS
                self._check_departures()
            if overdue := self._overdue(by=0):
                with contextlib.suppress(StoreLost):
                    self._time_out(overdue)

    def _listen(self) -> None:
        with contextlib.suppress(StoreLost):
            for rank, last_words in self._lifeline.endings():
                if self._stopped.is_set():
                    return
                if last_words:
                    self._follow(last_words)
                self._ended.append(rank)

    def _back_up(self) -> None:
        """Keeps the time-out even if the store hangs, and `_serve` with it."""
        while not self._stopped.wait(_ROUND_SECONDS):
            try:
                self._timeout = timeout().total_seconds()  # which the program may change
            except CommunicatorError as error:
                self.fail(str(error))
            if overdue := self._overdue(by=2 * self._roll_call_seconds):
                self.fail(
                    f"{self._waited(overdue)}\nIt cannot tell who is absent, since rank 0, through "
                    "which the ranks find each other, does not answer."
                )

    def _run_errands(self) -> None:
        while True:
            errand, done = self._errands.get()
            try:
                errand()
            finally:
                done.set()

    def _read_messages(self) -> None:
        """Waits a tick for one, and then checks all that is pending against this rank's state."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._messages.get(timeout=_TICK_SECONDS))
            while True:
                messages.append(self._messages.get_nowait())
        for message in messages:
            if message[0] == _ROLL_CALL:
                doing = next(
                    (f"waiting in {w.what}" for w in self.ledger.waits()), "busy elsewhere"
                )
                self._board.share_report(self.ledger.counts(), doing)
            elif message[0] == RAISED:
                self.errors.receive(Raised(*message))
            elif message[0] != _FLUSH:
                self.agreement.receive(message)
        self.errors.check()
        self.agreement.answer()
        if [_FLUSH] in messages and not self.agreement.is_in_dispute:
            self._flushed.set()
        while self._ended:
            self._board.record_departure(self._ended[0], None)
            del self._ended[0]

    def _check_departures(self) -> None:
        """A departure fails the job only if it leaves a rank waiting."""
        waits = [w for w in self.ledger.waits() if time.monotonic() - w.since > _ROUND_SECONDS]
        waits += list(self.ledger.captured.values())
        try:
            departed = self._board.departed() - self._fates.keys() if waits else set()
            for rank in departed and departed & set().union(*(wait.ranks() for wait in waits)):
                self._fates[rank] = self._board.fate(rank)
        except StoreLost:
            self._fates |= dict.fromkeys([0, *self._ended])
        for wait in waits if self._fates else ():
            fates = {rank: self._fates[rank] for rank in wait.ranks() & self._fates.keys()}
            died = [rank for rank, counts in fates.items() if counts is None]
            exited = [
                r for r, counts in fates.items() if counts is not None and wait.lacks(r, counts)
            ]
            if died or exited:
                self.fail(
                    f"{name_ranks(died or exited)} {'died' if died else 'exited'} while rank "
                    f"{self._rank} was waiting in {wait.what}."
                )

    def _overdue(self, by: float) -> Wait | None:
        oldest = next(iter(self.ledger.waits()), None)
        return oldest if oldest and time.monotonic() - oldest.since > self._timeout + by else None

    def _time_out(self, wait: Wait) -> None:
        """One rank asks the others how far they have got, and speaks for all that timed out."""
        if self._board.first(_ROLL_CALL, str(self._rank)) != str(self._rank):
            return
        silent = wait.ranks() - {self._rank}
        absent: dict[str, list[int]] = {}
        self._board.send(silent, [_ROLL_CALL])
        for waited in self._board.pauses():
            for rank in sorted(silent):
                if report := self._board.report(rank):
                    silent.remove(rank)
                    if wait.lacks(rank, report[0]):
                        absent.setdefault(report[1], []).append(rank)
            if not silent or waited > self._roll_call_seconds:
                break
        if silent:
            absent["not answering"] = sorted(silent)
        lines = [f"  absent: {name_ranks(ranks)}, {doing}" for doing, ranks in absent.items()]
        stuck = f"  {name_ranks(wait.ranks())} have started it, but a GPU or the network is stuck"
        self.fail("\n".join([self._waited(wait), *(lines or [stuck])]))

    def _waited(self, wait: Wait) -> str:
        return f"rank {self._rank} waited {self._timeout:g} s (DISTFUSE_TIMEOUT) in {wait.what}."

    def _spread(self, verdict: str) -> None:
        """The store tells all ranks at once. The ring tells them even if the store is gone."""

        def post() -> None:
            with contextlib.suppress(StoreLost):
                if self._board.first(_VERDICT, str(self._rank)) == str(self._rank):
                    self._board.send(range(self._board.size), [_VERDICT, verdict])

        if not self._is_verdict_known:
            self.attempt(post, seconds=1)
        self._lifeline.say(verdict)

    def _follow(self, verdict: str) -> NoReturn:
        """End, because another rank has ended the job."""
        self._failing.acquire()
        self._is_verdict_known = True
        self._lifeline.say(verdict)
        time.sleep(0.4)  # a launcher should blame that rank, and spare the user our repetition
        launcher_detection.end_job(verdict)


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"distfuse{target.__name__}", daemon=True)
    thread.start()
    return thread
