"""The partitioner: turns a graph of global tensors into the graph that one rank runs on its shards.

`planner/planner.py` calls `partition`, which runs this package's passes to get the SPMD program,
and then lowers each step for the rank. The rank leaves out the steps of meshes that it is not in.
To see each form for a graph on one mesh:

    print(graph)
    print(spmd_program(graph, (mesh,), H100_CLUSTER))
    print(partition(graph, MeshCoordinates((mesh,), {mesh: (0,)}), H100_CLUSTER).graph)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from distfuse.hardware import Hardware
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.calling_convention import DEFAULT_CONVENTION, CallingConvention
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, memoised, product
from distfuse.ir.graph import Graph, Value
from distfuse.ir.guards import Guards, Size, at_most, current, specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Annotation, InRowChunks
from distfuse.ir.ops.chunks import ForEachChunk
from distfuse.ir.ops.collectives import NOTHING, Coalesced, Communication
from distfuse.ir.ops.experts import RoutingOp
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.views import Reshape, Slice
from distfuse.ir.placement import Mesh, Placement, Replicate, Routed, Shard, Sharding
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.simplify import is_empty
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.accumulate import call_in_float32
from distfuse.mesh.arithmetic import arithmetic_of
from distfuse.mesh.context.lowering import lower_attention
from distfuse.mesh.experts.lookups import route_lookups
from distfuse.mesh.experts.lowering import lower_routing
from distfuse.mesh.experts.overlap import overlap_exchanges
from distfuse.mesh.experts.rows import Padding, RoutedRows
from distfuse.mesh.insert_reshards import insert_reshards
from distfuse.mesh.local_reshard import LocalReshard
from distfuse.mesh.mesh_assignment import assign_meshes
from distfuse.mesh.narrow_gathers import narrow_gathers
from distfuse.mesh.overlap.bucketing import bucket_collectives
from distfuse.mesh.overlap.captures import Captures
from distfuse.mesh.overlap.chunking import chunk_for_overlap
from distfuse.mesh.overlap.peer_matmuls import NO_PEER_MATMULS, PeerMatmuls, mark_peer_matmuls
from distfuse.mesh.overlap.slack import mark_slack
from distfuse.mesh.overlap.weight_buckets import bucket_weights
from distfuse.mesh.partial_sums import regroup_partial_sums
from distfuse.mesh.partition_types import MeshCoordinates, Partitioned
from distfuse.mesh.replicas import free_layouts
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


def spmd_program(
    graph: Graph,
    meshes: tuple[Mesh, ...],
    hardware: Hardware,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    overlap_unasked: bool = True,
) -> SpmdProgram:
    """The program that all ranks share. `hardware` must be the same on all of them."""
    return _with_program(graph, meshes, hardware, convention, overlap_unasked)[1]


def _with_program(
    graph: Graph,
    meshes: tuple[Mesh, ...],
    hardware: Hardware,
    convention: CallingConvention,
    overlap_unasked: bool,
    peer_matmuls: PeerMatmuls = NO_PEER_MATMULS,
) -> tuple[Graph, SpmdProgram]:
    """Returns the graph, which passes may have rewritten, and the program that computes it."""
    program = insert_reshards(assign_meshes(graph, meshes), convention, hardware)
    if (routed := route_lookups(graph, program, convention)) is not graph:
        graph = routed
        program = insert_reshards(assign_meshes(graph, meshes), convention, hardware)
    if (regrouped := regroup_partial_sums(graph, program)) is not graph:
        program = insert_reshards(assign_meshes(regrouped, meshes), convention, hardware)
    program = replace(program, free_layouts=free_layouts(program))
    program = mark_peer_matmuls(program, peer_matmuls)
    program = chunk_for_overlap(program, meshes, hardware, unasked=overlap_unasked)
    steps = mark_slack(bucket_collectives(bucket_weights(program)))
    return regrouped, replace(program, steps=steps)


def partition(
    graph: Graph,
    coordinates: MeshCoordinates,
    hardware: Hardware,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    overlap_unasked: bool = True,
    peer_matmuls: PeerMatmuls | None = None,
    peer_bytes: Mapping[tuple[Mesh, int], int] | None = None,
) -> Partitioned:
    """The graph of the rank at `coordinates`, with local shapes and explicit collectives.

    `peer_bytes` is the room for an exchange, along each mesh axis that has peer memory.
    """
    meshes, graph = coordinates.meshes, narrow_gathers(graph)
    graph, program = _with_program(
        graph, meshes, hardware, convention, overlap_unasked, peer_matmuls or NO_PEER_MATMULS
    )
    rank = _RankBuilder(coordinates, program, Padding(convention.cuda_graphs, peer_bytes or {}))
    for value in graph.inputs:
        rank.add_input(value, program.inputs.get(value))
    for step in program.steps:
        rank.add_step(step)
    local = overlap_exchanges(rank.b.finish([rank.output(x) for x in program.outputs]))
    shardings = [*map(_sharding_of_output, program.outputs)]
    communications = tuple(_described(program.steps))
    return Partitioned(
        local,
        shardings,
        communications,
        program.notes,
        program.free_layouts,
        arithmetic_of(program),
    )


def _sharding_of_output(x: ShardedValue) -> Sharding:
    """A saved value may be a strided shard. The plan that reads it knows none of our symbols."""

    def constant(p: Placement, ranks: int) -> Placement:
        if not isinstance(p, Shard | Routed) or isinstance(p.outer, int):
            return p
        return replace(p, outer=specialise(p.outer) if ranks > 1 else 1)

    return Sharding(x.mesh, tuple(map(constant, x.placements, x.mesh.shape)), x.value.ndim)


def _has_equal_work(x: ShardedValue) -> bool:
    """Whether the ranks that share a matrix's rows have the same nodes for them.

    They then cut the same collectives into chunks. A rank with under two columns would have fewer.
    """
    ranks = product(n for p, n in zip(x.placements, x.mesh.shape) if isinstance(p, Shard) and p.dim)
    return at_most(ranks * (ranks + 2), x.value.shape[1])


def _described(steps: Sequence[SpmdStep]) -> Iterator[str]:
    """The communications in order, as text that the ranks compare in the desync check."""
    for step in filter(communicates, steps):
        if isinstance(step, ReshardStep):
            yield str(step.collective_op()) + " with its matmul" * step.with_matmul
        elif isinstance(step, BucketStep):
            yield f"Coalesced[{', '.join(_described(step.reshards))}]"
        elif isinstance(step, LoopStep):
            yield f"{step.count} x [{', '.join(_described([*step.steps]))}]"
        elif isinstance(step, ComputeStep):
            yield f"{type(step.node.op).__name__}[{step.exchange}]"
        else:
            yield f"SendRecv[to {step.writes[0].mesh}]"


class _RankBuilder:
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
        body = _RankBuilder(self._position, program, self._padding, loop.count, index.expr)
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
