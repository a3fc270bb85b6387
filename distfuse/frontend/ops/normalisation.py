"""Batch normalisation, as reductions and pointwise ops, with updates of the running statistics."""

from __future__ import annotations

from distfuse.frontend.trace.promotion import converted, promoted
from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import maximum, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import equal
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Cast, Function
from distfuse.ir.shapes import pick


@operator
def batch_norm(
    b: Tracer,
    arg: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    momentum: ScalarLike,
    eps: ScalarLike,
    training: bool,
    channels_last: bool = False,
) -> tuple[Value, Value, Value]:
    """Returns the result, the mean and 1 / sqrt(variance + eps).

    In training it also updates `running_mean` and `running_var` in place.
    """
    b.require_category(arg.dtype, Category.FLOAT)
    if arg.ndim < 2:
        raise b.error(f"it takes a batch axis and a channel axis, not the shape {list(arg.shape)}")
    channel = arg.ndim - 1 if channels_last else 1
    running = [x for x in (running_mean, running_var) if x is not None]
    if len(running) == 1:
        raise b.error("running_mean and running_var come together or not at all")
    for vector in filter(None, (weight, bias, *running)):
        problem = f"{list(vector.shape)} is not one entry for each channel of {list(arg.shape)}"
        if vector.ndim != 1:
            raise b.error(problem)
        b.require_equal(vector.shape[0], arg.shape[channel], problem)

    x = compose.cast(b, arg, arg.dtype.arithmetic)
    if running and not training:
        mean, variance = running[0], compose.cast(b, running[1], promoted(b, [x, running[1]]))
    else:
        axes = tuple(d for d in range(x.ndim) if d != channel)
        mean, squares = compose.mean_and_deviation(b, x, axes)
        count = product(pick(x.shape, axes))
        variance = compose.apply(b, fn.DIV, squares, count)
        unbiased = compose.apply(b, fn.DIV, squares, maximum(count - 1, 0))
        for old, batch in zip(running, (mean, unbiased)):
            # An empty batch has no statistics, and must not spoil those of earlier ones.
            b.update(*_blended(b, old, old if equal(count, 0) else batch, momentum))
    stable = compose.apply(b, fn.ADD, variance, *converted(b, [eps], variance.dtype))
    invstd = b.add(fn.RSQRT, stable)
    for function, operand in ((fn.SUB, mean), (fn.MUL, invstd), (fn.MUL, weight), (fn.ADD, bias)):
        if operand is not None:
            x = _per_channel(b, function, x, operand, channel)
    return x, mean, invstd


def _per_channel(b: Tracer, function: Function, x: Value, vector: Value, channel: int) -> Value:
    x, vector = converted(b, [x, vector], promoted(b, [x, vector]))
    return b.add(function, x, compose.broadcast_to(b, vector, x.shape, (channel,)))


def _blended(b: Tracer, running: Value, batch: Value, momentum: ScalarLike) -> tuple[Value, Value]:
    """Returns the input behind a running statistic, and that input's next value."""
    target = running.node.args[0] if isinstance(running.node.op, Cast) else running
    if not b.is_input(target):
        raise b.error("to be updated, a running statistic must be an input or a cast of one")
    old, new, share = converted(b, [running, batch, momentum], promoted(b, [running, batch]))
    kept = compose.apply(b, fn.MUL, old, compose.apply(b, fn.SUB, 1, share))
    blend = b.add(fn.ADD, kept, compose.apply(b, fn.MUL, new, share))
    return target, compose.cast(b, blend, target.dtype)
