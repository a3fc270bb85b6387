"""What runs in place of a definition, once its hook has scheduled it."""

from __future__ import annotations

from dataclasses import replace

from distfuse.codegen.generate import generate
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.segment import Segment, Storage
from distfuse.frontend.cache import entry_of
from distfuse.frontend.rewriting import Writer
from distfuse.frontend.scheduling import accesses
from distfuse.frontend.scheduling.scheduler import Scheduler
from distfuse.frontend.scheduling.stages import schedule_of
from distfuse.frontend.scheduling.workpiece import Workpiece
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Value
from distfuse.ir.op import Opaque
from distfuse.ir.ops.leaves import Input
from distfuse.ir.shapes import Layout
from distfuse.ir.simplify import is_empty
from distfuse.plan import host_ir as h
from distfuse.runtime.arguments import Call
from distfuse.runtime.backends.choice import gpu_for
from distfuse.runtime.definition import Definition
from distfuse.runtime.fusion import Fusion
from distfuse.runtime.fusion_cache import Entry
from distfuse.runtime.planning import Plan, Planner
from distfuse.runtime.signature import Measures


def scheduled(scheduler: Scheduler, entry: Entry) -> Entry:
    """A hook that decided nothing leaves the definition to the automatic schedulers."""
    definition = entry.fusion.definition
    if scheduler.is_automatic and scheduler.is_manual:
        raise ScheduleError("a hook calls fd.sched.schedule or transforms tensors, but not both")
    if scheduler.heuristics and not scheduler.is_automatic:
        raise ScheduleError("the hook computed heuristics, but no fd.sched.schedule() applied them")
    if scheduler.is_manual:
        program = _program(scheduler.workpiece, definition, gpu_for(scheduler.call.device))
    elif scheduler.tuned:
        program = scheduler.tuned
    else:
        return _returning_statistics(entry) if scheduler.is_automatic else entry
    return replace(entry, fusion=Fusion(definition, planner=_FixedPlanner(definition, program)))


def _returning_statistics(entry: Entry) -> Entry:
    """As in nvFuser, the running statistics that a batch norm updates come first."""
    writer, records = Writer(), entry.records
    norms = [r for r in records if r.name == "ops.batch_norm" and r.arguments["training"]]
    running = [r.arguments[name] for r in norms for name in ("running_mean", "running_var")]
    if not any(running):
        return entry
    for record in (r for r in records if r.name != "add_output"):
        writer.copy(record)
    for statistic in filter(None, running):
        writer.add("add_output", norms[0].origin, statistic)
    for record in (r for r in records if r.name == "add_output"):
        writer.copy(record)
    return entry_of(writer.records)


class _FixedPlanner(Planner):
    """For the calls that are like the one that was scheduled."""

    def __init__(self, definition: Definition, program: h.Program) -> None:
        super().__init__(definition)
        self._program = program

    def plan(self, call: Call, measures: Measures) -> tuple[Plan, tuple[int, ...]]:
        return Plan(measures.form, lambda *integers: (), self._program, ()), ()


def _program(workpiece: Workpiece, definition: Definition, gpu: GpuSpec) -> h.Program:
    if definition.updated or definition.meshes:
        raise ScheduleError("a hand-written schedule cannot update an input or take a sharding")
    for node in workpiece.nodes():
        if isinstance(node.op, Opaque):
            raise ScheduleError(f"a hand-written schedule cannot fuse {node.origin}")
    layouts = {x.value: Layout.dense(x.value.shape, x.order) for x in workpiece.outputs}
    steps: list[h.Step] = [*map(h.Allocate, layouts, layouts.values())]
    if stored := {x: Storage(layout) for x, layout in layouts.items() if not is_empty(x)}:
        segment = Segment({x: _storage(x) for x in workpiece.arguments}, stored)
        kernel = generate(segment, gpu, schedule_of(workpiece))
        accesses.check_vectors(segment, kernel.schedule)
        accesses.check_asynchronous_copies(workpiece, kernel.source)
        steps.append(h.Launch(segment, kernel))
    outputs = [h.Output(x, x.shape, None) for x in layouts]
    return h.Program(workpiece.arguments, tuple(steps), tuple(outputs))


def _storage(argument: Value) -> Storage | None:
    op = argument.node.op
    assert isinstance(op, Input)
    return Storage(op.layout, op.alignment) if op.layout else None
