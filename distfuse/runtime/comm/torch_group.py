"""A `Group` that runs its collectives on NCCL between GPUs, or on Gloo between CPUs.

It drives `torch.distributed`'s backends directly. Every launch is entered in the watchdog's
in-flight log, so that a hang can be traced to the ranks that are missing from it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfuse import _torch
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
    Transfers,
    Work,
    WorkList,
    as_bytes,
    check_reduction,
    combine,
    flat,
)
from distfuse.runtime.comm.watchdog.in_flight import InFlightOp, OpCounter
from distfuse.runtime.comm.watchdog.watchdog import Watchdog

_NEVER_FIRST = timedelta(days=1)  # added to the backends' time-outs, since ours says more
_UNORDERED = contextlib.nullcontext()


class TorchGroup(Group):
    """Ranks connected by NCCL or Gloo. Every member must construct it, and waits for the rest.

    It drives the backend directly: `dist.new_group` would involve every rank, sort the ranks and
    claim the default process group, which is the user's.
    """

    def __init__(
        self, group_ranks: GroupRanks, job: Job, device: torch.device, watchdog: Watchdog
    ) -> None:
        super().__init__(group_ranks, job.rank)
        assert job.store is not None
        self.in_flight, self._is_nccl = watchdog.in_flight, device.type == "cuda"
        self._errors, self._device = watchdog.errors, device
        self._needs_ordering = self._is_nccl and not launch_order.is_implicit()
        self._lock = threading.RLock()  # or one thread's collective could join another's batch
        self._runs_ahead = self._is_nccl and not _nccl_blocks()
        self.collectives = self.in_flight.counter(device.type, group_ranks)
        self._links: dict[GroupRanks, OpCounter] = {}  # by source and target
        self._batch: list[InFlightOp] | None = None  # while NCCL is coalescing
        name, seq_num = f"distfuse/{self.collectives.name}", self.collectives.advance()
        what = f"connecting {name_ranks(group_ranks)}"
        allow_later_default_group()
        with InFlightOp(self.in_flight, what, [seq_num]):
            watchdog.desync.barrier(seq_num)  # the backends' own waiting cannot be interrupted
            connect = _connect_nccl if self._is_nccl else _connect_gloo
            self._backend = connect(dist.PrefixStore(name, job.store), name, group_ranks, job)
        self._private = _torch.CollectiveBackend(self._backend, device)
        # NCCL connects lazily. Force it now, while all ranks connect their groups in one order.
        token = torch.zeros(1, dtype=torch.int32, device=device)
        self.all_reduce(token, "sum", what).wait()
        token.item()

    def all_gather(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        view = flat if x.dtype in _NATIVE_DTYPES else as_bytes
        return self._collective(what, x, self._private.all_gather, view(out), view(x))

    def all_reduce(self, x: Tensor, combiner: str, what: str = "") -> Work:
        if (x.dtype, combiner) in _NATIVE_REDUCTIONS:
            options = _options(dist.AllreduceOptions, combiner)
            return self._collective(what, x, self._backend.allreduce, [flat(x)], options)
        check_reduction(x.dtype, combiner)
        parts = x.new_empty((len(self.group_ranks), *x.shape))
        return _CombineOnArrival(self.all_gather(parts, x, what), parts, combiner, x)

    def reduce_scatter(self, out: Tensor, x: Tensor, combiner: str, what: str = "") -> Work:
        if (x.dtype, combiner) in _NATIVE_REDUCTIONS:
            arguments = flat(out), flat(x), _options(dist.ReduceScatterOptions, combiner)
            return self._collective(what, x, self._private.reduce_scatter, *arguments)
        check_reduction(x.dtype, combiner)
        parts = x.new_empty((len(self.group_ranks), *out.shape))
        return _CombineOnArrival(self.all_to_all(parts, x, what), parts, combiner, out)

    def all_gather_coalesced(
        self, outs: Sequence[Tensor], xs: Sequence[Tensor], what: str = ""
    ) -> Work:
        first, *others = {x.dtype for x in xs}
        if others or first not in _NATIVE_DTYPES:  # Gloo takes one type.
            outs, xs = [*map(as_bytes, outs)], [*map(as_bytes, xs)]
        return self._coalesced(what, self._private.all_gather_coalesced, outs, xs)

    def reduce_scatter_coalesced(
        self, outs: Sequence[Tensor], xs: Sequence[Tensor], combiner: str, what: str = ""
    ) -> Work:
        if not all((x.dtype, combiner) in _NATIVE_REDUCTIONS for x in xs):
            return super().reduce_scatter_coalesced(outs, xs, combiner, what)
        launch = self._private.reduce_scatter_coalesced
        options = _options(dist.ReduceScatterOptions, combiner)
        return self._coalesced(what, launch, outs, xs, options)

    def all_to_all(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        arguments = as_bytes(out), as_bytes(x), (), (), _options(dist.AllToAllOptions)
        return self._collective(what, x, self._backend.alltoall_base, *arguments)

    def ragged_all_to_all(
        self, out: Tensor, x: Tensor, sent: Sequence[int], received: Sequence[int], what: str = ""
    ) -> Work:
        if not (width := math.prod(x.shape[1:]) * x.itemsize):
            return DONE
        tensors = as_bytes(out[: sum(received)]), as_bytes(x[: sum(sent)])
        splits = ([count * width for count in counts] for counts in (received, sent))
        arguments = *tensors, *splits, _options(dist.AllToAllOptions)
        return self._counted(what, self._backend.alltoall_base, *arguments)

    def broadcast(self, x: Tensor, root: int, what: str = "") -> Work:
        options = _options(dist.BroadcastOptions, root=self._position(root))
        return self._collective(what, x, self._backend.broadcast, [as_bytes(x)], options)

    def reduce(self, x: Tensor, root: int, combiner: str, what: str = "") -> Work:
        position = self._position(root)
        if (x.dtype, combiner) not in _NATIVE_REDUCTIONS:
            return self.all_reduce(x, combiner, what)
        options = _options(dist.ReduceOptions, combiner, position)
        return self._collective(what, x, self._backend.reduce, [flat(x)], options)

    def exchange(self, sends: Transfers, receives: Transfers, what: str = "") -> Work:
        ways = (self._backend.recv, receives, False), (self._backend.send, sends, True)
        starts = [
            functools.partial(self._transfer, what, move, x, peer, is_send)
            for move, transfers, is_send in ways
            for x, peer in self._nonempty(transfers)
        ]
        # Even a lone transfer is coalesced, or PyTorch would connect the pair a second time.
        return self.together(starts, what)

    def together(self, starts: Sequence[Callable[[], Work]], what: str = "") -> Work:
        with self._lock:
            if self._batch is not None or not self._is_nccl:
                return WorkList([start() for start in starts])
            return self._coalesce(starts, what)

    def _coalesce(self, starts: Sequence[Callable[[], Work]], what: str) -> Work:
        self._private.start_coalescing()
        self._batch = batch = list[InFlightOp]()
        try:
            parts = [start() for start in starts]
        finally:
            self._batch = None
            what = what or " and ".join(dict.fromkeys(op.what for op in batch))
            seq_nums = [seq_num for op in batch for seq_num in op.seq_nums]
            whole = self._launch(
                InFlightOp(self.in_flight, what, seq_nums), self._private.end_coalescing
            )
        return WorkList([whole, *parts])  # the parts have only their combining left to do

    def abandon(self, error: BaseException, peers: Iterable[int]) -> None:
        self._errors.report(self.collectives, peers, summary(error))

    def close(self) -> None:
        self._backend.shutdown()
        del self._backend, self._private  # Gloo closes its sockets only when it is destroyed

    def _collective(self, what: str, x: Tensor, launch: Any, *arguments: object) -> Work:
        return self._counted(what, launch, *arguments) if x.numel() else DONE

    def _counted(self, what: str, launch: Any, *arguments: object) -> Work:
        with self._lock:
            op = InFlightOp(self.in_flight, what or "a collective", [self.collectives.advance()])
            return self._launch(op, launch, *arguments)

    def _coalesced(
        self,
        what: str,
        launch: Any,
        outs: Sequence[Tensor],
        xs: Sequence[Tensor],
        *options: object,
    ) -> Work:
        """Makes one call of the backend, which takes the host less time than `together` does."""
        outs, xs = ([x for x in tensors if x.numel()] for tensors in (outs, xs))
        if not self._is_nccl:  # NCCL reads only addresses and lengths, but Gloo checks shapes.
            outs, xs = [*map(flat, outs)], [*map(flat, xs)]
        return self._collective(what, xs[0], launch, outs, xs, *options) if xs else DONE

    def _transfer(self, what: str, move: Any, x: Tensor, peer: int, is_send: bool) -> Work:
        ends = (self._rank, peer) if is_send else (peer, self._rank)
        if ends not in self._links:
            self._links[ends] = self.in_flight.counter(self.collectives.name, ends)
        op = InFlightOp(self.in_flight, what or "a transfer", [self._links[ends].advance()])
        return self._launch(op, move, [as_bytes(x)], self._positions[peer], 0)

    def _launch(self, op: InFlightOp, launch: Any, *arguments: object) -> Work:
        """Starts an operation on the backend, and keeps it in the in-flight log until it ends."""
        is_captured = self._is_nccl and _torch.is_stream_capturing()
        ordering: contextlib.AbstractContextManager[None] = _UNORDERED
        if self._needs_ordering and not is_captured:
            ordering = launch_order.after_all_queued_work(self._device)
        if self._batch is not None:
            with ordering:
                launch(*arguments)
            self._batch.append(op)
            return DONE
        with op, ordering:  # NCCL blocks here whenever it first needs a connection
            work = launch(*arguments)
        if work is None:  # an empty batch
            return DONE
        if is_captured:
            if self._needs_ordering:
                work.wait()  # in a graph, all later nodes wait for this one instead
            what = f"a CUDA graph that holds {op.what}"
            for counter, _ in op.seq_nums:
                self.in_flight.captured[counter] = InFlightOp(self.in_flight, what, [(counter, 0)])
        elif self._runs_ahead:
            op.follow(work.get_future_result())
        else:
            return _BlockingWork(work, op)
        pending: Work = work
        return pending


def _nccl_blocks() -> bool:
    """Whether blocking waits are on. PyTorch then has no watchdog to tell us that work is done."""
    values = (
        os.environ.get(name, "") for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    )
    return any(value.lower() in ("1", "y", "yes", "t", "true") for value in values)


def _connect_gloo(store: dist.Store, name: str, group_ranks: GroupRanks, job: Job) -> Any:
    gloo: Any = dist.ProcessGroupGloo  # its type stub lacks the constructor that takes options
    if not job.on_one_host:
        check_gloo_address()
        # This constructor obeys GLOO_SOCKET_IFNAME.
        return gloo(store, group_ranks.index(job.rank), len(group_ranks), timeout() + _NEVER_FIRST)
    options = _torch.gloo_options(timeout() + _NEVER_FIRST, LOOPBACK)
    options.global_ranks_in_group = list(group_ranks)
    options.group_name = name
    return gloo(store, group_ranks.index(job.rank), len(group_ranks), options)


def _connect_nccl(store: dist.Store, name: str, group_ranks: GroupRanks, job: Job) -> Any:
    if not dist.is_nccl_available():
        raise CommunicatorError("Collectives on GPUs need NCCL, which this PyTorch build lacks.")
    _claim_global_rank(job.rank, job.size)
    options = _torch.nccl_options(timeout() + _NEVER_FIRST)
    options.is_high_priority_stream = True  # or a collective queues behind a long kernel's blocks
    options.global_ranks_in_group = list(group_ranks)
    options.group_name = name
    return dist.ProcessGroupNCCL(store, group_ranks.index(job.rank), len(group_ranks), options)


@functools.cache
def _claim_global_rank(rank: int, size: int) -> None:
    """Makes an unused NCCL group, as PyTorch takes the rank in its first one for the global rank.

    Otherwise it would guess GPUs from a subgroup's rank, and name the wrong ranks in its logs.
    """
    dist.ProcessGroupNCCL(dist.HashStore(), rank, size, dist.ProcessGroupNCCL.Options()).shutdown()


@dataclass(slots=True)
class _BlockingWork:
    """Work that blocks the waiting thread. It waits once: Gloo would await a second transfer."""

    work: Work
    watched: InFlightOp

    def wait(self) -> None:
        with self.watched:
            self.work.wait()
        self.work = DONE


@dataclass(slots=True)
class _CombineOnArrival:
    """A reduction that the backends would get wrong: they only move the parts, and we combine."""

    transfer: Work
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
