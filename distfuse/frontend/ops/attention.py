"""Scaled dot-product attention and its gradients, on tensors [..., heads, length, width].

Each op becomes one node, with reshapes around it that leave it a single batch axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import ScalarLike, Tracer
from distfuse.ir import compose
from distfuse.ir.builder import mismatch
from distfuse.ir.compose import common_seed
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.guards import is_known, specialise
from distfuse.ir.ops.attention.masks import CAUSAL
from distfuse.ir.ops.attention.op import Attention, AttentionBackward, AttentionPass
from distfuse.ir.ops.attention.seeded import SeededAttention, SeededAttentionBackward
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.views import Cat, Reshape, Slice
from distfuse.ir.shapes import Shape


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
    _check_operands(b, query, key, value)
    dropout, causal, factor = _options(b, query, dropout_p, is_causal, scale)
    rows = query.shape[:-1]
    operands = [_batched(b, x) for x in (query, key, value)]
    if dropout and b.meshes:
        operands += (common_seed(b, b.meshes[0]), _heads(b, operands[0]))
    if dropout:
        output, log_sum_exp, *state = b.add_all(SeededAttention(dropout, causal, factor), *operands)
    else:
        output, log_sum_exp, *state = _without_dropout(b, Attention, causal, factor, operands)
    pair = state[0] if state else compose.full(b, (2,), 0, DType.i64)
    seed, offset = (b.add(Reshape(()), b.add(Slice(0, k, 1), pair)) for k in range(2))
    output = compose.cast(b, b.add(Reshape((*rows, value.shape[-1])), output), query.dtype)
    return output, b.add(Reshape(rows), log_sum_exp), seed, offset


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
    _check_operands(b, query, key, value)
    b.require_same_dtype(query, output, grad_output)
    b.require_category(log_sumexp.dtype, Category.FLOAT)
    rows = query.shape[:-1]
    _require_shape(b, "grad_output", grad_output, (*rows, value.shape[-1]))
    _require_shape(b, "output", output, (*rows, value.shape[-1]))
    _require_shape(b, "log_sumexp", log_sumexp, rows)
    dropout, causal, factor = _options(b, query, dropout_p, is_causal, scale)
    operands = [_batched(b, x) for x in (query, key, value, output, grad_output)]
    wide = compose.cast(b, log_sumexp, query.dtype.arithmetic)
    operands.append(b.add(Reshape(operands[0].shape[:3]), wide))
    if dropout:
        operands.append(b.add(Cat(0), _state(b, philox_seed), _state(b, philox_offset)))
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
