"""Decides what runs in chunks, so that communication and computation overlap.

That is where `in_chunks` asks for it, and around a matrix product that a collective feeds or
completes, if the cost model finds that it pays. Whatever is not done gets a note of the reason.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distfuse.ir.expr import Int
from distfuse.ir.guards import equal, less
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Annotation, InChunks
from distfuse.ir.ops.collectives import AllGather
from distfuse.ir.ops.library import Gemm, Library
from distfuse.ir.placement import Mesh, Shard
from distfuse.mesh import costs
from distfuse.mesh.overlap.regions import Region, can_cut, completes_sum, grow
from distfuse.mesh.shards import block_counts, digits
from distfuse.mesh.spmd import Compute, Leg, Move, ShardedValue, SpmdProgram, communicates

_COUNTS = (4, 2)  # of chunks, when nobody asked
_WINDOW = 256  # legs that such a region may span
_WORTH_HIDING = 100 * costs.MICROSECOND
_SLOWDOWN = 20  # products in chunks are taken to be slower by one part in so many
_MARGIN = 20  # and an overlap must save one part in so many


def in_chunks(
    itinerary: SpmdProgram, meshes: Sequence[Mesh], *, unasked: bool
) -> tuple[SpmdProgram, list[str]]:
    chunker = _Chunker(itinerary, meshes)
    for leg in itinerary.legs:
        if isinstance(leg, Compute) and isinstance(leg.node.op, InChunks):
            chunker.as_asked(leg, leg.node.op)
    for first, move in _beside_products(chunker.legs):
        if move not in chunker.settled:
            chunker.if_it_pays(first, move, allowed=unasked)
    return replace(itinerary, legs=chunker.legs), [*dict.fromkeys(chunker.notes)]


class _Chunker:
    def __init__(self, itinerary: SpmdProgram, meshes: Sequence[Mesh]) -> None:
        self.legs, self._outputs = itinerary.legs, itinerary.outputs
        self.notes: list[str] = []
        self.settled: set[Leg] = set()
        # A chunk takes the same part of every block that any mesh may cut.
        counts = {n for mesh in meshes for n in block_counts(mesh)}
        self._outers = sorted({*counts, math.lcm(*counts)})

    def as_asked(self, request: Compute, op: InChunks) -> None:
        if request in self.settled:
            return
        start, (seed,) = self.legs.index(request) + 1, request.writes
        best, rest = None, self.legs[start:]
        for count in range(op.count, 1, -1):
            for region in self._regions(rest, seed, op.dim, count, to_first_sum=False):
                if best is None or _communications(region) > _communications(best):
                    best = region
            if best and _communications(best):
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
                self._apply(best, request, start)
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

    def if_it_pays(self, first: Leg, move: Move, *, allowed: bool) -> None:
        """`first` is the gather ahead of a product, or the product ahead of a sum."""
        assert move.collective
        reason = "it is too short to be worth hiding"
        if not allowed:
            reason = "DISTFUSE_OVERLAP is 0"
        elif first in self.settled:
            reason = "that product already runs in other chunks"
        elif less(_WORTH_HIDING, _time_of(move)):
            start, seed = self.legs.index(first), first.reads[0]
            window, best = self.legs[start : start + _WINDOW], None
            reason = "no axis of the product divides into equal chunks"
            for count, dim in ((n, d) for n in _COUNTS for d in range(seed.value.ndim - 1)):
                for region in self._regions(window, seed, dim, count, to_first_sum=True):
                    if move in region.inside:
                        reason = "by the cost model, chunks would cost more than they hide"
                        gain = _gain(region, region.leaving(self.legs[start:], self._outputs))
                        best = (gain, region) if less(best[0] if best else 0, gain) else best
            if best:
                self._apply(best[1], move, start)
                return
        self.notes.append(
            f"{move.collective.__name__} for {move.origin} does not overlap its matrix product: "
            f"{reason}."
        )

    def _regions(
        self, legs: Sequence[Leg], seed: ShardedValue, dim: int, count: int, *, to_first_sum: bool
    ) -> Iterator[Region]:
        for cut in (Shard(dim, outer) for outer in self._outers):
            if can_cut(seed, cut, count):
                yield grow(legs, seed, cut, count, to_first_sum=to_first_sum)

    def _apply(self, region: Region, cause: Leg, start: int) -> None:
        self.settled.update(region.inside, region.requests)
        self.notes += (
            f"{request.origin} runs in {region.count} chunks along axis {cut.dim}, not as it asks: "
            f"it lies in the loop for {cause.origin}."
            for request, cut in region.requests.items()
            if request.node.op != InChunks(cut.dim, region.count)
        )
        self.legs = self.legs[:start] + region.enclosed(cause, self.legs[start:], self._outputs)


def _beside_products(legs: Sequence[Leg]) -> list[tuple[Leg, Move]]:
    """The collectives that feed a product's rows or complete its sums, each after its first leg."""
    products: dict[
        ShardedValue, Leg
    ] = {}  # by what they write, and by what annotations make of that
    readers: dict[ShardedValue, list[Compute]] = defaultdict(list)
    for leg in legs:
        if isinstance(leg, Compute) and leg.reads:
            readers[leg.reads[0]].append(leg)
            if isinstance(leg.node.op, Gemm):
                products[leg.writes[0]] = leg
            elif isinstance(leg.node.op, Annotation | View) and leg.reads[0] in products:
                products[leg.writes[0]] = products[leg.reads[0]]

    def feeds_product(x: ShardedValue) -> bool:
        pending = [x]
        while pending:
            for leg in readers[pending.pop()]:
                if isinstance(leg.node.op, Gemm):
                    return True
                pending += leg.writes if isinstance(leg.node.op, Annotation | View) else ()
        return False

    pairs: list[tuple[Leg, Move]] = []
    for move in (leg for leg in legs if isinstance(leg, Move)):
        if move.collective is AllGather and feeds_product(move.writes[0]):
            pairs.append((move, move))
        elif completes_sum(move) and move.reads[0] in products:
            pairs.append((products[move.reads[0]], move))
    return pairs


