"""Splits each reduction that has too few results to fill the GPU into two steps.

    Reduce[sum, dims](x)  ->  Reduce[sum, (0,)](Partials[sum, dims, parts](x))

Many blocks compute the partial results, and a small second kernel combines them, so no kernel needs
atomics or a grid-wide barrier. The schedulers say how many parts they want. A variance that is
split is also rewritten to read its input once instead of twice (`_sum_of_squares_in_one_pass`).
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from distfuse.codegen.schedulers import columns, rows
from distfuse.hardware import GpuSpec
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import Int, ceildiv, known_divisor, product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, current, roughly_at_most, roughly_less
from distfuse.ir.op import Pointwise, View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Cast, Where
from distfuse.ir.ops.reduce import MAX, MIN, SUM, Partials, Reduce
from distfuse.ir.ops.views import Broadcast, Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import Dims, Shape, pick
from distfuse.planner.axis_orders import Order, fastest_axis, orders_in

_MAX_UNSPLIT = 4096  # elements of a column, since rounding errors grow with what a thread sums
_MAX_COMPUTED = 1 << 16
_MANY_ELEMENTS = 1 << 22
_MAX_SEARCHED = 128  # values, for the reduction of rows behind a maximum
_SAMPLE = 64  # A mean is estimated from 1/_SAMPLE of the elements.
_SCALE = 1 / math.isqrt(_SAMPLE)  # It is a power of two, so multiplying by it is exact.


def split_reductions(graph: Graph, gpu: GpuSpec) -> Graph:
    orders = orders_in(graph)
    reductions = [(node.op, node.args[0]) for node in graph.nodes if type(node.op) is Reduce]
    along_rows = ((op, x) for op, x in reductions if fastest_axis(x.shape, orders[x]) in op.dims)
    computed = {x.shape for n in graph.nodes if not isinstance(n.op, Cast) for x in n.results}
    policy = _SplitPolicy(gpu, {_extents(op, x.shape) for op, x in along_rows}, computed)
    if all(policy.parts(op, x.shape, orders[x]) == 1 for op, x in reductions):
        return graph

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        if type(op := node.op) is not Reduce:
            return None
        (x,) = node.args

        def reduce(y: Value) -> Value:
            return _in_parts(b, op, y, policy.parts(op, y.shape, orders[x]))

        if policy.parts(op, x.shape, orders[x]) > 1 and (pair := _squared_deviation(op, x)):
            data, mean = (b.new[value] for value in pair)
            return [_sum_of_squares_in_one_pass(b, op.dims, data, mean, reduce)]
        if policy.parts(op, x.shape, orders[x]) > 1 and _follows_rows(op, x):
            of_rows = b.add(Reduce(op.combiner, op.dims[-1:]), b.new[x])
            rest = Reduce(op.combiner, op.dims[:-1])
            return [_in_parts(b, rest, of_rows, policy.parts(rest, of_rows.shape, None))]
        return [reduce(b.new[x])]

    return rewrite(graph, rule)


def _follows_rows(op: Reduce, x: Value) -> bool:
    """Whether `op` finds the extreme of all of `x`, which comes from a kernel that reduces rows.

    That kernel can then find each row's extreme too, as a norm's does for a cast to float8.
    """
    if op.combiner not in (MAX, MIN) or len(op.dims) != x.ndim or x.ndim < 2:
        return False
    wanted, pending, seen = (product(x.shape[:-1]), x.shape[-1]), deque([x]), {x}
    while pending and len(seen) < _MAX_SEARCHED:
        node = pending.popleft().node
        if isinstance(node.op, Reduce) and _extents(node.op, node.args[0].shape) == wanted:
            return True
        if isinstance(node.op, Pointwise | View):
            pending += (y for y in node.args if y not in seen)
            seen.update(node.args)
    return False


def _extents(op: Reduce, shape: Shape) -> tuple[Int, Int]:
    """Returns the number of results, and the number of elements that each one reduces."""
    return product(pick(shape, op.kept(len(shape)))), product(pick(shape, op.dims))


@dataclass(frozen=True)
class _SplitPolicy:
    gpu: GpuSpec
    along_rows: set[tuple[Int, Int]]  # the `_extents` of the reductions along contiguous memory
    computed: set[Shape]  # the shapes of the values that some op other than a cast produces

    def parts(self, op: Reduce, shape: Shape, order: Order) -> int:
        """Returns how many partial results to compute for each result. 1 means no split."""
        kept, (results, length) = op.kept(len(shape)), _extents(op, shape)
        if fastest_axis(shape, order) in kept and roughly_at_most(columns.MIN_RESULTS, results):
            # If the graph also reduces the rows of such a matrix, one persistent kernel does both.
            both_ways = (length, results) in self.along_rows
            if both_ways and at_most(results, rows.MAX_PERSISTENT_LENGTH):
                count = rows.persistent_parts(current(results), self.gpu)
                if roughly_at_most(2 * count, length):
                    return count
            # Only a split kernel adapts to rows of an odd length, which differ in alignment, and
            # stores what it computes in the pass that sums it. It also has more threads, to hide
            # that arithmetic.
            is_large = roughly_less(_MANY_ELEMENTS, results * length)
            is_ragged = known_divisor(results) % 8 != 0 and is_large
            only_reads = shape not in self.computed and not is_ragged
            shortest = columns.MIN_LONG // 8 if is_large and not only_reads else columns.MIN_LONG
            if not roughly_at_most(shortest, length):
                return 1
            may_stay_whole = only_reads and at_most(length, _MAX_UNSPLIT)
            if may_stay_whole and columns.are_long_and_many(results, length, self.gpu):
                return 1
            return columns.parts(results, length, self.gpu)
        # One cluster reads a long row quickly, but would be slow to compute it alone.
        most = _MAX_COMPUTED if results == 1 and shape in self.computed else rows.MAX_LENGTH
        is_few = roughly_less(most, length) and roughly_less(results, 2 * self.gpu.multiprocessors)
        return rows.parts(results, self.gpu) if is_few else 1


def _in_parts(b: Builder, op: Reduce, x: Value, parts: int) -> Value:
    if parts == 1:
        return b.add(op, x)
    return b.add(Reduce(op.combiner, (0,)), b.add(Partials(op.combiner, op.dims, parts), x))


def _sum_of_squares_in_one_pass(
    b: Builder, dims: Dims, x: Value, mean: Value, reduce: Callable[[Value], Value]
) -> Value:
    """Computes sum((x - mean)^2) from sums that do not depend on the mean.

    With d = x - guess and gap = mean - guess, it equals sum(d^2) - gap * (2 * sum(d) - n * gap).
    The guess is the mean of a sample. Whatever the data, that lies within sqrt(_SAMPLE) standard
    deviations of the true mean, which bounds the cancellation. sum(d^2) is at most _SAMPLE times
    the result, so it is scaled down by as much, and overflows only if the result does.
    """
    count = product(pick(x.shape, dims))
    longest = max(dims, key=lambda d: current(x.shape[d]))
    sample = b.add(Slice(longest, 0, ceildiv(x.shape[longest], _SAMPLE)), x)
    guess = compose.apply(b, fn.DIV, reduce(sample), product(pick(sample.shape, dims)))
    x, guess, mean = (compose.apply(b, fn.MUL, y, _SCALE) for y in (x, guess, mean))
    d = b.add(fn.SUB, x, compose.restore_axes(b, guess, dims, x.shape))
    linear, squares = map(reduce, (d, b.add(fn.MUL, d, d)))
    gap = b.add(fn.SUB, b.add(Reshape(guess.shape), mean), guess)
    excess = b.add(fn.SUB, b.add(fn.ADD, linear, linear), compose.apply(b, fn.MUL, gap, count))
    corrected = compose.apply(b, fn.MAXIMUM, b.add(fn.SUB, squares, b.add(fn.MUL, gap, excess)), 0)
    # As with two passes, an overflow gives infinity, and an infinite element gives NaN.
    overflowed = b.add(fn.ADD, squares, b.add(fn.SUB, linear, linear))
    total = b.add(Where(), compose.apply(b, fn.EQ, squares, math.inf), overflowed, corrected)
    return compose.apply(b, fn.MUL, total, _SAMPLE)


def _squared_deviation(op: Reduce, squares: Value) -> tuple[Value, Value] | None:
    """Returns x and its mean, if the reduction is the sum of (x - mean)^2."""
    square = squares.node
    if op.combiner != SUM or square.op != fn.MUL or square.args[0] is not square.args[1]:
        return None
    difference = square.args[0].node
    if difference.op != fn.SUB or squares.dtype.category is not Category.FLOAT:
        return None
    x, broadcast = difference.args[0], difference.args[1].node
    if not isinstance(broadcast.op, Broadcast) or not set(broadcast.op.dims).isdisjoint(op.dims):
        return None
    (mean,) = broadcast.args
    is_per_result = product(mean.shape) == product(pick(x.shape, op.kept(x.ndim)))
    return (x, mean) if is_per_result and _is_from_a_sum_of(mean, x, op) else None


def _is_from_a_sum_of(mean: Value, x: Value, op: Reduce) -> bool:
    """Whether `mean` is a scaled sum of `x`. Any other value would not force a second pass."""
    node = mean.node
    while (
        node.op != op
        and node.args
        and (isinstance(node.op, Reshape | Broadcast) or node.op in (fn.DIV, fn.MUL))
    ):
        node = node.args[0].node
    return node.op == op and node.args == (x,)
