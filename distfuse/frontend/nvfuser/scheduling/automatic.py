"""The calls of `fd.sched` that ask about the automatic schedulers, and apply them.

If a hook edits a scheduler's parameters, the call is planned here and its main kernel is generated
again with the edits. `planning.py` takes that program.
"""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace

from distfuse.codegen.generate import generate
from distfuse.frontend.nvfuser.scheduling.heuristics import KernelHeuristics
from distfuse.frontend.nvfuser.scheduling.matmul_heuristics import MatmulHeuristics
from distfuse.frontend.nvfuser.scheduling.matmul_parameters import MatmulParams
from distfuse.frontend.nvfuser.scheduling.parameters import (
    HeuristicParams,
    PointwiseParams,
    ReductionParams,
    SchedulerHyperParameters,
    edited,
    edits,
)
from distfuse.frontend.nvfuser.scheduling.scheduled_call import ScheduledCall
from distfuse.frontend.nvfuser.scheduling.scheduler_types import (
    matmul_launches,
    scheduler_type_of,
    why_no_matmul,
)
from distfuse.frontend.nvfuser.scheduling_enums import SchedulerType
from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.rewriting import RecordWriter
from distfuse.ir.errors import ScheduleError
from distfuse.ir.op import Opaque
from distfuse.ir.simplify import is_empty
from distfuse.planner import host_ir as h
from distfuse.planner.fusion.matmul_policy import MatmulMode
from distfuse.planner.planner import plan


