"""The rendezvous: the ranks' first exchange of messages, through whatever their launcher provides.

`find_rendezvous` tries an existing process group's store, then a TCP store at MASTER_ADDR, then
MPI. Through it, each rank sends rank 0 one string and gets one back; `job` decides what they say.
To add a kind, subclass `Rendezvous`, detect it in `launcher_detection`, and return it from
`find_rendezvous`. `serve_store` starts the TCP stores, with enough open files for all ranks.
"""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import subprocess
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from distfuse import _torch
from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.launcher_detection import (
    LOOPBACK,
    TcpLaunch,
    detect_launch,
    end_job,
    mpi_world,
)

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

MakeReplies = Callable[[Sequence[str]], Sequence[str]]  # from all ranks' messages to their replies

_MAX_OPEN_FILES = 1 << 20  # Linux's default ceiling
_CONNECTIONS_PER_RANK = 4  # the job's, the watchdog's two, and one for each NCCL group
_OWN_FILES = 64

# Its input is a pipe that nobody writes to, so the wait also ends if the rank dies.
_KILL_AT_TIMEOUT = """
import os, select, signal, sys
_, pid, seconds, message = sys.argv
if not select.select([0], [], [], float(seconds))[0]:
    print(message, file=sys.stderr, flush=True)
    os.kill(int(pid), signal.SIGKILL)
"""


class Rendezvous(ABC):
    def __init__(self, rank: int, size: int, timeout: timedelta, host: str | None) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.host = host  # rank 0's, if the launcher or the user named it

    @abstractmethod
    def exchange(self, info: str, make_replies: MakeReplies) -> str:
        """Sends `info` to rank 0, and returns the reply. Only rank 0 calls `make_replies`."""

    @abstractmethod
    def close(self) -> None:
        """Releases the rendezvous's resources. Every rank must have its reply by now."""


def find_rendezvous(timeout: timedelta) -> Rendezvous | None:
    """The rendezvous that this process's launcher offers, or None if it is the whole job."""
    host = os.environ.get("MASTER_ADDR")
    if (store := _store_of_process_group()) is not None:
        host = host or _host_of(store)
        return StoreRendezvous(dist.get_rank(), dist.get_world_size(), timeout, host, store)
    launch = detect_launch(os.environ)
    if isinstance(launch, TcpLaunch):
        store = dist.PrefixStore(launch.name, _store_at(launch, timeout))
        return StoreRendezvous(launch.rank, launch.size, timeout, launch.host, store)
    world = _wait_for_all_ranks_to_join(timeout) if launch else None
    return None if world is None else MpiRendezvous(world, timeout, host)


def _wait_for_all_ranks_to_join(timeout: timedelta) -> Intracomm | None:
    """Initialises MPI, or ends this rank at the time-out.

    `MPI_Init` waits for every rank and holds the GIL, so the timer is another process.
    """
    message = f"distfuse: {_overdue('the other ranks', timeout)}"
    arguments = str(os.getpid()), str(timeout.total_seconds()), message
    command = sys.executable, "-I", "-S", "-c", _KILL_AT_TIMEOUT, *arguments
    with subprocess.Popen(command, stdin=subprocess.PIPE) as timer:
        try:
            return mpi_world()
        finally:
            timer.kill()


def _store_of_process_group() -> dist.Store | None:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if dist.get_backend() in ("fake", "mpi"):  # their stores reach no other process
        return None
    store: dist.Store = _torch.default_store()
    return store


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


class MpiRendezvous(Rendezvous):
    def __init__(self, world: Intracomm, timeout: timedelta, host: str | None) -> None:
        super().__init__(world.rank, world.size, timeout, host)
        self._world = world

    def exchange(self, info: str, make_replies: MakeReplies) -> str:
        message = f"distfuse: {_overdue('the other ranks', self.timeout)}"
        alarm = threading.Timer(self.timeout.total_seconds(), end_job, [message])
        alarm.start()  # nothing can interrupt an MPI collective
        try:
            infos = self._world.gather(info)
            return str(self._world.scatter(None if infos is None else make_replies(infos)))
        finally:
            alarm.cancel()

    def close(self) -> None:
        """MPI stays initialised, for the program's own use."""


