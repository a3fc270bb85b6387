"""Marks the collectives that have *slack*: a library call can run while they are in flight.

NCCL hides such a collective, as it does the all-reduce of one weight's gradient behind the next
one's matmul. So `planner/passes/peer_collectives.py` leaves the large ones to it. That is decided
here, on the SPMD program, since all members of a group must decide alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from distfuse.mesh.spmd import (
    LoopStep,
    ReshardStep,
    ShardedValue,
    SpmdStep,
    is_library_call,
)


def mark_slack(steps: Sequence[SpmdStep]) -> list[SpmdStep]:
    """Finds a call between the last one that a collective needs, and the first that needs it."""
    numbers = dict(zip(filter(_is_call, steps), itertools.count()))
    made_after: dict[ShardedValue, int] = {}
    for step in steps:
        latest = max((made_after.get(x, -1) for x in step.reads), default=-1)
        made_after.update(dict.fromkeys(step.writes, numbers.get(step, latest)))
    needed_by: dict[ShardedValue, int] = {}
    marked: list[SpmdStep] = []
    for step in reversed(steps):
        end = len(numbers)
        first = numbers.get(step, min((needed_by.get(x, end) for x in step.writes), default=end))
        needed_by.update({x: min(first, needed_by.get(x, end)) for x in step.reads})
        if isinstance(step, ReshardStep) and first - made_after[step.writes[0]] > 1:
            marked.append(replace(step, has_slack=True))
        else:
            marked.append(step)
    return marked[::-1]


def _is_call(step: SpmdStep) -> bool:
    return is_library_call(step) or isinstance(step, LoopStep)
