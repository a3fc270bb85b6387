"""Algebraic simplification and constant folding, which `Builder` applies to each new node.

A law looks at one node, whose operands are already simplified, and may return an equal value to use
in its place. No law removes a rounding that the program asked for.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Protocol

from distfuse.ir.dtypes import Category, DType, Number
from distfuse.ir.expr import Expr, Int, maximum, memoised, minimum, product
from distfuse.ir.graph import Node, Value
from distfuse.ir.guards import at_most, equal, less, specialise
from distfuse.ir.op import Op, Pointwise, View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Constant, Iota
from distfuse.ir.ops.pointwise import Cast, CastTerms, Copy, Where
from distfuse.ir.ops.reduce import PROD, SUM, Reduce
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.shapes import Shape


class NodeFactory(Protocol):
    """What a law needs to make its replacement. `Builder` provides it, and simplifies in turn."""

    def add(self, op: Op, *args: Value) -> Value: ...

    def constant(self, value: Number | Expr, dtype: DType) -> Value: ...


def simplify(b: NodeFactory, node: Node) -> Value | None:
    """Returns a simpler value that equals the node's result, or None if no law applies."""
    op, result = node.op, node.results[0]
    if isinstance(op, Copy) or not isinstance(op, Pointwise | View | Reduce):
        return None
    if is_empty(result) and not (isinstance(op, Broadcast) and not op.dims):
        return _filled(b, result, 0)
    if isinstance(op, View):
        return _simplify_view(b, op, node.args, result)
    if isinstance(op, Reduce):
        return _simplify_reduction(b, op, node.args[0], result)
    return _simplify_pointwise(b, op, node.args, result)


def constant_in(value: Value) -> Number | Expr | None:
    """Returns the constant if `value` is a constant or a broadcast of one, and otherwise None."""
    node = value.node.args[0].node if isinstance(value.node.op, Broadcast) else value.node
    return node.op.value if isinstance(node.op, Constant) else None


def is_empty(value: Value) -> bool:
    return _has_no_elements(value.shape)


@memoised
def _has_no_elements(shape: Shape) -> bool:
    return any(equal(extent, 0) for extent in shape)


def _filled(b: NodeFactory, like: Value, number: Number | Expr) -> Value:
    return b.add(Broadcast(like.shape, ()), b.constant(number, like.dtype))


def _simplify_view(
    b: NodeFactory, op: View, args: tuple[Value, ...], result: Value
) -> Value | None:
    x = args[0]
    match op, x.node.op:
        case Reshape() | Broadcast(), _ if x.shape == result.shape:
            return x
        case Slice(start=0, step=1), _ if x.shape == result.shape:
            return x
        case Permute(dims), _ if dims == tuple(range(x.ndim)):
            return x
        case Cat(), _ if len(args) == 1:
            return x
        case Cat(), _ if any(map(is_empty, args)):
            return b.add(op, *(arg for arg in args if not is_empty(arg)))
        case Reshape(), Reshape():
            return b.add(op, *x.node.args)
        case Permute(outer), Permute(inner):
            return b.add(Permute(tuple(inner[d] for d in outer)), *x.node.args)
        case Broadcast(shape, outer), Broadcast(dims=inner):
            return b.add(Broadcast(shape, tuple(outer[d] for d in inner)), *x.node.args)
        case Reshape() | Permute() | Slice(), Broadcast(dims=()):
            return b.add(Broadcast(result.shape, ()), *x.node.args)
        case Reshape(shape), Broadcast(dims=dims) if product(x.shape) == product(
            x.shape[d] for d in dims
        ):
            return b.add(Reshape(shape), *x.node.args)
    return None


def _simplify_reduction(b: NodeFactory, op: Reduce, x: Value, result: Value) -> Value | None:
    if is_empty(x):
        return _filled(b, result, op.combiner.identity(x.dtype))
    if all(x.shape[d] == 1 for d in op.dims):
        return b.add(Reshape(result.shape), x)
    if op.combiner == SUM and (chosen := _sum_of_one_hot(b, op, x, result)):
        return chosen
    producer = x.node.op
    if (
        isinstance(producer, Broadcast)
        and set(producer.dims).isdisjoint(op.dims)
        and op.combiner != PROD
    ):
        dims = tuple(map(op.kept(x.ndim).index, producer.dims))
        each = b.add(Broadcast(result.shape, dims), *x.node.args)
        if op.combiner != SUM or x.dtype.category is Category.BOOL:
            return each
        if x.dtype.category is not Category.COMPLEX:  # Complex multiplication turns inf to NaN.
            count = b.add(
                Cast(x.dtype), b.constant(product(x.shape[d] for d in op.dims), DType.i64)
            )
            return b.add(fn.MUL, each, b.add(Broadcast(result.shape, ()), count))
    return None


