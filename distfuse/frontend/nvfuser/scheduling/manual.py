"""The calls of `fd.sched` that schedule tensors by hand.

Each call looks up the `TensorView` behind a handle, and edits it or the `ScheduledGraph`. When the
hook returns, `stages.py` turns that graph into a schedule.
"""

from __future__ import annotations

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Generic, TypeVar

from distfuse.codegen.schedule import BLOCK, GRID, AccessKind, Binding, Memory
from distfuse.frontend.handles import HandleOwner, Tensor
from distfuse.frontend.nvfuser.scheduling.iter_domain import IterDomain, replay_on, roots_of
from distfuse.frontend.nvfuser.scheduling.root_domain_map import RootDomainMap, RootPairs
from distfuse.frontend.nvfuser.scheduling.scheduled_call import ScheduledCall
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.tensor_view import NOT_INLINABLE, TensorView
from distfuse.frontend.nvfuser.scheduling_enums import (
    CacheOp,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
)
from distfuse.frontend.trace.records import RecordResult
from distfuse.ir.errors import ScheduleError

T = TypeVar("T")

_BINDINGS = {
    ParallelType[b.name.lower()]: b for b in (*GRID, *BLOCK, Binding.SERIAL, Binding.UNROLL)
}
_BINDINGS |= {ParallelType.vectorize: Binding.VECTOR, ParallelType.unswitch: Binding.UNROLL}
_BINDINGS |= {ParallelType.tma: Binding.BULK}
_LOADS = {
    LoadStoreOpType.set: None,
    LoadStoreOpType.cp_async: AccessKind.ASYNC_COPIES,
    LoadStoreOpType.tma: AccessKind.TMA_TILES,
}
_MEMORIES = dict(zip(MemoryType, Memory, strict=True))