class AutomaticScheduling:
    METHODS = (
        *("can_schedule", "find_compatible_schedulers", "schedule", "schedule_hyperparameters"),
        *(f"compute_{kind}_heuristics" for kind in ("pointwise", "reduction", "matmul")),
    )

    def __init__(self, call: ScheduledCall) -> None:
        self._original_call = call
        self._hyper = SchedulerHyperParameters()
        self._followed: dict[str, int] = {}  # the hyperparameters that have been applied
        self._computed: tuple[h.Program, KernelHeuristics | MatmulHeuristics] | None = None
        self._has_computed = self.is_applied = False
        self._as_applied = ""  # the computed parameters, as `schedule` found them
        self.program: h.Program | None = None  # None leaves the call to the usual planner.

    @functools.cached_property
    def call(self) -> ScheduledCall:
        recorded, entry = self._original_call, _returning_statistics(self._original_call.entry)
        return recorded if entry is recorded.entry else replace(recorded, entry=entry)

    def can_schedule(self, scheduler_type: SchedulerType) -> tuple[bool, str]:
        kind, reason = scheduler_type_of(self.call.graph)
        if scheduler_type is SchedulerType.matmul:
            reason = self._why_no_matmul
        elif scheduler_type is kind is not SchedulerType.none:
            reason = ""
        return not reason, reason and f"{scheduler_type} does not apply: {reason}"

    def find_compatible_schedulers(self) -> list[SchedulerType]:
        """As in nvFuser, a matmul that has nothing to fuse is listed only as a library call."""
        kind, _ = scheduler_type_of(self.call.graph)
        if kind is not SchedulerType.none:
            return [kind]
        return [] if self._why_no_matmul else [SchedulerType.matmul]

    def schedule_hyperparameters(self) -> SchedulerHyperParameters:
        return self._hyper

    def compute_pointwise_heuristics(self) -> HeuristicParams:
        return self._parameters(SchedulerType.pointwise, PointwiseParams)

    def compute_reduction_heuristics(self) -> HeuristicParams:
        return self._parameters(SchedulerType.reduction, ReductionParams)

    def compute_matmul_heuristics(self) -> HeuristicParams:
        return self._parameters(SchedulerType.matmul, MatmulParams)

    def compute_heuristics(self, kind: SchedulerType) -> HeuristicParams:
        """The parameters of any scheduler. They are blank if its kernel has none to edit."""
        self._has_computed = True
        self._computed = self._compute(kind) if self._applies(kind) else None
        return self._computed[1].parameters if self._computed else HeuristicParams()

    def schedule(self, heuristic: SchedulerType | None = None) -> None:
        """Applies a scheduler, or without a `heuristic` the parameters computed before."""
        if (heuristic is not None) == self._has_computed:
            raise ScheduleError("it takes a SchedulerType or computed heuristics, and not both")
        if heuristic is not None and self._applies(heuristic):
            is_usual = heuristic is not SchedulerType.matmul and not edited(self._hyper)
            self._computed = None if is_usual else self._compute(heuristic)
        if self._computed:
            self.program = self._edited(*self._computed)
            self._as_applied = repr(self._computed[1].parameters)
        self.is_applied = True

    def finish(self) -> None:
        """Runs after the hook, and raises or warns about settings that were never applied."""
        if self._has_computed and not self.is_applied:
            raise ScheduleError(
                "the hook computed heuristics, but no fd.sched.schedule() applied them"
            )
        if self._computed and repr(self._computed[1].parameters) != self._as_applied:
            warnings.warn("Parameters set after fd.sched.schedule() have no effect.", stacklevel=2)
        if edits(self._hyper) != self._followed:
            warnings.warn(
                "The scheduler hyperparameters have no effect here. They shape one pointwise or "
                "reduction kernel, if they are set before fd.sched.schedule or its heuristics.",
                stacklevel=2,
            )

    @functools.cached_property
    def _fused(self) -> h.Program:
        return plan(self.call.graph, self.call.gpu, matmuls=MatmulMode.FUSED)

    @functools.cached_property
    def _why_no_matmul(self) -> str:
        if self.call.definition.meshes:
            return "the definition is sharded"
        return why_no_matmul(self.call.graph, lambda: self._fused)

    def _applies(self, kind: SchedulerType) -> bool:
        """Raises if the scheduler does not apply, except in a call with an empty input.

        An empty input can fold the fusion into another kind, which is no fault of the hook's.
        """
        applies, reason = self.can_schedule(kind)
        if not applies and not any(map(is_empty, self.call.graph.inputs)):
            raise ScheduleError(reason)
        if not applies:
            self._followed = edits(self._hyper)
        return applies

    def _parameters(self, kind: SchedulerType, blank: type[HeuristicParams]) -> HeuristicParams:
        if self._has_computed or self.is_applied:
            raise ScheduleError("a hook computes heuristics only once, before it applies them")
        self._has_computed = True
        if not self._applies(kind):
            return blank()
        self._computed = self._compute(kind)
        if not self._computed or not isinstance(self._computed[1].parameters, blank):
            raise ScheduleError(
                "a sharded definition, or a kernel of outputs that differ in size, has no "
                "parameters to edit"
            )
        return self._computed[1].parameters

    def _compute(
        self, kind: SchedulerType
    ) -> tuple[h.Program, KernelHeuristics | MatmulHeuristics] | None:
        graph, gpu = self.call.graph, self.call.gpu
        if kind is SchedulerType.matmul:
            (launch,) = matmul_launches(self._fused)
            return self._fused, MatmulHeuristics(launch, gpu)
        if self.call.definition.meshes or any(isinstance(n.op, Opaque) for n in graph.nodes):
            return None
        if not (heuristics := KernelHeuristics.of_main_kernel(program := plan(graph, gpu), gpu)):
            return None
        heuristics.follow(self._hyper)
        self._followed = edits(self._hyper)
        return program, heuristics

    def _edited(
        self, program: h.Program, heuristics: KernelHeuristics | MatmulHeuristics
    ) -> h.Program:
        if not (schedule := heuristics.schedule()):
            return program
        old = heuristics.launch
        new = h.Launch(old.segment, generate(old.segment, self.call.gpu, schedule))
        return replace(program, steps=tuple(new if x is old else x for x in program.steps))


def _returning_statistics(entry: FusionEntry) -> FusionEntry:
    """Makes the running statistics that batch norms update the first outputs, as in nvFuser."""
    writer, records = RecordWriter(), entry.records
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
