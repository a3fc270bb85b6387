"""What inspection asks of a fusion about one particular call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.runtime.jit.arguments import CheckedCall, check_call
from distfuse.runtime.jit.definition import TraceInputs
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.planning import Planned
from distfuse.runtime.jit.signature import Signature


@dataclass(frozen=True, slots=True)
class Prepared(Planned):
    device: torch.device
    compile_seconds: float


def prepared(fusion: Fusion, arguments: Sequence[Any], device: torch.device | None) -> Prepared:
    """The plan that this call will run, compiled now if it is new."""
    compiled, sizes, _ = fusion.prepare(arguments, device)
    planned = compiled.plan.at(sizes, fusion.planner.rank(compiled.device))
    return Prepared(planned.program, planned.sizes, planned.rank, compiled.device, compiled.seconds)


def constants(fusion: Fusion, arguments: Sequence[Any]) -> TraceInputs:
    """For a trace in which every size is a number."""
    return constants_in(fusion, check_call(fusion.definition, arguments, None))


def constants_in(fusion: Fusion, call: CheckedCall) -> TraceInputs:
    return Signature(fusion.definition, call, fusion.planner.measure(call), (), sharded=False).given
