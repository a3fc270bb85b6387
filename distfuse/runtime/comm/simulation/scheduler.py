"""Ranks as threads that take turns, so that a simulation repeats exactly and sees its deadlocks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NoReturn, Protocol

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.fingerprint import name_ranks


class Obstacle(Protocol):
    """What a rank can wait for. As text, it says what that is and who is missing."""

    def is_done(self) -> bool: ...


class _Cancelled(BaseException):
    """Unwinds a rank after a failure. A script's `except Exception` lets it through."""


@dataclass(slots=True)
class _Rank:
    thread: threading.Thread
    turn: SimpleQueue[None]  # an item lets it run
    random_states: list[torch.Tensor]
    obstacle: Obstacle | None = None
    has_ended: bool = False


class Turns:
    """Runs one rank until it has to wait, and then the next that can go on."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators  # of which each rank has its own state
        self._ranks: list[_Rank] = []
        self._paused: SimpleQueue[None] = SimpleQueue()  # an item from each turn that ends
        self._running: _Rank | None = None
        self._error: BaseException | None = None

    def run(self, bodies: Sequence[Callable[[], None]]) -> None:
        """Runs a body per rank, and raises the first failure once every thread has ended.

        An interrupt while it waits for that abandons them, since one may never end.
        """
        states = [generator.get_state() for generator in self._generators]
        for number, body in enumerate(bodies):
            thread = threading.Thread(
                target=self._live, args=(number, body), name=f"rank {number}", daemon=True
            )
            self._ranks.append(_Rank(thread, SimpleQueue(), states))
        try:
            while self._error is None and not all(rank.has_ended for rank in self._ranks):
                self._go_round()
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

    def wait(self, number: int, obstacle: Obstacle) -> None:
        """Lets the other ranks run until the obstacle is done."""
        rank = self._ranks[number]
        if self._error is None and not obstacle.is_done():
            rank.obstacle = obstacle
            rank.random_states = [generator.get_state() for generator in self._generators]
            self._paused.put(None)
            rank.turn.get()
        if self._error is not None:
            raise _Cancelled

    def fail(self, message: str) -> NoReturn:
        """Ends the simulation from within a rank, whose script cannot prevent that."""
        self._error = self._error or CommunicatorError(message)
        raise _Cancelled

    def _go_round(self) -> None:
        is_stuck = True
        for rank in self._ranks:
            can_go = not rank.has_ended and (rank.obstacle is None or rank.obstacle.is_done())
            if can_go and self._error is None:
                self._resume(rank)
                is_stuck = False
        if is_stuck:
            raise CommunicatorError(self._deadlock())

    def _resume(self, rank: _Rank) -> None:
        self._restore(rank.random_states)
        self._running = rank
        if rank.obstacle is None:
            rank.thread.start()
        rank.turn.put(None)
        self._paused.get()
        self._running = None

    def _live(self, number: int, body: Callable[[], None]) -> None:
        self._ranks[number].turn.get()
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
        """An interrupt may have cut a handover anywhere, so only the threads' ends are awaited."""
        for rank in sorted(self._ranks, key=lambda rank: rank is not self._running):
            rank.turn.put(None)
            if rank.thread.is_alive():
                rank.thread.join()

    def _restore(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)

    def _deadlock(self) -> str:
        states: dict[str, list[int]] = {}
        for number, rank in enumerate(self._ranks):
            state = "returned" if rank.has_ended else f"waiting in {rank.obstacle}"
            states.setdefault(state, []).append(number)
        lines = (f"  {name_ranks(numbers)}: {state}" for state, numbers in states.items())
        return "\n".join(["The simulated ranks are deadlocked.", *lines])
