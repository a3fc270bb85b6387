"""Splits reductions of a matmul's result, so that their first step can run in its epilogue.

    Reduce[sum, (0,)](f(a @ b))  ->  Reduce[sum, (0,)](TileReduce[sum, (0,)](f(a @ b)))

Each tile stores partial results, and a small second kernel combines them in a fixed order. That
serves sums down the columns (a bias's gradient), along the rows or over each head of a row, and
over everything (float8's maximum). A softmax's denominator needs the row's maximum, and a variance
the column's mean. Each part uses its own, and the second step corrects for that:

    sum(exp(x - c))  ->  sum(TileSumExp(x) * exp(TileReduce[max](x) - c))
    sum((x - c)^2)   ->  sum(TileDeviations(x) + n * (TileReduce[sum](x) / n - c)^2)

Only a matmul kernel can compute a `TileReduce`, and only the segmenter knows whether that is
possible and pays. If it leaves one apart, the planner runs this pass again without it.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from distfuse.codegen.segment import Segment
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Graph, Node, Value, upstream
from distfuse.ir.op import Pointwise, View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.library import Gemm
from distfuse.ir.ops.reduce import MAX, SUM, Reduce, TileDeviations, TileReduce, TileSumExp
from distfuse.ir.ops.views import Broadcast, Permute, Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import Dims, Shape, pick
from distfuse.planner.fusion.matmul_policy import MatmulPolicy, policy_for

_PART = TileReduce.PART_SIZES[1]


class _Centred(NamedTuple):
    x: Value
    centre: Value  # broadcast like x
    is_square: bool  # of x - centre, or else the exponential


@dataclass(frozen=True)
class _Split:
    """How a reduction's operand lies in the tiles of a matmul."""

    matrix: Shape  # the matmul's rows and columns
    order: Dims  # of the operand's axes, which visits that matrix row by row
    dim: int  # the matrix's axis that the first step reduces
    centred: _Centred | None = None  # if the operand needs a maximum or a mean first

    @property
    def key(self) -> Hashable:
        return self.matrix, self.dim


def epilogue_reductions(
    graph: Graph, policies: Sequence[MatmulPolicy], refused: Container[Hashable]
) -> Graph:
    """`refused` has what `left_apart` found in earlier attempts."""
    search = _Search(graph, policies)
    found = {node: search.split_of(node) for node in graph.nodes}
    splits = {node: x for node, x in found.items() if x and x.key not in refused}
    if not splits:
        return graph

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        if not (split := splits.get(node)) or not isinstance(op := node.op, Reduce):
            return None
        x = b.new[node.args[0]]
        parts = (
            _recentred(b, split.centred, split)
            if split.centred
            else _in_parts(b, TileReduce(op.combiner, (split.dim,)), x, split)
        )
        return [(_along_rows if split.dim else _down_columns)(b, op, x.shape, parts, split)]

    return rewrite(graph, rule)


def left_apart(parts: Iterable[Segment | Node]) -> set[Hashable]:
    """Identifies the first steps that the segmenter has not joined to a matmul."""
    segments = (x.nodes for x in parts if isinstance(x, Segment))
    return {
        (node.args[0].shape, *node.op.dims)
        for nodes in segments
        if not any(isinstance(x.op, Gemm) for x in nodes)
        for node in nodes
        if isinstance(node.op, TileReduce)
    }


def _as_matrix(b: Builder, x: Value, split: _Split) -> Value:
    return b.add(Reshape(split.matrix), b.add(Permute(split.order), x))


def _in_parts(b: Builder, op: TileReduce, x: Value, split: _Split) -> Value:
    return b.add(op, _as_matrix(b, x, split))


