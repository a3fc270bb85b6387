"""Turns a graph of global tensors into the graph that one rank runs on its shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.calling_convention import DEFAULT_CONVENTION, CallingConvention
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Graph, Value
from distfuse.ir.guards import Guards, Size, current
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Annotation
from distfuse.ir.ops.chunks import ForEachChunk
from distfuse.ir.ops.collectives import NOTHING, Coalesced, Collective, Combining, Communication
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.views import Reshape, Slice
from distfuse.ir.placement import Mesh, Partial, Placement, Replicate, Shard, Sharding
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.simplify import is_empty
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.accumulate import call_in_float32
from distfuse.mesh.local_reshard import LocalMove
from distfuse.mesh.mesh_assignment import assign_stages
from distfuse.mesh.overlap.bucketing import coalesced
from distfuse.mesh.overlap.captures import Captures
from distfuse.mesh.overlap.chunking import in_chunks
from distfuse.mesh.partition_types import MeshCoordinates, Partitioned
from distfuse.mesh.replicas import free_layouts
from distfuse.mesh.reshard import Step
from distfuse.mesh.send_recv import Crossing, Side
from distfuse.mesh.shards import local_shape, span
from distfuse.mesh.spmd import (
    Bundle,
    Chunked,
    Compute,
    Cross,
    Leg,
    Move,
    ShardedValue,
    communicates,
    itinerary_of,
)


def partition(
    graph: Graph,
    place: MeshCoordinates,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    overlap_unasked: bool = True,
) -> Partitioned:
    itinerary = itinerary_of(assign_stages(graph, place.meshes), convention)
    free = free_layouts(itinerary)
    itinerary, notes = in_chunks(itinerary, place.meshes, unasked=overlap_unasked)
    legs, rank = coalesced(itinerary.legs), _Rank(place)
    for value in graph.inputs:
        rank.add_input(value, itinerary.inputs.get(value))
    for leg in legs:
        rank.take(leg)
    outputs = [rank.output(x) for x in itinerary.outputs]
    shardings = [Sharding(x.mesh, x.placements, x.value.ndim) for x in itinerary.outputs]
    local = rank.b.finish(outputs)
    return Partitioned(local, shardings, tuple(_described(legs)), tuple(notes), free)


def _described(legs: Sequence[Leg]) -> Iterator[str]:
    for leg in filter(communicates, legs):
        if isinstance(leg, Move):
            yield str(_collective(leg))
        elif isinstance(leg, Bundle):
            yield f"Coalesced[{', '.join(_described(leg.moves))}]"
        elif isinstance(leg, Chunked):
            yield f"{leg.count} x [{', '.join(_described([*leg.legs]))}]"
        else:
            yield f"Transfer[to {leg.writes[0].mesh}]"


def _collective(move: Move) -> Collective:
    assert move.collective
    mesh, axis = move.reads[0].mesh, move.step.axis
    if isinstance(pending := move.step.before[axis], Partial):
        assert issubclass(move.collective, Combining)
        return move.collective(mesh, axis, pending.combiner)
    return move.collective(mesh, axis)


class _Rank:
    """A local graph under construction.

    Every mesh gets one more axis, for the chunks of a loop. Outside of loops it has extent 1.
    """

    def __init__(self, place: MeshCoordinates, count: int = 1, chunk: Int = 0) -> None:
        self.b, self._place, self._count, self._chunk = Builder(), place, count, chunk
        self.shards: dict[ShardedValue, Value] = {}
        self._everywhere: dict[Value, Value] = {}  # the inputs that belong to no mesh

    def add_input(self, value: Value, held: ShardedValue | None) -> None:
        op, self.b.origin = value.node.op, value.node.origin
        assert isinstance(op, Input)
        if held is None:
            self._everywhere[value] = self.b.input(op)
        elif held.mesh in self._place.coordinates:
            local = TensorType(value.dtype, self._shape(held))
            self.shards[held] = self.b.input(replace(op, type=local, sharding=None))
        else:
            self.b.input(Input(op.position, NOTHING, Layout((1,))))

    def output(self, x: ShardedValue) -> Value:
        self.b.origin = x.value.node.origin
        absent = (0,) * max(x.value.ndim, 1)
        return self.shards.get(x) or compose.full(self.b, absent, 0, x.value.dtype)

    def take(self, leg: Leg) -> None:
        if isinstance(leg, Chunked):
            self._loop(leg)
        else:
            whole = (Replicate(),) * (len(leg.reads) + len(leg.writes))
            self.run(leg, [self.shards.get(x) for x in leg.reads], whole)

    def run(self, leg: Leg, operands: Sequence[Value | None], cuts: Sequence[Placement]) -> None:
        """An operand is None if it is on a mesh that this rank is not in."""
        self.b.origin, args = leg.origin, [*filter(None, operands)]
        results: Sequence[Value | None] = ()
        if isinstance(leg, Cross):
            results = [self._cross(leg, operands[0], cuts[0])]
        elif leg.writes[0].mesh not in self._place.coordinates:
            return
        elif isinstance(leg, Compute):
            results = self._compute(leg, args, cuts)
        elif isinstance(leg, Move) and not leg.collective:
            results = [self._move(leg, cuts[0]).alone(*args)]
        elif isinstance(leg, Move | Bundle):
            results = self._communicate(leg.moves if isinstance(leg, Bundle) else [leg], args, cuts)
        for x, local in zip(leg.writes, results):
            if local:
                self.shards[x] = compose.cast(self.b, local, x.dtype)

    def _compute(
        self, leg: Compute, args: list[Value], cuts: Sequence[Placement]
    ) -> Sequence[Value]:
        b, op, shape = self.b, leg.node.op, self._shape(leg.writes[0], cuts[len(leg.reads)])
        if isinstance(op, Annotation):
            return args or [self._everywhere[leg.node.args[0]]]
        if (dim := op.factors(*(arg.shape for arg in leg.node.args)).indexed) is not None:
            if isinstance(op, Gather) and is_empty(args[0]):
                return [compose.full(b, shape, 0, args[0].dtype)]
            table = leg.reads[0]
            mesh, coordinates = self._geometry(table.mesh)
            start, _ = span(mesh, table.value.shape, (*table.placements, cuts[0]), dim, coordinates)
            if start != 0:
                args[1] = compose.apply(b, fn.SUB, compose.cast(b, args[1], DType.i64), start)
        if isinstance(op, Library) and any(x.dtype is not x.value.dtype for x in leg.writes):
            return call_in_float32(b, op, args)
        return b.add_all(op.localised(shape), *args)

    def _communicate(
        self, moves: Sequence[Move], args: Sequence[Value], cuts: Sequence[Placement]
    ) -> Sequence[Value]:
        local, ops = [*map(self._move, moves, cuts)], tuple(map(_collective, moves))
        op: Communication = Coalesced(ops, tuple(m.origin for m in moves)) if ops[1:] else ops[0]
        results = self.b.add_all(op, *map(LocalMove.pack, local, args))
        return [*map(LocalMove.unpack, local, results)]

    def _cross(self, leg: Cross, x: Value | None, cut: Placement) -> Value | None:
        """A chunk lies within the blocks, so it crosses as a smaller tensor would."""
        (source,), (target,), ours = leg.reads, leg.writes, self._place.coordinates
        if not (mesh := next((y.mesh for y in (source, target) if y.mesh in ours), None)):
            return None
        shape = tuple(
            n // self._count if isinstance(cut, Shard) and d == cut.dim else n
            for d, n in enumerate(source.value.shape)
        )
        crossing = Crossing(*(Side(y.mesh, y.placements, shape) for y in (source, target)))
        rank = mesh.rank_at([*map(current, ours[mesh])])
        result = crossing.build(self.b, rank, x, TensorType(source.dtype, shape))
        return result and self.b.add(Reshape(self._shape(target, cut)), result)

    def _loop(self, loop: Chunked) -> None:
        index = Size("chunk", None, Guards(), 0, loop.count - 1)
        body = _Rank(self._place, loop.count, index.expr)
        captures, made = Captures(body.b), dict[ShardedValue, Placement]()

        def operand(x: ShardedValue, cut: Placement) -> Value | None:
            if x in made or x not in self.shards:
                return body.shards.get(x)
            whole = captures.inside(self.shards[x])
            if cut == Replicate():
                return whole
            return body._along_chunks(x, Replicate(), cut, body.b).alone(whole)

        # Microbatches trail each other by a stage; other chunks by a collective.
        has_stages = any(isinstance(leg, Cross) for leg in loop.legs)
        phase, phases = 0, list[int]()
        for leg, cuts in loop.legs.items():
            body.b.origin, effects = leg.origin, body.b.effects
            body.run(leg, [*map(operand, leg.reads, cuts)], cuts)
            made.update(zip(leg.writes, cuts[len(leg.reads) :]))
            phases += [phase] * (body.b.effects - effects)
            phase += isinstance(leg, Cross) if has_stages else communicates(leg)

        leaving = {x: body.shards[x] for x in loop.writes if x in body.shards}
        if not leaving and not phases:
            return
        self.b.origin, graph = loop.origin, body.b.finish([*leaving.values()])
        op = ForEachChunk(graph, index, loop.count, tuple(phases), phase)
        for (x, chunk), rows in zip(leaving.items(), self.b.add_all(op, *captures.operands)):
            filled = self.b.add(Slice(1, 0, product(chunk.shape)), rows)
            stack = self.b.add(Reshape((loop.count, *chunk.shape)), filled)
            self.shards[x] = body._along_chunks(x, made[x], Replicate(), self.b).unpack(stack)

    def _geometry(self, mesh: Mesh) -> tuple[Mesh, Sequence[Int]]:
        return mesh.with_axis(self._count), (*self._place.coordinates[mesh], self._chunk)

    def _shape(self, x: ShardedValue, cut: Placement | None = None) -> Shape:
        mesh, coordinates = self._geometry(x.mesh)
        return local_shape(mesh, x.value.shape, (*x.placements, cut or Replicate()), coordinates)

    def _move(self, move: Move, cut: Placement) -> LocalMove:
        (x,), step = move.reads, move.step
        step = Step(step.axis, (*step.before, cut), (*step.after, cut))
        return LocalMove(self.b, *self._geometry(x.mesh), x.value.shape, step)

    def _along_chunks(
        self, x: ShardedValue, old: Placement, new: Placement, b: Builder
    ) -> LocalMove:
        step = Step(len(x.placements), (*x.placements, old), (*x.placements, new))
        return LocalMove(b, *self._geometry(x.mesh), x.value.shape, step)
