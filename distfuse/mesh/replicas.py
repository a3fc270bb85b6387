"""Finds the inputs whose memory layout cannot change how a replicated value is rounded.

Each rank computes its own copy of a replicated value, and the copies are equal bit for bit only if
the ranks run the same kernels. So the runtime makes strided inputs contiguous, except those that
this analysis of the SPMD program finds free.
"""

from __future__ import annotations

from distfuse.ir.dtypes import Category
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Annotation
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.placement import Replicate
from distfuse.mesh.spmd import ComputeStep, ShardedValue, SpmdProgram, SpmdStep, communicates


def free_layouts(program: SpmdProgram) -> frozenset[int] | None:
    """The positions of the inputs whose layout may differ between ranks. None means all.

    A kernel's schedule follows the layouts of all its inputs, and any kernel might also compute a
    replica. So an input is free only if it is just sent, or is read by library calls that compute
    no replica, as a tensor-parallel weight or a KV cache is.
    """
    if not any(map(_rounds_replica, program.steps)):
        return None
    views: dict[ShardedValue, int] = {
        sharded: value.node.op.position
        for value, sharded in program.inputs.items()
        if isinstance(value.node.op, Input)
    }
    free = set(views.values())
    for step in program.steps:
        read = [views[x] for x in step.reads if x in views]
        if not read or (communicates(step) and not isinstance(step, ComputeStep)):
            continue
        op = step.node.op if isinstance(step, ComputeStep) else None
        if len(step.reads) == 1 and (op is None or isinstance(op, View | Annotation)):
            views[step.writes[0]] = read[0]
        elif not isinstance(op, Library) or communicates(step) or _rounds_replica(step):
            free.difference_update(read)
    return frozenset(free)


def _rounds_replica(step: SpmdStep) -> bool:
    """Whether several ranks do the same floating-point arithmetic."""
    if not isinstance(step, ComputeStep) or isinstance(
        step.node.op, View | Annotation | Cast | Copy
    ):
        return False
    return any(x.value.dtype.category >= Category.FLOAT for x in step.reads) and any(
        p == Replicate() and ranks > 1
        for x in step.writes
        for p, ranks in zip(x.placements, x.mesh.shape)
    )
