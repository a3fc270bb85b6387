"""`simulate` takes a script, runs it on a thread for each rank, and returns the ranks' results.

Each thread gets a `Communicator` on a `SimulatedTransport`, and uses the runtime as a rank does.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from distfuse import _torch
from distfuse.ir.errors import ArgumentError
from distfuse.runtime.comm.arena import Arena, Refusal
from distfuse.runtime.comm.bootstrap.job import Job
from distfuse.runtime.comm.communicator import Communicator, simulated_rank
from distfuse.runtime.comm.fingerprint import BARRIER, Fingerprint, name_ranks
from distfuse.runtime.comm.groups import Group, GroupRanks
from distfuse.runtime.comm.simulation import process_groups
from distfuse.runtime.comm.simulation.arena import SimulatedArenas
from distfuse.runtime.comm.simulation.group import SimulatedGroup
from distfuse.runtime.comm.simulation.matching import CollectiveMatcher, GroupLaunch
from distfuse.runtime.comm.simulation.scheduler import CooperativeScheduler
from distfuse.runtime.comm.transport import Transport

T = TypeVar("T")
_Arenas = dict[tuple[str, GroupRanks], SimulatedArenas]  # by the kind of device, and the group
_NUMBERS = itertools.count(1)  # of all ranks that this process has simulated


def simulate(script: Callable[[], T], ranks: int, device: torch.device | str = "cpu") -> list[T]:
    """Calls `script()` once per rank, all in this process, and returns what each returned.

    Every rank has `device` as its own, and starts from the caller's state of the global random
    generators. An error on a rank is raised here, as is a deadlock or a mismatch between ranks.
    """
    if type(ranks) is not int or ranks < 1:
        raise ArgumentError(f"simulate: ranks must be a positive integer, not {ranks!r}.")
    shared = _usable(torch.device(device))
    generators = [torch.default_generator]
    if shared.type == "cuda":
        generators.append(torch.cuda.default_generators[shared.index])
    elif not torch.cuda.is_available():
        # With no GPU, a CUDA build of PyTorch 2.11 gives the first thread that traces a fake device
        # guard, which all threads use and which dies with that one. A rank's must not be the first.
        _torch.ensure_cuda_device_guard()
    scheduler = CooperativeScheduler(generators)
    matcher = CollectiveMatcher(scheduler)
    arenas: _Arenas = {}
    results: dict[int, T] = {}

    def run(rank: int) -> None:
        transport = SimulatedTransport(
            Job(rank, ranks, rank, ranks, shared, None), scheduler, matcher, arenas
        )
        simulated_rank.set(Communicator(transport))
        if shared.type == "cuda":
            torch.cuda.set_device(shared)
        # Autograd's own thread for a GPU would belong to no rank.
        with torch.autograd.set_multithreading_enabled(False):
            try:
                results[rank] = script()
            finally:
                _torch.forget_process_groups(transport.process_groups)
        transport.check_caught_errors()
        transport.deferred.run_all()

    undo = _torch.take_process_groups_from(_own_process_groups)
    try:
        scheduler.run([functools.partial(run, rank) for rank in range(ranks)])
    finally:
        undo()
    matcher.check_none_open()
    return [results.pop(rank) for rank in range(ranks)]


def _own_process_groups() -> Any:
    return getattr(getattr(simulated_rank.get(), "transport", None), "process_groups", None)


def _usable(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(f"simulate: {device} is neither the CPU nor a GPU of this machine.")
    return torch.empty(0, device=device).device  # which starts CUDA, and has an index


class SimulatedTransport(Transport):
    def __init__(
        self, job: Job, scheduler: CooperativeScheduler, matcher: CollectiveMatcher, arenas: _Arenas
    ) -> None:
        super().__init__(job)
        self._arenas = arenas
        self._rank, self._scheduler, self._matcher = job.rank, scheduler, matcher
        self._errors: deque[tuple[GroupRanks, Fingerprint]] = deque()
        self.process_groups, self._number = process_groups.new_table(), next(_NUMBERS)

    def barrier(self) -> None:
        self.check_caught_errors()
        everyone = tuple(range(self.job.size))
        collective = self._matcher.join(everyone, everyone, self._rank, BARRIER, "a barrier")
        launch = GroupLaunch(self._rank, deque(), [collective])
        launch.enqueue()
        self._scheduler.wait(self._rank, launch)

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        """Compares every call, as the later ranks reach it, so that no rank has to wait."""
        self.check_caught_errors()
        self._matcher.join(ranks, ranks, self._rank, call, f"a call on {name_ranks(ranks)}")

    def log_error(self, ranks: GroupRanks, error: Fingerprint, has_started: bool) -> None:
        """Queues an error, to be compared if the script catches it. `simulate` raises any other."""
        self._errors.append((ranks, error))

    def check_caught_errors(self) -> None:
        while self._errors:
            ranks, call = self._errors.popleft()
            self._matcher.join(ranks, ranks, self._rank, call, f"to go on after {call.error}")

    def fail(self, problem: str) -> NoReturn:
        self._scheduler.fail(problem)

    def ensure_default_group(self) -> None:
        process_groups.ensure_default_group(self.job)

    def torch_mesh(
        self, device_type: str, grid: torch.Tensor, names: tuple[str, ...] | None
    ) -> DeviceMesh:
        mesh = DeviceMesh(device_type, grid, mesh_dim_names=names)
        _torch.set_apart(mesh, self._number)
        return mesh

    def connect(self, group_ranks: GroupRanks, device: torch.device) -> Group:
        return SimulatedGroup(group_ranks, self._rank, self._scheduler, self._matcher, device.type)

    def open_arena(
        self, group: Group, device: torch.device, half_bytes: int, *, needs_nvlink: bool
    ) -> Arena | Refusal:
        if (key := (device.type, group.group_ranks)) not in self._arenas:
            shared = device, half_bytes, self._scheduler, self._matcher
            self._arenas[key] = SimulatedArenas(group.group_ranks, *shared)
        return self._arenas[key].open(self._rank)
