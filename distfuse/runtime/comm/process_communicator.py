"""The communicator of a real rank, as opposed to a simulated one."""

from __future__ import annotations

import gc
import os
from typing import NoReturn

import torch
import torch.distributed as dist

from distfuse.runtime.comm.bootstrap.job import Job
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.default_group import destroy_default_group
from distfuse.runtime.comm.fingerprint import BARRIER, Fingerprint
from distfuse.runtime.comm.groups import Group, GroupRanks
from distfuse.runtime.comm.torch_group import TorchGroup
from distfuse.runtime.comm.watchdog.watchdog import Watchdog

_CLOSING_SECONDS = 10.0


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
        self.check_desync(self._everyone, BARRIER, is_new=True)

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        if is_new:
            self._check_team(ranks)
        if self._watchdog is not None and len(ranks) > 1:
            self._watchdog.agreement.check_desync(ranks, call, is_new)

    def close(self) -> None:
        """Leave the job, once the other ranks have finished too."""
        if os.getpid() != self._pid:
            return
        if self._watchdog is None:
            self._close_groups()
            return
        self._watchdog.linger()
        self._watchdog.attempt(self._close_groups, _CLOSING_SECONDS)  # not all graphs are PyTorch's
        self._watchdog.stop()

    def _close_groups(self) -> None:
        if self.device.type == "cuda" and (self._watchdog or dist.is_initialized()):
            # NCCL waits for ever to close a connection that a CUDA graph still holds.
            torch.cuda.synchronize(self.device)
            for graph in gc.get_objects():
                if issubclass(type(graph), torch.cuda.CUDAGraph):
                    graph.reset()
        destroy_default_group()
        for key in sorted(self._groups):
            if isinstance(group := self._groups.pop(key), TorchGroup):
                group.close()

    def _fail(self, problem: str) -> NoReturn:
        assert self._watchdog is not None
        self._watchdog.fail(problem)

    def _connect(self, group_ranks: GroupRanks, device: torch.device) -> Group:
        assert self._watchdog is not None
        return TorchGroup(group_ranks, self._job, device, self._watchdog)
