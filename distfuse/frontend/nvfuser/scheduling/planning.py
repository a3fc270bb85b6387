"""Builds what runs in place of a definition once its `schedule` hook has returned.

The hook's `UserScheduler` goes in. A `FusionEntry` comes out, whose specialiser always returns the
scheduled program. `hooks.py` caches that entry for calls with the same layouts. The host steps are
emitted here, since `planner/` would segment and lay out the graph again, against the schedule.
"""

from __future__ import annotations

from dataclasses import replace

from distfuse.codegen.generate import generate
from distfuse.codegen.segment import Segment, Storage
from distfuse.frontend.nvfuser.scheduling.grid_reduction import (
    combine_kernel,
    follows_partials,
    split_grid_reductions,
)
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.scheduler import UserScheduler
from distfuse.frontend.nvfuser.scheduling.stages import schedule_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.hardware import GpuSpec
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Value, upstream
from distfuse.ir.op import Opaque
from distfuse.ir.ops.leaves import Input
from distfuse.ir.shapes import Layout
from distfuse.ir.simplify import is_empty
from distfuse.planner import host_ir as h
from distfuse.runtime.jit.arguments import CheckedCall
from distfuse.runtime.jit.definition import Definition
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.plan import Plan
from distfuse.runtime.jit.planning import Specialiser
from distfuse.runtime.jit.signature import CallMetadata


def scheduled(scheduler: UserScheduler) -> FusionEntry:
    """Returns the entry to run. A hook that decided nothing leaves it to the usual planner."""
    automatic = scheduler.automatic
    call = automatic.call if automatic.is_applied else scheduler.call
    if automatic.is_applied and scheduler.is_manual:
        raise ScheduleError("a hook calls fd.sched.schedule or transforms tensors, but not both")
    automatic.finish()
    if scheduler.is_manual:
        return running(call.entry, program_of(scheduler.manual.graph, call.definition, call.gpu))
    return running(call.entry, automatic.program)


def running(entry: FusionEntry, program: h.Program | None) -> FusionEntry:
    """Returns an entry that runs this program, or without one the usual plans."""
    if program is None:
        return entry
    definition = entry.fusion.definition
    return replace(
        entry, fusion=Fusion(definition, specialiser=_FixedSpecialiser(definition, program))
    )


class _FixedSpecialiser(Specialiser):
    """Gives every call one program. It is sent only calls like the scheduled one."""

    def __init__(self, definition: Definition, program: h.Program) -> None:
        super().__init__(definition)
        self._program = program

    def plan(self, call: CheckedCall, metadata: CallMetadata) -> tuple[Plan, tuple[int, ...]]:
        return Plan(metadata.static_key, lambda *integers: (), self._program, ()), ()


def program_of(graph: ScheduledGraph, definition: Definition, gpu: GpuSpec) -> h.Program | None:
    """Builds the host program of a hand-written schedule.

    It returns None if an output's elements come from an empty tensor, as in a sum of nothing. There
    are then no loops to schedule.
    """
    if definition.updated:
        raise ScheduleError("a hand-written schedule cannot update an input: return the new value")
    if definition.meshes:
        raise ScheduleError("a hand-written schedule cannot take a sharding")
    for node in graph.nodes():
        if isinstance(node.op, Opaque):
            raise ScheduleError(f"a hand-written schedule cannot fuse {node.origin}")
    layouts = {x.value: Layout.dense(x.value.shape, x.order) for x in graph.outputs}
    stored = {x: Storage(layout) for x, layout in layouts.items() if not is_empty(x)}
    if any(is_empty(node.results[0]) for node in upstream(stored)):
        return None
    partials = {x: Storage(Layout.dense(x.shape)) for x in split_grid_reductions(graph, stored)}
    late = {x: storage for x, storage in stored.items() if follows_partials(x)}
    inputs = {x: _storage(x) for x in graph.arguments}
    steps: list[h.Step] = [*map(h.Allocate, layouts, layouts.values())]
    steps += (h.Allocate(x, storage.layout) for x, storage in partials.items())
    if stored:
        first = Segment(inputs, {x: s for x, s in (stored | partials).items() if x not in late})
        steps.append(h.Launch(first, generate(first, gpu, schedule_of(graph, first))))
    if late:
        steps += [combine_kernel(Segment(inputs | partials, late), gpu), *map(h.Free, partials)]
    outputs = [h.Output(x, x.shape, None) for x in layouts]
    return h.Program(graph.arguments, tuple(steps), tuple(outputs))


def _storage(argument: Value) -> Storage | None:
    op = argument.node.op
    assert isinstance(op, Input)
    return Storage(op.layout, op.alignment) if op.layout else None
