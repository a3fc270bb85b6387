"""Applies a fusion's scheduling calls to a graph of its tensors.

Programs schedule inside the `with` block, before any input has a size. So a fusion keeps each call
as a `Step`, and applies it at once to an abstract graph, which finds mistakes and answers queries.
To compile a kernel, the steps are applied again to the graph of a real call.

The transforms themselves are the older frontend's, in `frontend/nvfuser/scheduling/manual.py`.
"""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from distfuse.codegen.gpu import MAX_THREADS
from distfuse.codegen.schedule import BLOCK, GRID, AccessKind, Binding, Memory
from distfuse.direct.enums import HOST_PARALLEL, MemoryType, ParallelType, needs_blackwell
from distfuse.frontend.nvfuser import scheduling_enums as older
from distfuse.frontend.nvfuser.scheduling.iter_domain import (
    IterDomain,
    RootAxis,
    ancestors,
    replay_on,
    roots_of,
)
from distfuse.frontend.nvfuser.scheduling.manual import GraphScheduling
from distfuse.frontend.nvfuser.scheduling.root_domain_map import RootDomainMap
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.stages import is_exact
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.frontend.record.rewriting import operands
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import upstream
from distfuse.runtime.jit.definition import TraceInputs
from distfuse.runtime.tensor.device_mesh import DeviceMesh

MATMULS = ("ops.matmul", "ops.linear", "ops.grouped_mm", "direct.grouped_mm", "direct.scaled_mm")
# What programs call the methods that have other names here, since the base class has theirs.
_CALLED = {
    "merge_axes": "merge",
    "reorder_axes": "reorder",
    "parallelize_axis": "parallelize",
    "set_memory": "set_memory_type",
    "propagate_parallel_types": "parallelize_like",
}


class Step(NamedTuple):
    """A call of a method of `Scheduling`. Its arguments are plain data, with refs for tensors."""

    method: str
    arguments: tuple[Hashable, ...]


@dataclass
class Placement:
    """What has been said of a tensor beyond one kernel: its mesh, its streams and its layout."""

    mesh: DeviceMesh | None = None
    parallel: dict[IterDomain, ParallelType] = field(default_factory=dict)  # see `HOST_PARALLEL`
    allocation: tuple[IterDomain, ...] | None = None  # its axes in memory, the slowest first


