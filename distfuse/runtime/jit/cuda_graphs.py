"""Decides which of a fusion's calls replay a CUDA graph, for `mode="reduce-overhead"`.

A graph serves one *shape*: a bound call on one stream. A fusion keeps graphs
only for the latest shape that came several times in a row, which bounds their memory. That shape
has a graph for each set of weights, since the layers of a model may share a fusion.

A graph lends its results to the caller. If one is still held at the next call, the graph is
captured again, and copies them out from then on.

NCCL needs all ranks to capture and replay alike. So in a job of several ranks, results are always
copied, and captures depend only on the sequence of calls, never on what a rank still holds.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.ir.errors import DistfuseError
from distfuse.ir.ops.fallback import Fallback
from distfuse.ir.ops.grouped_matmul import GroupedMatmul
from distfuse.planner import host_ir as h
from distfuse.runtime.jit.captured_call import CapturedCall, Detours, Launch, noting_waits
from distfuse.runtime.jit.definition import Definition, ObjectParameter
from distfuse.runtime.jit.fast_path import SameCall
from distfuse.runtime.jit.plan import BoundCall
from distfuse.runtime.tensor.distributed_tensor import local_of

_Shape = tuple[BoundCall, int]

_MAX_GRAPHS = 256  # of one shape
# A forward pass notes its weights' storages here, so that a backward pass knows views of them too.
_WEIGHTS = weakref.WeakSet[torch.UntypedStorage]()


@dataclass(eq=False)
class Entry:
    """One set of weights. It is forgotten as soon as any of them is freed."""

    watchers: list[weakref.ref[torch.UntypedStorage]]
    graph: CapturedCall | None = None
    misses: int = 0  # how many calls in a row the graph has not suited
    patience: int = 4  # After so many it is captured again.
    guard: tuple[SameCall, object] | None = None  # with the `Weights` that its call had


class CudaGraphs:
    def __init__(self, definition: Definition) -> None:
        self._definition, self._lock = definition, threading.RLock()
        self._latest: tuple[Hashable, int] = None, 0  # a shape, and how often it came in a row
        self._patience = 2  # how many calls in a row a new shape takes to replace the old one
        self._shape: _Shape | None = None
        self._in_place: list[int] = []  # the inputs that graphs read or write where they are
        self._entries: dict[Hashable, Entry] = {}
        self._is_checked = self._is_refused = self._keeps_results = False
        self._rehearses = False  # whether this call shows if the shape's calls wait for the GPU
        self._waits: list[str] = []
        self._previous: Callable[[], Entry | None] = lambda: None  # that of the last call
        self._is_repeated = False  # whether the call before that had it too

    def recognise(
        self, arguments: Sequence[Any], weights: object
    ) -> tuple[BoundCall, Entry] | None:
        """Finds a call that repeats the last ones, in half the time of the two look-ups."""
        with self._lock:
            if (entry := self._previous()) is None or entry.guard is None or self._shape is None:
                return None
            (guard, known), (bound, stream) = entry.guard, self._shape
            assert bound.executable
            is_alike = weights is known and _stream_of(bound.executable.device) == stream
            if not (self._is_repeated and is_alike and guard.matches(arguments)):
                return None
            self._latest = self._shape, 1
            return bound, entry

    def expect(self, bound: BoundCall, arguments: Sequence[Any], weights: object) -> None:
        """Lets `recognise` find calls like this one, if it is the same as the last ones."""
        with self._lock:
            entry = self._previous()
            if entry and self._is_repeated and self._shape and self._shape[0] is bound:
                fixed = [local_of(arguments[k]) for k in self._in_place]
                if self._entries.get(_key_of(fixed)) is entry:
                    guard = SameCall(arguments, self._definition.by_value, {*self._in_place})
                    entry.guard = guard, weights

    def run(
        self, bound: BoundCall, values: list[Any], launch: Launch, entry: Entry | None
    ) -> list[Any]:
        """Returns what `launch(values)` would, and empties `values` as it does."""
        with self._lock:
            if entry is None:
                entry = self._entry_for(bound, values)
                self._is_repeated = entry is self._previous()
                self._previous = weakref.ref(entry) if entry else lambda: None
            if self._rehearses:
                assert bound.executable
                self._rehearses, self._waits = False, []
                with noting_waits(self._waits, bound.executable.device):
                    return launch(values)
            if entry and (graph := self._graph_of(entry, bound, values, launch)):
                detours = graph.detours(values)
                if self._suits(entry, graph, detours, bound, values):
                    return graph.replay(values, detours)
        return launch(values)

    def _graph_of(
        self, entry: Entry, bound: BoundCall, values: list[Any], launch: Launch
    ) -> CapturedCall | None:
        if entry.graph and entry.graph.has_held_results():
            entry.graph, self._keeps_results = None, True
        if entry.misses == entry.patience:
            entry.graph, entry.misses, entry.patience = None, 0, 2 * entry.patience
        if entry.graph is None or entry.graph.is_stale():
            entry.graph = None  # which frees its memory first
            entry.graph = self._captured(bound, values, launch)
        return entry.graph

    def _suits(
        self,
        entry: Entry,
        graph: CapturedCall,
        detours: Detours,
        bound: BoundCall,
        values: Sequence[Any],
    ) -> bool:
        """An ordinary call is cheaper than a detour, but a collective leaves no choice."""
        if self._is_among_ranks():
            return not any(detours) or bool(bound.program.communications)
        is_missed = any(detours) or graph.copies_lent_inputs(values)
        entry.misses = entry.misses + 1 if is_missed else 0
        return not is_missed

    def _is_among_ranks(self) -> bool:
        """Even a graph without a collective may lend its residuals to one that has some."""
        is_in_job = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return is_in_job or len(self._definition.ranks) > 1

    def _entry_for(self, bound: BoundCall, values: list[Any]) -> Entry | None:
        assert bound.executable
        if self._is_refused or (stream := _stream_of(bound.executable.device)) is None:
            return None
        if not self._is_checked:
            self._is_checked = True
            if obstacle := self._obstacle(bound):
                self._refuse(obstacle)
                return None
        shape = bound, stream
        repeats = self._latest[1] + 1 if shape == self._latest[0] else 1
        self._latest = shape, repeats
        if shape != self._shape:
            if repeats < self._patience:
                _WEIGHTS.update(values[k].untyped_storage() for k in self._declared(values))
                return None
            self._adopt(shape, values)
        in_place: Sequence[Tensor] = [*map(values.__getitem__, self._in_place)]
        if (entry := self._entries.get(key := _key_of(in_place))) is None:
            self._watch(key, in_place)
        return entry

    def _declared(self, values: Sequence[Any]) -> set[int]:
        positions = self._definition.convention.weights | self._definition.updated
        return {k for k in positions if isinstance(values[k], Tensor)}

    def _adopt(self, shape: _Shape, values: Sequence[Any]) -> None:
        if any(x.graph for x in [*self._entries.values()]):
            self._patience *= 2  # or shapes that come in runs would each pay for a capture
        self._entries.clear()
        declared = self._declared(values)
        self._shape, self._in_place, self._rehearses = shape, [], True
        for k, x in enumerate(values):
            if isinstance(x, Tensor) and (k in declared or x.untyped_storage() in _WEIGHTS):
                self._in_place.append(k)

    def _watch(self, key: Hashable, tensors: Sequence[Tensor]) -> None:
        storages, own = [x.untyped_storage() for x in tensors], weakref.ref(self)

        def forget(_: object) -> None:
            if (graphs := own()) is not None:
                graphs._entries.pop(key, None)

        _WEIGHTS.update(storages)
        if len(self._entries) < _MAX_GRAPHS:
            self._entries[key] = Entry([weakref.ref(x, forget) for x in storages])

    def _captured(self, bound: BoundCall, values: list[Any], launch: Launch) -> CapturedCall | None:
        assert bound.executable
        layouts = map(self._definition.convention.output_layout, range(len(bound.program.outputs)))
        saved = [x is Residual.SAVED for x in layouts]
        in_place = {k: k in self._definition.updated for k in self._in_place}
        if self._waits:
            self._give_up(bound, "it waits for the GPU.")
            return None
        device, lends = bound.executable.device, not (self._keeps_results or self._is_among_ranks())
        try:
            return CapturedCall(launch, values, in_place, saved, device, lends_results=lends)
        except RuntimeError as error:  # Nothing has run, and the inputs are as they were.
            reason = str(error).partition("\n")[0]
            self._give_up(bound, f"its capture failed: {reason}")
            return None

    def _give_up(self, bound: BoundCall, reason: str) -> None:
        if bound.program.communications:  # The other ranks may have succeeded.
            raise DistfuseError(
                f"A call cannot be captured in a CUDA graph, since {reason} Leave out cuda_graphs."
            )
        self._refuse(reason)

    def _obstacle(self, bound: BoundCall) -> str | None:
        for step in bound.program.written():
            op = step.node.op if isinstance(step, h.LibraryCall) else None
            if isinstance(op, GroupedMatmul) or (isinstance(op, Fallback) and op.needs_host):
                return f"{step.node.origin} needs the host in each call."  # type: ignore[union-attr]
        if any(isinstance(x, ObjectParameter) for x in self._definition.parameters):
            return "it takes something other than numbers and tensors on its GPU."
        return None

    def _refuse(self, reason: str) -> None:
        self._is_refused = True
        self._entries.clear()
        warnings.warn(f"distfuse runs a graph without CUDA graphs, since {reason}", stacklevel=1)


def _key_of(tensors: Sequence[Tensor]) -> Hashable:
    return (*[x.data_ptr() or id(x.untyped_storage()) for x in tensors],)


def _stream_of(device: torch.device) -> int | None:
    """Returns the current stream, unless there is none or the caller is capturing it."""
    if device.type != "cuda" or _torch.is_stream_capturing():
        return None
    return _torch.current_raw_stream(device.index)  # type: ignore[no-any-return]
