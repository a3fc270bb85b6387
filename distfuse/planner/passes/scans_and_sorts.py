"""Turns scans, top-k, histograms and sorts into generated kernels, where those beat the library's.

A sort qualifies if its keys are known to lie in a small range, as the indices of a top-k do.
One counting sort then gives all that a layer of experts needs:

    order = ArgSort(keys)                             order, inverse, offsets = CountingSort(
    inverse = InvertPermutation(order)       become       keys, ChunkHistograms(keys)
    offsets = Cumulative(Histogram(keys))             )
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen.schedulers import scan_sort as scheduler
from distfuse.hardware import GpuSpec
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, roughly_at_most, roughly_less
from distfuse.ir.op import Combiner
from distfuse.ir.ops.pointwise import Cast
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.scan_sort import ArgSort, Cumulative, Histogram, InvertPermutation, TopK
from distfuse.ir.ops.scan_sort_kernels import (
    KEYS_PER_CHUNK,
    ChunkedScan,
    ChunkHistograms,
    ChunkTotals,
    CountingSort,
    RowTopK,
)
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.ranges import Ranges
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import inverse
from distfuse.ir.simplify import is_empty

_MAX_BINS = 1280  # Each warp counts in shared memory.
# Each block of a sort reads the histograms of all chunks, so keys and keys * bins are limited.
_MAX_KEYS, _MAX_KEYS_BY_BINS = 1 << 20, 1 << 29
_MIN_ROW = 512  # Each row of a sort takes a block, which many shorter rows would leave idle.
_MAX_WIDTH, _MAX_K = 1024, 32  # A warp holds a row in registers, and searches it k times.


def scans_and_sorts(graph: Graph, gpu: GpuSpec) -> Graph:
    if not any(isinstance(x.op, ArgSort | Cumulative | Histogram | TopK) for x in graph.nodes):
        return graph
    return rewrite(graph, _Rule(graph, gpu))


class _Rule:
    def __init__(self, graph: Graph, gpu: GpuSpec) -> None:
        self._gpu, self._users, self._outputs = gpu, graph.users(), set(graph.outputs)
        self._ranges = Ranges(graph)
        self._bins: dict[Value, int] = {}  # of the keys that get a counting sort
        for node in graph.nodes:
            if isinstance(node.op, ArgSort) and (bins := self._bins_to_sort(node)):
                self._bins[self._keys(node)] = bins

    def _bins_to_sort(self, node: Node) -> int | None:
        (x,), op = node.args, node.op
        assert isinstance(op, ArgSort)
        if (
            op.descending
            or op.dim != x.ndim - 1
            or not (known := self._ranges.of(self._keys(node)))
        ):
            return None
        low, high = known
        if low < 0 or is_empty(x) or not at_most(high + 1, _MAX_BINS):
            return None
        rows, length = product(x.shape[:-1]), x.shape[-1]
        if not roughly_at_most(rows, self._gpu.multiprocessors) and roughly_less(length, _MIN_ROW):
            return None
        bins = scheduler.capacity(high + 1)
        return bins if at_most(length, min(_MAX_KEYS, _MAX_KEYS_BY_BINS // bins)) else None

    def _keys(self, node: Node) -> Value:
        """Returns the node's operand as it is before the casts that change none of its integers."""
        (x,) = node.args
        while isinstance(x.node.op, Cast) and self._ranges.fits(x.node.args[0], x.dtype):
            (x,) = x.node.args
        return x

    def __call__(self, b: Rewriter, node: Node) -> Sequence[Value] | None:
        if not node.args or any(map(is_empty, (node.args[0], *node.results))):
            return None
        x = node.args[0]
        match node.op:
            case TopK(dim, k, largest, is_sorted) if suits_top_k_kernel(x.shape[dim], k):
                order = (*(d for d in range(x.ndim) if d != dim), dim)
                moved = b.add(Permute(order), b.new[x])
                results = b.add_all(RowTopK(k, largest, is_sorted), _as_rows(b, moved))
                shape = (*moved.shape[:-1], k)
                return [b.add(Permute(inverse(order)), b.add(Reshape(shape), y)) for y in results]
            case ArgSort() if self._bins_to_sort(node):
                return [self._sorted(b, node, 0)]
            case InvertPermutation(dim) | ArgSort(dim, False) if self._is_counted_order(x, dim):
                return [self._sorted(b, x.node, 1)]
            case Histogram(int(bins)) if bins <= _MAX_BINS:
                return [self._histogram(b, node, bins)]
            case Cumulative(dim, combiner) if x.dtype.category is not Category.COMPLEX:
                result = self._offsets(b, node) or self._cumulative(b, node, dim, combiner)
                return [result] if result else None
        return None

    def _is_counted_order(self, x: Value, dim: int) -> bool:
        op = x.node.op
        return isinstance(op, ArgSort) and op.dim == dim and bool(self._bins_to_sort(x.node))

    def _sorted(self, b: Rewriter, reader: Node, result: int) -> Value:
        """Returns one result of sorting the keys that `reader` takes. Its readers share it."""
        keys = self._keys(reader)
        rows, bins = _as_rows(b, b.new[keys]), self._bins[keys]
        counts = (
            [] if at_most(rows.shape[1], KEYS_PER_CHUNK) else [b.add(ChunkHistograms(bins), rows)]
        )
        y = b.add_all(CountingSort(bins), rows, *counts)[result]
        return b.add(Reshape((*keys.shape[:-1], y.shape[1])), y)

    def _histogram(self, b: Rewriter, node: Node, bins: int) -> Value:
        keys = self._keys(node)
        counts = b.add(
            ChunkHistograms(max(bins, self._bins.get(keys, 0))), _as_rows(b, b.new[keys])
        )
        totals = compose.reduce(
            b, SUM, compose.cast(b, b.add(Slice(2, 0, bins), counts), DType.i64), (1,)
        )
        return b.add(Reshape(node.results[0].shape), totals)

    def _offsets(self, b: Rewriter, node: Node) -> Value | None:
        """Takes the running sums of a histogram from the sort of its keys, if there is one."""
        (x,) = node.args
        while isinstance(x.node.op, Cast) and x.dtype.itemsize >= 4:  # which holds every count
            (x,) = x.node.args
        if not isinstance(op := x.node.op, Histogram) or node.op != Cumulative(x.ndim - 1, SUM):
            return None
        if not at_most(op.bins, self._bins.get(self._keys(x.node), 0)):
            return None
        ends = b.add(Slice(x.ndim - 1, 0, op.bins), self._sorted(b, x.node, 2))
        return compose.cast(b, ends, node.results[0].dtype)

    def _cumulative(self, b: Rewriter, node: Node, dim: int, combiner: Combiner) -> Value | None:
        """The kernel takes in the casts around the scan, so it moves only the narrow types."""
        (x,), (result,), wide = node.args, node.results, node.args[0].dtype
        if isinstance(x.node.op, Cast) and wide.holds_all_of(x.node.args[0].dtype):
            (x,) = x.node.args
        to = wide
        match self._users[result]:
            case [Node(op=Cast(narrow))] if result not in self._outputs and wide.holds_all_of(
                narrow
            ):
                to = narrow
        shape = product(x.shape[:dim]), x.shape[dim], product(x.shape[dim + 1 :])
        # PyTorch sums a long vector in one pass, which is faster. But its order varies for floats.
        is_exact = x.dtype is wide is to and wide.category is Category.INTEGER and combiner == SUM
        if is_exact and shape[::2] == (1, 1) and scheduler.chunk_length(shape, wide, self._gpu):
            return None
        scanned = self._scan(b, b.add(Reshape(shape), b.new[x]), combiner, wide, to)
        return compose.cast(b, b.add(Reshape(x.shape), scanned), wide)

    def _scan(self, b: Rewriter, x: Value, combiner: Combiner, wide: DType, to: DType) -> Value:
        if (chunk := scheduler.chunk_length(x.shape, wide, self._gpu)) is None:
            return b.add(ChunkedScan(combiner, wide, to), x)
        totals = b.add(ChunkTotals(combiner, wide, wide, chunk), x)
        carries = self._scan(b, totals, combiner, wide, wide)
        return b.add(ChunkedScan(combiner, wide, to, chunk), x, carries)


def suits_top_k_kernel(width: Int, k: Int) -> bool:
    return at_most(width, _MAX_WIDTH) and at_most(k, _MAX_K)


def _as_rows(b: Rewriter, x: Value) -> Value:
    return b.add(Reshape((product(x.shape[:-1]), x.shape[-1])), x)
