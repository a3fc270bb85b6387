"""Finds the legs that can run chunk by chunk, once some tensor is cut into chunks.

The chunks act as one more mesh axis, so the factor rules tell which ops keep them apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from distfuse.ir.ops.annotations import Annotation, InChunks
from distfuse.ir.ops.collectives import AllReduce, ReduceScatter
from distfuse.ir.placement import Placement, Shard
from distfuse.mesh.shards import is_even
from distfuse.mesh.spmd import Chunked, Compute, Cross, Leg, Move, ShardedValue, communicates
from distfuse.mesh.strategies import Rule


@dataclass
class Region:
    count: int
    inside: dict[Leg, tuple[Placement, ...]] = field(default_factory=dict)  # as in `Chunked`
    made: dict[ShardedValue, Shard] = field(default_factory=dict)  # cut as by one more mesh axis
    requests: dict[Compute, Shard] = field(default_factory=dict)  # other `InChunks` that it serves
    obstacle: Leg | None = None  # the first reader that needs more than a chunk
    end: Leg | None = None  # the first such reader that a communication has to wait for

    def leaving(
        self, legs: Sequence[Leg], outputs: Sequence[ShardedValue]
    ) -> tuple[ShardedValue, ...]:
        wanted = {*outputs, *(x for leg in legs if leg not in self.inside for x in leg.reads)}
        return tuple(x for x in self.made if x in wanted)

    def enclosed(
        self, first: Leg, legs: Sequence[Leg], outputs: Sequence[ShardedValue]
    ) -> list[Leg]:
        """The legs again: what the region needs, the region as one leg, and the rest."""
        reads = dict.fromkeys(x for leg in self.inside for x in leg.reads if x not in self.made)
        loop = Chunked(
            tuple(reads), self.leaving(legs, outputs), first.origin, self.count, self.inside
        )
        needed, before, after = set(reads), list[Leg](), list[Leg]()
        for leg in reversed(legs):
            if leg in self.inside:
                continue
            if needed.isdisjoint(leg.writes):
                after.append(leg)
            else:
                needed.update(leg.reads)
                before.append(leg)
        return [*reversed(before), loop, *reversed(after)]


def can_cut(x: ShardedValue, cut: Shard, count: int) -> bool:
    return is_even(x.mesh.with_axis(count), x.value.shape, (*x.placements, cut), cut.dim)


def grow(
    legs: Sequence[Leg], seed: ShardedValue, cut: Shard, count: int, *, to_first_sum: bool
) -> Region:
    """Follows the readers of `seed`, which also exists whole, as far as they keep its chunks."""
    region, seeds, requests = Region(count), {seed: cut}, list[Compute]()
    late: dict[
        ShardedValue, Leg
    ] = {}  # what only the loop's end gives, with the leg that makes it so
    for leg in legs:
        if cause := next(filter(None, map(late.get, leg.reads)), None):
            late.update(dict.fromkeys(leg.writes, cause))
            region.end = region.end or (cause if communicates(leg) else None)
            continue
        if isinstance(leg, Compute) and isinstance(leg.node.op, InChunks):
            requests.append(leg)
        known = [region.made.get(x) or seeds.get(x) for x in leg.reads]
        if not any(known):
            continue
        cuts = _cuts_of(leg, known, count)
        if cuts and all(region.made.get(x, p) == p for x, p in zip(leg.reads, cuts)):
            region.inside[leg] = cuts
            made = zip(leg.writes, cuts[len(leg.reads) :])
            region.made.update((x, p) for x, p in made if isinstance(p, Shard))
            if to_first_sum and completes_sum(leg):
                late.update(dict.fromkeys(leg.writes, leg))
            continue
        region.obstacle = region.obstacle or leg
        if any(x in region.made for x in leg.reads):
            late.update(dict.fromkeys(leg.writes, leg))

    # A request is served if its tensor is read in chunks.
    cut_up = {
        x: p
        for leg, cuts in region.inside.items()
        for x, p in zip(leg.reads, cuts)
        if isinstance(p, Shard)
    }
    region.requests = {leg: cut_up[leg.writes[0]] for leg in requests if leg.writes[0] in cut_up}
    return region


def completes_sum(leg: Leg) -> bool:
    return isinstance(leg, Move) and leg.collective in (AllReduce, ReduceScatter)


def _cuts_of(leg: Leg, known: Sequence[Shard | None], count: int) -> tuple[Placement, ...] | None:
    """Of the leg's reads and writes, if each chunk that it writes needs just one that it reads."""
    k, cut = next((k, cut) for k, cut in enumerate(known) if cut)
    cuts: tuple[Placement, ...] = (cut, cut)
    if isinstance(leg, Compute) and not isinstance(leg.node.op, Annotation):
        rule = Rule(leg.writes[0].mesh.with_axis(count), leg.node, [])
        split = None if leg.node.op.has_effects else rule.split_for(k, cut)
        if not (strategy := split and rule.strategy((*leg.choices, split))):
            return None
        cuts = tuple(placements[-1] for placements in (*strategy.operands, *strategy.results))
    elif not isinstance(leg, Compute | Move | Cross):
        return None
    is_kept = all(isinstance(p, Shard) for p in cuts[len(leg.reads) :])
    pairs = zip((*leg.reads, *leg.writes), cuts, strict=True)
    are_even = all(can_cut(x, p, count) for x, p in pairs if isinstance(p, Shard))
    return cuts if is_kept and are_even else None
