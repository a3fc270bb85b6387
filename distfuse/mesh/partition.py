"""Turns a graph of global tensors into the graph that each rank runs on its shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, ceildiv
from distfuse.ir.graph import Graph, TensorType, Value
from distfuse.ir.guards import at_most
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.collectives import AllGather, AllReduce, ReduceScatter, Reshard
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.placement import Mesh, Partial, Placements, Shard, Sharding
from distfuse.ir.shapes import Shape
from distfuse.mesh.propagate import input_placements, propagate
from distfuse.mesh.routes import Step, route
from distfuse.mesh.shards import as_blocks, block, is_even, local_shape, shards_on


def partition(mesh: Mesh, graph: Graph, coordinates: Sequence[Int]) -> tuple[Graph, list[Sharding]]:
    """One rank's graph and its outputs' shardings. The coordinates may be symbols."""
    strategies, rank = propagate(mesh, graph), _Rank(mesh, coordinates)
    for value in graph.inputs:
        rank.add_input(value)
    for node in graph.nodes:
        rank.b.origin, strategy = node.origin, strategies[node]
        args = [rank.placed(*pair) for pair in zip(node.args, strategy.operands, strict=True)]
        op = node.op.localised(rank.shape(node.results[0].shape, strategy.results[0]))
        results = args if isinstance(op, Reshard) else rank.b.add_all(op, *args)
        for value, placements, local in zip(node.results, strategy.results, results, strict=True):
            rank.copies[value] = {placements: local}
    outputs, shardings = [], []
    for value in graph.outputs:
        rank.b.origin = value.node.origin
        placements = as_blocks(mesh, next(iter(rank.copies[value])))
        outputs.append(rank.placed(value, placements))
        shardings.append(Sharding(mesh, placements, value.ndim))
    return rank.b.finish(outputs), shardings


def _with_extents(shape: Shape, dim: int, *extents: Int) -> Shape:
    return (*shape[:dim], *extents, *shape[dim + 1 :])


class _Rank:
    """The local graph under construction."""

    def __init__(self, mesh: Mesh, coordinates: Sequence[Int]) -> None:
        self.b, self.mesh, self.coordinates = Builder(), mesh, coordinates
        self.copies: dict[Value, dict[Placements, Value]] = {}  # the first is the original

    def shape(self, shape: Shape, placements: Placements) -> Shape:
        return local_shape(self.mesh, shape, placements, self.coordinates)

    def add_input(self, value: Value) -> None:
        op, placements = value.node.op, input_placements(self.mesh, value)
        assert isinstance(op, Input)
        self.b.origin = value.node.origin
        local = TensorType(value.dtype, self.shape(value.shape, placements))
        self.copies[value] = {placements: self.b.input(replace(op, type=local, sharding=None))}

    def placed(self, value: Value, target: Placements) -> Value:
        copies = self.copies[value]
        if target not in copies:
            for step in route(self.mesh, value.shape, next(iter(copies)), target):
                if step.after not in copies:
                    copies[step.after] = self._take(step, copies[step.before], value.shape)
        return copies[target]

    def _take(self, step: Step, x: Value, shape: Shape) -> Value:
        b, axis = self.b, step.axis
        if self.mesh.shape[axis] == 1:
            return x
        local = self.shape(shape, step.after)
        match step.before[axis], step.after[axis]:
            case Shard(dim), _:
                outer, length = self._digits(step.before, axis, shape, local[dim])
                stack = b.add(AllGather(self.mesh, axis), self._resized(x, dim, outer * length))
                return self._resized(self._interleaved(stack, dim, outer, length), dim, local[dim])
            case Partial(combiner), Shard(dim):
                stack = self._stacked(x, step, dim, shape)
                return self._resized(
                    b.add(ReduceScatter(self.mesh, axis, combiner), stack), dim, local[dim]
                )
            case Partial(combiner), _:
                return b.add(AllReduce(self.mesh, axis, combiner), x)
            case _, Shard(dim) if is_even(self.mesh, shape, step.after, dim):
                mine = b.add(
                    Slice(0, self.coordinates[axis], 1), self._stacked(x, step, dim, shape)
                )
                return b.add(Reshape(local), mine)
            case _, Shard(dim):
                start, _ = block(x.shape[dim], self.mesh.shape[axis], self.coordinates[axis])
                return b.add(Slice(dim, start, local[dim]), x)
            case _, Partial(combiner):
                first = compose.apply(b, fn.EQ, b.constant(self.coordinates[axis], DType.i64), 0)
                return compose.apply(b, Where(), first, x, combiner.identity(x.dtype))
        raise AssertionError(step)

    def _digits(
        self, placements: Placements, axis: int, shape: Shape, extent: Int
    ) -> tuple[Int, Int]:
        """(outer, length): before `axis` shards it, a local `extent` is [outer, ranks, length]."""
        shard = placements[axis]
        assert isinstance(shard, Shard)
        axes = [a for a, _ in shards_on(self.mesh, placements, shard.dim)]
        outer = shard.outer // math.prod(self.mesh.shape[a] for a in axes[: axes.index(axis)])
        if is_even(self.mesh, shape, placements, shard.dim):
            return outer, extent // (outer * self.mesh.shape[axis])
        return 1, ceildiv(extent, self.mesh.shape[axis])

    def _resized(self, x: Value, dim: int, extent: Int) -> Value:
        """Cut or padded: collectives take equal shapes, and the padding is never looked at."""
        if at_most(extent, x.shape[dim]):
            return self.b.add(Slice(dim, 0, extent), x)
        return compose.pad(self.b, x, dim, 0, extent - x.shape[dim], self.b.constant(0, x.dtype))

    def _stacked(self, x: Value, step: Step, dim: int, shape: Shape) -> Value:
        """The shards of `x` along a new first axis."""
        b, ranks = self.b, self.mesh.shape[step.axis]
        outer, length = self._digits(step.after, step.axis, shape, x.shape[dim])
        padded = self._resized(x, dim, outer * ranks * length)
        digits = b.add(Reshape(_with_extents(x.shape, dim, outer, ranks, length)), padded)
        order = (dim + 1, *(d for d in range(digits.ndim) if d != dim + 1))
        stack = (ranks, *_with_extents(x.shape, dim, outer * length))
        return b.add(Reshape(stack), b.add(Permute(order), digits))

    def _interleaved(self, stack: Value, dim: int, outer: Int, length: Int) -> Value:
        """The inverse of `_stacked`."""
        b, ranks, shard = self.b, stack.shape[0], stack.shape[1:]
        digits = b.add(Reshape((ranks, *_with_extents(shard, dim, outer, length))), stack)
        order = (*range(1, dim + 2), 0, *range(dim + 2, digits.ndim))
        whole = _with_extents(shard, dim, outer * ranks * length)
        return b.add(Reshape(whole), b.add(Permute(order), digits))
