"""Builds one rank's part of a layer of experts, for `rank_builder.py`.

Without expert parallelism it is the layer of one GPU, on the rank's own tokens. With it, an
`Exchange` comes after the first gather and before the last.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.compose import take
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.collectives import AllGather
from distfuse.ir.ops.experts import (
    AddRows,
    Combine,
    Dispatch,
    ExpertEntries,
    ExpertSums,
    Route,
    Routing,
    TakeRows,
)
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.scan_sort import ArgSort, Cumulative, Histogram, InvertPermutation
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.shapes import Shape
from distfuse.ir.simplify import is_empty
from distfuse.mesh.experts.exchange import Exchange
from distfuse.mesh.shards import as_one_axis, span
from distfuse.mesh.spmd import ComputeStep, ShardedValue

_ALIGNED_ROWS = 8  # The kernels of a grouped matmul need rows of whole 16-byte vectors.


def lower_routing(
    b: Builder,
    step: ComputeStep,
    args: Sequence[Value],
    shape: Shape,
    exchange: Exchange | None,
    coordinates: Sequence[Int],
) -> Sequence[Value]:
    """Takes the rank's shards of the operands. `shape` is that of the first result's."""
    op = step.node.op
    if isinstance(op, Route):
        return _route(b, op.routing, *args)
    *operands, order, bounds = args
    x = operands[0]
    match op:
        case Dispatch(routing, by_row):
            x = b.add(Reshape((*order.shape, *x.shape[2:])), x) if by_row else x
            index = order if by_row else compose.apply(b, fn.DIV, order, routing.per_token)
            return [exchange.dispatch(x, index) if exchange else take(b, x, index)]
        case Combine():
            rows = exchange.combine(x, order) if exchange else take(b, x, order)
            return [b.add(Reshape(shape), rows)]
        case TakeRows():
            return [take(b, x, _within(b, step.reads[0], operands[1], coordinates))]
        case AddRows():
            index = _within(b, step.writes[0], operands[1], coordinates)
            index = b.add(Broadcast(x.shape, (0,)), b.add(Copy(), index))  # Or all is stored.
            return [compose.scatter(b, compose.full(b, shape, 0, x.dtype), index, x, 0, adds=True)]
    if 0 in shape or any(map(is_empty, operands)):  # This rank has no token, or no expert.
        return [compose.full(b, shape, 0, x.dtype)]

    def ends(experts: Int) -> Value:
        if exchange:
            return exchange.ends(experts)
        return b.add(Reshape((experts,)), b.add(Slice(1, 1, experts), bounds))

    if isinstance(op, ExpertEntries):
        return [take(b, x, _expert_of_each_row(b, shape[0], ends(x.shape[0])))]
    if isinstance(op, ExpertSums):
        total = exchange.received if exchange else compose.full(b, (1,), x.shape[0], DType.i32)
        with_rest = b.add(Cat(0), b.add(Slice(0, 0, shape[0] - 1), ends(shape[0])), total)
        return [b.add(Reshape(shape), _sums(b, x, with_rest))]
    y, padding = operands[1], exchange.members if exchange and exchange.is_padded else 1
    x, experts = (x, y.shape[0]) if y.ndim == 3 else (b.add(Permute((1, 0)), x), shape[0])
    dtype = step.writes[0].dtype
    return [compose.grouped_matmul(b, x, y, ends(experts), to=dtype, padding=padding)]


def _route(b: Builder, routing: Routing, keys: Value) -> Sequence[Value]:
    keys = b.add(Reshape((product(keys.shape),)), keys)
    if is_empty(keys):
        order = inverse = compose.full(b, keys.shape, 0, DType.i64)
        bounds = compose.full(b, (routing.experts + 2,), 0, DType.i32)
    else:
        # Clamping tells the planner the keys' range, so that one counting sort gives all three.
        bins = routing.experts + (not routing.in_range)
        keys = compose.apply(b, fn.CLAMP_MIN, compose.cast(b, keys, DType.i64), 0)
        keys = compose.apply(b, fn.CLAMP_MAX, keys, bins - 1)
        order = b.add(ArgSort(0, descending=False, stable=True), keys)
        inverse = b.add(InvertPermutation(0), order)
        ends = compose.cast(b, b.add(Cumulative(0, SUM), b.add(Histogram(bins), keys)), DType.i32)
        start, end = (compose.full(b, (1,), n, DType.i32) for n in (0, keys.shape[0]))
        bounds = b.add(Cat(0), start, b.add(Slice(0, 0, routing.experts), ends), end)
    if routing.expert_axes:
        bounds = b.add(AllGather(*as_one_axis(routing.mesh, routing.expert_axes)), bounds)
    return order, inverse, b.add(Reshape((1, product(bounds.shape))), bounds)


def _within(b: Builder, table: ShardedValue, index: Value, coordinates: Sequence[Int]) -> Value:
    """Makes an index into a table relative to this rank's part of it."""
    start, _ = span(table.mesh, table.value.shape, table.placements, 0, coordinates)
    return compose.apply(b, fn.SUB, index, start)


def _sums(b: Builder, x: Value, ends: Value) -> Value:
    """Multiplies each group of rows by ones, which unlike a scatter adds in a fixed order."""
    matrix = b.add(Reshape((x.shape[0], product(x.shape[1:]))), x)
    ones = b.add(Copy((0, 1)), compose.full(b, (x.shape[0], _ALIGNED_ROWS), 1, x.dtype))
    copies = compose.grouped_matmul(b, b.add(Permute((1, 0)), ones), matrix, ends)
    return b.add(Slice(1, 0, 1), copies)


def _expert_of_each_row(b: Builder, count: Int, ends: Value) -> Value:
    """Counts the experts that end before each row, but never the last one."""
    (experts,) = ends.shape
    rows = b.add(Broadcast((count, experts), (0,)), compose.cast(b, b.add(Iota(count)), DType.i32))
    passed = compose.cast(b, compose.apply(b, fn.GE, rows, ends), DType.i32)
    return compose.apply(b, fn.MINIMUM, compose.reduce(b, SUM, passed, (1,)), experts - 1)
