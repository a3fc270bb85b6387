"""Emits the host steps for a rank's graph, once that has its layouts and segments.

Each segment becomes a launch, after the allocation of its outputs. Any other node becomes a library
call, a communication or a loop over chunks. `comm_schedule.py` then moves the communication, and
each buffer is freed after its last use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.segment import Segment, Storage
from distfuse.ir.expr import Symbol, known_divisor, product, symbols
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import depends_on_data, roughly_at_most
from distfuse.ir.ops.attention.flash import Flash
from distfuse.ir.ops.chunks import ForEachChunk
from distfuse.ir.ops.collectives import Communication, Fence
from distfuse.ir.ops.copies import Update, Updated
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.library import AddMatmul, Library
from distfuse.ir.ops.peer import PeerExchange
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.ragged import KeepRows, SetRows
from distfuse.ir.shapes import Layout
from distfuse.ir.simplify import constant_in, is_empty
from distfuse.ir.specialise import with_inputs
from distfuse.planner import host_ir as h
from distfuse.planner.comm_schedule import overlapped, pipelined
from distfuse.planner.donation import with_donations
from distfuse.planner.fusion.horizontal import Scheduled, fuse_horizontally, with_casts_together
from distfuse.planner.fusion.skinny import leading_to_skinny_matmuls
from distfuse.planner.kernels import Kernels
from distfuse.planner.layouts import MemoryPlan, overwritten_by

_EARLY_SHARE = 8  # A kernel that starts during an exchange takes at most this fraction of the SMs.


class Segmented(NamedTuple):
    """A graph after the passes, with its layouts, and its segments and calls in their order."""

    graph: Graph
    memory: MemoryPlan
    parts: Sequence[Segment | Node | Scheduled]
    notes: tuple[str, ...]


def emit(
    segmented: Segmented,
    kernels: Kernels,
    segment_body: Callable[[Graph], Segmented],
    kept: set[Value],
) -> tuple[h.Step, ...]:
    """`segment_body` takes the body of a loop over chunks. The `kept` values are never freed."""
    steps = _with_frees(_Emitter(segmented, kernels, segment_body).steps(), kept)
    _check_data_sizes(steps)
    return steps


class _Emitter:
    """Emits the host steps for a rank's graph, or for the body of a `loop` in it.

    A loop's body writes its outputs straight into that node's results.
    """

    def __init__(
        self,
        segmented: Segmented,
        kernels: Kernels,
        segment_body: Callable[[Graph], Segmented],
        loop: Node | None = None,
    ) -> None:
        self.graph, self._memory, self._parts, _ = segmented
        self._kernels, self._segment_body, self._loop = kernels, segment_body, loop
        self._aliased: set[Value] = set()

    def steps(self) -> list[h.Step]:
        views = filter(None, map(self._memory.views.get, self.graph.outputs))
        parts = with_casts_together(self._parts, {x.base for x in views})
        scheduled = [*fuse_horizontally(parts, self._kernels.schedule)]
        scheduled = with_donations(scheduled, self._memory)
        steps: list[h.Step] = []
        for k, (part, leads) in enumerate(zip(scheduled, leading_to_skinny_matmuls(scheduled))):
            follows = isinstance(next(filter(_is_work, reversed(steps)), None), h.Launch)
            if isinstance(part, Node):
                steps += self._opaque(part, follows=follows and leads, leads=leads)
            else:
                triggers = self._has_small_receiver(scheduled[k + 1 : k + 3])
                steps += self._kernel(part, follows=follows, triggers=triggers, leads=leads)
        steps += self._aliases(() if self._loop else self.graph.outputs)
        return _first_launch_without_pdl(overlapped(steps))

    def _has_small_receiver(self, upcoming: Sequence[Scheduled | Node]) -> bool:
        """Whether an exchange is next, and then a kernel that may be launched while it waits.

        That kernel's blocks idle on the GPU until the peers come. A large grid would keep out
        NCCL's kernels, which those peers may be waiting for.
        """
        match upcoming:
            case [Node(op=PeerExchange()), (Segment() as segment, Schedule() as schedule)]:
                blocks = product(self._kernels.generate(segment, schedule, follows=True).grid)
                limit = self._kernels.gpu.multiprocessors // _EARLY_SHARE
                return bool(segment.symmetric) and roughly_at_most(blocks, limit)
        return False

    def _kernel(
        self, part: Scheduled, *, follows: bool, triggers: bool, leads: bool
    ) -> Iterator[h.Step]:
        fused, schedule = part
        donors = dict(fused.donated)
        buffers = [
            h.Alias(x, donors[x], storage.layout) if x in donors else self._buffer(x)
            for x, storage in fused.outputs.items()
        ]
        zero_fills = [
            x for x in buffers if isinstance(x, h.Allocate) and self._is_zero_fill(x.value)
        ]
        if len(zero_fills) == len(buffers):
            yield from (replace(fill, zeroed=True) for fill in zero_fills)
            return
        yield from buffers
        if schedule:
            kernel = self._kernels.generate(
                fused, schedule, follows=follows, triggers=triggers, leads=leads
            )
            yield h.Launch(fused, kernel)

    def _is_zero_fill(self, value: Value) -> bool:
        """Whether the value is a buffer of zeros, which a memset makes without a kernel."""
        if type(value.node.op) is not Copy or value in self.graph.outputs or is_empty(value):
            return False
        return repr(constant_in(value.node.args[0])) in ("0", "0.0")

    def _opaque(self, node: Node, *, follows: bool, leads: bool) -> Iterator[h.Step]:
        """The steps for a node that fuses with nothing."""
        op, storage = node.op, self._memory.storage
        if isinstance(op, Fence):
            yield from [h.LibraryCall(node, ())] * isinstance(op, SetRows)
            return
        yield from self._aliases(node.args)
        if isinstance(op, KeepRows):
            yield h.Alias(node.results[0], node.args[0], storage[node.results[0]].layout)
            return
        is_call = isinstance(op, Library) and not isinstance(op, Flash)
        has_buffer = node.results[0] in self._memory.loop_outputs or isinstance(op, AddMatmul)
        allocates = is_call and not has_buffer
        if not allocates:
            yield from map(self._buffer, node.results)
        if is_call:
            yield h.LibraryCall(
                node, tuple(storage[value].layout for value in node.results), allocates
            )
        elif isinstance(op, Communication):
            yield from (h.Communicate(node), h.Wait(node))
        elif isinstance(op, ForEachChunk):
            yield from self._chunks(node, op)
        elif not isinstance(op, Updated) and not any(map(is_empty, node.args)):
            inputs: dict[Value, Storage | None] = {x: self._as_passed(x) for x in node.args}
            alone = Segment(inputs, {value: storage[value] for value in node.results})
            schedule = self._kernels.schedule(alone)
            kernel = self._kernels.generate(alone, schedule, follows=follows, leads=leads)
            yield h.Launch(alone, kernel)

    def _as_passed(self, operand: Value) -> Storage:
        """The storage of an opaque node's operand, whose offset is already in its address."""
        layout = self._memory.views[operand].layout
        skipped = known_divisor(layout.offset) * operand.dtype.itemsize
        return Storage(Layout(layout.strides), math.gcd(MAX_ACCESS_BYTES, skipped))

    def _chunks(self, node: Node, op: ForEachChunk) -> Iterator[h.Step]:
        passed = enumerate(zip(node.args, map(self._as_passed, node.args)))
        inputs = [Input(n, x.type, at.layout, at.alignment) for n, (x, at) in passed]
        segmented = self._segment_body(with_inputs(op.body, inputs))
        body = _Emitter(segmented, self._kernels, self._segment_body, node)
        for inner, outer, declared in zip(body.graph.inputs, node.args, inputs):
            assert declared.layout
            yield h.Alias(inner, outer, declared.layout)
        shared = {*body.graph.inputs, *node.results}
        yield from pipelined(node, _with_frees(body.steps(), set(shared)), shared)

    def _buffer(self, value: Value) -> h.Step:
        op, layout = value.node.op, self._memory.storage[value].layout
        if (offset := self._memory.storage[value].symmetric) is not None:
            return h.Symmetric(value, layout, offset)
        if isinstance(op, Update | Updated):
            return h.Alias(value, self.graph.inputs[op.position], layout)
        if operand := overwritten_by(value):
            return h.Alias(value, operand, layout)
        if self._loop and value in self._memory.loop_outputs:
            assert isinstance(self._loop.op, ForEachChunk)
            rows = self._loop.results[self._memory.loop_outputs[value]]
            return h.Alias(
                value, rows, Layout(layout.strides, self._loop.op.index.expr * rows.shape[1])
            )
        return h.Allocate(value, layout)

    def _aliases(self, values: Iterable[Value]) -> Iterator[h.Alias]:
        """Names the strided views among `values` that have no step yet."""
        for value in values:
            strided = self._memory.views[value]
            if strided.base is not value and value not in self._aliased:
                self._aliased.add(value)
                yield h.Alias(value, strided.base, strided.layout)


