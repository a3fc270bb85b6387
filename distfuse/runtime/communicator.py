"""A rank's view of its job, and the groups through which it reaches the other ranks."""

from __future__ import annotations

import atexit
import functools
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.bootstrap import Job, join_job
from distfuse.runtime.facts import Facts, difference
from distfuse.runtime.groups import Group, Pending, SoloGroup, Team
from distfuse.runtime.torch_group import TorchGroup

__all__ = ["Communicator", "Facts", "Group", "Pending", "ProcessCommunicator", "Team"]

_CPU = torch.device("cpu")
_EXIT_GRACE_SECONDS = 3.0

simulated_rank: ContextVar[Communicator | None] = ContextVar("simulated_rank", default=None)


class Communicator(ABC):
    """What one rank knows of its job."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, Team], Group] = {}

    @staticmethod
    def instance() -> Communicator:
        """This rank's communicator. The first call waits for every rank to make its own."""
        return simulated_rank.get() or _process_communicator()

    @abstractmethod
    def size(self) -> int:
        """The number of ranks in the job."""

    @abstractmethod
    def rank(self) -> int:
        """This rank's number in the job."""

    @abstractmethod
    def local_size(self) -> int:
        """The number of ranks on this host."""

    @abstractmethod
    def local_rank(self) -> int:
        """This rank's number on its host, which need not be its GPU's: see `device`."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU if it has none."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait until every rank has got here, and its GPU has finished its queued work."""

    @abstractmethod
    def announce(self, ranks: Team, facts: Facts, is_new: bool) -> None:
        """Declare this rank's next call, which all the sorted `ranks` must make with equal facts.

        A call that `is_new` to this rank waits until the others are known to agree, and ends the
        job if they do not. Any other call is only noted, for a rank to which it is new.
        """

    def groups(self, teams: Sequence[Team], device: torch.device) -> list[Group]:
        """A group per team, for tensors on `device`. Every team must include this rank.

        The first request for a team waits for its other members, and for no other rank.
        """
        kind = device.type
        # Connecting blocks, so overlapping teams must connect in an order that all ranks share.
        missing = sorted({team for team in teams if (kind, team) not in self._groups})
        for team in missing:
            self._check_team(team)
        if any(len(team) > 1 for team in teams):
            self._check_device(device)
        for team in missing:
            self._groups[kind, team] = (
                SoloGroup(team, self.rank())
                if len(team) == 1
                else self._connect(team, _CPU if kind == "cpu" else self.device)
            )
        return [self._groups[kind, team] for team in teams]

    @abstractmethod
    def _connect(self, team: Team, device: torch.device) -> Group:
        """A new group of several ranks."""

    def _check_team(self, team: Team) -> None:
        if outside := [rank for rank in team if not 0 <= rank < self.size()]:
            raise CommunicatorError(
                f"The team {list(team)} names ranks {outside}, which a job of size {self.size()} "
                "does not have. Use a smaller mesh, or start more ranks with mpirun -np."
            )
        if len(set(team)) != len(team):
            raise CommunicatorError(f"The team {list(team)} names a rank twice.")
        if self.rank() not in team:
            raise CommunicatorError(f"Rank {self.rank()} is not in the team {list(team)}.")

    def _check_device(self, device: torch.device) -> None:
        is_ours = device.type == self.device.type and device.index in (None, self.device.index)
        if not is_ours and device.type != "cpu":
            raise CommunicatorError(
                f"Rank {self.rank()} cannot communicate tensors on {device}: its device is "
                f"{self.device}. Move them to Communicator.instance().device."
            )


class ProcessCommunicator(Communicator):
    """The communicator of a rank that is a process: NCCL between GPUs, Gloo between CPUs."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._calls: dict[Team, int] = {}

    def size(self) -> int:
        return self._job.size

    def rank(self) -> int:
        return self._job.rank

    def local_size(self) -> int:
        return self._job.local_size

    def local_rank(self) -> int:
        return self._job.local_rank

    @property
    def device(self) -> torch.device:
        return self._job.device

    def barrier(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        [everyone] = self.groups([tuple(range(self.size()))], _CPU)
        if isinstance(everyone, TorchGroup):
            everyone.synchronize(_CPU)

    def announce(self, ranks: Team, facts: Facts, is_new: bool) -> None:
        number = self._calls[ranks] = self._calls.get(ranks, 0) + 1
        if is_new and self._job.store is not None:
            key, ours = f"distfuse/call/{ranks}/{number}", json.dumps([self.rank(), facts])
            first, theirs = json.loads(self._job.store.compare_set(key, "", ours))
            if problem := difference(first, tuple(map(tuple, theirs)), self.rank(), facts):
                raise CommunicatorError(problem)

    def close(self) -> None:
        """Leave the job without cutting off the ranks that are still at work."""
        store = self._job.store
        if store is None:
            return
        # Peers get time to receive our last messages, but not for ever: one that waits in a
        # collective which we will never join learns of that only when we hang up.
        store.add("distfuse/finished", 1)
        self._await_all_ranks(store, "distfuse/finished", _EXIT_GRACE_SECONDS)
        for key in sorted(self._groups):
            if isinstance(group := self._groups.pop(key), TorchGroup):
                group.close()
        store.add("distfuse/closed", 1)
        if self.rank() == 0:  # it serves the store, through which other teams may yet connect
            self._await_all_ranks(store, "distfuse/closed", math.inf)

    def _connect(self, team: Team, device: torch.device) -> Group:
        return TorchGroup(team, self._job, device)

    def _await_all_ranks(self, store: c10d.Store, counter: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while store.add(counter, 0) < self.size() and time.monotonic() < deadline:
            time.sleep(0.01)


@functools.cache
def _process_communicator() -> ProcessCommunicator:
    communicator = ProcessCommunicator(join_job())
    atexit.register(communicator.close)
    return communicator
