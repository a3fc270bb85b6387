"""Joining a job: this rank's number, its GPU, and the store through which ranks meet."""

from __future__ import annotations

import atexit
import math
import os
import socket
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.launcher import abort_on_uncaught_error, mpi_world

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True, slots=True)
class Job:
    """A job, as one of its ranks sees it."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    store: c10d.Store | None  # served by rank 0; a process on its own has none

    @property
    def on_one_host(self) -> bool:
        return self.local_size == self.size


@dataclass(frozen=True, slots=True)
class GpuAssignment:
    indices: tuple[int, ...]  # per rank, into the GPUs that it sees
    shared: bool  # whether any GPU serves several ranks


def timeout() -> timedelta:
    """How long a rank waits for the others: DISTFUSE_TIMEOUT seconds."""
    text = os.environ.get("DISTFUSE_TIMEOUT")
    if not text:
        return TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e9:
        raise CommunicatorError(
            f"DISTFUSE_TIMEOUT is {text!r}, but must be a number of seconds above 0, at most 1e9."
        )
    return timedelta(seconds=seconds)


def join_job() -> Job:
    """Meet the other ranks, which must all call this, and make this rank's GPU current."""
    world = mpi_world()
    if world is None:
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
        return Job(rank=0, size=1, local_rank=0, local_size=1, device=device, store=None)

    abort_on_uncaught_error(world)
    local_rank, local_size = _place_on_host(world)
    on_one_host = local_size == world.size
    device = _claim_device(world, on_one_host)
    store = _open_store(world, on_one_host)
    return Job(world.rank, world.size, local_rank, local_size, device, store)


def ensure_default_group(job: Job) -> None:
    """Give `torch.distributed` a default process group of the job's ranks, unless it has one.

    Every rank must call this.
    """
    if dist.is_initialized():
        return
    if job.on_one_host:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = c10d.HashStore() if job.store is None else job.store
    # A group that the user has destroyed leaves its addresses behind, so each has its own keys.
    generation = store.add(f"distfuse/default/made-by/{job.rank}", 1)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if job.device.type == "cuda" else "gloo",
        store=c10d.PrefixStore(f"distfuse/default/{generation}", store),
        rank=job.rank,
        world_size=job.size,
        timeout=timeout(),
    )
    atexit.register(_destroy_default_group, weakref.ref(dist.group.WORLD))


def _destroy_default_group(ours: weakref.ref[dist.ProcessGroup | None]) -> None:
    if dist.is_initialized() and dist.group.WORLD is ours():
        dist.destroy_process_group()


def assign_gpus(visible: Sequence[Sequence[str]], may_share: bool) -> GpuAssignment | None:
    """Spread the ranks over GPUs, given the UUIDs that each rank sees; None if there are none.

    Only UUIDs tell ranks that share GPU 0 from ranks that were each given their own as GPU 0.
    """
    without_gpu = [rank for rank, gpus in enumerate(visible) if not gpus]
    if len(without_gpu) == len(visible):
        return None
    use_cpus = "set CUDA_VISIBLE_DEVICES= (empty) to run on CPUs"
    if without_gpu:
        raise CommunicatorError(
            f"Ranks {without_gpu} see no GPU, but the others do. Give each a GPU, or {use_cpus}."
        )

    load: Counter[str] = Counter()
    chosen: dict[int, str] = {}
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):
        chosen[rank] = min(visible[rank], key=lambda gpu: load[gpu])
        load[chosen[rank]] += 1

    [(busiest, users)] = load.most_common(1)
    if users > 1 and not may_share:
        sharers = sorted(rank for rank, gpu in chosen.items() if gpu == busiest)
        raise CommunicatorError(
            f"There are more ranks than GPUs: ranks {sharers} would share one, and NCCL needs a "
            "GPU per rank. Start fewer ranks on that host, set DISTFUSE_SHARE_GPU=1 to let them "
            f"take turns (correct, but slow), or {use_cpus}."
        )
    indices = tuple(gpus.index(chosen[rank]) for rank, gpus in enumerate(visible))
    return GpuAssignment(indices, shared=users > 1)


def nccl_settings(
    environ: Mapping[str, str], rank: int, on_one_host: bool, shared: bool
) -> dict[str, str]:
    """The variables to add to `environ` before NCCL starts."""
    settings = {}
    if on_one_host and (shared or "NCCL_SOCKET_IFNAME" not in environ):
        settings["NCCL_SOCKET_IFNAME"] = "lo"
    if shared:
        # NCCL refuses two ranks on a GPU of one host, so each poses as a host, linked by sockets.
        settings |= {"NCCL_HOSTID": f"distfuse-rank-{rank}", "NCCL_IB_DISABLE": "1"}
    return settings


def _place_on_host(world: Intracomm) -> tuple[int, int]:
    from mpi4py import MPI

    host = world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank)
    place = host.rank, host.size
    host.Free()
    return place


def _claim_device(world: Intracomm, on_one_host: bool) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    # Every rank decides for the whole job from the same facts, so all succeed or all raise.
    may_share = any(world.allgather(os.environ.get("DISTFUSE_SHARE_GPU") == "1"))
    assignment = assign_gpus(world.allgather(gpus), may_share)
    if assignment is None:
        return torch.device("cpu")
    os.environ.update(nccl_settings(os.environ, world.rank, on_one_host, assignment.shared))
    device = torch.device("cuda", assignment.indices[world.rank])
    torch.cuda.set_device(device)
    return device


def _open_store(world: Intracomm, on_one_host: bool) -> c10d.Store:
    if world.rank != 0:
        host, port = world.bcast(None)
        return c10d.TCPStore(host, port, timeout=timeout())

    # Left to itself, TCPStore would listen on every interface.
    listener = socket.create_server((LOOPBACK if on_one_host else "", 0))
    host = LOOPBACK if on_one_host else socket.gethostname()
    port = listener.getsockname()[1]
    store = c10d.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout(),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    world.bcast((host, port))
    return store
