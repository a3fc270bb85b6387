"""Collectives among a team of ranks, with one meaning on NCCL and on Gloo."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.bootstrap import LOOPBACK, TIMEOUT, Job

Team = tuple[int, ...]  # global ranks, in mesh order


class Pending(Protocol):
    """A collective in flight. Its tensors must be left alone until `wait`."""

    def wait(self) -> object:
        """Make the result visible: to this thread on a CPU, to the current stream on a GPU."""


class Group(ABC):
    """One member's handle on a team. All members start the same collectives in the same order.

    Tensors are contiguous. A combiner is "sum", "prod", "max" or "min" and means what it does in
    PyTorch: NaN survives "max" and "min", integers wrap, and a sum of bools is their "or".
    """

    def __init__(self, team: Team) -> None:
        self.team = team

    @abstractmethod
    def all_gather(self, out: torch.Tensor, x: torch.Tensor) -> Pending:
        """Set `out[i]` to the `x` of rank `team[i]`."""

    @abstractmethod
    def all_reduce(self, x: torch.Tensor, combiner: str) -> Pending:
        """Replace `x` by the combination of every member's `x`."""

    @abstractmethod
    def reduce_scatter(self, out: torch.Tensor, x: torch.Tensor, combiner: str) -> Pending:
        """Set the `out` of rank `team[i]` to the combination of every member's `x[i]`."""


class SoloGroup(Group):
    """A team of one, which needs no connection."""

    def all_gather(self, out: torch.Tensor, x: torch.Tensor) -> Pending:
        _as_bytes(out).copy_(_as_bytes(x))
        return _DONE

    def all_reduce(self, x: torch.Tensor, combiner: str) -> Pending:
        _check_reduction(x.dtype, combiner)
        return _DONE

    def reduce_scatter(self, out: torch.Tensor, x: torch.Tensor, combiner: str) -> Pending:
        _check_reduction(x.dtype, combiner)
        return self.all_gather(out, x)


class TorchGroup(Group):
    """A team connected by NCCL or Gloo. Every member must construct it, and waits for the rest.

    It drives the backend directly: `dist.new_group` would involve every rank, sort the team and
    claim the default process group, which is the user's.
    """

    def __init__(self, team: Team, job: Job, device: torch.device) -> None:
        super().__init__(team)
        assert job.store is not None
        name = f"distfuse/{device.type}/{','.join(map(str, team))}"
        connect = _connect_nccl if device.type == "cuda" else _connect_gloo
        self._backend = connect(c10d.PrefixStore(name, job.store), name, team, job)
        # NCCL connects during a group's first collective, which must not be left to a later order.
        self.synchronize(device)

    def all_gather(self, out: torch.Tensor, x: torch.Tensor) -> Pending:
        if x.numel() == 0:
            return _DONE
        view = _flat if x.dtype in _NATIVE_DTYPES else _as_bytes
        work: Pending = self._backend._allgather_base(view(out), view(x))
        return work

    def all_reduce(self, x: torch.Tensor, combiner: str) -> Pending:
        if x.numel() and (x.dtype, combiner) in _NATIVE_REDUCTIONS:
            work: Pending = self._backend.allreduce([_flat(x)], _ALL_REDUCE_OPTIONS[combiner])
            return work
        _check_reduction(x.dtype, combiner)
        if x.numel() == 0:
            return _DONE
        parts = x.new_empty((len(self.team), *x.shape))
        return _CombineOnArrival(self.all_gather(parts, x), parts, combiner, x)

    def reduce_scatter(self, out: torch.Tensor, x: torch.Tensor, combiner: str) -> Pending:
        if x.numel() and (x.dtype, combiner) in _NATIVE_REDUCTIONS:
            options = _REDUCE_SCATTER_OPTIONS[combiner]
            work: Pending = self._backend._reduce_scatter_base(_flat(out), _flat(x), options)
            return work
        _check_reduction(x.dtype, combiner)
        if x.numel() == 0:
            return _DONE
        parts = x.new_empty(x.shape)
        exchange = self._backend.alltoall_base(
            _as_bytes(parts), _as_bytes(x), [], [], c10d.AllToAllOptions()
        )
        return _CombineOnArrival(exchange, parts, combiner, out)

    def synchronize(self, device: torch.device) -> None:
        """Block this thread until every member has called this."""
        token = torch.zeros(1, dtype=torch.int32, device=device)
        self.all_reduce(token, "sum").wait()
        token.item()

    def close(self) -> None:
        self._backend.shutdown()
        del self._backend  # Gloo closes its sockets only when it is destroyed


