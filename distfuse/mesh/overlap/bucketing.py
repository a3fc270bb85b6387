"""Buckets the small collectives of one group, since each alone would cost mostly its latency.

It takes the steps of an SPMD program after chunking, and gives them in a new order, with
`BucketStep`s. The partitioner launches a bucket as one coalesced collective.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import islice

from distfuse.ir.guards import at_most
from distfuse.ir.ops.annotations import InRowChunks
from distfuse.ir.placement import is_dispatched
from distfuse.mesh.spmd import BucketStep, ComputeStep, ReshardStep, ShardedValue, SpmdStep

_SMALL_BYTES = 1 << 20
_WINDOW = 256  # how many steps ahead a bucket looks for members


def bucket_collectives(steps: Sequence[SpmdStep]) -> list[SpmdStep]:
    """What follows from an `InRowChunks` comes last, with buckets of its own.

    Each chunk needs the rest complete, such as the count of the labels beside a loss's sum.
    """
    before, after, made = list[SpmdStep](), list[SpmdStep](), set[ShardedValue]()
    for step in steps:
        is_start = isinstance(step, ComputeStep) and isinstance(step.node.op, InRowChunks)
        if is_start or not made.isdisjoint(step.reads):
            after.append(step)
            made.update(step.writes)
        else:
            before.append(step)
    return _in_buckets(before) + _in_buckets(after)


def _in_buckets(steps: Sequence[SpmdStep]) -> list[SpmdStep]:
    """Delays each small collective to join later ones that do not depend on it.

    Of the steps in between, those that need a result of the bucket move behind it.
    """
    result: list[SpmdStep] = []
    queue = deque(steps)
    while queue:
        first = queue.popleft()
        if not isinstance(first, ReshardStep) or not _is_small(first):
            result.append(first)
            continue
        reshards, pending, passed = [first], set[ShardedValue](first.writes), 0
        ahead: list[SpmdStep] = []
        behind: list[SpmdStep] = []
        kept = (0, 0)  # how many of `ahead` and of `behind` precede the bucket's last member
        for count, step in enumerate(islice(queue, _WINDOW), 1):
            if not pending.isdisjoint(step.reads):
                behind.append(step)
            elif (
                isinstance(step, ReshardStep) and _group(step) == _group(first) and _is_small(step)
            ):
                reshards.append(step)
                passed, kept = count, (len(ahead), len(behind))
            else:
                ahead.append(step)
                continue
            pending.update(step.writes)
        if not passed:
            result.append(first)
            continue
        for _ in range(passed):
            queue.popleft()
        reads, writes = zip(*((*reshard.reads, *reshard.writes) for reshard in reshards))
        bucket = BucketStep(reads, writes, first.origin, tuple(reshards))
        queue.extendleft(reversed([*ahead[: kept[0]], bucket, *behind[: kept[1]]]))
    return result


def _group(reshard: ReshardStep) -> tuple[object, int]:
    return reshard.reads[0].mesh, reshard.transition.axis


def _is_small(reshard: ReshardStep) -> bool:
    copies = (*reshard.reads, *reshard.writes)
    is_free = reshard.collective is not None and not reshard.with_matmul
    is_free &= not is_dispatched(reshard.reads[0].placements)  # Each layer has its own size.
    return is_free and all(at_most(x.largest_shard.nbytes, _SMALL_BYTES) for x in copies)
