"""Reorders a rank's host IR so that compute runs while communication is in flight.

The emitter gives each communication as a start that is followed at once by its wait. `overlapped`
sinks the waits and hoists the starts. `pipelined` builds the software-pipelined loop for a
`ForEachChunk`. No communication passes another, so all ranks still start them in the same order.

FSDP's buckets (mesh/overlap/weight_buckets.py) are large, so they get less freedom. They start
where the partitioner put them, and one of gradients only once the one before it has finished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from distfuse.ir.expr import Symbol
from distfuse.ir.graph import Node, Value
from distfuse.ir.ops.chunks import ForEachChunk
from distfuse.ir.ops.collectives import Coalesced, Collective, ReduceScatter
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.ragged import SetRows
from distfuse.planner import host_ir as h

_MAX_IN_FLIGHT = 3  # Each one keeps its operands' buffers alive.
_STREAMS = 2


def overlapped(steps: Sequence[h.Step]) -> list[h.Step]:
    return _hoist_starts(_sink_waits(steps))


def _sink_waits(steps: Sequence[h.Step]) -> list[h.Step]:
    """Delays each wait until its result is used, a barrier comes, or too many are in flight.

    FSDP's buckets stay in flight during a loop over chunks, which is the work that hides them.
    """
    result: list[h.Step] = []
    waits: list[h.Wait] = []
    for position, step in enumerate(steps):
        if isinstance(step, h.Wait) and not h.is_exchange(step):
            waits.append(step)
            continue
        if _is_bucket(step, ReduceScatter):
            # Its operands are cast and packed only after this wait, which frees the earlier ones.
            packing = _pop_packing(result, step)
            result += [*(wait for wait in waits if _is_bucket(wait, ReduceScatter)), *packing]
            waits = [wait for wait in waits if not _is_bucket(wait, ReduceScatter)]
        if isinstance(step, h.GetStream):  # Both streams must see what their loop reads.
            used = set(h.touched(next(x for x in steps[position:] if isinstance(x, h.ChunkLoop))))
        else:
            used = set(h.touched(step))
        is_full = _is_async(step) and len(waits) >= _MAX_IN_FLIGHT
        due = [
            wait
            for k, wait in enumerate(waits)
            if (_is_barrier(step) and not (_is_of_loop(step) and _is_bucket(wait, Collective)))
            or (is_full and k == 0)
            or not used.isdisjoint(wait.node.results)
        ]
        waits = [wait for wait in waits if wait not in due]
        result += [*due, step]
    return [*result, *waits]


def _is_async(step: h.Step) -> bool:
    """Whether the step starts a communication that runs beside later steps."""
    return isinstance(step, h.Communicate) and not h.is_exchange(step)


def _is_bucket(step: h.Step, kind: type) -> bool:
    """Whether the step starts or awaits one of FSDP's buckets of this collective."""
    op = step.node.op if isinstance(step, h.Communicate | h.Wait) else None
    return isinstance(op, Coalesced) and op.of_weights and isinstance(op.members[0], kind)


def _pop_packing(steps: list[h.Step], start: h.Step) -> list[h.Step]:
    """Takes the allocations, views and kernels off the end of `steps` that prepare for `start`."""
    packing, needed = list[h.Step](), set(h.touched(start))
    while steps and not isinstance(steps[-1], h.LibraryCall):
        if needed.isdisjoint(_written(steps[-1])):
            break
        packing.append(steps.pop())
        needed.update(h.touched(packing[-1]))
    return packing[::-1]


def _hoist_starts(steps: Sequence[h.Step]) -> list[h.Step]:
    """Moves each start up, together with the kernels that produce its operands.

    It stops at the previous start or wait, at a barrier, at a kernel that uses peer memory, or at
    a library call that it depends on.
    """
    result: list[h.Step] = []
    for step in steps:
        moving, passed, needed = [step], list[h.Step](), set(h.touched(step))
        while _is_async(step) and not _is_bucket(step, Collective) and result:
            earlier = result[-1]
            is_needed = not needed.isdisjoint(_written(earlier))
            if isinstance(earlier, h.Communicate | h.Wait) or _is_barrier(earlier):
                break
            if isinstance(earlier, h.LibraryCall) and isinstance(earlier.node.op, SetRows):
                break
            if isinstance(earlier, h.Launch) and earlier.segment.symmetric:
                break
            if is_needed and isinstance(earlier, h.LibraryCall):
                break
            (moving if is_needed else passed).append(result.pop())
            needed.update(h.touched(earlier) if is_needed else ())
        result += [*reversed(moving), *reversed(passed)]
    return result


def _written(step: h.Step) -> Sequence[Value]:
    match step:
        case h.Allocate(value) | h.Alias(value):
            return [value]
        case h.Launch(segment):
            return [*segment.outputs]
        case h.LibraryCall(node):
            return node.results
    return ()


def _is_barrier(step: h.Step) -> bool:
    """Whether the step changes streams, or writes an argument that a collective may be reading."""
    if isinstance(step, h.Launch):
        return any(isinstance(value.node.op, Update) for value in step.segment.outputs)
    return _is_of_loop(step)


def _is_of_loop(step: h.Step) -> bool:
    return isinstance(step, h.GetStream | h.SetStream | h.Synchronise | h.ChunkLoop)


def pipelined(node: Node, body: Sequence[h.Step], shared: Set[Value]) -> Iterator[h.Step]:
    """Yields the loop for a `ForEachChunk` node, whose body has been planned as `body`.

    The body is cut into phases at its communications, and chunk c runs phase p at tick c + p.
    Successive chunks alternate between two streams. All values but the `shared` ones are per chunk.
    """
    op = node.op
    assert isinstance(op, ForEachChunk)
    phases: dict[int, list[h.Step]] = defaultdict(list)
    upcoming = [*op.phases, op.last_phase]
    for step in body:
        phases[upcoming[0]].append(step)
        if isinstance(step, h.Communicate):
            del upcoming[0]
    first, last = min(phases, default=0), max(phases, default=0)
    tick = Symbol("tick", 0, op.count - 1 + last - first)
    stream = h.SetStream(op.index.expr % _STREAMS)
    branches = (h.Branch(op.index, tick.expr + first - p, (stream, *phases[p])) for p in phases)
    private = frozenset(value for step in body for value in h.touched(step)) - shared
    yield from (h.GetStream(), h.Synchronise(1, 0))
    yield h.ChunkLoop(tick, tuple(branches), private, node.origin)
    yield from (h.SetStream(0), h.Synchronise(0, 1))
