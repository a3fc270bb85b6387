"""Plans one rank's program: partition, split, lay out, segment, generate kernels, free buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from distfuse.codegen.generate import generate
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.segment import Segment, Storage
from distfuse.ir.expr import Int, Symbol
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.op import Opaque
from distfuse.ir.ops.collectives import Collective
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.library import Library
from distfuse.ir.placement import Mesh, Sharding
from distfuse.ir.shapes import Layout
from distfuse.ir.simplify import is_empty
from distfuse.ir.specialise import with_sizes
from distfuse.mesh.partition import partition
from distfuse.plan import host_ir as h
from distfuse.plan.batching import Scheduled, schedule_in_batches
from distfuse.plan.layouts import Memory, lay_out
from distfuse.plan.segmenter import segment
from distfuse.plan.splitting import split_reductions


def plan(
    graph: Graph,
    gpu: GpuSpec,
    mesh: Mesh | None = None,
    coordinates: Sequence[Int] = (),
    fixed: Mapping[Symbol, Int] | None = None,
) -> h.Program:
    """The program of the rank at `coordinates`, for a graph of global tensors.

    The `fixed` sizes become constants only once the collectives are chosen.
    """
    local = graph
    shardings: Sequence[Sharding | None] = [None] * len(graph.outputs)
    if mesh:
        local, shardings = partition(mesh, graph, coordinates)
    local, memory = lay_out(split_reductions(with_sizes(local, fixed) if fixed else local, gpu))
    emitter = _Emitter(local.inputs, memory, gpu)
    parts = schedule_in_batches(segment(local, memory, gpu), gpu)
    steps = [step for part in parts for step in emitter.steps(part)]
    steps += emitter.aliases(local.outputs)
    shapes = (value.shape for value in graph.outputs)
    outputs = tuple(map(h.Output, local.outputs, shapes, shardings))
    return h.Program(local.inputs, _with_frees(steps, {*local.inputs, *local.outputs}), outputs)


class _Emitter:
    def __init__(self, inputs: Sequence[Value], memory: Memory, gpu: GpuSpec) -> None:
        self._inputs, self._memory, self._gpu = inputs, memory, gpu
        self._aliased: set[Value] = set()
        self._follows_kernel = False

    def steps(self, part: Scheduled | Node) -> Iterator[h.Step]:
        follows, self._follows_kernel = self._follows_kernel, False
        if not isinstance(part, Node):
            fused, schedule = part
            yield from map(self._buffer, fused.outputs)
            if schedule:
                yield h.Launch(fused, generate(fused, self._gpu, schedule, follows=follows))
                self._follows_kernel = True
            return
        yield from self.aliases(part.args)
        if isinstance(part.op, Library):
            yield h.Call(part, tuple(self._memory.storage[value].layout for value in part.results))
            return
        yield from map(self._buffer, part.results)
        if isinstance(part.op, Collective):
            yield from (h.Communicate(part), h.Wait(part))
        elif not any(map(is_empty, part.args)):
            inputs: dict[Value, Storage | None] = {
                x: Storage(Layout(self._memory.whole[x].layout.strides), x.dtype.itemsize)
                for x in part.args
            }
            alone = Segment(inputs, {value: self._memory.storage[value] for value in part.results})
            yield h.Launch(alone, generate(alone, self._gpu))

    def _buffer(self, value: Value) -> h.Step:
        op, layout = value.node.op, self._memory.storage[value].layout
        if isinstance(op, Update):
            return h.Alias(value, self._inputs[op.position], layout)
        if isinstance(op, Opaque) and op.overwrites:
            return h.Alias(value, value.node.args[0], layout)
        return h.Allocate(value, layout)

    def aliases(self, values: Iterable[Value]) -> Iterator[h.Alias]:
        for value in values:
            strided = self._memory.whole[value]
            if strided.base is not value and value not in self._aliased:
                self._aliased.add(value)
                yield h.Alias(value, strided.base, strided.layout)


def _with_frees(steps: Sequence[h.Step], kept: set[Value]) -> tuple[h.Step, ...]:
    """Each buffer goes right after its last use."""
    backwards: list[h.Step] = []
    for step in reversed(steps):
        last_used = [value for value in dict.fromkeys(h.touched(step)) if value not in kept]
        kept.update(last_used)
        backwards += [*map(h.Free, reversed(last_used)), step]
    return tuple(reversed(backwards))