def _recentred(b: Rewriter, centred: _Centred, split: _Split) -> Value:
    """Returns the partial sums around the centre, from those around each part's own."""
    x, dim, size = b.new[centred.x], split.dim, TileReduce.PART_SIZES[split.dim]
    own = _in_parts(b, TileReduce(SUM if centred.is_square else MAX, (dim,)), x, split)
    firsts = b.add(Slice(dim, 0, own.shape[0], size), _as_matrix(b, b.new[centred.centre], split))
    centre = b.add(Permute((dim, 1 - dim)), firsts)
    if not centred.is_square:
        scales = b.add(fn.EXP, b.add(fn.SUB, own, centre))
        return b.add(fn.MUL, _in_parts(b, TileSumExp(SUM, (dim,)), x, split), scales)
    starts = compose.apply(b, fn.MUL, b.add(Iota(own.shape[0])), -size)
    counts = compose.apply(b, fn.MINIMUM, compose.apply(b, fn.ADD, starts, split.matrix[dim]), size)
    counts = b.add(Broadcast(own.shape, (0,)), compose.cast(b, counts, x.dtype))
    gaps = b.add(fn.SUB, b.add(fn.DIV, own, counts), centre)
    between = b.add(fn.MUL, b.add(fn.MUL, gaps, gaps), counts)
    return b.add(fn.ADD, _in_parts(b, TileDeviations(SUM, (dim,)), x, split), between)


