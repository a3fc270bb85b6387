"""Groups that torch.distributed's backends carry: NCCL between GPUs, Gloo between CPUs."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap import launch_order
from distfuse.runtime.comm.bootstrap.job import Job, check_gloo_address, timeout
from distfuse.runtime.comm.bootstrap.launcher_detection import LOOPBACK
from distfuse.runtime.comm.default_group import allow_later_default_group
from distfuse.runtime.comm.fingerprint import name_ranks, summary
from distfuse.runtime.comm.groups import (
    DONE,
    Group,
    GroupRanks,
    InTurn,
    Pending,
    Transfers,
    as_bytes,
    check_reduction,
    combine,
    flat,
)
from distfuse.runtime.comm.watchdog.in_flight import Channel, Wait
from distfuse.runtime.comm.watchdog.watchdog import Watchdog

_NEVER_FIRST = timedelta(days=1)  # added to the backends' time-outs, since ours says more
_UNORDERED = contextlib.nullcontext()


class TorchGroup(Group):
    """A team connected by NCCL or Gloo. Every member must construct it, and waits for the rest.

    It drives the backend directly: `dist.new_group` would involve every rank, sort the team and
    claim the default process group, which is the user's.
    """

    def __init__(
        self, group_ranks: GroupRanks, job: Job, device: torch.device, watchdog: Watchdog
    ) -> None:
        super().__init__(group_ranks, job.rank)
        assert job.store is not None
        self._ledger, self._is_nccl = watchdog.ledger, device.type == "cuda"
        self._errors, self._device = watchdog.errors, device
        self._needs_ordering = self._is_nccl and not launch_order.is_implicit()
        self._lock = threading.RLock()  # or one thread's collective could join another's batch
        self._runs_ahead = self._is_nccl and not _nccl_blocks()
        self._collectives = self._ledger.channel(device.type, group_ranks)
        self._links: dict[GroupRanks, Channel] = {}  # by source and target
        self._batch: list[Wait] | None = None  # while NCCL is coalescing
        name, step = f"distfuse/{self._collectives.name}", self._collectives.step()
        what = f"connecting {name_ranks(group_ranks)}"
        allow_later_default_group()
        with Wait(self._ledger, what, [step]):
            watchdog.agreement.gather(step)  # the backends' own waiting cannot be interrupted
            connect = _connect_nccl if self._is_nccl else _connect_gloo
            self._backend = connect(c10d.PrefixStore(name, job.store), name, group_ranks, job)
        # NCCL connects during a group's first collective, which must not be left to a later order.
        token = torch.zeros(1, dtype=torch.int32, device=device)
        self.all_reduce(token, "sum", what).wait()
        token.item()

    def all_gather(self, out: Tensor, x: Tensor, what: str = "") -> Pending:
        view = flat if x.dtype in _NATIVE_DTYPES else as_bytes
        return self._collective(what, x, self._backend._allgather_base, view(out), view(x))

    def all_reduce(self, x: Tensor, combiner: str, what: str = "") -> Pending:
        if (x.dtype, combiner) in _NATIVE_REDUCTIONS:
            options = _options(c10d.AllreduceOptions, combiner)
            return self._collective(what, x, self._backend.allreduce, [flat(x)], options)
        check_reduction(x.dtype, combiner)
        parts = x.new_empty((len(self.group_ranks), *x.shape))
        return _CombineOnArrival(self.all_gather(parts, x, what), parts, combiner, x)

    def reduce_scatter(self, out: Tensor, x: Tensor, combiner: str, what: str = "") -> Pending:
        if (x.dtype, combiner) in _NATIVE_REDUCTIONS:
            arguments = flat(out), flat(x), _options(c10d.ReduceScatterOptions, combiner)
            return self._collective(what, x, self._backend._reduce_scatter_base, *arguments)
        check_reduction(x.dtype, combiner)
        parts = x.new_empty((len(self.group_ranks), *out.shape))
        return _CombineOnArrival(self.all_to_all(parts, x, what), parts, combiner, out)

    def all_to_all(self, out: Tensor, x: Tensor, what: str = "") -> Pending:
        arguments = as_bytes(out), as_bytes(x), (), (), _options(c10d.AllToAllOptions)
        return self._collective(what, x, self._backend.alltoall_base, *arguments)

    def broadcast(self, x: Tensor, root: int, what: str = "") -> Pending:
        options = _options(c10d.BroadcastOptions, root=self._position(root))
        return self._collective(what, x, self._backend.broadcast, [as_bytes(x)], options)

    def reduce(self, x: Tensor, root: int, combiner: str, what: str = "") -> Pending:
        position = self._position(root)
        if (x.dtype, combiner) not in _NATIVE_REDUCTIONS:
            return self.all_reduce(x, combiner, what)
        options = _options(c10d.ReduceOptions, combiner, position)
        return self._collective(what, x, self._backend.reduce, [flat(x)], options)

    def exchange(self, sends: Transfers, receives: Transfers, what: str = "") -> Pending:
        ways = (self._backend.recv, receives, False), (self._backend.send, sends, True)
        starts = [
            functools.partial(self._transfer, what, move, x, peer, is_send)
            for move, transfers, is_send in ways
            for x, peer in self._nonempty(transfers)
        ]
        # Even a lone transfer is coalesced, or PyTorch would connect the pair a second time.
        return self.together(starts, what)

    def together(self, starts: Sequence[Callable[[], Pending]], what: str = "") -> Pending:
        with self._lock:
            if self._batch is not None or not self._is_nccl:
                return InTurn([start() for start in starts])
            return self._coalesce(starts, what)

    def _coalesce(self, starts: Sequence[Callable[[], Pending]], what: str) -> Pending:
        self._backend._start_coalescing()
        self._batch = batch = list[Wait]()
        try:
            parts = [start() for start in starts]
        finally:
            self._batch = None
            what = what or " and ".join(dict.fromkeys(wait.what for wait in batch))
            steps = [step for wait in batch for step in wait.steps]
            whole = self._launch(Wait(self._ledger, what, steps), self._backend._end_coalescing)
        return InTurn([whole, *parts])  # the parts have only their combining left to do

    def abandon(self, error: BaseException, peers: Iterable[int]) -> None:
        self._errors.report(self._collectives, peers, summary(error))

    def close(self) -> None:
        self._backend.shutdown()
        del self._backend  # Gloo closes its sockets only when it is destroyed

    def _collective(self, what: str, x: Tensor, launch: Any, *arguments: object) -> Pending:
        if x.numel() == 0:
            return DONE
        with self._lock:
            wait = Wait(self._ledger, what or "a collective", [self._collectives.step()])
            return self._launch(wait, launch, *arguments)

    def _transfer(self, what: str, move: Any, x: Tensor, peer: int, is_send: bool) -> Pending:
        ends = (self._rank, peer) if is_send else (peer, self._rank)
        if ends not in self._links:
            self._links[ends] = self._ledger.channel(self._collectives.name, ends)
        wait = Wait(self._ledger, what or "a transfer", [self._links[ends].step()])
        return self._launch(wait, move, [as_bytes(x)], self._positions[peer], 0)

    def _launch(self, wait: Wait, launch: Any, *arguments: object) -> Pending:
        is_captured = self._is_nccl and torch._C._cuda_isCurrentStreamCapturing()
        ordering: contextlib.AbstractContextManager[None] = _UNORDERED
        if self._needs_ordering and not is_captured:
            ordering = launch_order.after_all_queued_work(self._device)
        if self._batch is not None:
            with ordering:
                launch(*arguments)
            self._batch.append(wait)
            return DONE
        with wait, ordering:  # NCCL blocks here whenever it first needs a connection
            work = launch(*arguments)
        if work is None:  # an empty batch
            return DONE
        if is_captured:
            if self._needs_ordering:
                work.wait()  # in a graph, all later nodes wait for this one instead
            what = f"a CUDA graph that holds {wait.what}"
            for channel, _ in wait.steps:
                self._ledger.captured[channel] = Wait(self._ledger, what, [(channel, 0)])
        elif self._runs_ahead:
            wait.follow(work.get_future_result())
        else:
            return _Blocking(work, wait)
        pending: Pending = work
        return pending


def _nccl_blocks() -> bool:
    """If so, PyTorch runs no watchdog that would tell us when a collective is over."""
    values = (
        os.environ.get(name, "") for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    )
    return any(value.lower() in ("1", "y", "yes", "t", "true") for value in values)


def _connect_gloo(store: c10d.Store, name: str, group_ranks: GroupRanks, job: Job) -> Any:
    gloo: Any = dist.ProcessGroupGloo  # its type stub lacks the constructor that takes options
    if not job.on_one_host:
        check_gloo_address()
        # This constructor obeys GLOO_SOCKET_IFNAME.
        return gloo(store, group_ranks.index(job.rank), len(group_ranks), timeout() + _NEVER_FIRST)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=LOOPBACK)]
    options._timeout = timeout() + _NEVER_FIRST
    options.global_ranks_in_group = list(group_ranks)
    options.group_name = name
    return gloo(store, group_ranks.index(job.rank), len(group_ranks), options)


def _connect_nccl(store: c10d.Store, name: str, group_ranks: GroupRanks, job: Job) -> Any:
    if not dist.is_nccl_available():
        raise CommunicatorError("Collectives on GPUs need NCCL, which this PyTorch build lacks.")
    _claim_global_rank(job.rank, job.size)
    options: Any = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True  # or a collective queues behind a long kernel's blocks
    options._timeout = timeout() + _NEVER_FIRST
    options.global_ranks_in_group = list(group_ranks)
    options.group_name = name
    return dist.ProcessGroupNCCL(store, group_ranks.index(job.rank), len(group_ranks), options)


@functools.cache
def _claim_global_rank(rank: int, size: int) -> None:
    """PyTorch takes a process's place in its first NCCL group for its global rank.

    It would guess GPUs from that, and name the wrong ranks in its logs. This group never connects.
    """
    dist.ProcessGroupNCCL(c10d.HashStore(), rank, size, dist.ProcessGroupNCCL.Options()).shutdown()


@dataclass(slots=True)
class _Blocking:
    """Work for which this thread waits; only once, or a Gloo transfer would wait for another."""

    work: Pending
    watched: Wait

    def wait(self) -> None:
        with self.watched:
            self.work.wait()
        self.work = DONE


@dataclass(slots=True)
class _CombineOnArrival:
    """A reduction that the backends would get wrong: they only move the parts, and we combine."""

    transfer: Pending
    parts: Tensor
    combiner: str
    out: Tensor
    combined: bool = False

    def wait(self) -> None:
        self.transfer.wait()
        if not self.combined:
            if self.parts.is_cuda:  # this stream need not be the one that allocated them
                self.parts.record_stream(torch.cuda.current_stream(self.parts.device))
            self.out.copy_(combine(self.parts, self.combiner))
            self.combined = True


@functools.cache
def _options(kind: type[Any], combiner: str | None = None, root: int | None = None) -> Any:
    options = kind()
    if combiner is not None:
        options.reduceOp = getattr(dist.ReduceOp, _REDUCE_OPS[combiner])
    if root is not None:
        options.rootRank = root
    return options


_REDUCE_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
_NATIVE_DTYPES = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.uint8, torch.int8, torch.int32, torch.int64}
)
# The backends' floating-point max and min lose NaNs.
_NATIVE_REDUCTIONS = frozenset(
    (dtype, combiner)
    for dtype in _NATIVE_DTYPES
    for combiner in (("sum", "prod") if dtype.is_floating_point else _REDUCE_OPS)
)