def _is_work(step: h.Step) -> bool:
    """Whether the step puts anything on the GPU's streams."""
    return isinstance(step, h.Work | h.ChunkLoop) and not h.is_exchange(step)


def _first_launch_without_pdl(steps: list[h.Step]) -> list[h.Step]:
    """A kernel that was moved to the front must wait for all earlier work before it starts.

    It and later kernels may load the arguments early, which that work may still be writing.
    """
    for k, step in enumerate(steps):
        if isinstance(step, h.Launch):
            source = replace(step.kernel.source, uses_pdl=False)
            first = replace(step, kernel=replace(step.kernel, source=source))
            return [*steps[:k], first, *steps[k + 1 :]] if step.kernel.source.uses_pdl else steps
    return steps


def _check_data_sizes(steps: Sequence[h.Step]) -> None:
    """Asserts that no step uses a tensor of one layer's rows while their number is another's."""
    splits: dict[Symbol, Value] = {}  # from which each size has its value
    owners: dict[tuple[Value, Symbol], Value] = {}
    for step in steps:
        if isinstance(step, h.LibraryCall) and isinstance(op := step.node.op, SetRows):
            splits[op.size] = step.node.args[0]
        elif splits and not isinstance(step, h.Wait | h.Free):
            for x in (x for x in h.touched(step) if depends_on_data(x.shape)):
                for size in splits.keys() & symbols(product(x.shape)):
                    assert owners.setdefault((x, size), splits[size]) is splits[size], x


def _with_frees(steps: Sequence[h.Step], kept: set[Value]) -> tuple[h.Step, ...]:
    """Frees each buffer that is not `kept` right after its last use."""
    backwards: list[h.Step] = []
    for step in reversed(steps):
        last_used = [value for value in dict.fromkeys(h.touched(step)) if value not in kept]
        kept.update(last_used)
        backwards += [*map(h.Free, reversed(last_used)), step]
    return tuple(reversed(backwards))
