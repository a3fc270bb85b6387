"""Counts the arithmetic of an SPMD program, and finds the part that several ranks repeat.

Only matmuls, attention and convolutions count. Nothing is decided from this: `explain` reports it.
"""

from __future__ import annotations

import math

from distfuse.ir.expr import Int
from distfuse.ir.graph import Origin
from distfuse.ir.ops.library import Library
from distfuse.mesh.partition_types import Arithmetic
from distfuse.mesh.spmd import ComputeStep, LoopStep, SpmdProgram
from distfuse.mesh.strategies import ShardFactor


def arithmetic_of(program: SpmdProgram) -> tuple[Arithmetic, ...]:
    """Adds up the calls that have the same origin and are sharded alike, as those of layers do."""
    totals: dict[tuple[Origin, int, tuple[str, ...]], Int] = {}
    for outer in program.steps:
        for step in outer.steps if isinstance(outer, LoopStep) else [outer]:
            if not (isinstance(step, ComputeStep) and isinstance(op := step.node.op, Library)):
                continue
            if (flops := op.flops(*(x.shape for x in step.node.args))) == 0:
                continue
            mesh = step.writes[0].mesh
            axes = zip(mesh.names, mesh.shape, step.choices)
            whole = {name: n for name, n, x in axes if n > 1 and not isinstance(x, ShardFactor)}
            key = step.origin, math.prod(whole.values()), (*whole,)
            totals[key] = totals.get(key, 0) + flops
    return tuple(Arithmetic(*key, flops) for key, flops in totals.items())