class GraphScheduling(ABC, Generic[T]):
    """The calls that edit a graph. A subclass says what kind of handle, `T`, names a tensor."""

    @property
    @abstractmethod
    def graph(self) -> ScheduledGraph: ...

    @abstractmethod
    def _view(self, tensor: T) -> TensorView: ...

    @abstractmethod
    def _handle(self, own: TensorView) -> T: ...

    def split(self, arg: T, dim: int, factor: int, inner_split: bool = True) -> None:
        self._view(arg).split(dim, factor, bool(inner_split))

    def merge(self, arg: T, dim: int) -> None:
        self._view(arg).merge(dim)

    def reorder(self, arg: T, old2new: Mapping[int, int]) -> None:
        self._view(arg).reorder(dict(old2new))

    def parallelize(self, tensor: T, axis: int, parallel_type: ParallelType) -> None:
        own = self._view(tensor)
        own.bind(own.loops[own.position(axis)], _binding(parallel_type))

    def rfactor(self, arg: T, dims: Sequence[int]) -> T:
        own = self._view(arg)
        return self._handle(self.graph.add(own.rfactor(dims, f"an rfactor of {own.name}")))

    reduction_factor = rfactor

    def cache_after(
        self,
        tensor: T,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
    ) -> T:
        own = self._cacheable(tensor)
        if op_type not in _LOADS:
            raise ScheduleError(f"it takes set, or cp_async or tma for an input, not {op_type}")
        if cache_op is not CacheOp.unspecified:
            warnings.warn(f"fd.sched.cache_after: {cache_op} has no effect.", stacklevel=3)
        return self._handle(self.graph.cache_after(own, _LOADS[op_type]))

    def cache_before(self, tensor: T, op_type: LoadStoreOpType = LoadStoreOpType.set) -> T:
        if op_type is not LoadStoreOpType.set:
            raise ScheduleError(f"it takes set, not {op_type}: only loads can be asynchronous")
        return self._handle(self.graph.cache_before(self._cacheable(tensor)))

    def cache_fork(self, tensor: T) -> T:
        return self._handle(self.graph.cache_fork(self._cacheable(tensor)))

    def set_memory_type(self, tensor: T, memory_type: MemoryType) -> None:
        own, memory = self._view(tensor), _MEMORIES.get(memory_type)
        if memory is None:
            raise TypeError(f"fd.sched.set_memory_type takes a MemoryType, not {memory_type!r}")
        if (own.memory is Memory.GLOBAL) != (memory is Memory.GLOBAL):
            raise ScheduleError(f"only inputs and outputs are global, and always: not so {own}")
        if memory is Memory.SHARED and (own.owner or own.value is own.reduction):
            raise ScheduleError(f"{own} is a step inside a reduction, and stays in registers")
        own.memory = memory

    def set_allocation_as_loop(self, arg: T) -> None:
        """Sets an output's strides. Registers and shared memory always follow the loop order."""
        if (own := self._view(arg)) in self.graph.outputs:
            own.order = own.order_of_loops()
        elif own in self.graph.inputs:
            raise ScheduleError(f"{own} is an input, whose layout the caller decides")

    def transform_like(self, tensor: T, selected_tensors: Sequence[T] = ()) -> None:
        loops = [*((own := self._view(tensor)).owner or own).whole_nest()]
        for other, pairs in self._others(own, selected_tensors):
            if not other.owner and not other.rfactors:
                other.replace_loops(_replayed(loops, other, pairs))

    def parallelize_like(
        self,
        tensor: T,
        pos: int = -1,
        selected_tensors: Sequence[T] = (),
        selected_parallel_types: Collection[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        own, wanted = self._view(tensor), {*map(_binding, selected_parallel_types)} or {*Binding}
        loops = [x for x in own.loops[: _count(own, pos)] if own.binding(x) in wanted]
        for other, pairs in self._others(own, selected_tensors):
            for loop in loops if other not in self.graph.inputs else ():
                theirs, binding = replay_on(loop, pairs), own.binding(loop)
                if theirs and theirs in other.loops and _takes_over(other, theirs, binding):
                    other.bind(theirs, binding)

    def inline_most(self, selected_tensors: Sequence[T] = ()) -> None:
        for own in [*map(self._view, selected_tensors)] or self.graph.tensors.values():
            own.inlined = _deepest(own)

    def inline_at(
        self,
        tensor: T,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Sequence[T] = (),
    ) -> None:
        own = self._view(tensor)
        loops = own.loops[: _count(own, pos)]
        for other, pairs in self._others(own, selected_tensors, with_own=True):
            theirs = [x for loop in loops if (x := replay_on(loop, pairs))]
            depth = next(
                (k for k, x in enumerate(other.loops) if x not in theirs), len(other.loops)
            )
            is_boundary = other in (*self.graph.inputs, *self.graph.outputs)
            if depth > _deepest(other) and not (best_effort or is_boundary):
                raise ScheduleError(
                    f"{other} cannot be inlined at {depth}, past a reduced, vector or tma axis"
                )
            other.inlined = max(other.inlined, min(depth, _deepest(other)))

    def _cacheable(self, tensor: T) -> TensorView:
        if any(x.inlined for x in self.graph.tensors.values()):
            raise ScheduleError("all caching must come before any inlining")
        if (own := self._view(tensor)).owner:
            raise ScheduleError(f"{own} is a step inside a reduction, and cannot be cached")
        return own

    def _others(
        self, own: TensorView, selected: Sequence[T], *, with_own: bool = False
    ) -> list[tuple[TensorView, RootPairs]]:
        """The selected tensors (or all) that connect to `own`, each with its map of roots."""
        chosen = {*map(self._view, selected)} or {*self.graph.tensors.values()}
        mapped = RootDomainMap(self.graph).mapped(own).items()
        return [(x, pairs) for x, pairs in mapped if x in chosen and (with_own or x is not own)]


class ManualScheduling(GraphScheduling[Tensor]):
    """The calls of a `schedule` hook, on the graph of one call."""

    QUERIES = ("tensors", "is_reduction", "to_string", "user_schedule_ir")
    METHODS = (
        *("split", "merge", "reorder", "parallelize", "rfactor", "reduction_factor"),
        *("cache_after", "cache_before", "cache_fork", "set_memory_type", "set_allocation_as_loop"),
        *("transform_like", "parallelize_like", "inline_most", "inline_at", *QUERIES),
    )

    def __init__(self, fd: HandleOwner, call: ScheduledCall) -> None:
        self._fd, self._call = fd, call

    @functools.cached_property
    def graph(self) -> ScheduledGraph:
        return ScheduledGraph(self._call.entry.records, self._call.trace_inputs)

    def tensors(self) -> list[Tensor]:
        by_index = sorted(self.graph.tensors.items(), key=lambda entry: entry[0].index)
        return [Tensor(self._fd, RecordResult(ref, len(x.loops))) for ref, x in by_index]

    def is_reduction(self, tensor: Tensor) -> bool:
        own = self._view(tensor)
        return any(map(own.reduces, own.loops))

    def to_string(self, tensor: Tensor) -> str:
        return str(self._view(tensor))

    def user_schedule_ir(self) -> str:
        return "".join(
            f"{x} in {x.memory.value}{f', inlined at {x.inlined}' * bool(x.inlined)}\n"
            for x in map(self._view, self.tensors())
        )

    def _view(self, tensor: Tensor) -> TensorView:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"fd.sched takes a Tensor of the definition, not {tensor!r}")
        if tensor._fd is not self._fd or tensor._ref not in self.graph.tensors:
            raise ScheduleError(f"{tensor} is of another definition, or another call of the hook")
        return self.graph.tensors[tensor._ref]

    def _handle(self, own: TensorView) -> Tensor:
        ref = next(ref for ref, x in reversed(self.graph.tensors.items()) if x is own)
        return Tensor(self._fd, RecordResult(ref, len(own.loops)))


def _binding(parallel_type: ParallelType) -> Binding:
    if parallel_type not in _BINDINGS:
        names = ", ".join(x.name for x in _BINDINGS)
        raise ScheduleError(f"schedule() can bind a loop to {names}, not to {parallel_type!r}")
    return _BINDINGS[parallel_type]


def _takes_over(tensor: TensorView, loop: IterDomain, binding: Binding) -> bool:
    """Whether `parallelize_like` may give this binding to the loop.

    A TMA binding passes only to other tensors that TMA loads. These take no vector binding, and
    keep the loops of their own TMA tile.
    """
    if tensor.load is not AccessKind.TMA_TILES:
        return binding is not Binding.BULK
    return binding is not Binding.VECTOR and tensor.binding(loop) is not Binding.BULK


def _count(tensor: TensorView, pos: int) -> int:
    """The number of outer loops that a position stands for, where -1 means all."""
    if not isinstance(pos, int) or not -len(tensor.loops) - 1 <= pos <= len(tensor.loops):
        raise ScheduleError(f"{tensor} has no position {pos!r}")
    return pos % (len(tensor.loops) + 1)


def _deepest(tensor: TensorView) -> int:
    """The deepest position at which the tensor can be inlined. Its readers may allow less."""
    own = (tensor.reduces(x) or tensor.binding(x) in NOT_INLINABLE for x in tensor.loops)
    return next((k for k, is_own in enumerate(own) if is_own), len(tensor.loops))


def _replayed(loops: Sequence[IterDomain], other: TensorView, pairs: RootPairs) -> list[IterDomain]:
    """Replays the loops' splits and merges on `other`. Its axes that they do not reach go last."""
    reaching = [loop for loop in loops if not pairs.keys().isdisjoint(roots_of(loop))]
    replayed = [x for loop in reaching if (x := replay_on(loop, pairs))]
    if len(replayed) < len(reaching):
        raise ScheduleError(f"it would merge a reduced axis of {other} with one that is not")
    covered = {root for loop in replayed for root in roots_of(loop)}
    rest = [x for x in other.roots if x not in covered and not (x.reduced and x.extent == 1)]
    return [*replayed, *rest]
