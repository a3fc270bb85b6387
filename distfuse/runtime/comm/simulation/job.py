"""`simulate`, and the communicator that it gives each rank."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from distfuse.ir.errors import ArgumentError
from distfuse.runtime.comm.communicator import Communicator, simulated_rank
from distfuse.runtime.comm.fingerprint import BARRIER, Fingerprint, name_ranks
from distfuse.runtime.comm.groups import Group, GroupRanks
from distfuse.runtime.comm.simulation.group import SimulatedGroup
from distfuse.runtime.comm.simulation.matching import Launch, Meetings
from distfuse.runtime.comm.simulation.scheduler import Turns

T = TypeVar("T")


def simulate(script: Callable[[], T], ranks: int, device: torch.device | str = "cpu") -> list[T]:
    """Calls `script()` once per rank, all in this process, and returns what each returned.

    Every rank has `device` as its own, and starts from the caller's state of PyTorch's random
    numbers. An error on a rank is raised here, as is a deadlock or a mismatch between ranks.
    """
    if type(ranks) is not int or ranks < 1:
        raise ArgumentError(f"simulate: ranks must be a positive integer, not {ranks!r}.")
    shared = _usable(torch.device(device))
    generators = [torch.default_generator]
    if shared.type == "cuda":
        generators.append(torch.cuda.default_generators[shared.index])
    turns = Turns(generators)
    meetings = Meetings(turns)
    results: dict[int, T] = {}

    def run(rank: int) -> None:
        communicator = SimulatedCommunicator(rank, ranks, shared, turns, meetings)
        simulated_rank.set(communicator)
        if shared.type == "cuda":
            torch.cuda.set_device(shared)
        # Autograd's own thread for a GPU would be no rank's.
        with torch.autograd.set_multithreading_enabled(False):
            results[rank] = script()
        communicator.announce_caught_errors()

    turns.run([functools.partial(run, rank) for rank in range(ranks)])
    meetings.check_none_open()
    return [results.pop(rank) for rank in range(ranks)]


def _usable(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(f"simulate: {device} is neither the CPU nor a GPU of this machine.")
    return torch.empty(0, device=device).device  # which starts CUDA, and has an index


class SimulatedCommunicator(Communicator):
    def __init__(
        self, rank: int, size: int, device: torch.device, turns: Turns, meetings: Meetings
    ) -> None:
        super().__init__()
        self._rank, self._size, self._device = rank, size, device
        self._turns, self._meetings = turns, meetings
        self._errors: deque[tuple[GroupRanks, Fingerprint]] = deque()

    def size(self) -> int:
        return self._size

    def rank(self) -> int:
        return self._rank

    def local_size(self) -> int:
        return self._size

    def local_rank(self) -> int:
        return self._rank

    @property
    def device(self) -> torch.device:
        return self._device

    def barrier(self) -> None:
        self.announce_caught_errors()
        everyone = tuple(range(self._size))
        meeting = self._meetings.join(everyone, everyone, self._rank, BARRIER, "a barrier")
        launch = Launch(self._rank, deque(), [meeting])
        launch.enqueue()
        self._turns.wait(self._rank, launch)

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        """Every call is checked here, and by whichever rank comes later, so none has to wait."""
        if call.error:  # only once the script has caught it, since `simulate` raises any other
            self._errors.append((ranks, call))
        else:
            self.announce_caught_errors()
            self._meetings.join(ranks, ranks, self._rank, call, f"a call on {name_ranks(ranks)}")

    def announce_caught_errors(self) -> None:
        while self._errors:
            ranks, call = self._errors.popleft()
            self._meetings.join(ranks, ranks, self._rank, call, f"to go on after {call.error}")

    def _fail(self, problem: str) -> NoReturn:
        self._turns.fail(problem)

    def _connect(self, group_ranks: GroupRanks, device: torch.device) -> Group:
        return SimulatedGroup(group_ranks, self._rank, self._turns, self._meetings, device.type)
