"""Writes a definition again, with its annotations as shardings.

Only inputs, outputs, annotated tensors and moves between meshes are pinned. The planner derives the
rest, as for any definition.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from distfuse.frontend.nvfuser.multidevice.loops import Nest
from distfuse.frontend.nvfuser.multidevice.outline import Outline
from distfuse.frontend.nvfuser.multidevice.shardings import (
    Home,
    find_homes,
    is_cpu_scalar,
    tensor_operands,
)
from distfuse.frontend.record.records import Argument, Record, Ref
from distfuse.frontend.record.rewriting import Writer
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import inverse

# As from PyTorch's attention, each result lies in memory like one of the operands.
_LAID_OUT_LIKE = {"ops.sdpfa_fwd": ("query",), "ops.sdpfa_bwd": ("query", "key", "value")}


def translate(outline: Outline, nests: Mapping[Ref, Nest]) -> Sequence[Record]:
    annotated = any(nest.mesh or nest.sharded for nest in nests.values())
    for record in outline.records:
        if annotated and any(isinstance(x, Sharding) for x in record.arguments.values()):
            raise ScheduleError(
                f"{record.origin} names a sharding, so multidevice_schedule cannot give others."
            )
    widened = [_widened(record, nests) for record in outline.records]
    if widened != list(outline.records):
        outline = Outline(widened)
    return _Translation(outline, nests).records()


def _widened(record: Record, nests: Mapping[Ref, Nest]) -> Record:
    """`from_pytorch` sees a shard of extent 1 as a broadcast, which on mesh_x it is not."""
    nest = nests.get(record.results[0].ref) if record.name == "define_tensor" else None
    if not (nest and nest.mesh and (loop := nest.sharded) and loop.extent == 1 and not loop.path):
        return record
    declared = enumerate(cast(tuple[int, ...], record.arguments["shape"]))
    return _with(record, shape=tuple(nest.mesh.size if d in loop.dims else n for d, n in declared))


def _with(record: Record, **changes: Argument) -> Record:
    return replace(record, arguments=record.arguments | changes)


class _Translation:
    def __init__(self, outline: Outline, nests: Mapping[Ref, Nest]) -> None:
        self._outline, self._nests, self._homes = outline, nests, find_homes(outline, nests)
        added = (record for record in outline.records if record.name == "add_output")
        self._outputs = {tensor_operands(record)[0] for record in added}
        self._writer = Writer()
        self._pinned: dict[Ref, Ref] = {}

    def records(self) -> Sequence[Record]:
        for record in self._outline.records:
            if record.name == "define_tensor":
                self._input(record)
            elif record.name == "add_output":
                self._output(record)
            else:
                self._op(record)
        return self._writer.records

    def _input(self, record: Record) -> None:
        ((tensor, ndim),) = record.results
        home = self._homes.get(tensor)
        self._writer.copy(
            _with(record, sharding=home.in_memory().sharding(ndim)) if home else record
        )

    def _op(self, record: Record) -> None:
        results = [ref for ref, _ in record.results if ref in self._homes]
        reads = {ref: self._current(ref) for ref in tensor_operands(record)}
        placed = [ref for ref in reads if ref in self._homes]
        # An op of one operand runs where that is. Any other brings its operands to its result.
        if results and len(placed) > 1:
            reads |= {ref: self._brought(ref, results[0], record.origin) for ref in placed}
        self._writer.copy(record, reads)
        for tensor in results:
            nest = self._nests.get(tensor)
            annotated = nest and any(stage.mesh or stage.sharded for stage in nest.stages())
            mesh = self._homes[results[0] if len(placed) > 1 else (*placed, tensor)[0]].mesh
            home = self._homes[tensor]
            if annotated or tensor in self._outputs or home.mesh != mesh:
                home = home.in_memory() if tensor in self._outputs else home
                self._pinned[tensor] = self._reshard(tensor, home, record.origin)

    def _brought(self, operand: Ref, result: Ref, origin: Origin) -> Ref:
        """The operand on the mesh where the result is computed, and sharded to match it."""
        home = self._homes[result]
        if result in self._nests and (mesh := self._nests[result].stages()[0].mesh):
            home = home if mesh == home.mesh else Home(mesh)
        if self._homes[operand].mesh == home.mesh:
            return self._current(operand)
        axes = range(len(self._outline.shape(operand)) if home.axis is not None else 0)
        axis = next(
            (a for a in axes if self._outline.follow(operand, a, result) == home.axis), None
        )
        return self._reshard(operand, Home(home.mesh, axis), origin)

    def _output(self, record: Record) -> None:
        tensor, *target = tensor_operands(record)
        value = self._current(tensor)
        if self._homes and tensor not in self._homes and not target and self._needs_mesh(tensor):
            raise ScheduleError(
                f"The output {self._outline.name(tensor)} has no mesh, though other tensors have. "
                "Call _set_device_mesh on it, or on a tensor that it is computed from."
            )
        if target:
            (buffer,) = target
            home, own = self._homes.get(buffer), self._homes.get(tensor)
            if home and own and home.mesh != own.mesh:
                value = self._reshard(tensor, home, record.origin)
        elif not record.arguments.get("stride_order") and (order := self._stride_order(tensor)):
            record = replace(record, arguments={"output": tensor, "stride_order": order})
        self._writer.copy(record, {tensor: value})

    def _needs_mesh(self, tensor: Ref) -> bool:
        """What is computed from CPU scalars alone does not."""
        sources, leaves = {tensor}, []
        for ref, record in reversed(self._outline.makers.items()):
            if ref in sources:
                sources.update(read := tensor_operands(record))
                leaves += [] if read else [record]
        return not all(map(is_cpu_scalar, leaves))

    def _stride_order(self, tensor: Ref) -> tuple[int, ...]:
        """As `add_output` takes it: empty where the layout is the planner's choice."""
        maker, nest = self._outline.makers[tensor], self._nests.get(tensor)
        if nest and (order := nest.memory_order()) is not None:
            return inverse(order[::-1])
        models = dict(zip((ref for ref, _ in maker.results), _LAID_OUT_LIKE.get(maker.name, ())))
        if tensor in models:
            model = cast(Ref, maker.arguments[models[tensor]])
            if (source := self._outline.makers[model]).name == "define_tensor":
                declared = cast(tuple[int, ...], source.arguments["stride_order"])
                return declared or tuple(reversed(range(source.results[0].size)))
        return ()

    def _current(self, tensor: Ref) -> Ref:
        return self._pinned.get(tensor) or self._writer.renamed[tensor]

    def _reshard(self, tensor: Ref, home: Home, origin: Origin) -> Ref:
        ndim = len(self._outline.shape(tensor))
        moved: Ref = self._writer.add(
            "ops.reshard", origin, self._current(tensor), home.sharding(ndim), ndim=ndim
        )
        return moved