class Scheduling(GraphScheduling[Ref]):
    """A graph with steps applied. Without `inputs` it is abstract.

    A tensor has the same ref in every such graph: that of its record, or `T5.0` for the first
    reduction inside T5's op, or `A0` for the first tensor that a step added.
    """

    def __init__(
        self, records: Sequence[Record], steps: Iterable[Step], inputs: TraceInputs | None = None
    ) -> None:
        self._graph = graph = ScheduledGraph(records, inputs)
        self.views: dict[Ref, TensorView] = {}
        self.placements: dict[TensorView, Placement] = defaultdict(Placement)
        self._added, self._is_replay = 0, True
        # The outputs that are stored in tiles, each with the loops that span a tile.
        self._tiles: dict[TensorView, set[IterDomain]] = {}
        for ref, inner in graph.inner.items():
            self.views |= {Ref(f"{ref}.", k): x for k, x in enumerate(inner)}
            self.views[ref] = graph.tensors[ref]
        for record in (record for record in records if record.name in MATMULS):
            # As in nvFuser, a matmul's result has a last, reduced axis.
            own, left = self.views[record.results[0].ref], self.views[next(operands(record))]
            own.roots = [*own.roots, RootAxis(len(own.roots), left.kept[-1].extent, True)]
            own.loops += own.roots[-1:] if own.roots[-1].extent != 1 else ()
        for step in steps:
            self.apply(step)
        self._is_replay = False

    @property
    def graph(self) -> ScheduledGraph:
        return self._graph

    def apply(self, step: Step) -> Any:
        try:
            return getattr(self, step.method)(*step.arguments)
        except ScheduleError as error:
            raise ScheduleError(f"{_CALLED.get(step.method, step.method)}: {error}.") from None

    def axis(self, tensor: Ref, pattern: IterDomain) -> IterDomain:
        """Undoes `without_sizes`."""
        found = replay_on(pattern, {replace(x, extent=0): x for x in self._view(tensor).roots})
        if found is None:
            raise ScheduleError(f"{self._view(tensor)} no longer has that axis")
        return found

    def parallel_type(self, tensor: Ref, axis: IterDomain) -> ParallelType:
        own = self._view(tensor)
        if axis in self._tiles.get(own, ()) or own.binding(axis) is Binding.BULK:
            return ParallelType.tma
        name = "vectorize" if own.binding(axis) is Binding.VECTOR else own.binding(axis).name
        return self.placements[own].parallel.get(axis) or ParallelType[name.lower()]

    def split(self, arg: Ref, dim: int, factor: int, inner_split: bool = True) -> None:
        self._require_serial(arg, dim)
        super().split(arg, dim, factor, inner_split)

    def merge_axes(self, tensor: Ref, outer: int, inner: int) -> None:
        """Merges any two loops. The result takes the place of the earlier one."""
        own = self._view(tensor)
        self._require_serial(tensor, outer, inner)
        first, before = min(own.position(outer), own.position(inner)), [*own.loops]
        if own.position(outer) == own.position(inner):
            raise ScheduleError(f"axis {outer} of {own} cannot be merged with itself")
        own.reorder({outer: first, inner: first + 1})
        try:
            own.merge(first)
        except ScheduleError:
            own.loops = before
            raise

    def reorder_axes(self, tensor: Ref, old2new: Iterable[tuple[int, int]]) -> None:
        self.reorder(tensor, dict(old2new))

    def parallelize_axis(self, tensor: Ref, pattern: IterDomain, kind: ParallelType) -> None:
        own, axis = self._view(tensor), self.axis(tensor, pattern)
        if axis not in own.loops:
            raise ScheduleError(f"that axis is no longer among the loops of {own}")
        is_tile = kind is ParallelType.tma and own in self._tiles
        in_kernel = ParallelType.serial if is_tile or kind in HOST_PARALLEL else kind
        self.parallelize(tensor, own.loops.index(axis), older.ParallelType[in_kernel.name])
        self.placements[own].parallel.pop(axis, None)
        self._tiles.get(own, set()).discard(axis)
        if is_tile:
            self._tiles[own].add(axis)
        elif kind in HOST_PARALLEL:
            self.placements[own].parallel[axis] = kind

    def rfactor(self, arg: Ref, dims: Sequence[int]) -> Ref:
        own, result = self._view(arg), super().rfactor(arg, dims)
        old = self.placements[own]
        self.placements[self.views[result]] = Placement(old.mesh, {**old.parallel})
        old.parallel = {axis: kind for axis, kind in old.parallel.items() if axis in own.loops}
        return result

    def cache_before(
        self, tensor: Ref, op_type: older.LoadStoreOpType = older.LoadStoreOpType.set
    ) -> Ref:
        if op_type is not older.LoadStoreOpType.tma:
            return super().cache_before(tensor, op_type)
        if (own := self._view(tensor)) not in self.graph.outputs:
            raise ScheduleError(f"tma stores an output, not {own}")
        cache = super().cache_before(tensor)
        self._tiles[own] = set()
        return cache

    def set_memory(self, tensor: Ref, memory: MemoryType) -> None:
        if memory is MemoryType.tensor:
            raise ScheduleError(needs_blackwell("tensor memory"))
        if memory is not MemoryType.symmetric:  # An exchange has symmetric buffers of its own.
            self.set_memory_type(tensor, older.MemoryType[memory.name])

    def set_allocation_domain(self, tensor: Ref, patterns: Sequence[IterDomain]) -> None:
        own, axes = self._view(tensor), tuple(self.axis(tensor, x) for x in patterns)
        if missing := {*own.kept} - {root for axis in axes for root in roots_of(axis)}:
            raise ScheduleError(f"the axes leave out axis {min(x.dim for x in missing)} of {own}")
        if any(x in ancestors(y) for x, y in itertools.permutations(axes, 2)):
            raise ScheduleError(f"the axes name a part of {own} twice")
        self.placements[own].allocation = axes

    def set_device_mesh(self, tensor: Ref, mesh: DeviceMesh) -> None:
        own = self._view(tensor)
        if tensor.kind == "A" and not own.owner:
            raise ScheduleError(f"{own} is a cache within a kernel. Copy it with fd.ops.set")
        self.placements[own].mesh = mesh

    def swizzle1d(self, tensor: Ref, axis: int) -> None:
        """Every rank takes the chunks in one order, since each chunk's gather is a collective."""
        self._view(tensor).position(axis)

    def swizzle(self, tensor: Ref, x: int, y: int) -> None:
        own = self._view(tensor)
        if own.position(x) == own.position(y):
            raise ScheduleError(f"it takes two different axes of {own}")
        self._has_no_effect("swizzle")

    def warp_specialize(self, tensor: Ref) -> None:
        if not (own := self._view(tensor)).load:
            raise ScheduleError(f"{own} is not from cache_after(LoadStoreOpType.tma)")
        self._has_no_effect("warp_specialize")

    def propagate_parallel_types(
        self, tensor: Ref, pos: int, selected: Sequence[Ref], kinds: Sequence[ParallelType]
    ) -> None:
        """`parallelize_like`, which also passes on meshes' axes and streams. It skips inputs."""
        in_kernel = [older.ParallelType[x.name] for x in kinds if x not in HOST_PARALLEL]
        if in_kernel or not kinds:
            self.parallelize_like(tensor, pos, selected, in_kernel)
        own = self._view(tensor)
        loops = own.loops[: pos % (len(own.loops) + 1)]
        wanted = self.placements[own].parallel.items()
        outside = [(x, kind) for x, kind in wanted if x in loops and kind in (kinds or [kind])]
        for other, pairs in self._others(own, selected) if outside else ():
            for axis, kind in outside if other not in self.graph.inputs else ():
                if (theirs := replay_on(axis, pairs)) and theirs in other.loops:
                    self.placements[other].parallel[theirs] = kind

    def bounded_transform_backward(
        self, tensor: Ref, pos: int, bounds: Sequence[Ref], parallel: bool
    ) -> None:
        """Transforms the tensors that lie between the `bounds` and this one, as this one is."""
        own, reached = self._view(tensor), {self._view(x).value for x in bounds}
        ends = {*reached, own.value}
        for node in upstream([own.value]):
            if not reached.isdisjoint(node.args):
                reached.update(node.results)
        if between := [ref for ref, x in self.views.items() if x.value in reached - ends]:
            self.transform_like(tensor, between)
            if parallel:
                self.parallelize_like(tensor, pos, between)

    def for_lowering(self) -> ScheduledGraph:
        """The graph, once its outputs have their strides and its tiles have threads."""
        for own in self.graph.outputs:
            if (axes := self.placements[own].allocation) is not None:
                own.order = replace(own, loops=[*axes]).order_of_loops()
        for own, tile in self._tiles.items():
            self._store_by_threads(own, tile)
        root_map = RootDomainMap(self.graph)
        for own in self.graph.tensors.values():
            on_grid = any(binding in GRID for binding in own.bindings.values())
            if own.is_cache and on_grid and not is_exact(own, root_map):
                # Its readers' blocks also run over an axis that it lacks, so its own loops would
                # put each tile in the wrong block. They read its source instead.
                own.memory, own.load, own.bindings = Memory.REGISTERS, None, {}
            if own.load is AccessKind.TMA_TILES:
                self._issue_by_one_thread(own)
        return self.graph

    def _store_by_threads(self, own: TensorView, tile: set[IterDomain]) -> None:
        """The block's threads stand in for TMA, and store each tile together, row by row."""
        source = self.graph.tensor_of(own.value.node.args[0])
        if not source or source.memory is not Memory.SHARED:
            raise ScheduleError(f"{own} is stored by tma, so its cache must be shared")
        for loop in own.loops:
            if own.binding(loop) in BLOCK and loop not in own.loops[: source.inlined]:
                own.bind(loop, Binding.SERIAL)
        free = [loop for loop in own.loops if loop in tile]
        others = self._threads(Binding.BLOCK_Y) * self._threads(Binding.BLOCK_Z)
        is_taken = Binding.BLOCK_X in own.bindings.values()
        if free and not is_taken and free[-1].extent * others <= MAX_THREADS:
            own.bind(free[-1], Binding.BLOCK_X)

    def _issue_by_one_thread(self, own: TensorView) -> None:
        """A loop with fewer iterations than threads is padded, which would load more tiles."""
        for loop, binding in [*own.bindings.items()]:
            if binding in BLOCK and loop.extent < self._threads(binding):
                own.bind(loop, Binding.SERIAL)

    def _threads(self, binding: Binding) -> int:
        bound = (pair for x in self.graph.tensors.values() for pair in x.bindings.items())
        return max((loop.extent for loop, own in bound if own is binding), default=1)

    def _require_serial(self, tensor: Ref, *axes: int) -> None:
        own = self._view(tensor)
        for axis in axes:
            if kind := self.placements[own].parallel.get(own.loops[own.position(axis)]):
                raise ScheduleError(f"axis {axis} of {own} is on {kind.name}, so it cannot change")

    def _has_no_effect(self, method: str) -> None:
        if not self._is_replay:
            warnings.warn(f"{method} has no effect here. The results are the same.", stacklevel=7)

    def _view(self, tensor: Ref) -> TensorView:
        if tensor not in self.views:
            raise ScheduleError(f"the reduction {tensor} has nothing to reduce in this call")
        return self.views[tensor]

    def _handle(self, own: TensorView) -> Ref:
        ref, self._added = Ref("A", self._added), self._added + 1
        self.views[ref] = own
        return ref


def without_sizes(axis: IterDomain) -> IterDomain:
    """Says how an axis was made, in a form that holds in every graph of its fusion."""
    return cast(IterDomain, replay_on(axis, {x: replace(x, extent=0) for x in roots_of(axis)}))
