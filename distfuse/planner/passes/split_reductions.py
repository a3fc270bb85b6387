"""Splits reductions that would leave the GPU idle into partial results and a second step."""

from __future__ import annotations

import math

from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.schedulers import columns, rows
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import Int, ceildiv, known_divisor, product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, current, less
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Cast, Where
from distfuse.ir.ops.reduce import SUM, Partials, Reduce
from distfuse.ir.ops.views import Broadcast, Reshape, Slice
from distfuse.ir.shapes import Shape, pick
from distfuse.planner.axis_orders import Order, orders_of

_MAX_WHOLE = 4096  # of a column. Rounding errors grow with what each thread sums
_MANY = 1 << 22  # elements
_SAMPLE = 64  # one part in so many estimates a mean
_SCALE = 1 / math.isqrt(_SAMPLE)  # a power of two, so that multiplying by it is exact


def split_reductions(graph: Graph, gpu: GpuSpec) -> Graph:
    orders: dict[Value, Order] = {}
    for node in (*(value.node for value in graph.inputs), *graph.nodes):
        orders.update(orders_of(node, orders))
    reductions = [(node.op, node.args[0]) for node in graph.nodes if isinstance(node.op, Reduce)]
    along_rows = ((op, x) for op, x in reductions if _fastest(x.shape, orders[x]) in op.dims)
    computed = {x.shape for n in graph.nodes if not isinstance(n.op, Cast) for x in n.results}
    splitter = _Splitter(gpu, {_sides(op, x.shape) for op, x in along_rows}, computed)
    if all(splitter.parts(op, x.shape, orders[x]) == 1 for op, x in reductions):
        return graph

    b, new = splitter.b, splitter.new
    for value in graph.inputs:
        assert isinstance(value.node.op, Input)
        b.origin = value.node.origin
        new[value] = b.input(value.node.op)
    for node in graph.nodes:
        b.origin = node.origin
        if isinstance(node.op, Reduce):
            new[node.results[0]] = splitter.rewrite(node, orders[node.args[0]])
        else:
            new.update(zip(node.results, b.add_all(node.op, *map(new.__getitem__, node.args))))
    return b.finish([new[value] for value in graph.outputs])


def _fastest(shape: Shape, order: Order) -> int:
    return [d for d in order or range(len(shape)) if shape[d] != 1][-1]


def _sides(op: Reduce, shape: Shape) -> tuple[Int, Int]:
    """How many results it has, and how many elements each."""
    return product(pick(shape, op.kept(len(shape)))), product(pick(shape, op.dims))


