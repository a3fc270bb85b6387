"""Scaled dot-product attention and its gradients, on tensors [..., heads, length, width].

Each op becomes one node, with reshapes around it that leave it a single batch axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.builder import mismatch
from distfuse.ir.compose import common_seed
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.guards import is_known, specialise
from distfuse.ir.ops.attention.formulas import Axes, Axis, Variable, apply, read, variable
from distfuse.ir.ops.attention.masks import CAUSAL, all_of
from distfuse.ir.ops.attention.op import Attention, AttentionBackward, AttentionPass
from distfuse.ir.ops.attention.seeded import SeededAttention, SeededAttentionBackward
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import ADD, MUL, Cast
from distfuse.ir.ops.views import Cat, Reshape, Slice
from distfuse.ir.shapes import Shape

Options = Sequence[ScalarLike | None]  # dropout_p, is_causal and scale


@operator
def sdpfa_fwd(
    b: Tracer,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: ScalarLike | None = None,
    is_causal: ScalarLike | None = None,
    scale: ScalarLike | None = None,
) -> tuple[Value, Value, Value, Value]:
    """Returns the output, its log-sum-exp, and the dropout's seed and offset (or zeros)."""
    output, log_sum_exp, pair = forward(b, query, key, value, (dropout_p, is_causal, scale))
    seed, offset = (b.add(Reshape(()), b.add(Slice(0, k, 1), pair)) for k in range(2))
    return output, log_sum_exp, seed, offset


@operator
def sdpfa_bwd(
    b: Tracer,
    grad_output: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    log_sumexp: Value,
    dropout_p: ScalarLike | None = None,
    is_causal: ScalarLike | None = None,
    philox_seed: Value | ScalarLike | None = None,
    philox_offset: Value | ScalarLike | None = None,
    scale: ScalarLike | None = None,
) -> tuple[Value, Value, Value]:
    """Returns the gradients of query, key and value, from `sdpfa_fwd`'s arguments and results."""

    def state() -> Value:
        return b.add(Cat(0), _state(b, philox_seed), _state(b, philox_offset))

    options = dropout_p, is_causal, scale
    return backward(b, grad_output, query, key, value, output, log_sumexp, options, state)


def forward(
    b: Tracer,
    query: Value,
    key: Value,
    value: Value,
    options: Options,
    bias: Value | None = None,
    mask: Value | None = None,
) -> tuple[Value, Value, Value]:
    """Returns the output, its log-sum-exp, and a vector of the dropout's seed and offset."""
    _check_operands(b, query, key, value)
    dropout, causal, factor = _options(b, query, *options)
    rows, state = query.shape[:-1], list[Value]()
    operands = [_batched(b, x) for x in (query, key, value)]
    if bias or mask:
        op = Attention(factor, CAUSAL.formula() if causal else None, dropout=dropout)
        output, log_sum_exp = _with_captures(b, op, operands, (*rows, key.shape[-2]), bias, mask)
    elif dropout:
        operands += (common_seed(b, b.meshes[0]), _heads(b, operands[0])) if b.meshes else ()
        output, log_sum_exp, *state = b.add_all(SeededAttention(dropout, causal, factor), *operands)
    else:
        output, log_sum_exp = _without_dropout(b, Attention, causal, factor, operands)
    pair = state[0] if state else compose.full(b, (2,), 0, DType.i64)
    output = compose.cast(b, b.add(Reshape((*rows, value.shape[-1])), output), query.dtype)
    return output, b.add(Reshape(rows), log_sum_exp), pair


def backward(
    b: Tracer,
    grad_output: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    log_sumexp: Value,
    options: Options,
    state: Callable[[], Value],
) -> tuple[Value, Value, Value]:
    """`state` gives `forward`'s last result. It is called only if there is dropout."""
    _check_operands(b, query, key, value)
    b.require_same_dtype(query, output, grad_output)
    b.require_category(log_sumexp.dtype, Category.FLOAT)
    rows = query.shape[:-1]
    _require_shape(b, "grad_output", grad_output, (*rows, value.shape[-1]))
    _require_shape(b, "output", output, (*rows, value.shape[-1]))
    _require_shape(b, "log_sumexp", log_sumexp, rows)
    dropout, causal, factor = _options(b, query, *options)
    operands = [_batched(b, x) for x in (query, key, value, output, grad_output)]
    wide = compose.cast(b, log_sumexp, query.dtype.arithmetic)
    operands.append(b.add(Reshape(operands[0].shape[:3]), wide))
    if dropout:
        operands.append(state())
        operands += [_heads(b, operands[0])] if b.meshes else []
        gradients = b.add_all(SeededAttentionBackward(dropout, causal, factor), *operands)
    else:
        gradients = _without_dropout(b, AttentionBackward, causal, factor, operands)
    grad_query, grad_key, grad_value = (
        compose.cast(b, b.add(Reshape(x.shape), gradient), x.dtype)
        for x, gradient in zip((query, key, value), gradients)
    )
    return grad_query, grad_key, grad_value


