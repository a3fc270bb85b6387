"""Finds the small buffers that a host function can pass on instead of freeing them.

Allocating and freeing a tensor costs the host about half a launch, and a kernel often has several
small results, such as a reduction's partial sums. Equal layers need equal ones, in turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.planner import host_ir as h

_MAX_BYTES = 2 << 20  # A buffer that waits for its next use adds to the peak.


def donors(program: h.Program) -> dict[Value, Value]:
    """Maps a value to the earlier one whose buffer it takes. Only kernels touch either of them."""
    if any(isinstance(step, h.GetStream) for step in program.steps):
        return {}
    others = (x for x in program.steps if not isinstance(x, h.Allocate | h.Launch | h.Free))
    shared = {*(x for step in others for x in h.touched(step)), *(x.value for x in program.outputs)}
    kinds: dict[Value, Hashable] = {}
    free, found = defaultdict[Hashable, list[Value]](list), {}
    for step in program.steps:
        match step:
            case h.Allocate(value, layout) if value not in shared and _is_small(value):
                kinds[value] = kind = value.type, layout
                if free[kind]:
                    found[value] = free[kind].pop()
            case h.Free(value) if value in kinds:
                free[kinds[value]].append(value)
    return found


def _is_small(value: Value) -> bool:
    nbytes = product(value.shape) * value.dtype.itemsize
    return isinstance(nbytes, int) and nbytes <= _MAX_BYTES