class _Splitter:
    def __init__(
        self, gpu: GpuSpec, along_rows: set[tuple[Int, Int]], computed: set[Shape]
    ) -> None:
        self._gpu, self._along_rows, self._computed = gpu, along_rows, computed
        self.b = Builder()
        self.new: dict[Value, Value] = {}

    def parts(self, op: Reduce, shape: Shape, order: Order) -> int:
        kept, (results, length) = op.kept(len(shape)), _sides(op, shape)
        if _fastest(shape, order) in kept and at_most(columns.MIN_RESULTS, results):
            both_ways = (length, results) in self._along_rows  # which one kernel can then do
            if both_ways and at_most(results, rows.MAX_PERSISTENT_LENGTH):
                count = rows.persistent_parts(current(results), self._gpu)
                if at_most(2 * count, length):
                    return count
            # Only parts can follow the alignments of ragged rows.
            is_ragged = known_divisor(results) % 8 != 0 and less(_MANY, results * length)
            if not at_most(columns.MIN_LONG // 8 if is_ragged else columns.MIN_LONG, length):
                return 1
            # Arithmetic needs the parts' extra threads to hide it, but mere reading does not.
            only_reads = shape not in self._computed and not is_ragged
            may_stay_whole = only_reads and at_most(length, _MAX_WHOLE)
            if may_stay_whole and columns.are_long_and_many(results, length, self._gpu):
                return 1
            return columns.parts(results, length, self._gpu)
        is_few = less(rows.MAX_LENGTH, length) and less(results, 2 * self._gpu.multiprocessors)
        return rows.parts(results, self._gpu) if is_few else 1

    def rewrite(self, node: Node, order: Order) -> Value:
        op, (x,) = node.op, node.args
        assert isinstance(op, Reduce)
        if self.parts(op, x.shape, order) > 1 and (pair := _squared_deviation(op, x)):
            return self._in_one_pass(op, self.new[pair[0]], self.new[pair[1]], order)
        return self._reduce(op, self.new[x], order)

    def _reduce(self, op: Reduce, x: Value, order: Order) -> Value:
        if (parts := self.parts(op, x.shape, order)) == 1:
            return self.b.add(op, x)
        return self.b.add(
            Reduce(op.combiner, (0,)), self.b.add(Partials(op.combiner, op.dims, parts), x)
        )

    def _in_one_pass(self, op: Reduce, x: Value, centre: Value, order: Order) -> Value:
        """The sum of (x - centre)^2, from sums that need not wait for the centre.

        They are taken around the mean of a sample. That lies within sqrt(_SAMPLE) standard
        deviations of the true mean, whatever the data, which bounds how much can cancel. The
        squares around it add up to at most _SAMPLE times the result, so they are scaled down by as
        much, and overflow only if the result does.
        """
        b, count = self.b, product(pick(x.shape, op.dims))
        longest = max(op.dims, key=lambda d: current(x.shape[d]))
        sample = b.add(Slice(longest, 0, ceildiv(x.shape[longest], _SAMPLE)), x)
        guess = compose.apply(
            b, fn.DIV, self._reduce(op, sample, order), product(pick(sample.shape, op.dims))
        )
        x, guess, centre = (compose.apply(b, fn.MUL, y, _SCALE) for y in (x, guess, centre))
        offset = b.add(fn.SUB, x, compose.restore_axes(b, guess, op.dims, x.shape))
        linear, squares = (
            self._reduce(op, y, order) for y in (offset, b.add(fn.MUL, offset, offset))
        )
        gap = b.add(fn.SUB, b.add(Reshape(guess.shape), centre), guess)
        excess = b.add(fn.SUB, b.add(fn.ADD, linear, linear), compose.apply(b, fn.MUL, gap, count))
        corrected = compose.apply(
            b, fn.MAXIMUM, b.add(fn.SUB, squares, b.add(fn.MUL, gap, excess)), 0
        )
        # An overflow gives infinity, but an infinite element NaN, as it does in two passes.
        overflowed = b.add(fn.ADD, squares, b.add(fn.SUB, linear, linear))
        total = b.add(Where(), compose.apply(b, fn.EQ, squares, math.inf), overflowed, corrected)
        return compose.apply(b, fn.MUL, total, _SAMPLE)


def _squared_deviation(op: Reduce, squares: Value) -> tuple[Value, Value] | None:
    """x and its mean, if this is the sum of (x - mean)^2."""
    square = squares.node
    if op.combiner != SUM or square.op != fn.MUL or square.args[0] is not square.args[1]:
        return None
    difference = square.args[0].node
    if difference.op != fn.SUB or squares.dtype.category is not Category.FLOAT:
        return None
    x, spread = difference.args
    if not isinstance(spread.node.op, Broadcast) or not set(spread.node.op.dims).isdisjoint(
        op.dims
    ):
        return None
    (centre,) = spread.node.args
    is_per_result = product(centre.shape) == product(pick(x.shape, op.kept(x.ndim)))
    return (x, centre) if is_per_result and _is_from_a_sum_of(centre, x, op) else None


def _is_from_a_sum_of(centre: Value, x: Value, op: Reduce) -> bool:
    """Only then would it take a second pass."""
    node = centre.node
    while (
        node.op != op
        and node.args
        and (isinstance(node.op, Reshape | Broadcast) or node.op in (fn.DIV, fn.MUL))
    ):
        node = node.args[0].node
    return node.op == op and node.args == (x,)
