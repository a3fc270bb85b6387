"""A rank's view of its job, and the groups through which it reaches the other ranks."""

from __future__ import annotations

import atexit
import functools
import gc
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.bootstrap import Job, join_job
from distfuse.runtime.facts import BARRIER, Facts
from distfuse.runtime.groups import Group, Pending, SoloGroup, Team
from distfuse.runtime.torch_group import TorchGroup
from distfuse.runtime.watch.watchdog import Watchdog

__all__ = ["Communicator", "Facts", "Group", "Pending", "ProcessCommunicator", "Team"]

_CPU = torch.device("cpu")
_CLOSING_SECONDS = 10.0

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
        """This rank's number on its host; or its GPU's, if ranks share GPUs. Prefer `device`."""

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
        self._job, self._pid = job, os.getpid()
        self._everyone = tuple(range(job.size))
        self._watchdog = Watchdog(job) if job.size > 1 else None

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
        self.announce(self._everyone, BARRIER, is_new=True)

    def announce(self, ranks: Team, facts: Facts, is_new: bool) -> None:
        if is_new:
            self._check_team(ranks)
        if self._watchdog is not None and len(ranks) > 1:
            self._watchdog.agreement.announce(ranks, facts, is_new)

    def close(self) -> None:
        """Leave the job, once the other ranks have finished too."""
        if self._watchdog is None or os.getpid() != self._pid:
            return
        self._watchdog.linger()
        if self._watchdog.ledger.captured:
            # NCCL waits for ever to close a connection that a CUDA graph still holds.
            torch.cuda.synchronize(self.device)
            for graph in gc.get_objects():
                if issubclass(type(graph), torch.cuda.CUDAGraph):
                    graph.reset()
        self._watchdog.attempt(self._close_groups, _CLOSING_SECONDS)  # not all graphs are PyTorch's
        self._watchdog.stop()

    def _close_groups(self) -> None:
        for key in sorted(self._groups):
            if isinstance(group := self._groups.pop(key), TorchGroup):
                group.close()

    def _connect(self, team: Team, device: torch.device) -> Group:
        assert self._watchdog is not None
        return TorchGroup(team, self._job, device, self._watchdog)


@functools.cache
def _process_communicator() -> ProcessCommunicator:
    communicator = ProcessCommunicator(join_job())
    atexit.register(communicator.close)
    return communicator
