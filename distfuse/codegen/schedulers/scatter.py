"""The scheduler for a scatter, which is always alone in its segment: one thread for each value."""

from __future__ import annotations

from distfuse.codegen.schedule import Axis, Binding, Memory, Nest, Schedule, Stage, Target
from distfuse.ir.expr import product
from distfuse.ir.graph import Value

_THREADS = 256


def build(result: Value) -> Schedule:
    nest = Nest.over(Axis("i", product(result.node.args[-1].shape))).split(0, _THREADS)
    target = Target(result, tuple(range(result.ndim)))
    return Schedule(
        "scatter", (Stage((target,), nest.bind(Binding.GRID_X, Binding.BLOCK_X), Memory.GLOBAL),)
    )
