"""Gives each rank its place on its host and its GPU, from what the ranks say of themselves."""

from __future__ import annotations

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.gpu_driver import usable_gpus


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


def nccl_settings(rank: int, on_one_host: bool, shared: bool) -> dict[str, str]:
    """The variables to set before NCCL starts. They reach the program's own groups too."""
    if not shared:
        return {}
    # NCCL refuses two ranks on a GPU of one host, so each poses as a host, linked by sockets.
    settings = {"NCCL_HOSTID": f"distfuse-rank-{rank}", "NCCL_IB_DISABLE": "1"}
    return settings | ({"NCCL_SOCKET_IFNAME": "lo"} if on_one_host else {})


def own_card() -> Card:
    count = usable_gpus()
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
