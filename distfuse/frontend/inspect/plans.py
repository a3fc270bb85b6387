"""What inspection asks of a fusion about one particular call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distfuse.runtime.jit.arguments import CheckedCall, check_call
from distfuse.runtime.jit.definition import TraceInputs
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.signature import Signature


def constants(fusion: Fusion, arguments: Sequence[Any]) -> TraceInputs:
    """For a trace in which every size is a number."""
    return constants_in(fusion, check_call(fusion.definition, arguments, None))


def constants_in(fusion: Fusion, call: CheckedCall) -> TraceInputs:
    metadata = fusion.planner.measure(call)
    return Signature(fusion.definition, call, metadata, (), sharded=False).trace_inputs