def _in_order(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Sorts the axes of `x`, which stand for these `axes` of the operand."""
    return b.add(Permute(tuple(map(axes.index, sorted(axes)))), x)


def _down_columns(b: Builder, op: Reduce, shape: Shape, parts: Value, split: _Split) -> Value:
    """The second step, which also reduces those of the columns' axes that `op` does."""
    if len(op.dims) == len(shape):
        return b.add(Reduce(op.combiner, (0, 1)), parts)
    axes = split.order[_row_axes(pick(shape, split.order), split.matrix[0]) :]
    parts = b.add(Reshape((parts.shape[0], *pick(shape, axes))), parts)
    dims = (0, *(k + 1 for k, d in enumerate(axes) if d in op.dims))
    total = b.add(Reduce(op.combiner, dims), parts)
    return _in_order(b, total, [d for d in axes if d not in op.dims])


def _along_rows(b: Builder, op: Reduce, shape: Shape, parts: Value, split: _Split) -> Value:
    """The second step. A row may have several results, each from a run of parts."""
    (rows, columns), length = split.matrix, product(pick(shape, op.dims))
    if length != columns:
        parts = b.add(Reshape((columns // length, length // _PART, rows)), parts)
        parts = b.add(Permute((1, 2, 0)), parts)
    kept = tuple(d for d in split.order if d not in op.dims)
    parts = b.add(Reshape((parts.shape[0], *pick(shape, kept))), parts)
    return b.add(Reduce(op.combiner, (0,)), _in_order(b, parts, [-1, *kept]))


def _row_axes(shape: Shape, rows: Int) -> int:
    """Counts the leading axes that make up the rows. It is 0 if none do."""
    return next((k for k in range(1, len(shape)) if product(shape[:k]) == rows), 0)


def _centred(node: Node) -> _Centred | None:
    """Matches the sums of exp(x - c) and of (x - c)^2, with one c for each result."""
    if not isinstance(op := node.op, Reduce) or op.combiner != SUM:
        return None
    term = node.args[0].node
    is_square = term.op == fn.MUL and term.args[0] is term.args[1]
    if not (is_square or term.op == fn.EXP) or term.args[0].node.op != fn.SUB:
        return None
    x, centre = term.args[0].node.args
    if not isinstance(spread := centre.node.op, Broadcast) or x.dtype is not DType.f32:
        return None
    varies = (d for d, n in zip(spread.dims, centre.node.args[0].shape) if n != 1)
    return _Centred(x, centre, is_square) if {*op.dims}.isdisjoint(varies) else None


class _Search:
    def __init__(self, graph: Graph, policies: Sequence[MatmulPolicy]) -> None:
        self._graph, self._policies = graph, policies
        self._positions = {node: k for k, node in enumerate(graph.nodes)}
        # For each value that an epilogue could compute: the last matmul that it follows from, and
        # the order of its axes that visits that matmul's result row by row.
        self._sources: dict[Value, tuple[Node, Dims]] = {}
        for node in graph.nodes:
            if source := self._source_of(node):
                self._sources[node.results[0]] = source

    def _source_of(self, node: Node) -> tuple[Node, Dims] | None:
        in_order = tuple(range(node.results[0].ndim))
        if isinstance(node.op, Gemm):
            return (node, in_order) if node.args[1].ndim == 2 else None
        if not (known := [self._sources[x] for x in node.args if x in self._sources]):
            return None
        matmul, order = max(known, key=lambda source: self._positions[source[0]])
        match node.op:
            case Pointwise():
                return matmul, order
            case Permute(dims):
                return matmul, tuple(map(dims.index, order))
            case Reshape():
                moving = [d for d in order if node.args[0].shape[d] != 1]
                return (matmul, in_order) if moving == sorted(moving) else None
        return None

    def split_of(self, node: Node) -> _Split | None:
        if type(op := node.op) is not Reduce:
            return None
        if (x := node.args[0]) not in self._sources or x.dtype not in (DType.f32, DType.i32):
            return None
        matmul, order = self._sources[x]
        *leading, columns = matmul.results[0].shape
        matrix = product(leading), columns
        dim = _reduced_axis(pick(x.shape, order), {*map(order.index, op.dims)}, matrix)
        if dim is None or not (policy := policy_for(matmul, self._policies)):
            return None
        if not policy.may_reduce(is_read_anyway=self._is_read_by_rows(matmul)):
            return None
        if not self._needs_whole_result(x, matmul):
            return _Split(matrix, order, dim)
        if not (centred := _centred(node)) or centred.is_square != (dim == 0):
            return None
        is_local = centred.x in self._sources and not self._needs_whole_result(centred.x, matmul)
        return _Split(matrix, order, dim, centred) if is_local else None

    def _needs_whole_result(self, x: Value, matmul: Node) -> bool:
        """Whether `x` also depends on the matmul in a way that no epilogue can, as by a mean."""
        start, later = self._positions[matmul], {matmul}
        for node in upstream([x], lambda y: self._positions.get(y.node, -1) <= start):
            if any(y.node in later for y in node.args):
                if node.results[0] not in self._sources:
                    return True
                later.add(node)
        return False

    def _is_read_by_rows(self, matmul: Node) -> bool:
        """Whether a statistic of the result's rows is applied to their elements, as in a norm.

        That kernel must read the result anyway, and does the other reductions for nothing.
        """
        size = product(matmul.results[0].shape)
        for value in self._reach(matmul.results, Pointwise, Permute, Reshape):
            for node in self._users[value]:
                if not isinstance(op := node.op, Reduce) or value not in self._sources:
                    continue
                if self._sources[value][1][0] in op.dims and value.shape[0] != 1:
                    continue  # The kernels that reduce columns take two passes anyway.
                applied = self._reach(node.results, Pointwise, View)
                if any(product(x.shape) == size and self._is_needed_whole(x) for x in applied):
                    return True
        return False

    def _is_needed_whole(self, x: Value) -> bool:
        return x in self._outputs or not all(
            isinstance(node.op, Pointwise | View | Gather) or _centred(node)
            for node in self._users[x]
        )

    def _reach(self, starts: Sequence[Value], *through: type) -> Iterator[Value]:
        """Yields these values, and those that follow from them by the given kinds of op."""
        found, seen = [*starts], {*starts}
        for value in found:
            yield value
            new = {x.results[0]: 0 for x in self._users[value] if isinstance(x.op, through)}
            found += (x for x in new if x not in seen)
            seen.update(new)

    @cached_property
    def _users(self) -> Mapping[Value, Sequence[Node]]:
        return self._graph.users()

    @cached_property
    def _outputs(self) -> set[Value]:
        return {*self._graph.outputs}


def _reduced_axis(shape: Shape, dims: set[int], matrix: Shape) -> int | None:
    """Returns the matrix's axis along which tiles can reduce these `dims` of its reshape."""
    (rows, columns), length = matrix, product(pick(shape, (*dims,)))
    if 1 in (rows, columns, length):
        return None
    count = _row_axes(shape, rows)
    if len(dims) == len(shape) or (count and dims.issuperset(range(count))):
        return 0
    if dims != {*range(len(shape) - len(dims), len(shape))}:
        return None
    has_whole_parts = isinstance(length, int) and length % _PART == 0 and columns % length == 0
    return 1 if length == columns or has_whole_parts else None
