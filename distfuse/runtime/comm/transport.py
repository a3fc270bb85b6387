"""What a `Communicator` needs from whatever connects the ranks.

There are two transports: `process_transport` for real processes, and `simulation` for ranks that
are threads of one process.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NoReturn

import torch
from torch import Tensor

from distfuse.runtime.comm.arena import Arena, Refusal
from distfuse.runtime.comm.bootstrap.job import Job
from distfuse.runtime.comm.deferred_checks import DeferredChecks
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.comm.groups import Group, GroupRanks


class Transport(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.call_depth = 0  # of the nested sharded calls that this rank is in
        self.deferred = DeferredChecks()

    @abstractmethod
    def barrier(self) -> None:
        """Waits until every rank has called this, and its GPU has finished its queued work."""

    @abstractmethod
    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        """See `Communicator.check_desync`."""

    @abstractmethod
    def log_error(self, ranks: GroupRanks, error: Fingerprint, has_started: bool) -> None:
        """Logs an error in a sharded call. If the call `has_started`, it is in the log already."""

    @abstractmethod
    def connect(self, group_ranks: GroupRanks, device: torch.device) -> Group:
        """Makes a group of several ranks. It waits for the other members to do the same."""

    @abstractmethod
    def open_arena(
        self, group: Group, device: torch.device, half_bytes: int, *, needs_nvlink: bool
    ) -> Arena | Refusal:
        """Sets up a group's peer memory. All members must call it, and fare alike."""

    @abstractmethod
    def torch_mesh(self, device_type: str, grid: Tensor, names: tuple[str, ...] | None) -> Any:
        """Makes PyTorch's `DeviceMesh`, after `ensure_default_group`. Every rank must call both."""

    @abstractmethod
    def ensure_default_group(self) -> None:
        """Gives `torch.distributed` a default group of the job's ranks, unless it has one."""

    @abstractmethod
    def fail(self, problem: str) -> NoReturn:
        """Ends the job on every rank."""
