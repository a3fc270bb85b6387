"""Puts steps of the SPMD program into loops over chunks, to overlap communication and computation.

A loop is made where `fd.ops.in_chunks` asks for one. It is also made around a matmul that an
all-gather feeds or a reduction completes, if the cost model predicts a gain. `regions.py` finds how
far a loop reaches. An overlap that is not applied leaves a note for `explain`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from distfuse.cost_model import (
    Time,
    arithmetic_time,
    launch_time,
    link_along,
    memory_time,
    transfer_time,
)
from distfuse.hardware import Hardware, Link
from distfuse.ir.guards import equal
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Annotation, InChunks, InRowChunks, OnStreams
from distfuse.ir.ops.collectives import AllGather
from distfuse.ir.ops.library import Gemm, Library
from distfuse.ir.placement import Mesh, Shard
from distfuse.mesh.overlap.regions import Region, can_chunk, completes_sum, grow
from distfuse.mesh.overlap.weight_buckets import gradient_sums
from distfuse.mesh.shards import block_counts, digits
from distfuse.mesh.spmd import (
    ComputeStep,
    ReshardStep,
    ShardedValue,
    SpmdProgram,
    SpmdStep,
    communicates,
)

_COUNTS = (4, 2)  # the numbers of chunks that are tried without a request
_WINDOW = 256  # how many steps such a loop may span
_WORTH_HIDING = Time(100)
_SLOWDOWN = Fraction(1, 20)  # by which a matmul in chunks is taken to be slower
_MARGIN = Fraction(1, 20)  # of its time, which a loop must save


def chunk_for_overlap(
    program: SpmdProgram, meshes: Sequence[Mesh], hardware: Hardware, *, unasked: bool
) -> SpmdProgram:
    chunker = _Chunker(program, meshes, hardware)
    for step in program.steps:
        if isinstance(step, ComputeStep) and isinstance(step.node.op, InChunks):
            chunker.as_requested(step, step.node.op)
    bucketed = {*gradient_sums(program)}  # The rest of the program hides these.
    for first, reshard in _beside_matmuls(chunker.steps):
        if reshard not in chunker.settled and reshard not in bucketed and not reshard.with_matmul:
            chunker.if_profitable(first, reshard, allowed=unasked)
    return replace(program, steps=chunker.steps, notes=tuple(dict.fromkeys(chunker.notes)))


class _Chunker:
    def __init__(self, program: SpmdProgram, meshes: Sequence[Mesh], hardware: Hardware) -> None:
        self._hardware = hardware
        self.steps = [*program.steps]
        self._readers: dict[ShardedValue, list[SpmdStep | None]] = defaultdict(list)
        self._readers.update((x, [None]) for x in program.outputs)
        for step in program.steps:
            for x in step.reads:
                self._readers[x].append(step)
        self.notes = [*program.notes]
        self.settled: set[SpmdStep] = set()  # the steps that a loop already holds or serves
        # A chunk takes the same part of every block that any mesh may shard an axis into.
        counts = {n for mesh in meshes for n in block_counts(mesh)}
        self._outers = sorted({*counts, math.lcm(*counts)})

    def as_requested(self, request: ComputeStep, op: InChunks) -> None:
        """Uses the largest count, up to the requested one, whose loop has work to overlap."""
        if request in self.settled:
            return
        start, (seed,) = self.steps.index(request) + 1, request.writes
        best, rest = None, self.steps[start:]
        worth = _work if isinstance(op, OnStreams) else _communications
        for count in range(op.count, 1, -1):
            for region in self._regions(rest, seed, op.dim, count, to_first_sum=False):
                if best is None or worth(region) > worth(best):
                    best = region
            if best and worth(best):
                if count < op.count:
                    self.notes.append(
                        f"{request.origin} runs in {count} chunks, not {op.count}: every shard "
                        f"of axis {op.dim} must hold a whole number of them."
                    )
                if best.end:
                    self.notes.append(
                        f"{request.origin} ends at {best.end.origin}, which needs more than a "
                        "chunk: the communication that follows from that is outside the loop."
                    )
                self._apply(best, request, slice(start, None))
                return
        if op.count == 1:
            reason = "it asks for one chunk"
        elif best is None:
            reason = f"the shards of axis {op.dim} do not divide into {op.count} chunks, or fewer"
        elif best.obstacle:
            reason = f"{best.obstacle.origin} needs more than a chunk, before any communication"
        else:
            reason = "no communication follows from it"
        self.notes.append(f"{request.origin} is not applied: {reason}.")

    def if_profitable(self, first: SpmdStep, reshard: ReshardStep, *, allowed: bool) -> None:
        """`first` is the all-gather before a matmul, or the matmul before a reduction."""
        assert reshard.collective
        reason = "it is too short to be worth hiding"
        if not allowed:
            reason = "DISTFUSE_OVERLAP is 0"
        elif first in self.settled:
            reason = "that matmul already runs in other chunks"
        elif _time_of(self._hardware, reshard) > _WORTH_HIDING:
            start, seed = self.steps.index(first), first.reads[0]
            window, best = slice(start, start + _WINDOW), None
            steps = self.steps[window]
            reason = "no axis of the matmul divides into equal chunks"
            for count, dim in ((n, d) for n in _COUNTS for d in range(seed.value.ndim - 1)):
                for region in self._regions(steps, seed, dim, count, to_first_sum=True):
                    if reshard in region.inside:
                        reason = "by the cost model, chunks would cost more than they hide"
                        gain = _gain(self._hardware, region, region.live_out(self._readers))
                        best = (gain, region) if (best[0] if best else Time()) < gain else best
            if best:
                self._apply(best[1], reshard, window)
                return
        self.notes.append(
            f"{reshard.collective.__name__} for {reshard.origin} does not overlap its matmul: "
            f"{reason}."
        )

    def _regions(
        self,
        steps: Sequence[SpmdStep],
        seed: ShardedValue,
        dim: int,
        count: int,
        *,
        to_first_sum: bool,
    ) -> Iterator[Region]:
        for chunking in (Shard(dim, outer) for outer in self._outers):
            if can_chunk(seed, chunking, count):
                yield grow(steps, seed, chunking, count, to_first_sum=to_first_sum)

    def _apply(self, region: Region, cause: SpmdStep, window: slice) -> None:
        self.settled.update(region.inside, region.requests)
        self.notes += (
            f"{request.origin} runs in {region.count} chunks along axis {chunking.dim}, "
            f"not as it asks: it lies in the loop for {cause.origin}."
            for request, chunking in region.requests.items()
            if request.node.op not in [x(chunking.dim, region.count) for x in (InChunks, OnStreams)]
        )
        self.steps[window] = region.enclosed(cause, self.steps[window], self._readers)


def _beside_matmuls(steps: Sequence[SpmdStep]) -> list[tuple[SpmdStep, ReshardStep]]:
    """The collectives that feed a matmul's rows or reduce its partial result.

    Each is paired with the step at which its loop would start.
    """
    # Each matmul, by its result and by the views and annotations of that result.
    matmuls: dict[ShardedValue, SpmdStep] = {}
    readers: dict[ShardedValue, list[ComputeStep]] = defaultdict(list)
    for step in steps:
        if isinstance(step, ComputeStep) and step.reads:
            readers[step.reads[0]].append(step)
            if isinstance(step.node.op, Gemm):
                matmuls[step.writes[0]] = step
            elif isinstance(step.node.op, Annotation | View) and step.reads[0] in matmuls:
                matmuls[step.writes[0]] = matmuls[step.reads[0]]

    def feeds_matmul(x: ShardedValue) -> bool:
        pending = [x]
        while pending:
            for step in readers[pending.pop()]:
                if isinstance(step.node.op, Gemm):
                    # One that is to run in chunks of rows must stay out of any other loop.
                    return not any(x.node.op == InRowChunks() for x in readers[step.writes[0]])
                pending += step.writes if isinstance(step.node.op, Annotation | View) else ()
        return False

    pairs: list[tuple[SpmdStep, ReshardStep]] = []
    for reshard in (step for step in steps if isinstance(step, ReshardStep)):
        if reshard.collective is AllGather and feeds_matmul(reshard.writes[0]):
            pairs.append((reshard, reshard))
        elif completes_sum(reshard) and reshard.reads[0] in matmuls:
            pairs.append((matmuls[reshard.reads[0]], reshard))
    return pairs


def _communications(region: Region) -> int:
    return sum(map(communicates, region.inside))


def _work(region: Region) -> int:
    """The communications, and one more if anything is computed."""
    ops = (step.node.op for step in region.inside if isinstance(step, ComputeStep))
    return _communications(region) + any(not isinstance(op, Annotation | View) for op in ops)


def _link_of(hardware: Hardware, reshard: ReshardStep) -> Link:
    return link_along(hardware, reshard.reads[0].mesh, reshard.transition.axis)


def _time_of(hardware: Hardware, reshard: ReshardStep) -> Time:
    assert reshard.collective
    (x,), link = reshard.reads, _link_of(hardware, reshard)
    ranks, nbytes = x.mesh.shape[reshard.transition.axis], x.largest_shard.nbytes
    return Time(link.latency) + transfer_time(link, reshard.collective, ranks, nbytes)


def _gain(hardware: Hardware, region: Region, live_out: Sequence[ShardedValue]) -> Time:
    """The time that the chunks hide, less what they add and less a margin."""
    count, gpu = region.count, hardware.gpu
    reshards = [x for x in region.inside if isinstance(x, ReshardStep) and x.collective]
    calls = [
        arithmetic_time(gpu, step.node.op, [x.largest_shard for x in step.reads])
        for step in region.inside
        if isinstance(step, ComputeStep) and isinstance(step.node.op, Library)
    ]
    communication = sum((_time_of(hardware, x) for x in reshards), Time())
    computation = sum(calls, Time())
    hidden = min(computation, communication) * Fraction(count - 1, count)
    latencies = Time(sum(_link_of(hardware, x).latency for x in reshards))
    repeated = (latencies + launch_time(gpu) * 2 * (len(calls) + len(reshards))) * (count - 1)
    scattered = (x for x in live_out if not _is_contiguous(x, region.made[x], count))
    copies = memory_time(gpu, 2 * sum(x.largest_shard.nbytes for x in scattered))
    added = repeated + copies + computation * _SLOWDOWN
    return hidden - added - (communication + computation) * _MARGIN


def _is_contiguous(x: ShardedValue, chunking: Shard, count: int) -> bool:
    """Whether a shard's chunks lie one after the other, so that joining them is no copy."""
    shape, placements = x.largest_shard.shape, (*x.placements, chunking)
    mesh = x.mesh.with_axis(count)
    outer, _ = digits(mesh, x.value.shape, placements, len(x.placements), shape[chunking.dim])
    return all(equal(extent, 1) for extent in (outer, *shape[: chunking.dim]))
