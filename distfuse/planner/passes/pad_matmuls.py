"""Pads the operands of large 16-bit matmuls whose rows are not 16-byte aligned.

cuBLAS is slow on such rows. The pass appends zeros to the operands and slices the result, so a
[4096, 1001] by [1001, 4096] matmul runs with K = 1024. The padding fuses into the kernels that
produce the operands, where there are any.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current
from distfuse.ir.ops.library import AddMatmul, Gemm, Linear
from distfuse.ir.ops.pointwise import Cast
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite

# In elements. A row that is not a multiple of a vector is padded to a multiple of a cache line,
# which is faster still.
_VECTOR, _CACHE_LINE = 8, 64
_MIN_EXTENT = 512  # Each of M, K and N must reach this for the gain to outweigh the copies.


def pad_matmuls(graph: Graph) -> Graph:
    paddings = {node: padding for node in graph.nodes if any(padding := _padding(node))}
    if not paddings:
        return graph
    lefts = {_factors(node)[0]: k for node, (_, k, _) in paddings.items() if k}
    widths = {(_source(x), x.shape[-1]): k for x, k in lefts.items()}

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        if type(op := node.op) is not Reduce:
            return _pad(b, node)
        # A bias's gradient sums the columns of the padded operand, so that one kernel does both.
        (x,), (result,) = node.args, node.results
        if op.kept(x.ndim) != (x.ndim - 1,) or not (k := widths.get((_source(x), x.shape[-1]))):
            return None
        padded = _padded(b, b.new[x], (0,) * (x.ndim - 1) + (k,))
        return [b.add(Slice(0, 0, result.shape[0]), b.add(op, padded))]

    return rewrite(graph, rule)


def _source(x: Value) -> Value:
    while isinstance(x.node.op, Cast | Reshape):
        (x,) = x.node.args
    return x


def _pad(b: Rewriter, node: Node) -> list[Value] | None:
    if not any(padding := _padding(node)):
        return None
    m, k, n = padding
    widths = [(m, k), (n, k), (n,)] if isinstance(node.op, Linear) else [(m, k), (k, n)]
    operands = [_padded(b, b.new[x], w) for x, w in zip(_factors(node), widths)]
    if isinstance(node.op, AddMatmul):
        operands.insert(0, _padded_total(b, b.new[node.args[0]], (m, n)))
    result = b.add(node.op, *operands)
    for dim, extent in enumerate(node.results[0].shape):
        result = b.add(Slice(dim, 0, extent), result)
    return [result]


def _padding(node: Node) -> tuple[int, ...]:
    """Returns how much to add to M, K and N, or () if the node is not a matmul worth padding.

    M needs padding only if the left operand is transposed, so that M is its contiguous axis.
    """
    if not isinstance(node.op, Gemm | AddMatmul) or any(x.ndim > 2 for x in node.args):
        return ()
    left = _factors(node)[0]
    extents = (*left.shape, node.results[0].shape[-1])
    if left.dtype.itemsize != 2 or len(extents) < 3 or min(map(current, extents)) < _MIN_EXTENT:
        return ()
    m, k, n = (-x % _CACHE_LINE if isinstance(x, int) and x % _VECTOR else 0 for x in extents)
    return m if isinstance(left.node.op, Permute) else 0, k, n


def _factors(node: Node) -> Sequence[Value]:
    return node.args[1:] if isinstance(node.op, AddMatmul) else node.args


def _padded_total(b: Builder, x: Value, widths: Sequence[int]) -> Value:
    """A sum of matmuls stays in the padded buffer of the first. Its padding is sliced off again."""
    whole = x
    while isinstance(op := whole.node.op, Slice) and (op.start, op.step) == (0, 1):
        whole = whole.node.args[0]
    is_padded = whole.shape == tuple(n + width for n, width in zip(x.shape, widths))
    return whole if is_padded else _padded(b, x, widths)


def _padded(b: Builder, x: Value, widths: Sequence[int]) -> Value:
    # Padding before a transpose lets the two matmuls of a backward pass share one padded copy.
    if isinstance(op := x.node.op, Permute):
        before = [widths[op.dims.index(d)] for d in range(x.ndim)]
        return b.add(op, _padded(b, x.node.args[0], before))
    for dim, width in enumerate(widths):
        x = compose.pad(b, x, dim, 0, width, b.constant(0, x.dtype))
    return x
