"""Horizontal fusion: consecutive pointwise kernels that are independent become one launch.

An optimiser's step thus takes a few launches instead of hundreds. It takes the segmenter's output,
chooses a schedule for each segment, and passes library calls and collectives through.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import TypeAlias

from distfuse.codegen.gpu import MAX_PARAMETERS
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.segment import Segment
from distfuse.ir.graph import Node, Value
from distfuse.ir.ops.collectives import Fence
from distfuse.ir.ops.copies import Snapshot, Update, Updated, argument_of
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.simplify import is_empty

# The schedule is None if all outputs are empty.
Scheduled: TypeAlias = tuple[Segment, Schedule | None]

_MAX_NODES = 1024  # per kernel, so that a long run makes several that compile in parallel


def with_casts_together(
    parts: Sequence[Segment | Node | Scheduled], returned: Set[Value]
) -> list[Segment | Node | Scheduled]:
    """Moves the casts of arguments up to the first since a `Fence`, so that they share launches.

    Autocast makes one for each weight. Only those in the `returned` buffers move, since they are
    kept for the backward pass anyway, and so need no more memory.
    """

    def is_cast(part: Segment | Node | Scheduled) -> bool:
        return (
            isinstance(part, Segment)
            and returned >= part.outputs.keys()
            and all(isinstance(value.node.op, Input) for value in part.inputs)
            and all(type(node.op) in (Cast, Copy, Permute, Reshape) for node in part.nodes)
        )

    ordered: list[Segment | Node | Scheduled] = []
    place: int | None = None  # of the latest cast
    for part in parts:
        if is_cast(part):
            place = len(ordered) if place is None else place + 1
            ordered.insert(place, part)
            continue
        ordered.append(part)
        if isinstance(part, Node) and isinstance(part.op, Fence):
            place = None
    return ordered


def fuse_horizontally(
    parts: Iterable[Segment | Node | Scheduled], choose: Callable[[Segment], Schedule]
) -> Iterator[Scheduled | Node]:
    group: list[tuple[Segment, Schedule]] = []
    for part in parts:
        if isinstance(part, Node) and isinstance(part.op, Updated):
            yield part  # It only names an argument, so it need not end the group.
            continue
        step = _scheduled(part, choose) if isinstance(part, Segment) else part
        member = None if isinstance(step, Node) else _as_fusible(*step)
        if group and not (member and _fits([segment for segment, _ in group], member[0])):
            yield _fused(group)
            group = []
        if member:
            group.append(member)
        else:
            yield step
    if group:
        yield _fused(group)


def _scheduled(segment: Segment, choose: Callable[[Segment], Schedule]) -> Scheduled:
    return segment, None if all(map(is_empty, segment.outputs)) else choose(segment)


def _as_fusible(segment: Segment, schedule: Schedule | None) -> tuple[Segment, Schedule] | None:
    """Returns the pair if the kernel is pointwise and has no effect whose order matters."""
    in_order = (
        isinstance(op := value.node.op, Snapshot) or (isinstance(op, Update) and op.in_order)
        for value in segment.outputs
    )
    if schedule and schedule.scheduler == "pointwise" and not any(in_order):
        return segment, schedule
    return None


def _fits(group: Sequence[Segment], newcomer: Segment) -> bool:
    members = [*group, newcomer]
    return (
        sum(len(segment.nodes) for segment in members) <= _MAX_NODES
        and len({value for s in members for value in (*s.inputs, *s.outputs)}) <= MAX_PARAMETERS
        and not any(
            _uses_output_of(newcomer, other) or _uses_output_of(other, newcomer) for other in group
        )
    )


def _uses_output_of(user: Segment, writer: Segment) -> bool:
    def buffer(value: Value) -> object:
        return value if (position := argument_of(value)) is None else position

    used = {*map(buffer, user.inputs), *map(buffer, user.outputs)}
    return not used.isdisjoint(map(buffer, writer.outputs))


def _fused(group: Sequence[tuple[Segment, Schedule]]) -> Scheduled:
    if len(group) == 1:
        return group[0]
    stages = tuple(stage for _, schedule in group for stage in schedule.stages)
    segments = [segment for segment, _ in group]
    return joined(segments), Schedule("horizontal", stages, is_horizontal=True)


def joined(segments: Sequence[Segment]) -> Segment:
    """Returns one segment that computes all their outputs."""
    outputs = {value: at for x in segments for value, at in x.outputs.items()}
    inputs = {value: at for x in segments for value, at in x.inputs.items() if value not in outputs}
    return Segment(inputs, outputs)
