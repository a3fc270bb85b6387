"""Expands a formula of attention into ordinary nodes, whose values have the scores' shape.

That lets the ordinary passes and the ordinary lowering compute a mask or a score.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import Axes, Axis, Formula, Read, Variable
from distfuse.ir.ops.leaves import Constant, Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Broadcast, Permute, Reshape
from distfuse.ir.shapes import Shape

_DIMS = {Variable.QUERY: (2,), Variable.KEY: (3,)}


def expand(
    b: Builder,
    formula: Formula,
    shape: Shape,
    variables: Mapping[Variable, Value],
    captures: Sequence[tuple[Value, Axes]],
) -> Value:
    """Of `variables`, the positions are vectors, and the others have `shape`."""

    def step(x: Formula, args: list[Value]) -> Value:
        match x.op:
            case Variable():
                return b.add(Broadcast(shape, _DIMS.get(x.op, (0, 1, 2, 3))), variables[x.op])
            case Constant():
                return b.add(Broadcast(shape, ()), b.add(x.op))
            case Read(capture):
                return _read(b, shape, *captures[capture], args)
        return b.add(x.op, *args)

    return formula.fold(step)


def _read(b: Builder, shape: Shape, x: Value, axes: Axes, indices: Sequence[Value]) -> Value:
    named = [axis for axis in Axis if axis in axes]
    order = [*map(axes.index, named), *(d for d, axis in enumerate(axes) if axis is None)]
    x, dims = b.add(Permute(tuple(order)), x), tuple(map(int, named))
    if not indices:
        return b.add(Broadcast(shape, dims), x)
    # A gather along the keys reads one flat table, which includes the capture's own key axis.
    if Axis.KEY in named:
        dims, indices = dims[:-1], [b.add(Broadcast(shape, (3,)), b.add(Iota(shape[3]))), *indices]
    extents, flat = x.shape[len(dims) :], indices[0]
    for index, extent in zip(indices[1:], extents[1:]):
        tests = compose.apply(b, fn.GE, index, 0), compose.apply(b, fn.LT, index, extent)
        flat = b.add(fn.ADD, compose.apply(b, fn.MUL, flat, extent), index)
        flat = compose.apply(b, Where(), b.add(fn.BITWISE_AND, *tests), flat, -1)
    table = b.add(Reshape((*x.shape[: len(dims)], product(extents))), x)
    table = b.add(Broadcast((*shape[:3], product(extents)), (*dims, 3)), table)
    return compose.gather(b, table, flat, 3)
