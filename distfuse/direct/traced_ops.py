"""The ops that the older frontend lacks, or that mean something else there.

They are registered as "direct.<name>", beside the "ops.<name>" of `frontend/ops/`, which serve for
all the rest. `ops.py` picks between the two.
"""

from __future__ import annotations

from distfuse.direct.enums import needs_blackwell
from distfuse.frontend.ops import attention, indexing, library, reductions
from distfuse.frontend.ops.boundary import MAX_CHUNKS
from distfuse.frontend.trace.promotion import common, converted, like
from distfuse.frontend.trace.registry import recorded
from distfuse.frontend.trace.tracer import ScalarLike, ScalarValue, TensorOrScalar, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.guards import differ
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import OnStreams
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.reduce import SUM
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


@recorded("direct.cumsum")
def cumsum(b: Tracer, arg: Value, dim: int, init: ScalarLike | None = None) -> Value:
    """Returns running sums that start from `init`, in the type that `sum` gives."""
    return reductions.cumsum(b, arg, b.axis(dim, arg.ndim), init)


@recorded("direct.gather")
def gather(b: Tracer, arg1: Value, index: Value, dim: int) -> Value:
    """As `torch.gather`: the result has the shape of `index`, which may be smaller than `arg1`."""
    return indexing.gather(b, arg1, _as_integers(b, index), dim)


@recorded("direct.take_along_axis")
def take_along_axis(b: Tracer, arg1: Value, index: Value, dim: int) -> Value:
    """Gathers along `dim`, and broadcasts the two operands along the other axes."""
    return indexing.take_along_axis(b, arg1, _as_integers(b, index), dim)


def _as_integers(b: Tracer, index: Value) -> Value:
    """Thunder's cross entropy passes indices that a `where` with a Float zero has promoted."""
    return compose.cast(b, index, DType.i64) if index.dtype in (DType.f32, DType.f64) else index


@recorded("direct.in_chunks")
def in_chunks(b: Tracer, arg: Value, dim: int, count: int) -> Value:
    """What `ParallelType.stream` becomes. Unlike the older op, it needs no communication."""
    return b.add(OnStreams(b.axis(dim, arg.ndim), max(min(count, MAX_CHUNKS), 1)), arg)


@recorded("direct.grouped_mm")
def grouped_mm(
    b: Tracer,
    mat1: Value,
    mat2: Value,
    offsets: Value,
    scale1: Value,
    scale2: Value,
    *,
    alpha: Value | None = None,
    bias: Value | None = None,
    beta: Value | None = None,
    dtype: DType = DType.bf16,
) -> Value:
    """alpha * product + beta * bias. Each of the three may have a first axis for the groups."""
    to = DType.f32 if alpha or bias else dtype
    product = library.scaled_grouped_mm(b, mat1, mat2, offsets, scale1, scale2, to)

    def by_group(name: str, x: Value | None, ndim: int) -> Value | None:
        if x is None or x.ndim == ndim:
            return x
        # A product that is cut along N has each column in one group.
        if x.ndim != ndim + 1 or (ndim and mat1.ndim == 3):
            raise b.error(f"{name} cannot have the shape {list(x.shape)}")
        x = compose.broadcast_to(b, x, (*offsets.shape, *x.shape[1:]))
        if product.ndim == 3:
            return compose.restore_axes(b, x, (1,) if ndim else (1, 2))
        positions = compose.restore_axes(b, b.add(Iota(product.shape[mat1.ndim - 2])), (1,))
        is_past = compose.apply(b, fn.GE, positions, compose.cast(b, offsets, DType.i64))
        groups = compose.reduce(b, SUM, compose.cast(b, is_past, DType.i64), (1,))
        x = indexing.index_select(b, x, groups, 0)
        return x if ndim or mat1.ndim == 3 else compose.restore_axes(b, x, (1,))

    terms = by_group("alpha", alpha, 0), by_group("bias", bias, 1), by_group("beta", beta, 0)
    return _affine(b, product, *terms, dtype)


@recorded("direct.scaled_mm")
def scaled_mm(
    b: Tracer,
    mat1: Value,
    mat2: Value,
    scale1: Value,
    scale2: Value,
    *,
    alpha: Value | None = None,
    bias: Value | None = None,
    beta: Value | None = None,
    dtype: DType = DType.bf16,
) -> Value:
    """alpha * product + beta * bias, where the three broadcast to the product."""
    if mat1.ndim != 2 or mat2.ndim != 2:
        raise b.error(f"it takes two matrices, not ranks {mat1.ndim} and {mat2.ndim}")
    (m, _), (k, n) = mat1.shape, mat2.shape
    for scale, axis in ((scale1, 1), (scale2, 0)):
        if scale.ndim > 2:
            raise b.error(f"a scale has at most 2 axes, not {scale.ndim}")
        if scale.dtype is not DType.f32 or (scale.ndim == 2 and differ(scale.shape[axis], 1)):
            raise b.error(needs_blackwell("scaling by blocks"))
    rows = compose.broadcast_to(b, scale1, (m, 1) if scale1.ndim == 2 else (m,))
    columns = compose.broadcast_to(b, scale2, (1, n))
    # It is a grouped matmul of one group.
    right, ends = b.add(Reshape((1, k, n)), mat2), b.add(Broadcast((1,), ()), b.scalar(m).value)
    to = DType.f32 if alpha or bias else dtype
    product = library.scaled_grouped_mm(b, mat1, right, ends, rows, columns, to)
    return _affine(b, product, alpha, bias, beta, dtype)


def _affine(
    b: Tracer,
    product: Value,
    alpha: Value | None,
    bias: Value | None,
    beta: Value | None,
    dtype: DType,
) -> Value:
    def fitted(x: Value) -> Value:
        b.require_category(x.dtype, Category.FLOAT)
        if x.ndim > product.ndim:
            raise b.error(f"cannot broadcast {list(x.shape)} to {list(product.shape)}")
        return compose.broadcast_to(b, compose.cast(b, x, DType.f32), product.shape)

    b.require_category(dtype, Category.FLOAT)
    if beta and not bias:
        raise b.error("beta scales the bias, but there is none")
    if alpha:
        product = b.add(fn.MUL, product, fitted(alpha))
    if bias:
        term = b.add(fn.MUL, fitted(bias), fitted(beta)) if beta else fitted(bias)
        product = b.add(fn.ADD, product, term)
    return compose.cast(b, product, dtype)
