"""Runs a matmul and all that reads its result on a few rows at a time, to lower peak memory.

`plan` applies it to a rank's graph, where an `InRowChunks` marks the matmul. For a loss and its
gradients, with h [N, K] and w [V, K], each chunk of rows becomes:

    z  = h[chunk] @ w.T                 # [N / count, V], which dies within the chunk
    dz, loss[chunk] = f(z, labels[chunk])
    dh[chunk] = dz @ w
    dw += dz.T @ h[chunk]               # in place

A value's *rows* are its leading axes whose extents multiply to N, so reshapes between [N, V] and
[batch, length, V] do not matter. Results that have rows are concatenated, and those that reduce
the rows are accumulated. The chunks are unrolled, with a `Fence` around each.

If the columns are sharded, each chunk has its own all-reduces. The ranks of their group have the
same rows and the same nodes, and nothing here depends on the number of columns, so they cut alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distfuse.ir import compose
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Graph, Node, Value, upstream
from distfuse.ir.guards import at_most, equal
from distfuse.ir.op import Op, Opaque, Pointwise
from distfuse.ir.ops.annotations import Donate, InRowChunks
from distfuse.ir.ops.collectives import AllReduce, Fence, members_of
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.library import AddMatmul, Linear, Matmul
from distfuse.ir.ops.pointwise import BITWISE_AND, GE, LT, Copy, Where
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import Broadcast, Cat, Permute, Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import Dims

# Each chunk after the first passes over the weight's gradient again, and rounds it once more. That
# costs little if the chunk has twice as many rows as the matmul has features.
_MAX_CHUNKS, _ROWS_PER_FEATURE = 4, 2
_TILE = 128  # rows. Where there are many, chunks are whole tiles of a matmul.
_TRANSPOSE = Permute((1, 0))


def chunk_rows(graph: Graph) -> Graph:
    """The result is left whole if something needs all of it, such as the caller or a sort."""
    marker = next((x for x in graph.nodes if isinstance(x.op, InRowChunks)), None)
    if marker is None:
        return graph
    if (
        at_most(2 * _MAX_CHUNKS, marker.args[0].shape[0])
        and (region := _Region(graph, marker)).closed
    ):
        return region.in_chunks()
    return rewrite(graph, lambda b, node: [b.new[node.args[0]]] if node is marker else None)


class _Region:
    """The nodes from the marker to the last readers of the values that are as large as it is."""

    def __init__(self, graph: Graph, marker: Node) -> None:
        self._graph, self.marker = graph, marker
        self.rows, self._size = marker.args[0].shape[0], product(marker.args[0].shape)
        by_rows, self._downstream = {marker, marker.args[0].node}, {marker}
        large, folds, readers = {*marker.results}, set[Node](), list[Node]()
        self.closed = isinstance(marker.args[0].node.op, Matmul | Linear)
        for node in graph.nodes:
            sources = {x.node for x in node.args} & self._downstream
            if not sources:
                continue
            self._downstream.add(node)
            reads_large, is_local = not large.isdisjoint(node.args), sources <= by_rows
            if is_local and self._keeps_rows(node, by_rows):
                by_rows.add(node)
                large.update(filter(self.is_large, node.results if reads_large else ()))
            elif is_local and node.op == _TRANSPOSE and reads_large:
                large.update(node.results)
                continue
            elif reads_large and self._folds_rows(node, by_rows):
                folds.add(node)
            elif reads_large:
                self.closed = False
            readers += [node] * reads_large
        self.closed &= bool(readers) and large.isdisjoint(graph.outputs)
        needed = upstream((x.results[0] for x in readers), lambda x: x.node not in self._downstream)
        self.nodes = {*needed, marker.args[0].node}
        outside = {x for node in graph.nodes if node not in self.nodes for x in node.args}
        outside.update(graph.outputs)
        self._folded = [x.results[0] for x in needed if x in folds]
        self._stacked = [y for x in needed if x in by_rows for y in x.results if y in outside]
        self._later = self._after_the_chunks()
        operands = {x.node for node in self.nodes for x in node.args} - self.nodes
        self.closed &= self._later.isdisjoint(operands)

    def _after_the_chunks(self) -> set[Node]:
        """The chunks come where the region's last node stood. Other effects keep their order."""
        nodes, has_late_effect = self._graph.nodes, False
        last = max(k for k, x in enumerate(nodes) if x in self.nodes)
        later = {*self.nodes, *nodes[last:]}
        for node in (x for x in nodes if x not in self.nodes):
            if any(x.node in later for x in node.args) or (has_late_effect and node.op.has_effects):
                later.add(node)
            has_late_effect |= node in later and node.op.has_effects
        return later - self.nodes

    def is_large(self, x: Value) -> bool:
        return not isinstance(x.node.op, Matmul | Linear) and equal(product(x.shape), self._size)

    def row_axes(self, x: Value) -> int:
        """Counts the leading axes that make up the rows. It is 0 if none do."""
        return next((k for k in range(1, x.ndim + 1) if equal(product(x.shape[:k]), self.rows)), 0)

    def operand_axes(self, node: Node) -> Sequence[int] | None:
        """Each operand's `row_axes`, if a row of the result needs only that row of them.

        An operand that every row reads whole has 0.
        """
        op = node.op
        if all(isinstance(x, AllReduce) for x in members_of(op)):
            return axes if all(axes := [*map(self.row_axes, node.args)]) else None
        if len(node.results) > 1 or op.has_effects or not (k := self.row_axes(node.results[0])):
            return None
        first = self.row_axes(node.args[0]) if node.args else 0
        match op:
            case Pointwise() | InRowChunks() if not isinstance(op, Copy):
                return [k] * len(node.args)
            case Reshape() if first:
                return [first]
            case Broadcast(dims=dims) if (count := sum(d < k for d in dims)) in (0, first):
                return [count] if list(dims) == sorted(dims) else None
            case Reduce(dims=dims) if first and min(dims, default=0) >= first:
                return [first]
            case Gather(dim) if dim >= k == first:
                return [k, k]
            case Matmul() | Linear() if node.args[0].ndim == 2 and k == 1:
                return [1, 0, 0][: len(node.args)]
        return None

    def _keeps_rows(self, node: Node, by_rows: set[Node]) -> bool:
        axes = self.operand_axes(node)
        return axes is not None and all(k or x.node not in by_rows for k, x in zip(axes, node.args))

    def _folds_rows(self, node: Node, by_rows: set[Node]) -> bool:
        """Whether the node reduces over all rows, as the gradient of a weight or a bias does."""
        left = node.args[0]
        if isinstance(node.op, Reduce):
            return left.node in by_rows and {*range(self.row_axes(left))} <= {*node.op.dims}
        if type(node.op) is not Matmul or left.node.op != _TRANSPOSE:
            return False
        operands = left.node.args[0], node.args[1]
        return all(x.node in by_rows or x.node not in self._downstream for x in operands) and all(
            self.row_axes(x) == 1 for x in operands
        )

    def in_chunks(self) -> Graph:
        graph, b, later = self._graph, Rewriter(), self._later | self.nodes

        def copy(nodes: Sequence[Node]) -> None:
            for node in nodes:
                b.origin = node.origin
                b.new.update(zip(node.results, b.with_op(node, node.op)))

        copy([*(x.node for x in graph.inputs), *(x for x in graph.nodes if x not in later)])
        enough = _ROWS_PER_FEATURE * self.marker.args[0].node.args[0].shape[-1]
        count = _MAX_CHUNKS if at_most(_MAX_CHUNKS * enough, self.rows) else 2
        unit = _TILE if at_most(8 * count * _TILE, self.rows) else 1
        length = self.rows // (count * unit) * unit
        parts: dict[Value, list[Value]] = {x: [] for x in self._stacked}
        for k in range(count):
            chunk = _Chunk(b, self, k * length, length if k < count - 1 else self.rows - k * length)
            chunk.begin([x for x in graph.nodes if x in self.nodes and isinstance(x.op, Gather)])
            for x in self._folded:  # These come first, since they free memory and take none.
                b.new[x] = chunk.folded(x.node, b.new.get(x))
            for x in self._stacked:
                parts[x].append(chunk.of(x))
            b.add(Fence())
        b.new.update((x, b.add(Reshape(x.shape), b.add(Cat(0), *parts[x]))) for x in parts)
        copy([x for x in graph.nodes if x in self._later])
        return b.finish([b.new[x] for x in graph.outputs])


