"""The call that a `schedule` hook runs for: its arguments, its GPU and its graph.

`hooks.py` makes it, and both manual and automatic scheduling read it. All its sizes are constants.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.trace.concrete import concrete_inputs_of
from distfuse.hardware import GpuSpec
from distfuse.ir.graph import Graph
from distfuse.runtime.backends.choice import gpu_for
from distfuse.runtime.jit.arguments import CheckedCall, check_call
from distfuse.runtime.jit.definition import Definition, TraceInputs


@dataclass(frozen=True)
class ScheduledCall:
    """The arguments are checked, and the graph is traced, only when the hook needs them."""

    entry: FusionEntry
    arguments: Sequence[Any]
    device: torch.device | None

    @property
    def definition(self) -> Definition:
        return self.entry.fusion.definition

    @functools.cached_property
    def gpu(self) -> GpuSpec:
        return gpu_for(self._checked.device)

    @functools.cached_property
    def trace_inputs(self) -> TraceInputs:
        return concrete_inputs_of(self.entry.fusion, self._checked)

    @functools.cached_property
    def graph(self) -> Graph:
        return self.definition.trace(self.trace_inputs)

    @functools.cached_property
    def _checked(self) -> CheckedCall:
        return check_call(self.definition, self.arguments, self.device)
