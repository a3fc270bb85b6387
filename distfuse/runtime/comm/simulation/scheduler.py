"""A cooperative scheduler for the threads of simulated ranks.

One rank runs at a time, until it has to wait for a collective. So a simulation repeats exactly, and
it is deadlocked exactly when no rank can run.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.communicator import around_simulated_waits
from distfuse.runtime.comm.fingerprint import name_ranks


class Blocker(Protocol):
    """What a rank can wait for. As text, it says what that is and who is missing."""

    def is_done(self) -> bool: ...


class _Cancelled(BaseException):
    """Unwinds a rank after a failure. A script's `except Exception` lets it through."""


@dataclass(slots=True)
class _RankThread:
    thread: threading.Thread
    wake_up: SimpleQueue[None]  # an item lets it run
    random_states: list[Any]
    blocker: Blocker | None = None
    has_ended: bool = False


class CooperativeScheduler:
    """Runs one rank until it has to wait, and then the next that can go on."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators  # Each rank has its own state of these, Python's and NumPy's.
        self._ranks: list[_RankThread] = []
        self._paused: SimpleQueue[None] = SimpleQueue()  # an item from each turn that ends
        self._running: _RankThread | None = None
        self._error: BaseException | None = None

    def run(self, bodies: Sequence[Callable[[], None]]) -> None:
        """Runs a body per rank, and raises the first failure once every thread has ended.

        An interrupt while it waits for that abandons them, since one may never end.
        """
        states = self._states()
        for number, body in enumerate(bodies):
            thread = threading.Thread(
                target=self._thread_main, args=(number, body), name=f"rank {number}", daemon=True
            )
            self._ranks.append(_RankThread(thread, SimpleQueue(), states))
        try:
            while self._error is None and not all(rank.has_ended for rank in self._ranks):
                self._run_each_once()
            if self._error is not None:
                raise self._error
        except BaseException as error:  # that, a deadlock, or an interrupt
            self._error = error
            self._unwind()
            raise
        else:
            self._unwind()
        finally:
            self._restore(states)

    def wait(self, number: int, blocker: Blocker) -> None:
        """Lets the other ranks run until `blocker` is done."""
        if self._error is not None or not blocker.is_done():
            self.pause(number, blocker)

    def pause(self, number: int, blocker: Blocker | None) -> None:
        """Ends the rank's turn. It gets another once `blocker`, if there is one, is done."""
        rank = self._ranks[number]
        if self._error is None:
            rank.blocker = blocker
            rank.random_states = self._states()
            with ExitStack() as stack:
                for context in around_simulated_waits:
                    stack.enter_context(context())
                self._paused.put(None)
                rank.wake_up.get()
        if self._error is not None:
            raise _Cancelled

    def fail(self, message: str) -> NoReturn:
        """Ends the simulation from within a rank, whose script cannot prevent that."""
        self._error = self._error or CommunicatorError(message)
        raise _Cancelled

    def _run_each_once(self) -> None:
        is_stuck = True
        for rank in self._ranks:
            can_go = not rank.has_ended and (rank.blocker is None or rank.blocker.is_done())
            if can_go and self._error is None:
                self._resume(rank)
                is_stuck = False
        if is_stuck:
            raise CommunicatorError(self._deadlock())

    def _resume(self, rank: _RankThread) -> None:
        self._restore(rank.random_states)
        self._running = rank
        if rank.thread.ident is None:
            rank.thread.start()
        rank.wake_up.put(None)
        self._paused.get()
        self._running = None

    def _thread_main(self, number: int, body: Callable[[], None]) -> None:
        self._ranks[number].wake_up.get()
        try:
            if self._error is None:
                body()
        except BaseException as error:
            if self._error is None:
                self._error = error
                where = f"Raised on rank {number} of {len(self._ranks)} simulated ranks."
                with suppress(Exception):  # an immutable error takes no note
                    error.add_note(where)
        finally:
            self._ranks[number].has_ended = True
            self._paused.put(None)

    def _unwind(self) -> None:
        """Wakes and joins every thread. An interrupt may have cut a switch between two anywhere."""
        for rank in sorted(self._ranks, key=lambda rank: rank is not self._running):
            rank.wake_up.put(None)
            if rank.thread.is_alive():
                rank.thread.join()

    def _states(self) -> list[Any]:
        own = (generator.get_state() for generator in self._generators)
        return [random.getstate(), np.random.get_state(legacy=False), *own]

    def _restore(self, states: Sequence[Any]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for generator, state in zip(self._generators, states[2:]):
            generator.set_state(state)

    def _deadlock(self) -> str:
        states: dict[str, list[int]] = {}
        for number, rank in enumerate(self._ranks):
            state = "returned" if rank.has_ended else f"waiting in {rank.blocker}"
            states.setdefault(state, []).append(number)
        lines = (f"  {name_ranks(numbers)}: {state}" for state, numbers in states.items())
        return "\n".join(["The simulated ranks are deadlocked.", *lines])
