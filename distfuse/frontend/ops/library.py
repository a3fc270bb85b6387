"""`matmul`, `linear` and `grouped_mm`. Their results keep the operands' dtype, however narrow.

Each becomes one primitive, which the planner runs as a library call or fuses into a matmul kernel.
"""

from __future__ import annotations

from distfuse.frontend.trace.registry import operator, recorded
from distfuse.frontend.trace.tracer import Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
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


@operator
def grouped_mm(b: Tracer, mat1: Value, mat2: Value, offsets: Value) -> Value:
    """A matmul for each of G groups, which end at `offsets`, as in `torch._grouped_mm`.

    [M, K] x [G, K, N] cuts M, and [G, M, K] x [K, N] cuts N. Both give [M, N], which is zero past
    the last offset. [M, K] x [K, N] cuts K, and gives [G, M, N].
    """
    _check_groups(b, mat1, mat2, offsets)
    left, right = _operands(b, mat1, mat2)
    return compose.cast(b, compose.grouped_matmul(b, left, right, offsets), mat1.dtype)


@recorded("ops.grouped_mm")
def scaled_grouped_mm(
    b: Tracer,
    mat1: Value,
    mat2: Value,
    offsets: Value,
    scale1: Value,
    scale2: Value,
    dtype: DType = DType.bf16,
) -> Value:
    """The same of float8 matrices, with float32 scales for each group's rows and columns."""
    _check_groups(b, mat1, mat2, offsets)
    dtypes = [x.dtype for x in (mat1, mat2, scale1, scale2)]
    if not ({*dtypes[:2]} <= {DType.f8e4m3, DType.f8e5m2} and {*dtypes[2:]} == {DType.f32}):
        raise b.error(
            f"it takes float8 matrices and float32 scales, not {', '.join(map(str, dtypes))}"
        )
    b.require_category(dtype, Category.FLOAT)
    return compose.grouped_matmul(b, mat1, mat2, offsets, (scale1, scale2), dtype)


def _check_groups(b: Tracer, left: Value, right: Value, offsets: Value) -> None:
    ranks = [x.ndim for x in (left, right, offsets)]
    if ranks not in ([2, 3, 1], [3, 2, 1], [2, 2, 1]):
        raise b.error(
            "it takes [M, K] x [G, K, N], [G, M, K] x [K, N] or [M, K] x [K, N], and offsets [G], "
            f"not ranks {ranks}"
        )
    b.require_category(offsets.dtype, Category.INTEGER)


def _operands(b: Tracer, *operands: Value) -> list[Value]:
    b.require_same_dtype(*operands)
    b.require_category(operands[0].dtype, Category.FLOAT, Category.COMPLEX)
    return [compose.cast(b, x, compose.library_dtype(x.dtype)) for x in operands]
