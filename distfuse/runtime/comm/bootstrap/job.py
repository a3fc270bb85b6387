"""Joining a job: the ranks meet, take their seats, and move to a store of their own."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.device_assignment import (
    Card,
    Seat,
    assign_seats,
    nccl_settings,
    own_card,
)
from distfuse.runtime.comm.bootstrap.exits import end_job_on_failure
from distfuse.runtime.comm.bootstrap.gpu_driver import usable_gpus
from distfuse.runtime.comm.bootstrap.launch_order import request_implicit_order
from distfuse.runtime.comm.bootstrap.launcher_detection import LOOPBACK
from distfuse.runtime.comm.bootstrap.rendezvous import (
    Meeting,
    check_open_file_limit,
    find_meeting,
    is_loopback,
    serve_store,
    wait_for,
)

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
        if usable_gpus():
            device = torch.device("cuda", torch.cuda.current_device())
        return Job(rank=0, size=1, local_rank=0, local_size=1, device=device, store=None)

    rank, size = meeting.rank, meeting.size
    seat, store = _meet(meeting)
    end_job_on_failure(rank, size, store)
    on_one_host = seat.local_size == size
    device = torch.device("cpu")
    if seat.gpu is None and not on_one_host:
        check_gloo_address()
    if seat.gpu is not None:
        request_implicit_order()
        os.environ.update(nccl_settings(rank, on_one_host, seat.shared))
        device = torch.device("cuda", seat.gpu)
        torch.cuda.set_device(device)
    return Job(rank, size, seat.local_rank, seat.local_size, device, store)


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
            check_open_file_limit(meeting.size)
            verdicts = assign_seats(cards)
        except CommunicatorError as error:  # which every rank shall raise
            verdicts = [str(error)] * len(cards)
        return [json.dumps([host, served[0].port, verdict]) for verdict in verdicts]

    host, port, verdict = json.loads(meeting.exchange(json.dumps(own_card()), answer))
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


def check_gloo_address() -> None:
    """Gloo gives other hosts the address of this host's name, unless it is told an interface."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        if not all(is_loopback(str(entry[4][0])) for entry in socket.getaddrinfo(name, None)):
            return
    raise CommunicatorError(
        f"The job sends CPU tensors between hosts, but this one's name, {name}, resolves to no "
        "address that the others can reach. Set GLOO_SOCKET_IFNAME to the interface that connects "
        "them."
    )
