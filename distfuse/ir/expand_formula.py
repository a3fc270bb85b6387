"""Expands a formula of attention into ordinary nodes, whose values have the scores' shape.

That lets the ordinary passes and the ordinary lowering compute a mask or a score.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.graph import Value
from distfuse.ir.ops.attention.formulas import Axes, Axis, Formula, Read, Variable
from distfuse.ir.ops.leaves import Constant
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Broadcast, Permute
from distfuse.ir.shapes import Shape

_DIMS = {Variable.QUERY: (2,), Variable.KEY: (3,)}


def expand(
    b: Builder,
    formula: Formula,
    shape: Shape,
    variables: Mapping[Variable, Value],
    captures: Sequence[tuple[Value, Axes]] | Mapping[int, tuple[Value, Axes]],
) -> Value:
    """Of `variables`, the positions are vectors, and the others have `shape`."""

    def step(x: Formula, args: list[Value]) -> Value:
        match x.op:
            case Variable():
                return b.add(Broadcast(shape, _DIMS.get(x.op, (0, 1, 2, 3))), variables[x.op])
            case Constant():
                return b.add(Broadcast(shape, ()), b.add(x.op))
            case Read(capture):
                return _broadcast(b, shape, *captures[capture])
        return b.add(x.op, *args)

    return formula.fold(step)


def _broadcast(b: Builder, shape: Shape, capture: Value, axes: Axes) -> Value:
    in_order = b.add(Permute(tuple(map(axes.index, sorted(axes)))), capture)
    return b.add(Broadcast(shape, tuple(map(int, sorted(axes)))), in_order)


def sum_to_capture(b: Builder, terms: Value, axes: Axes) -> Value:
    """Sums a term for each score into the gradient of a capture that has these axes."""
    total = compose.reduce(b, SUM, terms, tuple(int(x) for x in Axis if x not in axes))
    return b.add(Permute(tuple(map(sorted(axes).index, axes))), total)
