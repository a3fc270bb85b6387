"""Keeps track of how many routed rows one rank has, while `rank_builder.py` builds its graph.

Under expert parallelism that depends on the data, and differs from layer to layer. So each step on
such rows is preceded by a `SetRows` for its layer, unless the last one was for the same.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from distfuse.ir.builder import Builder
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import DataSize, at_most
from distfuse.ir.ops.experts import (
    Route,
    Routing,
    RoutingOp,
)
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.ragged import KeepRows, SetRows
from distfuse.ir.ops.views import Broadcast, Reshape, Slice
from distfuse.ir.placement import Mesh, Replicate, Routed, is_dispatched, routed_dim
from distfuse.ir.shapes import flatten, pick, with_entry
from distfuse.mesh.experts.exchange import Exchange
from distfuse.mesh.shards import as_one_axis, routed_rows
from distfuse.mesh.spmd import ComputeStep, ShardedValue, SpmdProgram, SpmdStep
from distfuse.mesh.strategies import RoutedFactor


@dataclass(frozen=True)
class Padding:
    """Says when buffers are padded to the worst case. Both passes of a layer must agree."""

    is_captured: bool  # in a CUDA graph, in which the host cannot wait
    peer_bytes: Mapping[tuple[Mesh, int], int]  # what one exchange can hold, along each mesh axis

    def applies(self, routing: Routing, rows: Int) -> bool:
        room = self.peer_bytes.get(as_one_axis(routing.mesh, routing.expert_axes), 0)
        is_in_peer_memory = room > 0 and at_most(rows * routing.row_bytes, room)
        return routing.is_padded or self.is_captured or is_in_peer_memory


class RoutedRows:
    """Knows the layer of each tensor of dispatched rows, and how many rows this rank has of it."""

    def __init__(
        self,
        b: Builder,
        program: SpmdProgram,
        coordinates: Mapping[Mesh, Sequence[Int]],
        shards: Mapping[ShardedValue, Value],
        padding: Padding,
    ) -> None:
        self._b, self._coordinates, self._shards, self._padding = b, coordinates, shards, padding
        self._layers, self._outputs = _layers_of(program.steps), {*program.outputs}
        self.kept: dict[ShardedValue, Value] = {}
        self._sizes: dict[Int, DataSize] = {}  # by their limits
        self._exchanges: dict[Value, Exchange] = {}  # by the layer's bounds
        self._current: dict[DataSize, Exchange] = {}  # the one whose rows each size now counts

    def localised(self, x: ShardedValue) -> ShardedValue:
        """A value with the same shard on this rank, and no `Routed` placement."""
        if (dim := routed_dim(x.placements)) is None:
            return x
        shape = with_entry(x.value.shape, dim, self._rows(x))
        placements = tuple(Replicate() if isinstance(p, Routed) else p for p in x.placements)
        return ShardedValue(
            Value(x.value.node, x.value.type._replace(shape=shape)), x.mesh, placements
        )

    def begin(self, step: SpmdStep) -> None:
        """Makes the symbol for the number of rows mean that of this step's layer."""
        for x in (*step.reads, *step.writes) if self._layers else ():
            if size := self._size(x):
                exchange = self._exchange(x)
                if self._current.get(size) is not exchange:
                    self._b.add(SetRows(size), exchange.splits)
                    self._current[size] = exchange

    def end(self, step: SpmdStep) -> None:
        """Keeps the step's dispatched results, if they are saved for a backward pass."""
        for x in step.writes if self._layers else ():
            if x in self._outputs and x in self._shards and self._size(x):
                self.kept[x] = self._b.add(KeepRows(), self._shards[x])

    def spread(self, step: ComputeStep, args: Sequence[Value]) -> list[Value]:
        """Gives operands that are alike in all rows, such as constants, as many as the others."""
        result = [*args]
        choice = next((x for x in step.choices if isinstance(x, RoutedFactor)), None)
        if choice is None or isinstance(step.node.op, Route):
            return result
        rule = step.node.op.factors(*(x.shape for x in step.node.args))
        like = next(x for x in (*step.writes, *step.reads) if routed_dim(x.placements) is not None)
        rows = self._rows(like)
        for k, (x, labels) in enumerate(zip(args, rule.operands)):
            if k not in choice.operands and choice.factor in labels:
                result[k] = _repeated(self._b, x, labels.index(choice.factor), rows)
                if isinstance(step.node.op, RoutingOp):  # Other layers must not share its buffer.
                    result[k] = self._b.add(Copy(), result[k])
        return result

    def exchange_of(self, step: SpmdStep) -> Exchange | None:
        """That of the step's layer, if its rows are dispatched."""
        rows = next((x for x in (*step.writes, *step.reads) if x.value in self._layers), None)
        return self._exchange(rows) if rows else None

    def _rows(self, x: ShardedValue) -> Int:
        size = self._size(x)
        return size.expr if size else self._capacity(x)

    def _capacity(self, x: ShardedValue) -> Int:
        return routed_rows(x.mesh, x.value.shape, x.placements, self._coordinates[x.mesh])

    def _size(self, x: ShardedValue) -> DataSize | None:
        """The symbol for the value's number of rows, if the host reads that."""
        if x.value not in self._layers:
            return None
        routing, capacity = self._layers[x.value][0], self._capacity(x)
        if self._padding.applies(routing, capacity):
            return None
        if capacity not in self._sizes:
            even = capacity // product(pick(routing.mesh.shape, routing.expert_axes))
            self._sizes[capacity] = DataSize(f"rows{len(self._sizes)}", even, capacity)
        return self._sizes[capacity]

    def _exchange(self, x: ShardedValue) -> Exchange:
        routing, bounds = self._layers[x.value]
        if bounds.value not in self._exchanges:
            mesh, axes, size = routing.mesh, routing.expert_axes, self._size(x)
            self._exchanges[bounds.value] = Exchange(
                self._b,
                *as_one_axis(mesh, axes),
                flatten(pick(self._coordinates[mesh], axes), pick(mesh.shape, axes)),
                routing.experts,
                self._shards[bounds],
                self._rows(x),
                is_padded=size is None,
            )
        return self._exchanges[bounds.value]


def _layers_of(steps: Sequence[SpmdStep]) -> dict[Value, tuple[Routing, ShardedValue]]:
    """For each value of dispatched rows, its layer's routing and bounds.

    A saved value gets them from its readers, and so the steps are also followed backwards.
    """
    layers: dict[Value, tuple[Routing, ShardedValue]] = {}
    computed = [x for x in steps if isinstance(x, ComputeStep)]
    if not any(isinstance(x.node.op, RoutingOp) for x in computed):
        return layers
    for step in (*computed, *reversed(computed)):
        tensors = (*step.reads, *step.writes)
        rows = [x.value for x in tensors if is_dispatched(x.placements)]
        if isinstance(op := step.node.op, RoutingOp):
            layers.update(dict.fromkeys(rows, (op.routing, step.reads[-1])))
        elif layer := next(filter(None, map(layers.get, rows)), None):
            layers.update(dict.fromkeys(rows, layer))
    return layers


def _repeated(b: Builder, x: Value, dim: int, count: Int) -> Value:
    """Repeats the first entry along an axis."""
    others = tuple(d for d in range(x.ndim) if d != dim)
    if isinstance(op := x.node.op, Broadcast) and dim not in op.dims:
        return b.add(replace(op, shape=with_entry(x.shape, dim, count)), *x.node.args)
    first = b.add(Reshape(pick(x.shape, others)), b.add(Slice(dim, 0, 1), x))
    return b.add(Broadcast(with_entry(x.shape, dim, count), others), first)
