"""Makes the inputs for a concrete trace, in which every size is the number that one call has.

A fusion and a call's arguments go in, and `TraceInputs` for `Definition.trace` come out. The hooks,
`fd.segment`, inspection and autograd trace this way. Plans may have symbolic sizes instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distfuse.runtime.jit.arguments import CheckedCall, check_call
from distfuse.runtime.jit.definition import TraceInputs
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.signature import Signature


def concrete_inputs(fusion: Fusion, arguments: Sequence[Any]) -> TraceInputs:
    """Checks the arguments, and returns the inputs of their concrete trace."""
    return concrete_inputs_of(fusion, check_call(fusion.definition, arguments, None))


def concrete_inputs_of(fusion: Fusion, call: CheckedCall) -> TraceInputs:
    """The same for a call that has been checked already."""
    metadata = fusion.specialiser.measure(call)
    return Signature(fusion.definition, call, metadata, (), sharded=False).trace_inputs
