"""Turns a scheduled fusion into what a `KernelExecutor` runs for one call.

A snapshot and the call's arguments go in. An entry comes out, whose program is the hand-written
schedule's kernel, or an automatic scheduler's with the user's edits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distfuse.codegen.generate import generate
from distfuse.direct.placements import is_placed, placed_entry
from distfuse.direct.recording import Snapshot
from distfuse.direct.scheduling import Scheduling
from distfuse.frontend.nvfuser.scheduling.automatic import AutomaticScheduling
from distfuse.frontend.nvfuser.scheduling.parameters import HeuristicParams, copy_edits
from distfuse.frontend.nvfuser.scheduling.planning import program_of, running
from distfuse.frontend.nvfuser.scheduling.scheduled_call import ScheduledCall
from distfuse.frontend.nvfuser.scheduling_enums import SchedulerType
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.ir.errors import ScheduleError
from distfuse.ir.op import Opaque
from distfuse.planner import host_ir as h
from distfuse.planner.planner import plan


class AppliedScheduler(NamedTuple):
    kind: SchedulerType
    parameters: HeuristicParams


def kernel_entry(
    snapshot: Snapshot,
    scheduler: AppliedScheduler | None,
    arguments: Sequence[Any],
    device: torch.device | None,
) -> FusionEntry:
    """A fusion that nothing has scheduled is left to the usual planner."""
    call = ScheduledCall(snapshot.entry, arguments, device)
    try:
        if scheduler and snapshot.steps:
            raise ScheduleError("a fusion is scheduled automatically or by hand, but not both")
        if scheduler:
            return running(call.entry, _automatic(call, scheduler))
        if not snapshot.steps:
            return call.entry
        if is_placed(Scheduling(call.entry.records, snapshot.steps)):
            raise ScheduleError("meshes and streams are for execute, as they take several kernels")
        return _by_hand(call, snapshot)
    except ScheduleError as error:
        raise ScheduleError(f"The schedule is refused: {str(error).rstrip('.')}.") from None


def _by_hand(call: ScheduledCall, snapshot: Snapshot) -> FusionEntry:
    try:
        scheduling = Scheduling(call.entry.records, snapshot.steps, call.trace_inputs)
    except ScheduleError:
        # A free size of 0 or 1 can fold away a loop that the steps name.
        declared = [x.shape for x in call.definition.abstract_graph.inputs]
        given = [x.shape for x in call.graph.inputs]
        if not any(n != m and m in (0, 1) for xs in zip(declared, given) for n, m in zip(*xs)):
            raise
        return placed_entry(snapshot)
    return running(call.entry, program_of(scheduling.for_lowering(), call.definition, call.gpu))


def _automatic(call: ScheduledCall, scheduler: AppliedScheduler) -> h.Program | None:
    automatic = AutomaticScheduling(call)
    copy_edits(scheduler.parameters, automatic.compute_heuristics(scheduler.kind))
    automatic.schedule()
    if call.definition.meshes or any(isinstance(node.op, Opaque) for node in call.graph.nodes):
        return automatic.program
    program = automatic.program or plan(call.graph, call.gpu)
    work = [step for step in program.steps if isinstance(step, h.Work)]
    if len(work) != 1 or not isinstance(old := work[0], h.Launch):
        return automatic.program
    # A lone kernel is one step of the caller's, so it may start while the one before it ends.
    new = h.Launch(old.segment, generate(old.segment, call.gpu, old.kernel.schedule, follows=True))
    return replace(program, steps=tuple(new if step is old else step for step in program.steps))
