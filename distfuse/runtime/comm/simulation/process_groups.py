"""Gives each simulated rank a `torch.distributed` of its own, on which DTensor can run.

PyTorch keeps its process groups in one global table. During a simulation, that table answers with
the calling rank's, whose groups hand their collectives to the rank's `Communicator`. Every call
blocks until it is complete.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfuse import _torch
from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.job import Job
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.groups import Group, GroupRanks

_BACKEND = "distfuse_simulation"
# Groups are named by counting, and are found by name in a registry that all ranks share.
_FIRST_NAMES = itertools.count(1 << 20, 1 << 20)
_Base: Any = dist.ProcessGroup  # whose stubs do not describe what a subclass in Python overrides
_OPS: Any = dist.ReduceOp
_COMBINERS = [
    (_OPS.SUM, "sum"),
    (_OPS.AVG, "sum"),
    (_OPS.PRODUCT, "prod"),
    (_OPS.MAX, "max"),
    (_OPS.MIN, "min"),
]


def new_table() -> Any:
    return _torch.process_group_table(next(_FIRST_NAMES))


def ensure_default_group(job: Job) -> None:
    if not dist.is_initialized():
        _register()
        hook = sys.excepthook  # PyTorch would put this rank's number before every later traceback.
        dist.init_process_group(
            _BACKEND, store=dist.HashStore(), rank=job.rank, world_size=job.size
        )
        sys.excepthook = hook


@functools.cache
def _register() -> None:
    def create(options: Any, _: object) -> dist.ProcessGroup:
        ranks = options.global_ranks_in_group or range(options.group_size)
        return _SimulatedProcessGroup(options.group_rank, (*ranks,), options.group_id)

    dist.Backend.register_backend(_BACKEND, create, extended_api=True, devices=["cpu", "cuda"])


def _done(result: object) -> Any:
    future = torch.futures.Future[Any]()
    future.set_result(result)
    return _torch.work_from_future(future)


class _SimulatedProcessGroup(_Base):  # type: ignore[misc]
    """The methods are those that PyTorch calls. A list holds one tensor for each device."""

    def __init__(self, position: int, ranks: GroupRanks, name: str) -> None:
        super().__init__(position, len(ranks))
        self._position, self._ranks, self._name = position, ranks, name

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return _BACKEND

    def _group(self, x: Tensor) -> Group:
        return Communicator.instance().groups([self._ranks], x.device)[0]

    def _stacked(self, x: Tensor) -> Tensor:
        stack = x.new_empty((len(self._ranks), *x.shape))
        self._group(x).all_gather(stack, x.detach().contiguous()).wait()
        return stack

    def _reduced(self, x: Tensor, options: Any) -> Tensor:
        op = options.reduceOp if options else _OPS.SUM
        if (combiner := next((name for known, name in _COMBINERS if op == known), None)) is None:
            raise CommunicatorError(f"Simulated ranks cannot reduce with {op.op}.")
        total = x.detach().clone(memory_format=torch.contiguous_format)
        self._group(x).all_reduce(total, combiner).wait()
        return total / len(self._ranks) if op == _OPS.AVG else total

    def _from(self, root: int, x: Tensor) -> Tensor:
        copy = x.detach().clone(memory_format=torch.contiguous_format)
        self._group(x).broadcast(copy, self._ranks[root]).wait()
        return copy

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        return _filled(tensors, [self._reduced(x, opts) for x in tensors])

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        return _filled(tensors, [self._from(opts.rootRank, x) for x in tensors])

    def barrier(self, opts: Any = None) -> Any:
        return self.allreduce([torch.zeros(1, device="cpu")])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _filled(outputs[0], self._stacked(inputs[0]).unbind())

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _filled(outputs[0] if outputs else [], self._stacked(inputs[0]).unbind())

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        parts = torch.stack(inputs[0] if inputs else outputs * len(self._ranks))
        return _filled(outputs, [self._from(opts.rootRank, parts)[self._position]])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _filled(outputs, [*map(self._stacked, inputs)])

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        totals = (self._reduced(x, opts).view(len(self._ranks), -1) for x in inputs)
        return _filled(outputs, [x[self._position] for x in totals])

    def all_gather_single(self, output: Any, x: Any, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [x])

    def reduce_scatter_single(self, output: Any, x: Any, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def all_to_all_single(
        self, output: Any, x: Any, takes: Any, gives: Any, opts: Any = None
    ) -> Any:
        count = len(self._ranks)
        sends = dict(zip(self._ranks, x.detach().contiguous().split(gives or len(x) // count)))
        parts = output.split(takes or len(output) // count)
        receives = {rank: y.new_empty(y.shape) for rank, y in zip(self._ranks, parts)}
        own = self._ranks[self._position]
        outgoing, incoming = (
            [(y, r) for r, y in xs.items() if r != own] for xs in (sends, receives)
        )
        self._group(x).exchange(outgoing, incoming).wait()
        return _filled([output], [torch.cat([*(receives | {own: sends[own]}).values()])])

    allreduce_coalesced = allreduce
    # Their names before PyTorch 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _allgather_base = all_gather_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _reduce_scatter_base, alltoall_base = reduce_scatter_single, all_to_all_single


def _filled(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> Any:
    with torch.no_grad():
        for output, value in zip(outputs, values):
            output.copy_(value.reshape(output.shape))
    return _done(outputs)
