"""Finds the inputs whose memory layout could change how a replicated value is rounded."""

from __future__ import annotations

from distfuse.ir.dtypes import Category
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Annotation
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.placement import Replicate
from distfuse.mesh.spmd import Compute, Leg, ShardedValue, SpmdProgram, communicates


def free_layouts(itinerary: SpmdProgram) -> frozenset[int] | None:
    """The positions of the inputs that may lie differently on each rank. None means all.

    A kernel's schedule follows the layouts of all its inputs, and any kernel might also compute a
    replica. So an input is free only if it is just sent, or read by library calls that compute
    none, as a tensor-parallel weight or a cache of keys is.
    """
    if not any(map(_rounds_replica, itinerary.legs)):
        return None
    views: dict[ShardedValue, int] = {
        held: value.node.op.position
        for value, held in itinerary.inputs.items()
        if isinstance(value.node.op, Input)
    }
    free = set(views.values())
    for leg in itinerary.legs:
        read = [views[x] for x in leg.reads if x in views]
        if not read or communicates(leg):
            continue
        op = leg.node.op if isinstance(leg, Compute) else None
        if len(leg.reads) == 1 and (op is None or isinstance(op, View | Annotation)):
            views[leg.writes[0]] = read[0]
        elif not isinstance(op, Library) or _rounds_replica(leg):
            free.difference_update(read)
    return frozenset(free)


def _rounds_replica(leg: Leg) -> bool:
    """Whether several ranks do the same floating-point arithmetic."""
    if not isinstance(leg, Compute) or isinstance(leg.node.op, View | Annotation | Cast | Copy):
        return False
    return any(x.value.dtype.category >= Category.FLOAT for x in leg.reads) and any(
        p == Replicate() and ranks > 1
        for x in leg.writes
        for p, ranks in zip(x.placements, x.mesh.shape)
    )
