"""Runs small, independent kernels as one: an optimiser's step takes few launches, not hundreds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from distfuse.codegen.gpu import MAX_PARAMETERS
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.segment import Segment
from distfuse.ir.graph import Node, Value
from distfuse.ir.ops.copies import Snapshot, Update
from distfuse.ir.ops.leaves import Input
from distfuse.ir.simplify import is_empty

Scheduled: TypeAlias = tuple[Segment, Schedule | None]  # None if it has no element to compute

_MAX_NODES = 1024  # per kernel, so that several compile at once


def fuse_horizontally(
    parts: Iterable[Segment | Node], choose: Callable[[Segment], Schedule]
) -> Iterator[Scheduled | Node]:
    batch: list[tuple[Segment, Schedule]] = []
    for part in parts:
        step = part if isinstance(part, Node) else _scheduled(part, choose)
        member = None if isinstance(step, Node) else _as_member(*step)
        if batch and not (member and _fits([segment for segment, _ in batch], member[0])):
            yield _joined(batch)
            batch = []
        if member:
            batch.append(member)
        else:
            yield step
    if batch:
        yield _joined(batch)


def _scheduled(segment: Segment, choose: Callable[[Segment], Schedule]) -> Scheduled:
    return segment, None if all(map(is_empty, segment.outputs)) else choose(segment)


def _as_member(segment: Segment, schedule: Schedule | None) -> tuple[Segment, Schedule] | None:
    in_order = (
        isinstance(op := value.node.op, Snapshot) or (isinstance(op, Update) and op.in_order)
        for value in segment.outputs
    )
    if schedule and schedule.scheduler == "pointwise" and not any(in_order):
        return segment, schedule
    return None


def _fits(batch: Sequence[Segment], newcomer: Segment) -> bool:
    members = [*batch, newcomer]
    return (
        sum(len(segment.nodes) for segment in members) <= _MAX_NODES
        and len({value for s in members for value in (*s.inputs, *s.outputs)}) <= MAX_PARAMETERS
        and not any(_touches(newcomer, other) or _touches(other, newcomer) for other in batch)
    )


def _touches(reader: Segment, writer: Segment) -> bool:
    def buffer(value: Value) -> object:
        return value.node.op.position if isinstance(value.node.op, Input | Update) else value

    return not set(map(buffer, reader.inputs)).isdisjoint(map(buffer, writer.outputs))


def _joined(batch: Sequence[tuple[Segment, Schedule]]) -> Scheduled:
    if len(batch) == 1:
        return batch[0]
    inputs = {value: storage for segment, _ in batch for value, storage in segment.inputs.items()}
    outputs = {value: storage for segment, _ in batch for value, storage in segment.outputs.items()}
    stages = tuple(stage for _, schedule in batch for stage in schedule.stages)
    return Segment(inputs, outputs), Schedule("batch", stages, is_horizontal=True)
