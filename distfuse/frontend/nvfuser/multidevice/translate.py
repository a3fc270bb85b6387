"""Rewrites a definition's records, with the hook's annotations as shardings and `reshard` ops.

Only inputs, outputs, annotated tensors and transfers between meshes are pinned. Sharding
propagation in `mesh/` derives the rest, as it does for any definition.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from distfuse.frontend.nvfuser.multidevice.annotated_tensor import AnnotatedTensor
from distfuse.frontend.nvfuser.multidevice.shardings import (
    Cut,
    TensorSharding,
    is_cpu_scalar,
    propagate_shardings,
    tensor_operands,
)
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from distfuse.frontend.record.rewriting import RecordWriter
from distfuse.frontend.trace.records import Argument, Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import Dims, inverse
from distfuse.runtime.tensor.device_mesh import DeviceMesh

# As from PyTorch's attention, each result lies in memory like one of the operands.
_LAID_OUT_LIKE = {"sdpfa_fwd": ("query",), "sdpfa_bwd": ("query", "key", "value")}


@dataclass
class Pins:
    """What a program's scheduling calls fix about its tensors. Both frontends fill it in."""

    sharding_of: Mapping[Ref, TensorSharding]
    annotated: set[Ref] = field(default_factory=set)  # The other shardings are inherited.
    computed_on: dict[Ref, DeviceMesh] = field(default_factory=dict)  # the mesh of an rfactor
    # Only outputs are asked for their axes' order, since no strides need describe the others.
    memory_orders: dict[Ref, Callable[[], Dims | None]] = field(default_factory=dict)
    # By an op's result: the operands that the op reads in chunks, each with its axis and count.
    # Only `direct/` has them, and it registers their op.
    chunks: dict[Ref, dict[Ref, tuple[int, int]]] = field(default_factory=dict)


def translate(
    graph: UnsimplifiedGraph, annotations: Mapping[Ref, AnnotatedTensor]
) -> Sequence[Record]:
    annotated = any(annotation.mesh or annotation.sharded for annotation in annotations.values())
    for record in graph.records:
        if annotated and any(isinstance(x, Sharding) for x in record.arguments.values()):
            raise ScheduleError(
                f"{record.origin} names a sharding, so multidevice_schedule cannot give others."
            )
    widened = [_widened(record, annotations) for record in graph.records]
    if widened != list(graph.records):
        graph = UnsimplifiedGraph(widened)
    pins = Pins(propagate_shardings(graph, annotations))
    for tensor, annotation in annotations.items():
        chain = annotation.rfactor_chain()
        if any(link.mesh or link.sharded for link in chain):
            pins.annotated.add(tensor)
        if chain[0].mesh:
            pins.computed_on[tensor] = chain[0].mesh
        pins.memory_orders[tensor] = annotation.memory_order
    return Translation(graph, pins).records()


def attention_stride_order(producers: Mapping[Ref, Record], tensor: Ref) -> tuple[int, ...]:
    """The `stride_order` of the input that a result of attention lies like. It is otherwise ()."""
    if (record := producers.get(tensor)) is None:
        return ()
    keywords = _LAID_OUT_LIKE.get(record.name.partition(".")[2], ())
    for (ref, ndim), keyword in zip(record.results, keywords):
        source = producers[cast(Ref, record.arguments[keyword])]
        if ref == tensor and source.name == "define_tensor":
            return cast(Dims, source.arguments["stride_order"]) or tuple(reversed(range(ndim)))
    return ()


def _widened(record: Record, annotations: Mapping[Ref, AnnotatedTensor]) -> Record:
    """Gives an input's axis of extent 1 the mesh's size, if the hook has put it on mesh_x.

    `from_pytorch` saw only one shard, and took that axis for a broadcast.
    """
    annotation = annotations.get(record.results[0].ref) if record.name == "define_tensor" else None
    if not (
        annotation
        and annotation.mesh
        and (loop := annotation.sharded)
        and loop.extent == 1
        and not loop.path
    ):
        return record
    declared = enumerate(cast(tuple[int, ...], record.arguments["shape"]))
    return _with(
        record, shape=tuple(annotation.mesh.size if d in loop.dims else n for d, n in declared)
    )


def _with(record: Record, **changes: Argument) -> Record:
    return replace(record, arguments=record.arguments | changes)