class StoreRendezvous(Rendezvous):
    def __init__(
        self, rank: int, size: int, timeout: timedelta, host: str | None, store: dist.Store
    ) -> None:
        super().__init__(rank, size, timeout, host)
        self._store = dist.PrefixStore("distfuse/rendezvous", store)

    def exchange(self, info: str, make_replies: MakeReplies) -> str:
        try:
            return (
                self._exchange_as_root(info, make_replies)
                if self.rank == 0
                else self._exchange_as_peer(info)
            )
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise CommunicatorError(
                f"Rank {self.rank} lost its connection while the job's ranks were joining, so "
                f"rank 0 or the launcher has ended, or belongs to another job: {error}"
            ) from None

    def close(self) -> None:
        del self._store

    # torchrun's store outlives a restart, with the keys of earlier attempts, and its hosts do not
    # agree on how many those were. So rank 0 picks a fresh key prefix, and tells each rank.

    def _exchange_as_root(self, info: str, make_replies: MakeReplies) -> str:
        name = f"{uuid.uuid4().hex}/{self.size}"
        round_store = dist.PrefixStore(name, self._store)
        round_store.set("info/0", info)
        infos = [f"info/{rank}" for rank in range(self.size)]
        answered = 0

        def admit() -> bool:
            nonlocal answered
            for _ in range(answered, self._store.add("arrivals", 0)):
                answered += 1
                self._store.set(f"prefix/{answered}", name)
            return round_store.check(infos)

        wait_for(admit, lambda: self._absent(round_store), self.timeout)
        replies = make_replies([info.decode() for info in round_store.multi_get(infos)])
        for rank, reply in enumerate(replies):
            round_store.set(f"reply/{rank}", reply)
        return replies[0]

    def _exchange_as_peer(self, info: str) -> str:
        prefix_key = f"prefix/{self._store.add('arrivals', 1)}"
        name = self._await(self._store, prefix_key, lambda: [0])
        round_store = dist.PrefixStore(name, self._store)
        if (size := int(name.partition("/")[2])) != self.size:
            raise CommunicatorError(
                f"Rank {self.rank} of {self.size} reached the rank 0 of a job of size {size}. "
                "Give all ranks of a job the same WORLD_SIZE, and each job its own MASTER_PORT."
            )
        if round_store.add(f"claims/{self.rank}", 1) > 1:
            raise CommunicatorError(
                f"Another process has joined this job as rank {self.rank}. Give each process its "
                "own RANK, and each job its own MASTER_PORT."
            )
        round_store.set(f"info/{self.rank}", info)
        return self._await(
            round_store, f"reply/{self.rank}", lambda: self._absent(round_store) or [0]
        )

    def _await(self, store: dist.Store, key: str, absent: Callable[[], list[int]]) -> str:
        # A blocking wait would lock the program's other threads out of its process group's store.
        wait_for(lambda: store.check([key]), absent, self.timeout)
        return store.get(key).decode()

    def _absent(self, round_store: dist.Store) -> list[int]:
        return [rank for rank in range(self.size) if not round_store.check([f"info/{rank}"])]


def wait_for(ready: Callable[[], bool], absent: Callable[[], object], timeout: timedelta) -> None:
    """Ask `ready` ever less often. Once `timeout` is over, raise, naming the `absent` ranks."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise CommunicatorError(_overdue(f"ranks {absent()}", timeout))
        time.sleep(min(0.002 + waited / 20, 0.5))


def _overdue(absent: str, timeout: timedelta) -> str:
    return (
        f"Waited {timeout.total_seconds():g} s (DISTFUSE_TIMEOUT) for {absent} to join the job. "
        "Every rank must call Communicator.instance(), or use a mesh."
    )


def is_loopback(host: str) -> bool:
    """Judges by the name alone: a host's own name may resolve to loopback only on that host."""
    return host in ("localhost", "::1") or host.startswith("127.")


def serve_store(loopback: str | None, port: int, timeout: timedelta) -> dist.TCPStore:
    """A store on a `loopback` address, or else on every interface. Port 0 is any free one."""
    _raise_open_file_limit()
    descriptor = None
    if loopback is not None:
        family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
        listener = socket.create_server((loopback, port), family=family)
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        loopback or LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )


def _raise_open_file_limit() -> None:
    """Raises the soft limit, since the usual 1,024 lets a store serve only a few hundred ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # `check_open_file_limit` will tell
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def check_open_file_limit(ranks: int) -> None:
    """Raises if rank 0 cannot accept all ranks, the last of which would wait to connect."""
    _raise_open_file_limit()
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < (needed := _CONNECTIONS_PER_RANK * ranks + _OWN_FILES):
        raise CommunicatorError(
            f"Rank 0 needs at least {needed} open files to serve {ranks} ranks, but may have only "
            f"{limit}. Raise the hard limit on its host (ulimit -Hn)."
        )


def _store_at(launch: TcpLaunch, timeout: timedelta) -> dist.TCPStore:
    host, port = launch.host, launch.port
    if host == "localhost" and not launch.launcher_listens:
        host = LOOPBACK
    if launch.rank != 0 or launch.launcher_listens:
        # TCPStore would wait for its server too, but noisily, and for up to twice the time-out.
        wait_for(lambda: _listens(host, port), lambda: f"[0], at {host}:{port},", timeout)
        return dist.TCPStore(host, port, timeout=timeout)
    check_open_file_limit(launch.size)
    try:
        return serve_store(host if is_loopback(host) else None, port, timeout)
    except (OSError, dist.DistNetworkError) as error:
        raise CommunicatorError(
            f"Rank 0 cannot listen on port {port}, which another job may be using ({error}). "
            "Set MASTER_PORT to a free port, the same on every rank."
        ) from None


def _listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False
