"""The transport between ranks that are processes: NCCL between GPUs, and Gloo between CPUs.

It takes a joined `Job`, starts the watchdog, makes `TorchGroup`s on request, and shuts all of them
down in order when the process exits.
"""

from __future__ import annotations

import gc
import os
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distfuse.ir.errors import DistfuseError
from distfuse.runtime.comm import ipc_arena
from distfuse.runtime.comm.arena import Arena, Refusal
from distfuse.runtime.comm.bootstrap.job import Job
from distfuse.runtime.comm.default_group import (
    destroy_default_group,
    ensure_default_group,
    making_groups,
)
from distfuse.runtime.comm.fingerprint import BARRIER, Fingerprint
from distfuse.runtime.comm.groups import Group, GroupRanks
from distfuse.runtime.comm.torch_group import TorchGroup
from distfuse.runtime.comm.transport import Transport
from distfuse.runtime.comm.watchdog.watchdog import Watchdog

_CLOSING_SECONDS = 10.0


class ProcessTransport(Transport):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.watchdog = Watchdog(job, lambda: self.call_depth > 0) if job.size > 1 else None
        self._pid, self._everyone = os.getpid(), tuple(range(job.size))
        self._groups: dict[tuple[str, GroupRanks], TorchGroup] = {}

    def barrier(self) -> None:
        if self.job.device.type == "cuda":
            torch.cuda.synchronize(self.job.device)
        self.check_desync(self._everyone, BARRIER, is_new=True)

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        if self.watchdog is not None and len(ranks) > 1:
            self.watchdog.desync.check_desync(ranks, call, is_new)

    def log_error(self, ranks: GroupRanks, error: Fingerprint, has_started: bool) -> None:
        assert self.watchdog is not None
        self.watchdog.desync.log_error(ranks, error, has_started)

    def ensure_default_group(self) -> None:
        ensure_default_group(self.job)

    def torch_mesh(
        self, device_type: str, grid: torch.Tensor, names: tuple[str, ...] | None
    ) -> DeviceMesh:
        with making_groups(self.job):
            return DeviceMesh(device_type, grid, mesh_dim_names=names)

    def connect(self, group_ranks: GroupRanks, device: torch.device) -> Group:
        assert self.watchdog is not None
        group = TorchGroup(group_ranks, self.job, device, self.watchdog)
        self._groups[device.type, group_ranks] = group
        return group

    def open_arena(
        self, group: Group, device: torch.device, half_bytes: int, *, needs_nvlink: bool
    ) -> Arena | Refusal:
        assert isinstance(group, TorchGroup)
        if device.type != "cuda":
            return Refusal.NOT_SIMULATED
        return ipc_arena.open_arena(group, self.job.device, half_bytes, needs_nvlink=needs_nvlink)

    def fail(self, problem: str) -> NoReturn:
        assert self.watchdog is not None
        self.watchdog.fail(problem)

    def close(self) -> None:
        """Leaves the job, once the other ranks have finished too. In a fork it does nothing."""
        if os.getpid() != self._pid:
            return
        if self.watchdog is None:
            self._close_groups()
            return
        try:
            self.deferred.run_all()
        except DistfuseError as error:  # An exit handler's error would not change the status.
            self.fail(str(error))
        if any(group.arena for group in self._groups.values()):
            torch.cuda.synchronize(self.job.device)  # A rank that has left must owe no signal.
        self.watchdog.wait_for_all_ranks()
        # A CUDA graph that is not PyTorch's cannot be reset, and would keep NCCL from closing.
        self.watchdog.run_with_timeout(self._close_groups, _CLOSING_SECONDS)
        self.watchdog.stop()

    def _close_groups(self) -> None:
        if self.job.device.type == "cuda" and (self.watchdog or dist.is_initialized()):
            # NCCL waits for ever to close a connection that a CUDA graph still holds.
            torch.cuda.synchronize(self.job.device)
            for graph in gc.get_objects():
                if issubclass(type(graph), torch.cuda.CUDAGraph):
                    graph.reset()
        destroy_default_group()
        for key in sorted(self._groups):  # closing waits for the other members, so order matters
            self._groups.pop(key).close()
