"""What inspection asks of a fusion about one particular call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.expr import Int, substitute, symbols
from distfuse.ir.guards import Size
from distfuse.plan.host_ir import Program
from distfuse.runtime.arguments import check_call
from distfuse.runtime.definition import Given
from distfuse.runtime.fusion import Fusion
from distfuse.runtime.signature import Signature


@dataclass(frozen=True, slots=True)
class Prepared:
    program: Program
    device: torch.device
    compile_seconds: float
    sizes: tuple[int, ...]

    def evaluate(self, x: Int) -> int:
        """In this call. A size's `current` value is that of the call which made the plan."""
        sizes = (s for s in symbols(x) if isinstance(s, Size))
        value = substitute(x, {s: self.sizes[s.guards.sizes.index(s)] for s in sizes})
        assert isinstance(value, int)
        return value


def prepared(fusion: Fusion, arguments: Sequence[Any], device: torch.device | None) -> Prepared:
    """The plan that this call will run, compiled now if it is new."""
    plan, sizes = fusion._prepare(None, arguments, device)
    return Prepared(plan.program, plan.device, plan.seconds, sizes)


def constants(fusion: Fusion, arguments: Sequence[Any]) -> Given:
    """For a trace in which every size is a number."""
    call = check_call(fusion.definition, arguments, None)
    return Signature(fusion.definition, call, fusion._measure(call), (), sharded=False).given
