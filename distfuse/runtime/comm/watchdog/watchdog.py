"""The background threads that end a job when this rank waits for one that will not come.

They read this rank's in-flight log, the liveness ring and messages from other ranks. On a desync, a
death, an early exit or a time-out, they send the reason to all ranks and call `end_job`.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap import launcher_detection
from distfuse.runtime.comm.bootstrap.job import Job, timeout
from distfuse.runtime.comm.fingerprint import name_ranks
from distfuse.runtime.comm.watchdog.desync import DesyncCheck
from distfuse.runtime.comm.watchdog.in_flight import Counts, InFlightLog, InFlightOp
from distfuse.runtime.comm.watchdog.liveness import LivenessRing
from distfuse.runtime.comm.watchdog.partial_errors import RAISED, ErrorReport, PartialErrors
from distfuse.runtime.comm.watchdog.store_client import StoreClient, StoreLost

_TICK_SECONDS = 0.05  # between looks at this rank's own progress, which cost no traffic
_ROUND_SECONDS = 0.5  # between looks for departed ranks
_SAMPLE_SECONDS = 0.8  # between samples of calls. It bounds how long a divergence goes unnoticed
_STATUS_REQUEST, _ABORT, _FLUSH, _STOP = "status", "abort", "flush", "stop"
_HANG_UP_SECONDS = 20.0


class Watchdog:
    """One rank's watchdog. Every rank of a job must make its own at about the same time."""

    def __init__(self, job: Job, is_in_call: Callable[[], bool]) -> None:
        assert isinstance(job.store, dist.TCPStore)
        self._rank, self._timeout = job.rank, timeout().total_seconds()
        self._status_seconds = 1.5 + job.size / 1000
        self._store = StoreClient(job.store, job.rank, job.size)
        self._liveness = LivenessRing(self._store, job.store.host, job.on_one_host)
        self.in_flight = InFlightLog()
        self.desync = DesyncCheck(self._store, self.in_flight, self.fail, is_in_call)
        self.errors = PartialErrors(self._store, self.in_flight, self.fail)
        self._messages: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._flushed = threading.Event()
        self._ended: list[int] = []  # ranks that the liveness ring saw end, yet to be recorded
        self._final_counts: dict[int, Counts | None] = {}  # of departed ranks: None is death
        self._failing, self._stopped = threading.Lock(), threading.Event()
        self._is_reason_known = False
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]] = (
            queue.SimpleQueue()
        )
        launcher_detection.abort_listeners.append(self._broadcast_abort)
        self._server, self._receiver = _start(self._serve), _start(self._receive)
        for loop in (self._watch_liveness, self._enforce_timeout, self._run_tasks):
            _start(loop)
        seq_num = self.in_flight.counter("joining", tuple(range(job.size))).advance()
        with InFlightOp(self.in_flight, "Communicator.instance()", [seq_num]):
            self.desync.barrier(seq_num)

    def fail(self, problem: str) -> NoReturn:
        self._failing.acquire()  # for good: the first failure is the one to show
        launcher_detection.end_job(f"distfuse: {problem}")

    def run_with_timeout(self, task: Callable[[], None], seconds: float) -> None:
        """Run what might hang, on a thread that exists already: none can start as Python exits."""
        done = threading.Event()
        self._tasks.put((task, done))
        done.wait(seconds)

    def wait_for_all_ranks(self) -> None:
        """Keeps a finished rank alive, since the others may need its answers or connections."""
        with contextlib.suppress(StoreLost):
            self.desync.finish()
            self._store.record_departure(self._rank, self.in_flight.counts())
            next(_ for _ in self._store.backoff() if self._store.have_all_departed())
            # Every final digest has been sent by now. No rank exits before all have been compared.
            self._store.send_to_self([_FLUSH])
            self._flushed.wait(_HANG_UP_SECONDS)
            self._store.await_all_clear(_HANG_UP_SECONDS)
        next(_ for _ in self._store.backoff() if not self.in_flight.waits())

    def stop(self) -> None:
        self._stopped.set()
        self._server.join()
        with contextlib.suppress(StoreLost):
            self._store.send_to_self([_STOP])
        self._receiver.join(_HANG_UP_SECONDS)
        with self._failing, contextlib.suppress(StoreLost):
            self._store.hang_up(_HANG_UP_SECONDS)

    def _receive(self) -> None:
        with contextlib.suppress(StoreLost):
            while (message := self._store.receive()) != [_STOP]:
                if message[0] == _ABORT:
                    self._follow_abort(message[1])
                self._messages.put(message)

    def _serve(self) -> None:
        next_round = next_sample = 0.0
        # Once the job is ending, the store may go at any moment, and using it would log an error.
        while not self._stopped.is_set() and not self._failing.locked():
            with contextlib.suppress(StoreLost):
                self._read_messages()
                if time.monotonic() >= next_sample:
                    next_sample = time.monotonic() + _SAMPLE_SECONDS
                    self.desync.sample()
            if time.monotonic() >= next_round:
                next_round = time.monotonic() + _ROUND_SECONDS
                self._check_departures()
            if overdue := self._overdue(by=0):
                with contextlib.suppress(StoreLost):
                    self._time_out(overdue)

    def _watch_liveness(self) -> None:
        with contextlib.suppress(StoreLost):
            for rank, reason in self._liveness.endings():
                if self._stopped.is_set():
                    return
                if reason:
                    self._follow_abort(reason)
                self._ended.append(rank)

    def _enforce_timeout(self) -> None:
        """Enforces the time-out from a thread of its own, as `_serve` hangs if the store does."""
        while not self._stopped.wait(_ROUND_SECONDS):
            try:
                self._timeout = timeout().total_seconds()  # which the program may change
            except CommunicatorError as error:
                self.fail(str(error))
            if overdue := self._overdue(by=2 * self._status_seconds):
                self.fail(
                    f"{self._waited(overdue)}\nIt cannot tell who is absent, since rank 0, through "
                    "which the ranks find each other, does not answer."
                )

    def _run_tasks(self) -> None:
        while True:
            task, done = self._tasks.get()
            try:
                task()
            finally:
                done.set()

    def _read_messages(self) -> None:
        """Waits a tick for a message, then checks all that is pending against this rank's state."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._messages.get(timeout=_TICK_SECONDS))
            while True:
                messages.append(self._messages.get_nowait())
        for message in messages:
            if message[0] == _STATUS_REQUEST:
                doing = next(
                    (f"waiting in {w.what}" for w in self.in_flight.waits()), "busy elsewhere"
                )
                self._store.share_report(self.in_flight.counts(), doing)
            elif message[0] == RAISED:
                self.errors.receive(ErrorReport(*message))
            elif message[0] != _FLUSH:
                self.desync.receive(message)
        self.errors.check()
        self.desync.answer()
        if [_FLUSH] in messages and not self.desync.has_mismatch:
            self._flushed.set()
        while self._ended:
            self._store.record_departure(self._ended[0], None)
            del self._ended[0]

    def _check_departures(self) -> None:
        """Ends the job if this rank waits for one that has died or exited."""
        waits = [w for w in self.in_flight.waits() if time.monotonic() - w.since > _ROUND_SECONDS]
        waits += list(self.in_flight.captured.values())
        try:
            departed = self._store.departed() - self._final_counts.keys() if waits else set()
            for rank in departed and departed & set().union(*(op.ranks() for op in waits)):
                self._final_counts[rank] = self._store.final_counts(rank)
        except StoreLost:
            self._final_counts |= dict.fromkeys([0, *self._ended])
        for op in waits if self._final_counts else ():
            final_counts = {
                rank: self._final_counts[rank] for rank in op.ranks() & self._final_counts.keys()
            }
            died = [rank for rank, counts in final_counts.items() if counts is None]
            exited = [
                r
                for r, counts in final_counts.items()
                if counts is not None and op.lacks(r, counts)
            ]
            if died or exited:
                self.fail(
                    f"{name_ranks(died or exited)} {'died' if died else 'exited'} while rank "
                    f"{self._rank} was waiting in {op.what}."
                )

    def _overdue(self, by: float) -> InFlightOp | None:
        oldest = next(iter(self.in_flight.waits()), None)
        return oldest if oldest and time.monotonic() - oldest.since > self._timeout + by else None

    def _time_out(self, op: InFlightOp) -> None:
        """Ends the job, naming the absent ranks. Only the first rank to time out asks for them."""
        if self._store.set_once(_STATUS_REQUEST, str(self._rank)) != str(self._rank):
            return
        silent = op.ranks() - {self._rank}
        absent: dict[str, list[int]] = {}
        self._store.send(silent, [_STATUS_REQUEST])
        for waited in self._store.backoff():
            for rank in sorted(silent):
                if report := self._store.report(rank):
                    silent.remove(rank)
                    if op.lacks(rank, report[0]):
                        absent.setdefault(report[1], []).append(rank)
            if not silent or waited > self._status_seconds:
                break
        if silent:
            absent["not answering"] = sorted(silent)
        lines = [f"  absent: {name_ranks(ranks)}, {doing}" for doing, ranks in absent.items()]
        stuck = f"  {name_ranks(op.ranks())} have started it, but a GPU or the network is stuck"
        self.fail("\n".join([self._waited(op), *(lines or [stuck])]))

    def _waited(self, op: InFlightOp) -> str:
        return f"rank {self._rank} waited {self._timeout:g} s (DISTFUSE_TIMEOUT) in {op.what}."

    def _broadcast_abort(self, reason: str) -> None:
        """Sends the reason through the store, and along the ring in case the store has gone."""

        def post() -> None:
            with contextlib.suppress(StoreLost):
                if self._store.set_once(_ABORT, str(self._rank)) == str(self._rank):
                    self._store.send(range(self._store.size), [_ABORT, reason])

        if not self._is_reason_known:
            self.run_with_timeout(post, seconds=1)
        self._store.is_lost = True  # it may go at any moment, and using it then would log an error
        self._liveness.send_reason(reason)

    def _follow_abort(self, reason: str) -> NoReturn:
        """Ends this process, because another rank has aborted the job."""
        self._failing.acquire()
        self._is_reason_known = self._store.is_lost = True
        self._liveness.send_reason(reason)
        time.sleep(0.4)  # a launcher should blame that rank, and spare the user our repetition
        launcher_detection.end_job(reason)


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"distfuse{target.__name__}", daemon=True)
    thread.start()
    return thread
