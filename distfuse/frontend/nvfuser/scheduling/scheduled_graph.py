"""A private graph of one call, which a schedule may add copies to."""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen.schedule import AccessKind, Memory
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.frontend.nvfuser.unsimplified import Probe
from distfuse.frontend.record.replay import Replay
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.op import Op, Pointwise, View
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import Dims
from distfuse.ir.simplify import is_empty
from distfuse.runtime.jit.definition import TraceInputs


class _Verbatim(Probe):
    """It shares no node between records."""

    def begin_record(self) -> None:
        self._known.clear()

    def add_all(self, op: Op, *args: Value) -> tuple[Value, ...]:
        """An empty tensor keeps its operands and its reduced axes, for the hook to name."""
        if isinstance(op, Pointwise | View | Reduce):
            results = self._node(op, args).results
            if is_empty(args[0] if isinstance(op, Reduce) else results[0]):
                return results
        return super().add_all(op, *args)


class ScheduledGraph:
    """Each recorded tensor is a copy in it, so that nothing is simplified across two records."""

    def __init__(self, records: Sequence[Record], given: TraceInputs) -> None:
        self.tensors: dict[Ref, TensorView] = {}
        self.inputs: list[TensorView] = []
        self.outputs: list[TensorView] = []
        self._named: dict[Value, TensorView] = {}
        self._count = sum(len(record.results) for record in records)
        replay = Replay(tracer := _Verbatim(given))
        for record in records:
            tracer.begin_record()
            for ref, _ in replay.apply(record.name, record.arguments, record.origin):
                if isinstance(value := replay.states[ref.index], Value):
                    tensor = self._recorded(ref, record, value)
                    replay.states[ref.index] = tensor.value
                    if value in tracer.reduced:
                        tracer.reduced.add(tensor.value)
        for value in tracer.outputs:
            self._add_output(value)
        self.arguments = tracer.finish(()).inputs

    def named(self, value: Value) -> TensorView | None:
        return self._named.get(value)

    def nodes(self) -> list[Node]:
        return upstream(x.value for x in self.outputs)

    def add(self, tensor: TensorView) -> TensorView:
        """One that no record made, which takes the next index."""
        ref, self._count = Ref("T", self._count), self._count + 1
        tensor.name, self.tensors[ref] = f"{ref} ({tensor.name})", tensor
        self._named.setdefault(tensor.value, tensor)
        return tensor

    def cache_after(self, tensor: TensorView, load: AccessKind | None) -> TensorView:
        readers = [node for node in self.nodes() if tensor.value in node.args]
        if not readers and not is_empty(tensor.value):
            raise ScheduleError(f"nothing reads {tensor}")
        op = tensor.value.node.args[0].node.op
        if load and not (tensor in self.inputs and isinstance(op, Input) and op.layout):
            raise ScheduleError(f"{load.value} loads an input in global memory, not {tensor}")
        for x in self.tensors.values():
            if x.load and x.value.node in readers:
                raise ScheduleError(f"{x} must read {tensor} itself, by {x.load.value}")
        cache = self._copy(tensor)
        for node in readers:
            node.args = tuple(cache.value if x is tensor.value else x for x in node.args)
        cache.is_cache, cache.load = True, load
        return cache

    def cache_before(self, tensor: TensorView) -> TensorView:
        if tensor in self.inputs or tensor.rfactors or tensor.value is tensor.reduction:
            raise ScheduleError(f"{tensor} is an input, has an rfactor, or is inside an op")
        if tensor.load:
            raise ScheduleError(f"{tensor} must read its input itself, by {tensor.load.value}")
        node, name = tensor.value.node, f"before {tensor.name}"
        value = _copy_of(node.args[0])
        cache = TensorView(name, value, tensor.reduction, tensor.roots, tensor.loops)
        node.args, tensor.reduction, tensor.roots = (value,), None, tensor.kept
        cache.bindings = {**tensor.bindings}
        tensor.replace_loops([loop for loop in tensor.loops if not loop.reduced])
        return self.add(cache)

    def cache_fork(self, tensor: TensorView) -> TensorView:
        if tensor not in self.outputs or not any(tensor.value in n.args for n in self.nodes()):
            raise ScheduleError(f"{tensor} must be an output that something else reads too")
        fork = self.outputs[self.outputs.index(tensor)] = self._copy(tensor)
        fork.memory, fork.order, tensor.memory = Memory.GLOBAL, tensor.order, Memory.REGISTERS
        return fork

    def _copy(self, tensor: TensorView) -> TensorView:
        name, value = f"after {tensor.name}", _copy_of(tensor.value)
        return self.add(TensorView(name, value, None, tensor.kept, [*tensor.kept]))

    def _recorded(self, ref: Ref, record: Record, value: Value) -> TensorView:
        source = value.node.args[0] if isinstance(value.node.op, Cast) else value
        inner = upstream([value], self._named.__contains__)
        reductions = {n.results[0]: n.op.dims for n in inner if isinstance(n.op, Reduce)}
        own = (source, reductions.pop(source)) if source in reductions else (None, ())
        for result, dims in reductions.items():
            self.add(TensorView.of(f"inside {record.origin}", result, result, dims))
        tensor = TensorView.of(f"{ref} ({record.origin})", _copy_of(value), *own)
        tensor.order = _order(value)
        self.tensors[ref] = self._named[tensor.value] = tensor
        if record.name == "define_tensor":
            tensor.memory = Memory.GLOBAL
            self.inputs.append(tensor)
        return tensor

    def _add_output(self, value: Value) -> None:
        tensor = self._named.get(value) or self._named[value.node.args[0]]
        order = _order(value) or tensor.order
        if tensor.memory is Memory.GLOBAL:  # an input, or an output already
            tensor = self._copy(tensor)
        tensor.memory, tensor.order = Memory.GLOBAL, order
        self.outputs.append(tensor)


def _copy_of(value: Value) -> Value:
    return Node(Copy(), [value], value.node.origin, [value.type]).results[0]


def _order(value: Value) -> Dims | None:
    return value.node.op.order if isinstance(value.node.op, Copy) else None
