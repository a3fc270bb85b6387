"""Lowering rules for what tracing adds to a model's own operators.

These are the custom operators of fx/markers.py, the gradient reductions that autograd/backward.py
appends, assertions, and the writes to inputs that functionalisation leaves at the end of a graph.
"""

from __future__ import annotations

from typing import Any

import torch

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Origin, Value, upstream
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.experts import Dispatch, Route, RoutingOp
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.ir.ops.pointwise import Cast, CastTerms, Scale
from distfuse.ir.ops.random import Normal, Uniform
from distfuse.ir.ops.reduce import SUM, Reduce
from distfuse.ir.ops.views import Reshape
from distfuse.ir.placement import Sharding
from distfuse.ir.tensor_type import TensorType
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.experts.keys import is_choice
from distfuse.pytorch.fx.experts.routing import routing_op
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.lower.lowering import Lowering, lowers


@lowers(aten.copy_.default)
def update(b: Lowering, target: Value, source: Value, non_blocking: bool = False) -> Value:
    assert isinstance(target.node.op, Input), "a functional graph writes to its inputs alone"
    new = compose.broadcast_to(b, compose.cast(b, source, target.dtype), target.shape)
    if new is not target:
        b.add(Update(position=target.node.op.position), new)
    return new


@lowers(aten._assert_async.msg)
def assertion(b: Lowering, condition: Value, message: str) -> list[Value]:
    b.require(compose.cast(b, condition, DType.b8), message)
    return []


@lowers(markers.ANNOTATE)
def annotate(b: Lowering, x: Value, number: int) -> Value:
    """Emits the annotation's IR op, such as the `Reshard` that becomes FSDP's all-gather."""
    spec = markers.spec_of(number)
    b.origin = spec.origin
    return b.add(spec.op, x)


@lowers(routing_op)
def routed(b: Lowering, op: RoutingOp, x: Value, *others: Value) -> Any:
    """Emits an op of a layer of experts. It takes a token's rows along an axis of their own."""
    b.origin = Origin(type(op).__name__, b.origin.location)
    if isinstance(op, Route) and not is_choice(b.node.all_input_nodes[0]):
        b.require(compose.apply(b, fn.GE, x, 0), "the index of an expert is negative")
    if isinstance(op, Route) or (isinstance(op, Dispatch) and op.by_row):
        k = op.routing.per_token
        x = b.add(Reshape((x.shape[0] // k, k, *x.shape[1:])), x)
    return b.add_all(op, x, *others) if isinstance(op, Route) else b.add(op, x, *others)


@lowers(markers.SCALE)
def scale(b: Lowering, x: Value, factor: Value) -> Value:
    factor = compose.cast(b, factor, x.dtype.arithmetic)
    return b.add(Scale(), x, compose.broadcast_to(b, factor, x.shape))


@lowers(markers.GENERATOR)
def generator(b: Lowering, count: int, **options: Any) -> list[Value]:
    """Replicates the seed and offset, since the backward pass may redraw on another rank."""
    state = [b.input(Input(position, TensorType(DType.i64, ()))) for position in (SEED, OFFSET)]
    return [b.add(Reshard(_replicated(b, 0)), x) for x in state] if b.meshes else state


@lowers(markers.DRAW)
def draw(b: Lowering, seed: Value, offset: Value, step: int, normal: bool, *args: Any) -> Value:
    op = (Normal if normal else Uniform)(b.dtype)
    return compose.draw(b, op, b.shape, seed, compose.apply(b, fn.ADD, offset, step))


def reduce_gradient(
    b: Lowering,
    addends: list[Value],
    sum_dtype: torch.dtype | None,
    *reshards: Sharding | None,
) -> Value:
    """Adds up a gradient's parts in `sum_dtype`, and reshards the total to each sharding in turn.

    The first reshard is what sums over the ranks. With none, as under `no_sync`, the result stays a
    partial sum. A sharding of None means replicated.
    """
    terms = [_terms(b, x, DType(sum_dtype)) if sum_dtype else x for x in addends]
    total = b.add(fn.ADD, *terms) if terms[1:] else terms[0]
    for sharding in reshards if b.meshes else ():
        total = b.add(Reshard(sharding or _replicated(b, total.ndim)), total)
    return total


def summed_in(b: Lowering, x: Value, dtype: torch.dtype) -> Value:
    """Returns `x`, whose sum over the ranks, if it needs one, is taken in the wider `dtype`."""
    return _terms(b, x, DType(dtype))


def _replicated(b: Lowering, ndim: int) -> Sharding:
    return Sharding(b.meshes[0], b.meshes[0].replicated, ndim)


lowers(reduce_gradient)(reduce_gradient)
lowers(summed_in)(summed_in)


def _terms(b: Lowering, gradient: Value, dtype: DType) -> Value:
    """Returns the gradient in `dtype`, cast before its sum over the ranks.

    The cast is pushed up past other casts and linear ops, since sharding propagation might complete
    the sum at any of them.
    """

    def is_passed(x: Value) -> bool:
        op = x.node.op
        if op.has_effects or any(y.dtype.category is not Category.FLOAT for y in x.node.args):
            return False  # such as the real part of a complex number
        if isinstance(op, Cast):  # Leaving out a rounding to 8 bits would be more than a rounding.
            return x.dtype.itemsize > 1
        return op.commutes_with(SUM) and not isinstance(op, Reduce)

    def terms(x: Value) -> Value:
        return passed.get(x) or b.add(CastTerms(dtype), x)

    if gradient.dtype.category is not Category.FLOAT:
        return gradient
    passed: dict[Value, Value] = {}
    for node in upstream([gradient], lambda x: not is_passed(x)):
        args = [*map(terms, node.args)]
        if isinstance(node.op, Scale):
            args[1] = compose.cast(b, node.args[1], dtype.arithmetic)
        passed[node.results[0]] = args[0] if isinstance(node.op, Cast) else b.add(node.op, *args)
    return terms(gradient)
