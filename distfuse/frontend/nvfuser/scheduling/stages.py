"""Turns a `ScheduledGraph` into the `Schedule` that `codegen/` lowers.

It chooses the tensors that get a stage, and how many outer loops each stage shares with the next. A
tensor in registers gets none unless it reduces or is a cache: its readers recompute it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from distfuse.codegen.schedule import (
    BLOCK,
    GRID,
    AccessKind,
    Binding,
    Memory,
    Schedule,
    Stage,
    Target,
)
from distfuse.codegen.segment import Segment
from distfuse.frontend.nvfuser.scheduling.iter_domain import (
    IterDomain,
    RootAxis,
    is_broadcast,
    replay_on,
    roots_of,
)
from distfuse.frontend.nvfuser.scheduling.nests import nest_of
from distfuse.frontend.nvfuser.scheduling.root_domain_map import RootDomainMap, RootPairs
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.tensor_view import NOT_INLINABLE, TensorView
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Value, upstream
from distfuse.ir.ops.reduce import Partials

_PARALLEL = (*GRID, *BLOCK)
MAX_THREAD_ELEMENTS = 4096  # elements of one tensor, in one thread


@dataclass(eq=False)
class _PendingStage:
    """A stage whose depth, the number of loops that it shares with the next, is not settled."""

    tensor: TensorView
    value: Value
    memory: Memory
    roots: Sequence[RootAxis]
    loops: dict[IterDomain, Binding]
    depth: int  # an upper bound until `_settle_depths` has run

    @property
    def reduces(self) -> bool:
        return self.value is self.tensor.reduction


def schedule_of(graph: ScheduledGraph, segment: Segment) -> Schedule:
    root_map = RootDomainMap(graph)
    partial = {x.reduction: x for x in graph.tensors.values() if _is_partial(x)}
    values = (node.results[0] for node in segment.nodes)
    found = (graph.tensor_of(value) or partial.get(value) for value in values)
    tensors = [x for x in found if x and x not in graph.inputs]
    steps: list[_PendingStage] = []
    for tensor in tensors:
        steps += (own := [*_steps_of(tensor, root_map)])
        if not own:
            _check_threads(tensor, root_map)
    launch: dict[Binding, int] = {}
    for loop, binding in (x for step in steps for x in step.loops.items()):
        if binding in _PARALLEL and not is_broadcast(loop):
            launch[binding] = max(launch.get(binding, 1), loop.extent)
    _settle_depths(steps, root_map)
    return Schedule("user", tuple(_stage(step, launch) for step in steps))


def _steps_of(tensor: TensorView, root_map: RootDomainMap) -> Iterator[_PendingStage]:
    nest, is_local = tensor.whole_nest(), tensor.memory is Memory.REGISTERS
    if tensor.load and tensor.memory is not Memory.SHARED:
        raise ScheduleError(f"{tensor} is loaded by {tensor.load.value}, so it must be shared")
    if tensor.reduction and _is_partial(tensor):
        yield _PendingStage(tensor, tensor.reduction, Memory.GLOBAL, tensor.roots, nest, 0)
        return
    if tensor.reduction:
        depth = tensor.inlined if is_local else len(nest)
        yield _PendingStage(tensor, tensor.reduction, Memory.REGISTERS, tensor.roots, nest, depth)
    if not is_local or (tensor.is_cache and not tensor.is_untouched and is_exact(tensor, root_map)):
        kept = {loop: binding for loop, binding in nest.items() if not loop.reduced}
        yield _PendingStage(tensor, tensor.value, tensor.memory, tensor.kept, kept, tensor.inlined)


def _is_partial(tensor: TensorView) -> bool:
    return tensor.reduction is not None and isinstance(tensor.reduction.node.op, Partials)


def is_exact(tensor: TensorView, root_map: RootDomainMap) -> bool:
    """Whether a cache can be held in registers, indexed by the loops of the tensors after it.

    It cannot if one of those merges an axis of the cache with an axis that the cache is broadcast
    along.
    """
    later = [tensor]
    for x in later:
        later += (reader for reader, _ in root_map.readers[x] if reader not in later)
    mapped = root_map.mapped(tensor)
    for reader in later:
        real = {theirs for ours, theirs in mapped[reader].items() if ours.extent == theirs.extent}
        for loop in reader.loops:
            if len({root in real for root in roots_of(loop) if root.extent != 1}) > 1:
                return False
    return True


def _check_threads(tensor: TensorView, root_map: RootDomainMap) -> None:
    """Refuses a schedule in which a reader needs this tensor from another thread's registers.

    The tensor has no stage, so recomputing it would hide the mistake from lowering.
    """
    for reader, pairs in root_map.readers[tensor]:
        if reader.memory is Memory.REGISTERS and reader.is_untouched:
            continue
        nest = reader.whole_nest()
        for loop, binding in tensor.bindings.items():
            theirs = replay_on(loop, pairs)
            is_other = theirs in nest and nest[theirs] is not binding
            if binding in _PARALLEL and is_other and not is_broadcast(loop):
                raise ScheduleError(
                    f"{tensor} is local to each thread, but {reader} reads across "
                    f"{binding.name.lower()}. Bind the two alike, or use shared memory"
                )


def _settle_depths(steps: Sequence[_PendingStage], root_map: RootDomainMap) -> None:
    """Decides how many loops each stage shares with the next.

    A buffer must last until its last reader, so the stages in between share its loops too.
    """
    held = {step.value: k for k, step in enumerate(steps) if step.memory is not Memory.GLOBAL}
    last_reader: dict[int, int] = {}
    for k, step in enumerate(steps):
        nodes = upstream(step.value.node.args, held.__contains__)
        read = (x for node in (*nodes, step.value.node) for x in node.args)
        last_reader |= {held[x]: k for x in read if x in held}
    for k, step in reversed([*enumerate(steps)]):
        limits = [step.depth if k in last_reader else len(step.loops)]
        limits += (later.depth for later in steps[k + 1 : last_reader.get(k, k)])
        for following in steps[k + 1 : k + 2]:
            limits.append(
                _shared(step, following, root_map.mapped(step.tensor).get(following.tensor))
            )
        step.depth = min(limits) if k + 1 < len(steps) else 0
    for k, step in enumerate(steps):
        if k not in last_reader:
            passing = (steps[j].depth for j, end in last_reader.items() if j < k < end)
            step.depth = max(passing, default=0)


def _shared(step: _PendingStage, following: _PendingStage, pairs: RootPairs | None) -> int:
    """Counts the outer loops that two consecutive stages have in common and can share."""

    def is_common(k: int, loop: IterDomain, other: IterDomain) -> bool:
        binding, theirs = step.loops[loop], following.loops[other]
        # A reduction has an accumulator for each iteration only of the loops that are its own.
        is_own = following.reduces and k >= following.depth and not other.reduced
        return (
            replay_on(loop, pairs or {}) == other
            and (loop.extent, is_broadcast(loop)) == (other.extent, is_broadcast(other))
            and binding is theirs
            and binding not in NOT_INLINABLE
            and not loop.reduced
            and not (is_own and binding not in _PARALLEL)
        )

    alike = map(is_common, itertools.count(), step.loops, following.loops)
    return len([*itertools.takewhile(bool, alike)])


def _stage(step: _PendingStage, launch: Mapping[Binding, int]) -> Stage:
    nest, value, size = nest_of(step.roots, step.loops, launch), step.value, 1
    for loop, binding in [*step.loops.items()][step.depth :]:
        if binding not in _PARALLEL and not loop.reduced and not is_broadcast(loop):
            size *= loop.extent
    if step.memory is Memory.REGISTERS and size > MAX_THREAD_ELEMENTS:
        raise ScheduleError(
            f"each thread would hold {size} elements of {step.tensor}; "
            f"the limit is {MAX_THREAD_ELEMENTS}. Inline it, or spread it over threads"
        )
    _check_bindings(step.tensor, [loop.binding for loop in nest.loops])
    if step.tensor.load:  # cp.async and TMA need a stage whose target is the input itself.
        value = value.node.args[0].node.args[0]
    targets = (Target(value, tuple(range(len(step.roots)))),)
    access = step.tensor.load or AccessKind.VECTORS
    return Stage(targets, nest, step.memory, step.depth, access=access, label=str(step.tensor))


def _check_bindings(tensor: TensorView, bindings: Sequence[Binding]) -> None:
    if Binding.VECTOR in bindings[:-1]:
        raise ScheduleError(f"the vectorized loop of {tensor} must be innermost")
    if twice := [x for x in _PARALLEL if bindings.count(x) > 1]:
        raise ScheduleError(f"{tensor} has two loops on {twice[0].name.lower()}")