def _communications(region: Region) -> int:
    return sum(map(communicates, region.inside))


def _time_of(move: Move) -> Int:
    assert move.collective
    (x,), axis = move.reads, move.step.axis
    received = costs.received_bytes(move.collective, x.mesh.shape[axis], costs.shard_bytes(x))
    return costs.link_along(x.mesh, axis).time(received)


def _gain(region: Region, leaving: Sequence[ShardedValue]) -> Int:
    """The time that the chunks hide, less what they add and less a margin."""
    count = region.count
    moves = [leg for leg in region.inside if isinstance(leg, Move) and leg.collective]
    calls = [
        costs.arithmetic_time(leg.node.op, [*map(costs.largest_shard, leg.reads)])
        for leg in region.inside
        if isinstance(leg, Compute) and isinstance(leg.node.op, Library)
    ]
    talking, working = sum(map(_time_of, moves)), sum(calls)
    hidden = (talking if less(talking, working) else working) * (count - 1) // count
    latencies = sum(costs.link_along(m.reads[0].mesh, m.step.axis).latency for m in moves)
    repeated = (count - 1) * (latencies + 2 * costs.LAUNCH * (len(calls) + len(moves)))
    scattered = (x for x in leaving if not _is_contiguous(x, region.made[x], count))
    copies = costs.memory_time(2 * sum(map(costs.shard_bytes, scattered)))
    return hidden - repeated - copies - working // _SLOWDOWN - (talking + working) // _MARGIN


def _is_contiguous(x: ShardedValue, cut: Shard, count: int) -> bool:
    """Whether the chunks of a shard lie one after the other."""
    shape, placements = costs.largest_shard(x).shape, (*x.placements, cut)
    mesh = x.mesh.with_axis(count)
    outer, _ = digits(mesh, x.value.shape, placements, len(x.placements), shape[cut.dim])
    return all(equal(extent, 1) for extent in (outer, *shape[: cut.dim]))
