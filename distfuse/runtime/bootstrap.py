"""Joining a job: this rank's number, its GPU, and the store through which ranks meet."""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import os
import socket
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.exits import end_job_on_failure
from distfuse.runtime.launcher import LOOPBACK as LOOPBACK
from distfuse.runtime.meeting import Meeting, find_meeting, is_loopback, serve_store, wait_for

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


class Card(NamedTuple):
    """What a rank tells rank 0 about itself."""

    host: str  # equal for ranks that reach each other over loopback
    gpus: Sequence[str]  # the UUIDs of those that it sees
    current_gpu: int
    may_share: bool


class Seat(NamedTuple):
    """A rank's place, as rank 0 decides it."""

    local_rank: int
    local_size: int
    gpu: int | None
    shared: bool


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
    meeting = find_meeting(timeout())
    if meeting is None:
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
        return Job(rank=0, size=1, local_rank=0, local_size=1, device=device, store=None)

    rank, size = meeting.rank, meeting.size
    seat, store = _meet(meeting)
    end_job_on_failure(rank, size, store)
    on_one_host = seat.local_size == size
    if not on_one_host and not os.environ.get("GLOO_SOCKET_IFNAME"):
        _check_host_name()
    device = torch.device("cpu")
    if seat.gpu is not None:
        os.environ.update(nccl_settings(os.environ, rank, on_one_host, seat.shared))
        device = torch.device("cuda", seat.gpu)
        torch.cuda.set_device(device)
    return Job(rank, size, seat.local_rank, seat.local_size, device, store)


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


def assign_seats(cards: Sequence[Card]) -> list[Seat]:
    local_sizes = Counter(card.host for card in cards)
    # If the program has given each rank a GPU of its own, its tensors and groups may be there.
    current = [card.gpus[card.current_gpu] for card in cards if card.gpus]
    gpus = (
        GpuAssignment(tuple(card.current_gpu for card in cards), shared=False)
        if len(set(current)) == len(cards)
        else assign_gpus([card.gpus for card in cards], any(card.may_share for card in cards))
    )
    seats = []
    seated: Counter[str] = Counter()
    for rank, card in enumerate(cards):
        gpu, shared = (None, False) if gpus is None else (gpus.indices[rank], gpus.shared)
        # Programs take the local rank for a GPU's number, and must still run when ranks share one.
        local_rank = gpu if shared and gpu is not None else seated[card.host]
        seats.append(Seat(local_rank, local_sizes[card.host], gpu, shared))
        seated[card.host] += 1
    return seats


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


def _meet(meeting: Meeting) -> tuple[Seat, c10d.Store]:
    """Move from the launcher's meeting place to a store of our own, on a free port of rank 0."""
    served: list[c10d.TCPStore] = []

    def answer(texts: Sequence[str]) -> list[str]:
        cards = [Card(*json.loads(text)) for text in texts]
        on_one_host = len({card.host for card in cards}) == 1
        served.append(serve_store(LOOPBACK if on_one_host else None, 0, meeting.timeout))
        named = meeting.host if meeting.host and not is_loopback(meeting.host) else None
        host = LOOPBACK if on_one_host else named or socket.gethostname()
        verdicts: Sequence[Seat | str]
        try:
            verdicts = assign_seats(cards)
        except CommunicatorError as error:  # which every rank shall raise
            verdicts = [str(error)] * len(cards)
        return [json.dumps([host, served[0].port, verdict]) for verdict in verdicts]

    host, port, verdict = json.loads(meeting.exchange(json.dumps(_own_card()), answer))
    rank, ranks = meeting.rank, range(meeting.size)
    store = served[0] if served else _reach_store(host, port, meeting.timeout)
    keys = [f"distfuse/arrived/{peer}" for peer in ranks]
    if rank == 0:
        wait_for(
            lambda: store.check(keys[1:]),
            lambda: [peer for peer in ranks[1:] if not store.check([keys[peer]])],
            meeting.timeout,
        )
    meeting.close()
    store.add(keys[rank], 1)
    if isinstance(verdict, str):
        raise CommunicatorError(verdict)
    store.wait([keys[0]])  # by when MASTER_PORT is free again, for the program's own use
    return Seat(*verdict), store


def _reach_store(host: str, port: int, patience: timedelta) -> c10d.TCPStore:
    try:  # it listens already, so trying again, as TCPStore would, cannot help
        socket.create_connection((host, port), min(patience.total_seconds(), 60)).close()
    except OSError as error:
        raise CommunicatorError(
            f"Cannot reach rank 0 at {host}:{port} ({error}). Set MASTER_ADDR to an address of "
            "its host, and let the job's hosts reach each other on every port."
        ) from None
    return c10d.TCPStore(host, port, timeout=patience)


def _own_card() -> Card:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Card(
        host=_host_identity(),
        gpus=[str(torch.cuda.get_device_properties(index).uuid) for index in range(count)],
        current_gpu=_current_gpu() if count else 0,
        may_share=os.environ.get("DISTFUSE_SHARE_GPU") == "1",
    )


def _current_gpu() -> int:
    group = dist.group.WORLD
    bound = None if group is None else group.bound_device_id
    return bound.index if bound and bound.type == "cuda" else torch.cuda.current_device()


def _host_identity() -> str:
    """Containers may share a name across machines, or a machine but not their loopback."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)


def _check_host_name() -> None:
    """Gloo gives peers the address of this host's name, unless it is told an interface."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        if not all(is_loopback(str(entry[4][0])) for entry in socket.getaddrinfo(name, None)):
            return
    raise CommunicatorError(
        f"The job spans several hosts, but this one's name, {name}, resolves to no address that "
        "the others can reach. Set GLOO_SOCKET_IFNAME to the interface that connects them."
    )