def _without_dropout(
    b: Tracer, kind: type[AttentionPass], causal: bool, scale: float, operands: Sequence[Value]
) -> tuple[Value, ...]:
    positions = (b.add(Iota(x.shape[2])) for x in operands[:2])
    op = kind(scale, CAUSAL.formula() if causal else None)
    return b.add_all(op, *operands[:3], *positions, *operands[3:])


def _with_captures(
    b: Tracer,
    op: Attention,
    operands: Sequence[Value],
    scores: Shape,
    bias: Value | None,
    mask: Value | None,
) -> tuple[Value, ...]:
    """Adds the op, with `bias` added to its scores, and with only those that `mask` keeps."""
    captures, dtype = [], operands[0].dtype.arithmetic
    if bias:
        b.require_category(bias.dtype, Category.FLOAT)
        bias = compose.cast(b, bias, compose.library_dtype(bias.dtype))
        term = read(0, bias.dtype)
        term = term if bias.dtype is dtype else apply(Cast(dtype), term)
        op = replace(op, score=apply(ADD, variable(Variable.SCORE, dtype), term))
        captures.append(_capture(b, bias, scores))
    if mask:
        b.require_category(mask.dtype, Category.BOOL)
        op = replace(op, mask=all_of(filter(None, [op.mask, read(len(captures), DType.b8)])))
        captures.append(_capture(b, mask, scores))
    if op.dropout:  # Each head has a seed of its own.
        seed, offset = b.generator_state()
        first = b.add(ADD, seed, compose.apply(b, MUL, offset, 1 << 32))
        seeds = compose.apply(b, ADD, first, _heads(b, operands[0]))
        captures.append((seeds, (Axis.BATCH, Axis.HEAD)))
    positions = (b.add(Iota(x.shape[2])) for x in operands[:2])
    op = replace(op, captures=tuple(axes for _, axes in captures))
    return b.add_all(op, *operands, *positions, *(x for x, _ in captures))


def _capture(b: Tracer, x: Value, scores: Shape) -> tuple[Value, Axes]:
    """Reshapes a tensor that broadcasts to the scores, and leaves out the axes that it lacks."""
    if x.ndim > len(scores):
        raise b.error(f"{list(x.shape)} does not broadcast to the scores, {list(scores)}")
    own = (1,) * (len(scores) - x.ndim) + x.shape
    batch = own[:-3] if product(own[:-3]) == 1 else scores[:-3]
    rest = [n if n == 1 else wanted for n, wanted in zip(own[-3:], scores[-3:])]
    x = compose.broadcast_to(b, x, (*batch, *rest))
    kept = {axis: n for axis, n in zip(Axis, (product(batch), *rest)) if n != 1}
    return b.add(Reshape(tuple(kept.values())), x), tuple(kept)


def _check_operands(b: Tracer, query: Value, key: Value, value: Value) -> None:
    b.require_same_dtype(query, key, value)
    b.require_category(query.dtype, Category.FLOAT)
    shapes = [query.shape, key.shape, value.shape]
    if not query.ndim == key.ndim == value.ndim >= 4:
        raise b.error(
            f"it takes three tensors [batch, heads, length, width], not {list(map(list, shapes))}"
        )
    pairs = [
        (query.shape[-1], key.shape[-1]),
        *zip(key.shape[:-1], value.shape),
        *zip(query.shape[:-2], key.shape),
    ]
    for first, second in pairs:
        b.require_equal(first, second, mismatch(shapes))


def _require_shape(b: Tracer, name: str, x: Value, shape: Shape) -> None:
    problem = f"{name} must have the shape {list(shape)}, not {list(x.shape)}"
    if x.ndim != len(shape):
        raise b.error(problem)
    for given, wanted in zip(x.shape, shape):
        b.require_equal(given, wanted, problem)


def _options(b: Tracer, query: Value, *options: ScalarLike | None) -> tuple[float, bool, float]:
    dropout, causal, scale = (None if x is None else b.number(x) for x in options)
    probability = float((dropout or 0).real)
    if not 0 <= probability < 1:
        raise b.error(f"dropout_p is {probability}, but must be at least 0 and below 1")
    if scale is None:  # A width that has no value yet gets one when there is a call.
        width = query.shape[-1]
        scale = 1 / math.sqrt(max(specialise(width), 1)) if is_known(width) else math.nan
    return probability, bool(causal), float(scale.real)


def _batched(b: Tracer, x: Value) -> Value:
    """Merges the leading axes into one batch axis, and casts to a type that the library takes."""
    x = compose.cast(b, x, compose.library_dtype(x.dtype))
    return b.add(Reshape((product(x.shape[:-3]), *x.shape[-3:])), x)


def _heads(b: Tracer, query: Value) -> Value:
    """Each head's global position, which tells a shard its own part of the dropout mask."""
    return compose.positions(b, query.shape[:2])


def _state(b: Tracer, number: Value | ScalarLike | None) -> Value:
    x = None if number is None else b.value(number)
    if x is None or x.ndim or x.dtype is not DType.i64:
        raise b.error("dropout needs sdpfa_fwd's philox_seed and philox_offset: one int64 each")
    return b.add(Reshape((1,)), x)
