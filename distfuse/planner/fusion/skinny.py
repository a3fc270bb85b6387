"""Joins skinny matmuls of one left operand, and the norm that computes it, into one kernel.

In decoding, a kernel takes about as long to start as to run. So a layer's norm and its projections
to q, k and v become one launch, as do the next norm, the gate and up projections and the
activation. This pass takes the segmenter's output, and schedules the segments of skinny matmuls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import MAX_PARAMETERS
from distfuse.codegen.matmul_operands import Matmuls
from distfuse.codegen.schedulers import skinny
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.ops.attention.flash import Flash
from distfuse.ir.ops.copies import Update, Updated, argument_of
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.scan_sort_kernels import ScanOrSortKernel
from distfuse.planner.fusion.horizontal import Scheduled, joined

_WINDOW = 6  # how many later segments are searched for matmuls of the same operand
_MAX_LEAD = 6  # how many kernels before a skinny matmul let their successors start at once


def fuse_skinny_matmuls(
    parts: Sequence[Segment | Node], gpu: GpuSpec, *, in_loop: bool
) -> list[Segment | Node | Scheduled]:
    domains = {id(x): skinny.domain_of(x) for x in parts if isinstance(x, Segment)}
    result: list[Segment | Node | Scheduled] = []
    taken: set[int] = set()
    for position, part in enumerate(parts):
        if id(part) in taken:
            continue
        if not isinstance(part, Segment) or not (domain := domains[id(part)]):
            result.append(part)
            continue
        assert domain.matmuls
        members = _siblings(parts[position : position + _WINDOW + 1], domains, taken)
        taken.update(map(id, members))
        prologue = _as_prologue(result[-1], members, domain.matmuls) if result else None
        if prologue:
            result.pop()
        own = [x for member in members if (x := domains[id(member)])]
        # A program's first kernel waits for all earlier work, so its arguments are ready.
        weights = (w.base for x in own if x.matmuls for w in x.matmuls.rights)
        are_ready = not in_loop and all(isinstance(x.node.op, Input) for x in weights)
        schedule = skinny.build(own, gpu, prologue, loads_early=are_ready)
        result.append((joined([prologue[0], *members] if prologue else members), schedule))
    return result


def leading_to_skinny_matmuls(parts: Sequence[Node | Scheduled]) -> list[bool]:
    """Says of each part whether it is a kernel that only a few others separate from such a matmul.

    A kernel that communicates never is. Blocks that start early would hold SMs while it waits.
    """
    leads, distance = [], math.inf
    for part in reversed(parts):
        ops = [part.op] if isinstance(part, Node) else [node.op for node in part[0].nodes]
        if isinstance(part, Node) and isinstance(part.op, Updated):  # which is no work
            leads.append(False)
            continue
        is_call = isinstance(part, Node) and not isinstance(part.op, Flash | ScanOrSortKernel)
        if is_call or any(op.has_effects and not isinstance(op, Update) for op in ops):
            distance = math.inf
        leads.append(distance <= _MAX_LEAD)
        schedule = None if isinstance(part, Node) else part[1]
        distance = 1 if schedule and schedule.scheduler == "skinny" else distance + 1
    return leads[::-1]


def _siblings(
    parts: Sequence[Segment | Node], domains: dict[int, Domain | None], taken: set[int]
) -> list[Segment]:
    """Returns the first part, and the later matmuls of its left operand that can run with it."""

    def operand(segment: Segment) -> object:
        matmuls = domain.matmuls if (domain := domains[id(segment)]) else None
        return matmuls and (matmuls.left, matmuls.rows, matmuls.depth)

    first, *later = (x for x in parts if id(x) not in taken)
    assert isinstance(first, Segment)
    members, unfinished = [first], set(first.outputs)
    for part in [] if _has_effects(first) else later:
        if isinstance(part, Node) or _has_effects(part):
            break
        is_ready = unfinished.isdisjoint(part.inputs)
        if is_ready and operand(part) == operand(first) and _fit([*members, part]):
            members.append(part)
        unfinished.update(part.outputs)
    return members


def _as_prologue(
    part: Segment | Node | Scheduled, members: Sequence[Segment], matmuls: Matmuls
) -> tuple[Segment, Domain] | None:
    """The members may read the prologue's results only as their left operand.

    Nor may they write to an argument that it reads, since other blocks may not have read it yet.
    """
    if not isinstance(part, Segment) or _has_effects(part):
        return None
    written = {argument_of(x) for member in members for x in member.outputs} - {None}
    if not written.isdisjoint(map(argument_of, part.inputs)):
        return None
    if not _fit([part, *members]) or any(
        not _beside_left_operands(x).isdisjoint(part.outputs) for x in members
    ):
        return None
    domain = skinny.prologue_domain(part, matmuls)
    return (part, domain) if domain else None


def _beside_left_operands(segment: Segment) -> set[Value]:
    """Returns the values that the segment reads for anything but a matmul's left operand."""
    matmuls = [node for node in segment.nodes if skinny.has_skinny_sizes(node)]
    roots = [*segment.outputs, *(x for node in matmuls for x in node.args[1:])]
    nodes = upstream(roots, lambda x: x in segment.inputs or x.node in matmuls)
    return {*roots, *(x for node in nodes for x in node.args)}


def _has_effects(segment: Segment) -> bool:
    return any(node.op.has_effects for node in segment.nodes)


def _fit(segments: Sequence[Segment]) -> bool:
    return sum(len(x.inputs) + len(x.outputs) for x in segments) <= MAX_PARAMETERS