class Translation:
    def __init__(self, graph: UnsimplifiedGraph, pins: Pins) -> None:
        self._graph, self._pins, self._sharding_of = graph, pins, pins.sharding_of
        added = (record for record in graph.records if record.name == "add_output")
        self._outputs = {tensor_operands(record)[0] for record in added}
        self._writer = RecordWriter()
        self._pinned: dict[Ref, Ref] = {}

    def records(self) -> Sequence[Record]:
        for record in self._graph.records:
            if record.name == "define_tensor":
                self._input(record)
            elif record.name == "add_output":
                self._output(record)
            else:
                self._op(record)
        return self._writer.records

    def _input(self, record: Record) -> None:
        ((tensor, ndim),) = record.results
        sharding = self._sharding_of.get(tensor)
        self._writer.copy(
            _with(record, sharding=sharding.in_memory().sharding(ndim)) if sharding else record
        )

    def _op(self, record: Record) -> None:
        results = [ref for ref, _ in record.results if ref in self._sharding_of]
        reads = {ref: self._current(ref) for ref in tensor_operands(record)}
        placed = [ref for ref in reads if ref in self._sharding_of]
        # An op of one operand runs where that is. Any other brings its operands to its result.
        if results and len(placed) > 1:
            reads |= {ref: self._brought(ref, results[0], record.origin) for ref in placed}
        chunks = self._pins.chunks.get(record.results[0].ref, {}) if record.results else {}
        for ref, (axis, count) in chunks.items():
            arguments, ndim = (reads[ref], axis, count), len(self._graph.shape(ref))
            reads[ref] = self._writer.add("direct.in_chunks", record.origin, *arguments, ndim=ndim)
        self._writer.copy(record, reads)
        for tensor in results:
            annotated = tensor in self._pins.annotated
            mesh = self._sharding_of[results[0] if len(placed) > 1 else (*placed, tensor)[0]].mesh
            sharding = self._sharding_of[tensor]
            if annotated or tensor in self._outputs or sharding.mesh != mesh:
                sharding = sharding.in_memory() if tensor in self._outputs else sharding
                self._pinned[tensor] = self._reshard(tensor, sharding, record.origin)

    def _brought(self, operand: Ref, result: Ref, origin: Origin) -> Ref:
        """Moves an operand to the mesh where the result is computed, sharded to match it."""
        sharding = self._sharding_of[result]
        if mesh := self._pins.computed_on.get(result):
            sharding = sharding if mesh == sharding.mesh else TensorSharding(mesh)
        if self._sharding_of[operand].mesh == sharding.mesh:
            return self._current(operand)
        axes = range(len(self._graph.shape(operand)) if sharding.cuts else 0)
        source = {self._graph.result_axis(operand, a, result): a for a in reversed(axes)}
        cuts = tuple(Cut(a, source[axis]) for a, axis in sharding.cuts if axis in source)
        return self._reshard(operand, TensorSharding(sharding.mesh, cuts), origin)

    def _output(self, record: Record) -> None:
        tensor, *target = tensor_operands(record)
        value = self._current(tensor)
        if (
            self._sharding_of
            and tensor not in self._sharding_of
            and not target
            and self._needs_mesh(tensor)
        ):
            raise ScheduleError(
                f"The output {self._graph.name(tensor)} has no mesh, though other tensors have. "
                "Set its device mesh, or that of a tensor that it is computed from."
            )
        if target:
            (buffer,) = target
            sharding, own = self._sharding_of.get(buffer), self._sharding_of.get(tensor)
            if sharding and own and sharding.mesh != own.mesh:
                value = self._reshard(tensor, sharding, record.origin)
        elif not record.arguments.get("stride_order") and (order := self._stride_order(tensor)):
            record = replace(record, arguments={"output": tensor, "stride_order": order})
        self._writer.copy(record, {tensor: value})

    def _needs_mesh(self, tensor: Ref) -> bool:
        """Whether an output needs a mesh, as all do but those computed from CPU scalars alone."""
        sources, leaves = {tensor}, []
        for ref, record in reversed(self._graph.producers.items()):
            if ref in sources:
                sources.update(read := tensor_operands(record))
                leaves += [] if read else [record]
        return not all(map(is_cpu_scalar, leaves))

    def _stride_order(self, tensor: Ref) -> tuple[int, ...]:
        """The output's `stride_order` for `add_output`. It is empty if the planner may choose."""
        memory_order = self._pins.memory_orders.get(tensor)
        if memory_order and (order := memory_order()) is not None:
            return inverse(order[::-1])
        return attention_stride_order(self._graph.producers, tensor)

    def _current(self, tensor: Ref) -> Ref:
        return self._pinned.get(tensor) or self._writer.renamed[tensor]

    def _reshard(self, tensor: Ref, sharding: TensorSharding, origin: Origin) -> Ref:
        ndim = len(self._graph.shape(tensor))
        moved: Ref = self._writer.add(
            "ops.reshard", origin, self._current(tensor), sharding.sharding(ndim), ndim=ndim
        )
        return moved