def _connect_gloo(store: c10d.Store, name: str, team: Team, job: Job) -> Any:
    gloo: Any = dist.ProcessGroupGloo  # its type stub lacks the constructor that takes options
    if not job.on_one_host:
        return gloo(store, team.index(job.rank), len(team), TIMEOUT)  # obeys GLOO_SOCKET_IFNAME
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=LOOPBACK)]
    options._timeout = TIMEOUT
    options.global_ranks_in_group = list(team)
    options.group_name = name
    return gloo(store, team.index(job.rank), len(team), options)


def _connect_nccl(store: c10d.Store, name: str, team: Team, job: Job) -> Any:
    if not dist.is_nccl_available():
        raise CommunicatorError("Collectives on GPUs need NCCL, which this PyTorch build lacks.")
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    options.global_ranks_in_group = list(team)
    options.group_name = name
    return dist.ProcessGroupNCCL(store, team.index(job.rank), len(team), options)


class _Done:
    def wait(self) -> None:
        return None


@dataclass(slots=True)
class _CombineOnArrival:
    """A reduction that the backends would get wrong: they only move the parts, and we combine."""

    transfer: Pending
    parts: torch.Tensor
    combiner: str
    out: torch.Tensor
    combined: bool = False

    def wait(self) -> None:
        self.transfer.wait()
        if not self.combined:
            self.out.copy_(_COMBINE[self.combiner](self.parts.to(_accumulator(self.out.dtype)), 0))
            self.combined = True


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    """A dtype that PyTorch can reduce on any device, and that holds the values of `dtype`."""
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int64


def _check_reduction(dtype: torch.dtype, combiner: str) -> None:
    if combiner not in _COMBINE:
        raise CommunicatorError(f"Unknown combiner {combiner!r}: use one of {list(_COMBINE)}.")
    if combiner in ("max", "min") and (dtype.is_complex or dtype == torch.uint64):
        raise CommunicatorError(
            f"Cannot take the {combiner} of {dtype} across ranks, as PyTorch cannot order it. "
            "Cast it to a real or signed dtype first."
        )


def _flat(x: torch.Tensor) -> torch.Tensor:
    assert x.is_contiguous()
    return x.as_strided((x.numel(),), (1,))  # `view` would keep a lone element's odd stride


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return _flat(x).view(torch.uint8)


def _options_by_combiner(kind: type[Any]) -> dict[str, Any]:
    ops = dist.ReduceOp
    table = {}
    for combiner, op in {
        "sum": ops.SUM,
        "prod": ops.PRODUCT,
        "max": ops.MAX,
        "min": ops.MIN,
    }.items():
        table[combiner] = kind()
        table[combiner].reduceOp = op
    return table


_DONE = _Done()
_COMBINE: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}
_ALL_REDUCE_OPTIONS = _options_by_combiner(c10d.AllreduceOptions)
_REDUCE_SCATTER_OPTIONS = _options_by_combiner(c10d.ReduceScatterOptions)

_NATIVE_DTYPES = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.uint8, torch.int8, torch.int32, torch.int64}
)
# The backends' floating-point max and min lose NaNs.
_NATIVE_REDUCTIONS = frozenset(
    (dtype, combiner)
    for dtype in _NATIVE_DTYPES
    for combiner in (("sum", "prod") if dtype.is_floating_point else _COMBINE)
)
