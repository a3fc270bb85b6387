"""`matmul` and `linear`. Their results keep the operands' dtype, however narrow it is.

Each becomes one primitive, which the planner runs as a library call or fuses into a matmul kernel.
"""

from __future__ import annotations

from distfuse.frontend.trace.registry import operator
from distfuse.frontend.trace.tracer import Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.ops.library import Linear
from distfuse.ir.ops.views import Permute, Reshape


@operator
def matmul(b: Tracer, left: Value, right: Value, /) -> Value:
    """Multiplies by `torch.matmul`'s rules for vectors and for leading axes."""
    if not left.ndim or not right.ndim:
        raise b.error("each operand needs at least one axis")
    return compose.cast(b, compose.matmul(b, *_operands(b, left, right)), left.dtype)


@operator
def linear(b: Tracer, arg1: Value, arg2: Value, bias: Value | None = None) -> Value:
    """An input [*I, K], a weight [*W, N, K] and a bias [*W, N] give [*W, *I, N]."""
    biases = [] if bias is None else [bias]
    if arg1.ndim < 1 or arg2.ndim < 2 or any(x.ndim != arg2.ndim - 1 for x in biases):
        ranks = [x.ndim for x in (arg1, arg2, *biases)]
        raise b.error(
            f"it takes an input [..., K], a weight [N, K] and a bias [N], not ranks {ranks}"
        )
    features, rows = arg2.shape[:-1], arg1.shape[:-1]
    x, weight, *biases = _operands(b, arg1, arg2, *biases)
    weight = b.add(Reshape((product(features), weight.shape[-1])), weight)
    flat = [b.add(Reshape(weight.shape[:1]), compose.broadcast_to(b, y, features)) for y in biases]
    result = b.add(Reshape((*rows, *features)), b.add(Linear(), x, weight, *flat))
    last = result.ndim - 1
    order = (*range(len(rows), last), *range(len(rows)), last)
    return compose.cast(b, b.add(Permute(order), result), arg1.dtype)


def _operands(b: Tracer, *operands: Value) -> list[Value]:
    b.require_same_dtype(*operands)
    b.require_category(operands[0].dtype, Category.FLOAT, Category.COMPLEX)
    return [compose.cast(b, x, compose.library_dtype(x.dtype)) for x in operands]
