"""Lowers the steps of an SPMD program for one rank, into a graph on that rank's shards.

`partition.py` feeds it the steps in order. Shapes become local, and reshards become collectives.
The rank leaves out the steps of meshes that it is not in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, memoised, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import Guards, Size, at_most, current
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Annotation, InRowChunks
from distfuse.ir.ops.chunks import ForEachChunk
from distfuse.ir.ops.collectives import NOTHING, Coalesced, Communication
from distfuse.ir.ops.experts import RoutingOp
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.views import Reshape, Slice
from distfuse.ir.placement import Mesh, Placement, Replicate, Shard
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.simplify import is_empty
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.accumulate import call_in_float32
from distfuse.mesh.context.lowering import lower_attention
from distfuse.mesh.experts.lowering import lower_routing
from distfuse.mesh.experts.rows import Padding, RoutedRows
from distfuse.mesh.local_reshard import LocalReshard
from distfuse.mesh.overlap.captures import Captures
from distfuse.mesh.partition_types import MeshCoordinates
from distfuse.mesh.reshard import Transition
from distfuse.mesh.send_recv import BlockLayout, CrossMeshReshard
from distfuse.mesh.shards import local_shape, span
from distfuse.mesh.spmd import (
    BucketStep,
    ComputeStep,
    LoopStep,
    ReshardStep,
    SendRecvStep,
    ShardedValue,
    SpmdProgram,
    SpmdStep,
    communicates,
)

_local_shape = memoised(local_shape)


class RankBuilder:
    """Builds one rank's graph, or the body of one of its loops, from SPMD steps.

    Every mesh gets one more axis, for the chunks of a loop; outside loops it has extent 1. A
    `chunking` is a value's placement along that axis.
    """

    def __init__(
        self,
        position: MeshCoordinates,
        program: SpmdProgram,
        padding: Padding,
        count: int = 1,
        chunk: Int = 0,
    ) -> None:
        self.b, self._position, self._count, self._chunk = Builder(), position, count, chunk
        self.shards: dict[ShardedValue, Value] = {}
        self._padding = padding
        self._routed = RoutedRows(self.b, program, position.coordinates, self.shards, padding)
        self._unsharded_inputs: dict[Value, Value] = {}  # the inputs that belong to no mesh
        self._indices: dict[int, Size] = {}  # by count, so that equal loops share their kernels

    def add_input(self, value: Value, sharded: ShardedValue | None) -> None:
        op, self.b.origin = value.node.op, value.node.origin
        assert isinstance(op, Input)
        if sharded is None:
            self._unsharded_inputs[value] = self.b.input(op)
        elif sharded.mesh in self._position.coordinates:
            local = TensorType(value.dtype, self._shape(sharded))
            self.shards[sharded] = self.b.input(replace(op, type=local, sharding=None))
        else:
            self.b.input(Input(op.position, NOTHING, Layout((1,))))

    def output(self, x: ShardedValue) -> Value:
        """An output on a mesh that this rank is not in is an empty tensor."""
        self.b.origin = x.value.node.origin
        absent = (0,) * max(x.value.ndim, 1)
        local = self._routed.kept.get(x) or self.shards.get(x)
        return local or compose.full(self.b, absent, 0, x.value.dtype)

    def add_step(self, step: SpmdStep) -> None:
        if isinstance(step, LoopStep):
            self._loop(step)
        else:
            whole = (Replicate(),) * (len(step.reads) + len(step.writes))
            self.run(step, [self.shards.get(x) for x in step.reads], whole)

    def run(
        self, step: SpmdStep, operands: Sequence[Value | None], chunkings: Sequence[Placement]
    ) -> None:
        """Lowers one step. An operand is None if it is on a mesh that this rank is not in."""
        self.b.origin, args = step.origin, [*filter(None, operands)]
        results: Sequence[Value | None] = ()
        if step.writes[0].mesh in self._position.coordinates:
            self._routed.begin(step)
        elif not isinstance(step, SendRecvStep):
            return
        if isinstance(step, SendRecvStep):
            results = [self._send_recv(step, operands[0], chunkings[0])]
        elif isinstance(step, ComputeStep):
            results = self._compute(step, args, chunkings)
        elif isinstance(step, ReshardStep) and not step.collective:
            results = [self._local_reshard(step, chunkings[0]).without_collective(*args)]
        elif isinstance(step, ReshardStep | BucketStep):
            results = self._communicate(step, args, chunkings)
        for x, local in zip(step.writes, results):
            if local:
                self.shards[x] = compose.cast(self.b, local, x.dtype)
        self._routed.end(step)

    def _compute(
        self, step: ComputeStep, args: list[Value], chunkings: Sequence[Placement]
    ) -> Sequence[Value]:
        b, op, shape = self.b, step.node.op, self._shape(step.writes[0], chunkings[len(step.reads)])
        if isinstance(op, InRowChunks) and _has_equal_work(step.reads[0]):
            return b.add_all(op, *args)
        if isinstance(op, Annotation):
            return args or [self._unsharded_inputs[step.node.args[0]]]
        args = self._routed.spread(step, args)
        if isinstance(op, RoutingOp):
            at = self._position.coordinates[step.writes[0].mesh]
            return lower_routing(b, step, args, shape, self._routed.exchange_of(step), at)
        if step.exchange:
            return lower_attention(b, step, args, self._position.coordinates[step.writes[0].mesh])
        for k, dim in enumerate(op.factors(*(arg.shape for arg in step.node.args)).indexed, 1):
            if isinstance(op, Gather) and is_empty(args[0]):
                return [compose.full(b, shape, 0, args[0].dtype)]
            table = step.reads[0]
            mesh, coordinates = self._geometry(table.mesh)
            start, _ = span(
                mesh, table.value.shape, (*table.placements, chunkings[0]), dim, coordinates
            )
            if start != 0:
                args[k] = compose.apply(b, fn.SUB, compose.cast(b, args[k], DType.i64), start)
        if any(x.dtype is not x.value.dtype for x in step.writes):  # a float16 partial sum
            if isinstance(op, Library):
                return call_in_float32(b, op, args)
            args = [compose.cast(b, x, DType.f32) if x.dtype is DType.f16 else x for x in args]
        return b.add_all(op.localised(shape), *args)

    def _communicate(
        self, step: ReshardStep | BucketStep, args: Sequence[Value], chunkings: Sequence[Placement]
    ) -> Sequence[Value]:
        reshards = step.reshards if isinstance(step, BucketStep) else (step,)
        local = [*map(self._local_reshard, reshards, chunkings)]
        ops = tuple(x.collective_op() for x in reshards)
        op: Communication = ops[0]
        if isinstance(step, BucketStep):
            op = Coalesced(ops, tuple(x.origin for x in reshards), step.of_weights)
        results = self.b.add_all(op, *map(LocalReshard.pack, local, args))
        return [*map(LocalReshard.unpack, local, results)]

    def _send_recv(self, step: SendRecvStep, x: Value | None, chunking: Placement) -> Value | None:
        """A chunk takes the same part of every block, so it is sent as a smaller tensor is."""
        (source,), (target,), ours = step.reads, step.writes, self._position.coordinates
        if not (mesh := next((y.mesh for y in (source, target) if y.mesh in ours), None)):
            return None
        shape = tuple(
            n // self._count if isinstance(chunking, Shard) and d == chunking.dim else n
            for d, n in enumerate(source.value.shape)
        )
        transfer = CrossMeshReshard(
            *(BlockLayout(y.mesh, y.placements, shape) for y in (source, target))
        )
        rank = mesh.rank_at([*map(current, ours[mesh])])
        result = transfer.build(self.b, rank, x, TensorType(source.dtype, shape))
        return result and self.b.add(Reshape(self._shape(target, chunking)), result)

    def _loop(self, loop: LoopStep) -> None:
        index = Size("chunk", None, Guards(), 0, loop.count - 1)
        index = self._indices.setdefault(loop.count, index)
        program = SpmdProgram({}, [*loop.steps], ())
        body = RankBuilder(self._position, program, self._padding, loop.count, index.expr)
        captures, made = Captures(body.b), dict[ShardedValue, Placement]()

        def operand(x: ShardedValue, chunking: Placement) -> Value | None:
            if x in made or x not in self.shards:
                return body.shards.get(x)
            whole = captures.inside(self.shards[x])
            if chunking == Replicate():
                return whole
            return body._along_chunks(x, Replicate(), chunking, body.b).without_collective(whole)

        # The body is cut into phases, and each chunk runs one phase behind the one before it. A
        # phase ends at a send to the next mesh if there is one, and otherwise at a collective.
        is_pipeline = any(isinstance(step, SendRecvStep) for step in loop.steps)
        phase, phases = 0, list[int]()
        for step, chunkings in loop.steps.items():
            body.b.origin, effects = step.origin, body.b.effects
            body.run(step, [*map(operand, step.reads, chunkings)], chunkings)
            made.update(zip(step.writes, chunkings[len(step.reads) :]))
            phases += [phase] * (body.b.effects - effects)
            phase += isinstance(step, SendRecvStep) if is_pipeline else communicates(step)

        live_out = {x: body.shards[x] for x in loop.writes if x in body.shards}
        if not live_out and not phases:
            return
        self.b.origin, graph = loop.origin, body.b.finish([*live_out.values()])
        op = ForEachChunk(graph, index, loop.count, tuple(phases), phase)
        for (x, chunk), rows in zip(live_out.items(), self.b.add_all(op, *captures.operands)):
            filled = self.b.add(Slice(1, 0, product(chunk.shape)), rows)
            stack = self.b.add(Reshape((loop.count, *chunk.shape)), filled)
            self.shards[x] = body._along_chunks(x, made[x], Replicate(), self.b).unpack(stack)

    def _geometry(self, mesh: Mesh) -> tuple[Mesh, tuple[Int, ...]]:
        return mesh.with_axis(self._count), (*self._position.coordinates[mesh], self._chunk)

    def _shape(self, x: ShardedValue, chunking: Placement | None = None) -> Shape:
        (mesh, coordinates), x = self._geometry(x.mesh), self._routed.localised(x)
        return _local_shape(
            mesh, x.value.shape, (*x.placements, chunking or Replicate()), coordinates
        )

    def _local_reshard(self, reshard: ReshardStep, chunking: Placement) -> LocalReshard:
        x, y = map(self._routed.localised, (*reshard.reads, *reshard.writes))
        axis = reshard.transition.axis
        transition = Transition(axis, (*x.placements, chunking), (*y.placements, chunking))
        return LocalReshard(self.b, *self._geometry(x.mesh), x.value.shape, transition)

    def _along_chunks(
        self, x: ShardedValue, old: Placement, new: Placement, b: Builder
    ) -> LocalReshard:
        """A reshard along the chunk axis, which slices a chunk or reassembles the chunks."""
        transition = Transition(len(x.placements), (*x.placements, old), (*x.placements, new))
        return LocalReshard(b, *self._geometry(x.mesh), x.value.shape, transition)


def _has_equal_work(x: ShardedValue) -> bool:
    """Whether the ranks that share a matrix's rows have the same nodes for them.

    They then cut the same collectives into chunks. A rank with under two columns would have fewer.
    """
    ranks = product(n for p, n in zip(x.placements, x.mesh.shape) if isinstance(p, Shard) and p.dim)
    return at_most(ranks * (ranks + 2), x.value.shape[1])
