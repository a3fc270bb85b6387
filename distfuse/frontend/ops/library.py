"""Ops that PyTorch's libraries run. Their results keep the operands' dtype, however narrow."""

from __future__ import annotations

from distfuse.frontend.registry import operator
from distfuse.frontend.tracer import Scalar, Tracer
from distfuse.ir import compose
from distfuse.ir.builder import mismatch
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.ops.attention import Attention
from distfuse.ir.ops.library import Linear
from distfuse.ir.ops.views import Permute, Reshape, Slice


@operator
def matmul(b: Tracer, left: Value, right: Value, /) -> Value:
    """With `torch.matmul`'s rules for vectors and for leading axes."""
    _check_operands(b, left, right)
    if not left.ndim or not right.ndim:
        raise b.error("each operand needs at least one axis")
    return compose.matmul(b, left, right)


@operator
def linear(b: Tracer, arg1: Value, arg2: Value, bias: Value | None = None) -> Value:
    """An input [*I, K], a weight [*W, N, K] and a bias [*W, N] give [*W, *I, N]."""
    biases = [] if bias is None else [bias]
    _check_operands(b, arg1, arg2, *biases)
    if arg1.ndim < 1 or arg2.ndim < 2 or any(x.ndim != arg2.ndim - 1 for x in biases):
        ranks = [x.ndim for x in (arg1, arg2, *biases)]
        raise b.error(
            f"it takes an input [..., K], a weight [N, K] and a bias [N], not ranks {ranks}"
        )
    if arg2.ndim == 2:
        return b.add(Linear(), arg1, arg2, *biases)
    features, rows = arg2.shape[:-1], arg1.shape[:-1]
    weight = b.add(Reshape((product(features), arg2.shape[-1])), arg2)
    flat = [b.add(Reshape(weight.shape[:1]), compose.broadcast_to(b, x, features)) for x in biases]
    result = b.add(Reshape((*rows, *features)), b.add(Linear(), arg1, weight, *flat))
    last = result.ndim - 1
    return b.add(Permute((*range(len(rows), last), *range(len(rows)), last)), result)


@operator
def sdpfa_fwd(
    b: Tracer,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: Scalar | None = None,
    is_causal: Scalar | None = None,
    scale: Scalar | None = None,
) -> tuple[Value, Value, Value, Value]:
    """On [..., heads, length, width]. Gives the output, its log-sum-exp, a seed and an offset."""
    operands = (query, key, value)
    _check_operands(b, *operands)
    shapes = [x.shape for x in operands]
    if query.ndim < 4 or any(x.ndim != query.ndim for x in operands):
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
    dropout, causal, factor = (
        None if x is None else b.number(x) for x in (dropout_p, is_causal, scale)
    )
    probability = float((dropout or 0).real)
    if not 0 <= probability < 1:
        raise b.error(f"dropout_p is {probability}, but must be at least 0 and below 1")
    op = Attention(probability, bool(causal), None if factor is None else float(factor.real))
    batched = (b.add(Reshape((product(x.shape[:-3]), *x.shape[-3:])), x) for x in operands)
    output, log_sum_exp, state = b.add_all(op, *batched)
    seed, offset = (b.add(Reshape(()), b.add(Slice(0, k, 1), state)) for k in range(2))
    rows = query.shape[:-1]
    return (
        b.add(Reshape((*rows, value.shape[-1])), output),
        b.add(Reshape(rows), log_sum_exp),
        seed,
        offset,
    )


def _check_operands(b: Tracer, *operands: Value) -> None:
    b.require_same_dtype(*operands)
    b.require_category(operands[0].dtype, Category.FLOAT, Category.COMPLEX)
