"""The ops that the older frontend lacks, or that mean something else there.

They are registered as "direct.<name>", beside the "ops.<name>" of `frontend/ops/`, which serve for
all the rest. `ops.py` picks between the two.
"""

from __future__ import annotations

from distfuse.direct.enums import needs_blackwell
from distfuse.frontend.ops import attention, library
from distfuse.frontend.trace.promotion import common, converted, like
from distfuse.frontend.trace.registry import recorded
from distfuse.frontend.trace.tracer import ScalarLike, ScalarValue, TensorOrScalar, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.guards import differ
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.views import Broadcast, Reshape


@recorded("direct.sdpfa_fwd")
def sdpfa_fwd(
    b: Tracer,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    dropout_p: ScalarLike | None = None,
    is_causal: ScalarLike | None = None,
    scale: ScalarLike | None = None,
) -> tuple[Value, Value, Value, Value]:
    """Returns the output, its log-sum-exp, and the dropout's seed and offset.

    `bias` is added to the scores, and `mask` keeps those where it is true. As in PyTorch, the
    seed's two words hold the whole random state, and the offset is 0.
    """
    options = dropout_p, is_causal, scale
    results = attention.forward(b, query, key, value, options, bias, mask)
    return *results, compose.full(b, (), 0, DType.i64)


@recorded("direct.sdpfa_bwd")
def sdpfa_bwd(
    b: Tracer,
    grad_output: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    logsumexp: Value,
    dropout_p: ScalarLike | None,
    is_causal: ScalarLike | None,
    philox_seed: Value | None,
    philox_offset: Value | None,
    scale: ScalarLike | None,
) -> tuple[Value, Value, Value]:
    """Returns the gradients of query, key and value, from `sdpfa_fwd`'s arguments and results."""

    def state() -> Value:
        problem = "dropout needs sdpfa_fwd's philox_seed, which is two UInt64"
        if philox_seed is None or philox_seed.ndim != 1 or philox_seed.dtype is not DType.i64:
            raise b.error(problem)
        b.require_equal(philox_seed.shape[0], 2, problem)
        return b.add(Reshape((2,)), philox_seed)

    options = dropout_p, is_causal, scale
    return attention.backward(b, grad_output, query, key, value, output, logsumexp, options, state)


@recorded("direct.complex")
def complex_(b: Tracer, real: TensorOrScalar, imag: TensorOrScalar, /) -> Value | ScalarValue:
    """real + imag * 1j"""
    dtype = common(b, [real, imag])
    b.require_category(dtype, Category.FLOAT)
    parts = converted(b, [real, imag], dtype.arithmetic)
    return like(compose.apply(b, fn.COMPLEX, *parts), [real, imag])


@recorded("direct.scaled_mm")
def scaled_mm(
    b: Tracer,
    mat1: Value,
    mat2: Value,
    scale1: Value,
    scale2: Value,
    *,
    bias: Value | None = None,
    dtype: DType = DType.bf16,
) -> Value:
    """Multiplies float8 matrices, with a float32 scale for each, or for each row and column."""
    if mat1.ndim != 2 or mat2.ndim != 2:
        raise b.error(f"it takes two matrices, not ranks {mat1.ndim} and {mat2.ndim}")
    (m, _), (k, n) = mat1.shape, mat2.shape
    for scale, axis in ((scale1, 1), (scale2, 0)):
        if scale.dtype is not DType.f32 or (scale.ndim == 2 and differ(scale.shape[axis], 1)):
            raise b.error(needs_blackwell("scaling by blocks"))
    rows = compose.broadcast_to(b, scale1, (m, 1) if scale1.ndim == 2 else (m,))
    columns = compose.broadcast_to(b, scale2, (1, n))
    # It is a grouped matmul of one group.
    right, ends = b.add(Reshape((1, k, n)), mat2), b.add(Broadcast((1,), ()), b.scalar(m).value)
    if bias is None:
        return library.scaled_grouped_mm(b, mat1, right, ends, rows, columns, dtype)
    wide = library.scaled_grouped_mm(b, mat1, right, ends, rows, columns, DType.f32)
    return compose.cast(b, compose.apply(b, fn.ADD, wide, compose.cast(b, bias, DType.f32)), dtype)