class _Chunk:
    """Builds `length` rows of the region's values, each with one axis for the rows."""

    def __init__(self, b: Rewriter, region: _Region, start: Int, length: Int) -> None:
        self._b, self._region, self._start, self._length = b, region, start, length
        self._made: dict[Value, Value] = {}

    def begin(self, gathers: Sequence[Node]) -> None:
        """Makes the matmul, and takes from it what the gathers need.

        The next kernel then reads each element only where it writes, so can overwrite it.
        """
        b, region = self._b, self._region
        b.add(Fence())
        product_ = self.of(region.marker.args[0])
        for table, index in (x.args for x in gathers):
            is_row = table.ndim == region.row_axes(table) + 1 and region.is_large(table)
            if is_row and index.node not in region.nodes:
                b.add(Gather(1), product_, self.of(index))
        b.add(Fence())

    def of(self, x: Value) -> Value:
        if x not in self._made:
            self._made.update(zip(x.node.results, self._computed(x)))
        return self._made[x]

    def _computed(self, x: Value) -> Sequence[Value]:
        b, region, node = self._b, self._region, x.node
        k, axes = region.row_axes(x), region.operand_axes(node)
        rest = x.shape[k:]
        # A large value from outside, such as a one-hot target, must not be stored whole either.
        is_large = any(map(region.is_large, (x, *node.args))) and not isinstance(node.op, Opaque)
        if axes is None or not (node in region.nodes or is_large):
            whole = b.add(Reshape((region.rows, *rest)), b.new[x])
            self._made[x] = b.add(Slice(0, self._start, self._length), whole)
            return ()
        args = [self.of(y) if n else b.new[y] for y, n in zip(node.args, axes)]
        b.origin, op, shape = node.origin, node.op, (self._length, *rest)
        match op:
            case InRowChunks():
                op = Donate()
            case Reshape():
                op = Reshape(shape)
            case Broadcast():
                op = Broadcast(shape, _merged(op.dims, k))
            case Reduce():
                op = replace(op, dims=_merged(op.dims, axes[0]))
            case Gather():
                return [self._gathered(Gather(op.dim - k + 1), *args)]
        return b.add_all(op, *args)

    def _gathered(self, op: Gather, table: Value, index: Value) -> Value:
        """Gathers before the pointwise work that made the table."""
        b, made = self._b, dict[Value, Value]()

        def is_passed(x: Value) -> bool:
            return isinstance(x.node.op, Pointwise | Donate) and not isinstance(x.node.op, Copy)

        def gathered(x: Value) -> Value:
            source: Op = x.node.op
            if isinstance(source, Broadcast) and op.dim not in source.dims:
                return b.add(Broadcast(index.shape, source.dims), *x.node.args)
            return made.get(x) or b.add(op, x, index)

        for node in upstream([table], lambda x: not is_passed(x)):
            args = [*map(gathered, node.args)]
            made[node.results[0]] = args[0] if node.op == Donate() else b.add(node.op, *args)
        # An index outside this rank's shard must still read 0.
        low, high = compose.apply(b, GE, index, 0), compose.apply(b, LT, index, table.shape[op.dim])
        zeros = compose.full(b, index.shape, 0, table.dtype)
        return b.add(Where(), b.add(BITWISE_AND, low, high), gathered(table), zeros)

    def folded(self, node: Node, total: Value | None) -> Value:
        """Returns the `total` of the earlier chunks, combined with this one's part."""
        b, op, left = self._b, node.op, node.args[0]
        if isinstance(op, Reduce):
            dims, x = _merged(op.dims, self._region.row_axes(left)), self.of(left)
            b.origin = node.origin
            part = b.add(replace(op, dims=dims), x)
            return b.add(op.combiner.function, total, part) if total else part
        x, y = self.of(left.node.args[0]), self.of(node.args[1])
        b.origin = node.origin
        x = b.add(_TRANSPOSE, x)
        return b.add(AddMatmul(), total, x, y) if total else b.add(op, x, y)


def _merged(dims: Dims, count: int) -> Dims:
    """Renumbers the axes for a tensor whose first `count` axes have become one."""
    return tuple(dict.fromkeys(max(d - count + 1, 0) for d in dims))