def _sum_of_one_hot(b: NodeFactory, op: Reduce, x: Value, result: Value) -> Value | None:
    """Rewrites the sum over i of where(i == k, v, 0) to where(k in range, v, 0).

    The gradient of cross-entropy has this pattern.
    """
    if not isinstance(x.node.op, Where) or x.node.args[0].node.op != fn.EQ:
        return None
    test, chosen, other = x.node.args
    broadcasts = [value.node for value in (*test.node.args, chosen)]
    axes = [node.op.dims for node in broadcasts if isinstance(node.op, Broadcast)]
    if len(axes) < 3 or axes[0] != op.dims or not isinstance(broadcasts[0].args[0].node.op, Iota):
        return None
    if constant_in(other) != 0 or op.dims[0] in (*axes[1], *axes[2]):
        return None
    k, v = (
        b.add(Broadcast(result.shape, tuple(map(op.kept(x.ndim).index, dims))), *node.args)
        for node, dims in zip(broadcasts[1:], axes[1:])
    )
    low, high = (_filled(b, k, bound) for bound in (0, x.shape[op.dims[0]]))
    inside = b.add(fn.BITWISE_AND, b.add(fn.GE, k, low), b.add(fn.LT, k, high))
    return b.add(Where(), inside, v, _filled(b, v, 0))


def _simplify_pointwise(
    b: NodeFactory, op: Pointwise, args: tuple[Value, ...], result: Value
) -> Value | None:
    x, constants = args[0], [constant_in(arg) for arg in args]
    if isinstance(op, Cast) and x.dtype is op.to:
        return x
    if (
        isinstance(op, Cast)
        and isinstance(x.node.op, Cast)
        and not isinstance(x.node.op, CastTerms)  # The ranks' sum comes between the two.
        and x.dtype.holds_all_of(x.node.args[0].dtype)
    ):
        return b.add(op, *x.node.args)
    if op == fn.POW and constants[1] in (1, 2):
        return x if constants[1] == 1 else b.add(fn.MUL, x, x)
    if None in constants:
        return None
    if not any(isinstance(c, Expr) for c in constants):
        known = [
            Constant(c, arg.dtype) for c, arg in zip(constants, args, strict=True) if c is not None
        ]
        return _filled(
            b, result, op.reference(specialise, *(c.reference(specialise) for c in known)).item()
        )
    if all(v.dtype.category is Category.INTEGER for v in (*args, result)) and op in _ON_EXTENTS:
        extent = _ON_EXTENTS[op](*constants)
        return None if extent is None else _filled(b, result, extent)
    return None


def _toward_zero(floored: Callable[[Int, Int], Int]) -> Callable[[Int, Int], Int | None]:
    """Derives C's truncating division or remainder from Python's flooring one."""

    def divide(a: Int, b: Int) -> Int | None:
        if not less(0, b):
            return None
        return floored(a, b) if at_most(0, a) else -floored(-a, b) if less(a, 0) else None

    return divide


# Arithmetic on sizes folds into symbolic expressions, so that its results can be sizes too.
_ON_EXTENTS: dict[Op, Callable[..., Int | None]] = {
    fn.NEG: operator.neg,
    fn.ABS: lambda a: maximum(a, -a),
    fn.ADD: operator.add,
    fn.SUB: operator.sub,
    fn.MUL: operator.mul,
    fn.DIV: _toward_zero(operator.floordiv),
    fn.MOD: _toward_zero(operator.mod),
    fn.REMAINDER: lambda a, b: a % b if less(0, b) else None,
    **dict.fromkeys([fn.MAXIMUM, fn.RELU, fn.CLAMP_MIN], maximum),
    **dict.fromkeys([fn.MINIMUM, fn.CLAMP_MAX], minimum),
    Cast(DType.i64): lambda extent: extent,
}
