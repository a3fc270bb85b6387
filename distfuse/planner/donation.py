"""Lets a kernel write a result over a large input that nothing reads afterwards.

The emitter shows it the scheduled kernels in order. Only an input that the kernel reads through a
`Donate` is considered, as when the gradient of some logits takes their place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distfuse.codegen.domain import find_domain
from distfuse.codegen.schedule import Memory, Schedule
from distfuse.codegen.segment import Segment
from distfuse.ir.graph import Node, Value
from distfuse.ir.ops.annotations import Donate
from distfuse.ir.ops.library import Gemm
from distfuse.planner.fusion.horizontal import Scheduled
from distfuse.planner.layouts import MemoryPlan


def with_donations(parts: Sequence[Scheduled | Node], memory: MemoryPlan) -> list[Scheduled | Node]:
    live = {strided.base for strided in memory.views.values()}
    backwards: list[Scheduled | Node] = []
    for part in reversed(parts):
        if not isinstance(part, Node):
            segment, schedule = part
            donors = [x.args[0] for x in segment.nodes if isinstance(x.op, Donate)]
            for old in (x for x in donors if x in segment.inputs and x not in live):
                if schedule and (new := _heir(segment, schedule, old)):
                    part = replace(segment, donated=((new, old),)), schedule
            live.update(segment.inputs)
        backwards.append(part)
    return backwards[::-1]


def _heir(segment: Segment, schedule: Schedule, old: Value) -> Value | None:
    """Returns an output of which each thread writes only elements that it alone has read."""
    if not isinstance(old.node.op, Gemm) or segment.overwritten or segment.partial_updates:
        return None
    # A kernel that passes over a row again must do so from its copy on the chip.
    is_buffered = any(
        stage.memory is not Memory.GLOBAL and any(x.value is old for x in stage.targets)
        for stage in schedule.stages
    )
    is_safe = schedule.scheduler == "pointwise" or (schedule.scheduler == "rows" and is_buffered)
    if not is_safe or (domain := find_domain(segment)) is None:
        return None
    read = {at for value, at, _ in domain.operands if value is old}
    for new, computation in ((x.target.value, x) for x in domain.outputs):
        is_alike = new.type == old.type and segment.outputs[new] == segment.inputs[old]
        if is_alike and read == {computation.element.at}:
            return new
    return None
