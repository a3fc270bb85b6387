"""Finds the steps of an SPMD program that can run chunk by chunk, once one tensor is chunked.

The chunks act as one more mesh axis, so the factor rules tell which ops keep them apart.
`chunking.py` grows a `Region` for each way to chunk the tensor, and makes the best one a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from distfuse.ir.ops.annotations import Annotation, InChunks
from distfuse.ir.ops.collectives import AllReduce, ReduceScatter
from distfuse.ir.ops.experts import RoutingOp
from distfuse.ir.ops.pointwise import CastTerms
from distfuse.ir.placement import Placement, Shard, routed_dim
from distfuse.mesh.shards import is_even
from distfuse.mesh.spmd import (
    ComputeStep,
    LoopStep,
    ReshardStep,
    SendRecvStep,
    ShardedValue,
    SpmdStep,
    communicates,
)
from distfuse.mesh.strategies import ShardingRule

# The steps that read each value. None stands for the caller, who reads the outputs.
Readers: TypeAlias = Mapping[ShardedValue, Sequence[SpmdStep | None]]


@dataclass
class Region:
    """The steps that one loop would hold."""

    count: int
    # Each step with its chunkings, as in `LoopStep`, and the chunking of each value that they make.
    inside: dict[SpmdStep, tuple[Placement, ...]] = field(default_factory=dict)
    made: dict[ShardedValue, Shard] = field(default_factory=dict)
    requests: dict[ComputeStep, Shard] = field(default_factory=dict)  # other `InChunks` it serves
    obstacle: SpmdStep | None = None  # the first reader that needs more than a chunk
    end: SpmdStep | None = None  # the first such reader that a communication has to wait for

    def live_out(self, readers: Readers) -> tuple[ShardedValue, ...]:
        """The values made in the region that are read after it."""
        return tuple(x for x in self.made if any(y not in self.inside for y in readers[x]))

    def enclosed(
        self, first: SpmdStep, steps: Sequence[SpmdStep], readers: Readers
    ) -> list[SpmdStep]:
        """Reorders the steps: those that the region needs, the region as a loop, and the rest."""
        reads = dict.fromkeys(x for step in self.inside for x in step.reads if x not in self.made)
        loop = LoopStep(tuple(reads), self.live_out(readers), first.origin, self.count, self.inside)
        needed, before, after = set(reads), list[SpmdStep](), list[SpmdStep]()
        for step in reversed(steps):
            if step in self.inside:
                continue
            if needed.isdisjoint(step.writes):
                after.append(step)
            else:
                needed.update(step.reads)
                before.append(step)
        return [*reversed(before), loop, *reversed(after)]


def can_chunk(x: ShardedValue, chunking: Shard, count: int) -> bool:
    return is_even(x.mesh.with_axis(count), x.value.shape, (*x.placements, chunking), chunking.dim)


def grow(
    steps: Sequence[SpmdStep],
    seed: ShardedValue,
    chunking: Shard,
    count: int,
    *,
    to_first_sum: bool,
) -> Region:
    """Follows the readers of `seed`, which also exists whole, as far as they keep its chunks.

    With `to_first_sum`, the region ends after an all-reduce or a reduce-scatter.
    """
    region, seeds, requests = Region(count), {seed: chunking}, list[ComputeStep]()
    # The values that are available only after the loop, each with the step that is the cause.
    late: dict[ShardedValue, SpmdStep] = {}
    reached = {seed.value}  # Most steps read none of these, and are passed over quickly.
    for step in steps:
        if isinstance(step, ComputeStep) and isinstance(step.node.op, InChunks):
            requests.append(step)
        if reached.isdisjoint([x.value for x in step.reads]):
            continue
        reached.update([x.value for x in step.writes])
        if cause := next(filter(None, map(late.get, step.reads)), None):
            late.update(dict.fromkeys(step.writes, cause))
            region.end = region.end or (cause if communicates(step) else None)
            continue
        known = [region.made.get(x) or seeds.get(x) for x in step.reads]
        if not any(known):
            continue
        chunkings = _chunkings_of(step, known, count)
        if chunkings and all(region.made.get(x, p) == p for x, p in zip(step.reads, chunkings)):
            region.inside[step] = chunkings
            made = zip(step.writes, chunkings[len(step.reads) :])
            region.made.update((x, p) for x, p in made if isinstance(p, Shard))
            if to_first_sum and completes_sum(step):
                late.update(dict.fromkeys(step.writes, step))
            continue
        region.obstacle = region.obstacle or step
        if any(x in region.made for x in step.reads):
            late.update(dict.fromkeys(step.writes, step))

    # A request is served if its tensor is read in chunks.
    chunked = {
        x: p
        for step, chunkings in region.inside.items()
        for x, p in zip(step.reads, chunkings)
        if isinstance(p, Shard)
    }
    region.requests = {
        step: chunked[step.writes[0]] for step in requests if step.writes[0] in chunked
    }
    return region


def completes_sum(step: SpmdStep) -> bool:
    return isinstance(step, ReshardStep) and step.collective in (AllReduce, ReduceScatter)


def _chunkings_of(
    step: SpmdStep, known: Sequence[Shard | None], count: int
) -> tuple[Placement, ...] | None:
    """The step's chunkings, or None if a chunk of its result needs several of an operand."""
    if any(routed_dim(x.placements) is not None for x in (*step.reads, *step.writes)):
        return None
    if isinstance(step, ComputeStep) and isinstance(step.node.op, RoutingOp):
        return None
    k, chunking = next((k, chunking) for k, chunking in enumerate(known) if chunking)
    chunkings: tuple[Placement, ...] = (chunking, chunking)
    if isinstance(step, ComputeStep) and not isinstance(step.node.op, Annotation | CastTerms):
        rule = ShardingRule(step.writes[0].mesh.with_axis(count), step.node, [])
        is_whole = step.node.op.has_effects or step.exchange or not step.choices
        split = None if is_whole else rule.choice_for(k, chunking)
        if not (strategy := split and rule.strategy((*step.choices, split))):
            return None
        chunkings = tuple(placements[-1] for placements in (*strategy.operands, *strategy.results))
    elif not isinstance(step, ComputeStep | ReshardStep | SendRecvStep):
        return None
    is_kept = all(isinstance(p, Shard) for p in chunkings[len(step.reads) :])
    pairs = zip((*step.reads, *step.writes), chunkings, strict=True)
    are_even = all(can_chunk(x, p, count) for x, p in pairs if isinstance(p, Shard))
    return chunkings if is_kept and are_even else None
