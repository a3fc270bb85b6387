"""Buckets FSDP's collectives, whatever their size, and prefetches its all-gathers.

It takes an SPMD program after chunking, and gives its steps in a new order. It knows no layers. An
all-gather of an input needs no earlier result, so it may start early. A reduce-scatter that only
leads to outputs holds up no matmul, so it may start late. Each kind fills buckets in the order of
the program, and a bucket holds about one layer's worth. A backward pass becomes:

    gather 0, gather 1, compute 0, scatter 0, gather 2, compute 1, scatter 1, gather 3, ...

So two buckets of weights are whole at a time, however deep the model. planner/comm_schedule.py
leaves the buckets where they are, and keeps one bucket of gradients in flight. Only tensors of
constant shapes take part, so the buckets add no guards.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from distfuse.ir.guards import current
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Annotation
from distfuse.ir.ops.collectives import AllGather, ReduceScatter
from distfuse.ir.ops.pointwise import Cast
from distfuse.mesh.spmd import (
    BucketStep,
    ComputeStep,
    ReshardStep,
    ShardedValue,
    SpmdProgram,
    SpmdStep,
    communicates,
    is_library_call,
)

# A bucket holds three times the third largest tensor: the two largest are often an embedding and an
# output layer, and a transformer's layer is three to five times its largest weight.
_TYPICAL, _MULTIPLE = 3, 3
_MIN_BYTES, _MAX_BYTES = 1 << 20, 2 << 30

_Bucket = list[ReshardStep]


def bucket_weights(program: SpmdProgram) -> list[SpmdStep]:
    """Gives each step a place, which for most is the one it has, and sorts them by it."""
    index = {step: k for k, step in enumerate(program.steps)}
    places: dict[SpmdStep, float] = {**index}
    producers = _from_inputs_alone(program)

    def merge(bucket: _Bucket, place: float) -> None:
        reads, writes = zip(*((*step.reads, *step.writes) for step in bucket))
        merged = BucketStep(reads, writes, bucket[0].origin, tuple(bucket), of_weights=True)
        places[merged], index[merged] = place, index[bucket[-1]]
        for step in bucket:
            del places[step]

    gathers = (x for x in program.steps if _is_fixed(x, AllGather) and x.reads[0] in producers)
    for group in _by_group(gathers):
        place = -1.0
        for bucket in _filled(group):
            for x in (step.reads[0] for step in bucket):
                while producer := producers[x]:
                    places[producer], x = min(places[producer], place), producer.reads[0]
            merge(bucket, place)
            place = index[bucket[0]] - 0.5  # The next starts just before this one is first read.

    # What follows from a sum waits for the next bucket, so that the sum has time to finish.
    ready: dict[ShardedValue, float] = {}
    calls = [*(index[x] for x in program.steps if is_library_call(x)), len(program.steps)]
    for group in _by_group(gradient_sums(program)):
        buckets = [*_filled(group)]
        # A bucket starts after one more library call. That is often the matmul for the input's
        # gradient, which frees the weight and the output's gradient before the bucket is packed.
        lasts = [index[bucket[-1]] for bucket in buckets]
        following = (calls[bisect.bisect(calls, last)] for last in lasts)
        ends = [min(call, last - 1) + 0.25 for call, last in zip(following, lasts[1:])]
        ends.append(lasts[-1] + 0.25)
        for bucket, end, next_end in zip(buckets, ends, [*ends[1:], math.inf]):
            merge(bucket, end)
            ready.update((step.writes[0], next_end - 0.125) for step in bucket)
    for later in program.steps if ready else ():
        if times := [ready[x] for x in later.reads if x in ready]:
            places[later] = max(places[later], *times)
            ready.update(dict.fromkeys(later.writes, places[later]))
    return sorted(places, key=lambda step: (places[step], index[step]))


def gradient_sums(program: SpmdProgram) -> list[ReshardStep]:
    """The reduce-scatters that are bucketed: those that no library call or effect waits for."""
    urgent: set[ShardedValue] = set()
    for step in reversed(program.steps):
        if isinstance(step, ComputeStep):
            can_wait = not (is_library_call(step) or step.node.op.has_effects)
        else:
            can_wait = isinstance(step, ReshardStep)
        if not (can_wait and urgent.isdisjoint(step.writes)):
            urgent.update(step.reads)
    sums, summed = list[SpmdStep](), set[ShardedValue]()
    for step in program.steps:
        if not summed.isdisjoint(step.reads):
            summed.update(step.writes)
        elif _is_fixed(step, ReduceScatter) and step.writes[0] not in urgent:
            summed.update(step.writes)
            sums.append(step)
    return [step for group in _by_group(sums) for step in group]


def _from_inputs_alone(program: SpmdProgram) -> dict[ShardedValue, SpmdStep | None]:
    """The inputs, and their casts and views with the step that makes each."""
    producers: dict[ShardedValue, SpmdStep | None] = dict.fromkeys(program.inputs.values())
    for step in program.steps:
        is_cheap = not isinstance(step, ComputeStep) or isinstance(
            step.node.op, Cast | View | Annotation
        )
        if is_cheap and not communicates(step) and len(step.reads) == 1:
            producers.update((x, step) for x in step.writes if step.reads[0] in producers)
    return producers


def _is_fixed(step: SpmdStep, collective: type) -> bool:
    """Whether the step is this collective, on a tensor whose shape is the same in every call."""
    if not isinstance(step, ReshardStep) or step.collective is not collective:
        return False
    return all(isinstance(extent, int) for extent in step.reads[0].value.shape)


def _by_group(steps: Iterable[SpmdStep]) -> list[list[ReshardStep]]:
    """Sorts the collectives by process group, and leaves out the groups that have too few."""
    groups: dict[object, list[ReshardStep]] = defaultdict(list)
    for step in steps:
        assert isinstance(step, ReshardStep)
        groups[step.collective_op()].append(step)
    return [group for group in groups.values() if len(group) >= _TYPICAL]


def _filled(steps: list[ReshardStep]) -> Iterator[_Bucket]:
    """Cuts the steps into buckets. One holds at most half of all, so that something overlaps."""
    sizes = [max(current(x.largest_shard.nbytes) for x in (*s.reads, *s.writes)) for s in steps]
    limit = min(_MULTIPLE * sorted(sizes)[-_TYPICAL], sum(sizes) // 2, _MAX_BYTES)
    bucket: _Bucket = []
    held = 0
    for step, size in zip(steps, sizes):
        if bucket and held + size > max(limit, _MIN_BYTES):
            yield bucket
            bucket, held = [], 0
        bucket.append(step)
        held += size
    yield bucket
