"""`fd.segment`: splits a definition into smaller ones, where its plan passes tensors in memory.

The planner's segmenter has already chosen the kernels. This module maps that choice back to the
records, and writes a definition for each step. `FusionDefinition` then runs them in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.replay import Replay
from distfuse.frontend.record.rewriting import RecordWriter, operands
from distfuse.frontend.trace.concrete import concrete_inputs
from distfuse.frontend.trace.records import Ref
from distfuse.frontend.trace.tracer import Tracer
from distfuse.ir.dtypes import Category
from distfuse.ir.errors import ShardingError
from distfuse.ir.expr import Int
from distfuse.ir.graph import Origin, Value
from distfuse.ir.op import View
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.views import Broadcast
from distfuse.planner import host_ir as h
from distfuse.runtime.jit.arguments import check_call
from distfuse.runtime.jit.definition import TensorParameter
from distfuse.runtime.jit.fusion import Fusion

Run = Callable[[Fusion, Sequence[Any], torch.device | None], list[Any]]


@dataclass(frozen=True, slots=True)
class SegmentDefinition:
    entry: FusionEntry
    reads: tuple[int | Ref, ...]  # positions of the call's arguments, or earlier segments' results
    writes: tuple[Ref, ...]  # The last segment returns the definition's outputs instead.


@dataclass(frozen=True, slots=True)
class SegmentedFusion:
    whole: FusionEntry
    segments: tuple[SegmentDefinition, ...]

    def execute(self, arguments: Sequence[Any], device: torch.device | None, run: Run) -> list[Any]:
        device = check_call(self.whole.fusion.definition, arguments, device).device
        known: dict[int | Ref, Any] = dict(enumerate(arguments))
        for segment in self.segments:
            outputs = run(segment.entry.fusion, [known[source] for source in segment.reads], device)
            known.update(zip(segment.writes, outputs))
        return outputs


def segment_fusion(entry: FusionEntry, arguments: Sequence[Any]) -> SegmentedFusion:
    if entry.fusion.definition.meshes:
        raise ShardingError(
            "fd.segment cannot split a sharded definition. fd.explain shows its steps."
        )
    return SegmentedFusion(entry, _RecordSegmenter(entry, arguments).segments())


class _RecordSegmenter:
    """Assigns records, by their positions, to segments, which are numbered by the plan's steps.

    A record whose results the plan stores belongs to one segment. Any other record is repeated in
    each segment that needs it, just as the planner recomputes views and scalars.
    """

    def __init__(self, entry: FusionEntry, arguments: Sequence[Any]) -> None:
        self._records = records = entry.records
        self._producer = {r.ref: k for k, record in enumerate(records) for r in record.results}
        self._abstract = Replay(Tracer())
        self._concrete = Replay(Tracer(concrete_inputs(entry.fusion, arguments)))
        self._concrete.catch_up(records)
        self._parameters: list[range] = []  # the parameters that each record declares
        # Updates in place and random draws keep their order by sharing the last segment.
        self._first_effect = len(records)
        effects = {
            id(n.origin) for n in entry.fusion.definition.abstract_graph.nodes if n.op.has_effects
        }
        for k, record in enumerate(records):
            tracer, declared = self._abstract.tracer, len(self._abstract.tracer.parameters)
            self._abstract.apply(record.name, record.arguments, record.origin)
            self._parameters.append(range(declared, len(tracer.parameters)))
            if tracer._random_ops or tracer._updates.written or id(record.origin) in effects:
                self._first_effect = min(self._first_effect, k)
        self._declared = {
            n
            for p in self._abstract.tracer.parameters
            if isinstance(p, TensorParameter)
            for n in p.shape
        }
        self._segment_of = self._assign_segments(entry.fusion.program_for(arguments))

    def segments(self) -> tuple[SegmentDefinition, ...]:
        """Builds them from last to first, so that each knows what the later ones read of it."""
        *earlier, last = sorted({0, *self._segment_of.values()})
        segments = [
            self._segment(last, [], [k for k, index in self._segment_of.items() if index == last])
        ]
        wanted = {source for source in segments[0].reads if isinstance(source, Ref)}
        for step in reversed(earlier):
            writes = [ref for ref in wanted if self._segment_of[self._producer[ref]] == step]
            if writes:
                writes.sort(key=lambda ref: ref.index)
                segments.append(
                    self._segment(step, writes, [self._producer[ref] for ref in writes])
                )
                wanted.update(source for source in segments[-1].reads if isinstance(source, Ref))
        return tuple(reversed(segments))

    def _assign_segments(self, program: h.Program) -> dict[int, int]:
        work = [step for step in program.steps if isinstance(step, h.Launch | h.LibraryCall)]
        # Origins are matched by identity, because two calls on one line have equal origins.
        made = [(v.node, k) for k, step in enumerate(work) for v in _results(step)]
        # A copy for a library call has that call's origin, but stores another record's result.
        copied = [(node.args[0].node, k) for node, k in made if type(node.op) is Copy]
        stored = {id(node.origin): k for node, k in [*reversed(copied), *made]}
        last = max(len(work) - 1, 0)
        segment_of: dict[int, int] = {}
        earliest: list[int] = []  # the first segment in which each record's operands exist
        for k, record in enumerate(self._records):
            step = max((earliest[self._producer[ref]] for ref in operands(record)), default=0)
            if not record.results or (k >= self._first_effect and not self._parameters[k]):
                segment_of[k] = step = last
            elif id(record.origin) in stored and self._can_pass(k):
                segment_of[k] = step = max(step, stored[id(record.origin)])
            earliest.append(step)
        return segment_of

    def _can_pass(self, k: int) -> bool:
        """Whether the results of record `k` can be passed to a later segment as tensors."""
        states = [self._concrete.states[result.ref.index] for result in self._records[k].results]
        return not self._parameters[k] and all(
            isinstance(x, Value) and _is_worth_storing(x) for x in states
        )

    def _segment(self, step: int, writes: Sequence[Ref], roots: Sequence[int]) -> SegmentDefinition:
        kept, passed, stack = set(roots), set(), list(roots)
        while stack:
            for ref in operands(self._records[stack.pop()]):
                if self._segment_of.get(producer := self._producer[ref], step) < step:
                    passed.add(ref)
                elif producer not in kept:
                    kept.add(producer)
                    stack.append(producer)
        writer = RecordWriter()
        reads: list[int | Ref] = [*sorted(passed, key=lambda ref: ref.index)]
        for source in reads:
            assert isinstance(source, Ref)
            self._receive(writer, source)
        for k in sorted(kept):
            writer.copy(self._records[k])
            reads += self._parameters[k]
        for ref in writes:
            writer.add("add_output", self._origin(ref), writer.renamed[ref])
        return SegmentDefinition(entry_of(writer.records), tuple(reads), tuple(writes))

    def _receive(self, writer: RecordWriter, ref: Ref) -> None:
        """Declares an earlier segment's result as an input of the segment being written."""
        abstract, concrete = self._abstract.states[ref.index], self._concrete.states[ref.index]
        assert isinstance(abstract, Value)
        assert isinstance(concrete, Value)
        shape = tuple(map(self._extent, abstract.shape, concrete.shape))
        origin = self._origin(ref)
        tensor = writer.add("define_tensor", origin, shape, False, abstract.dtype, ndim=len(shape))
        if not shape and abstract in self._abstract.tracer.reduced:
            # The result of a full reduction outranks other 0-d tensors in promotion: make it one.
            keeps_dtype = "ops.sum" if abstract.dtype.category is Category.COMPLEX else "ops.max"
            row = writer.add("ops.broadcast", origin, tensor, (True,), ndim=1)
            tensor = writer.add(keeps_dtype, origin, row, (0,), ndim=0)
        writer.renamed[ref] = tensor

    def _extent(self, abstract: Int, concrete: Int) -> int:
        """The size to declare. A computed extent must broadcast if it is 1 in this call."""
        if isinstance(abstract, int):
            return abstract
        return 1 if concrete == 1 and abstract not in self._declared else -1

    def _origin(self, ref: Ref) -> Origin:
        origin = self._records[self._producer[ref]].origin
        return Origin(f"the result of {origin.call}", origin.location)


def _results(step: h.Launch | h.LibraryCall) -> Sequence[Value]:
    return [*step.segment.outputs] if isinstance(step, h.Launch) else step.node.results


def _is_worth_storing(x: Value) -> bool:
    """False for an expanded tensor and for a view of an input, which segments recompute.

    Once stored, an expanded tensor would no longer broadcast. A view would see its input's updates.
    """
    while isinstance(op := x.node.op, View) and len(x.node.args) == 1:
        if isinstance(op, Broadcast) and any(
            n != 1 for d, n in enumerate(x.shape) if d not in op.dims
        ):
            return False
        (x,) = x.node.args
    return not isinstance(op, Input)
