"""The graph that a hand-written schedule edits, with a `TensorView` for each of its tensors.

It is the unsimplified graph of one call, and is private to one run of the hook. So `cache_after`
and its kin may rewire nodes in place. `planning.py` makes the kernels from it afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen.schedule import AccessKind, Memory
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph, copy_of
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import Dims
from distfuse.ir.simplify import is_empty
from distfuse.runtime.jit.definition import TraceInputs


class ScheduledGraph:
    """The tensors that a hook can name: the recorded ones, and those that scheduling adds."""

    def __init__(self, records: Sequence[Record], inputs: TraceInputs | None) -> None:
        """Without `inputs` the graph is abstract: it can be transformed, but not lowered."""
        self.tensors: dict[Ref, TensorView] = {}
        self.inner: dict[Ref, list[TensorView]] = {}  # the reductions inside each tensor's op
        self.inputs: list[TensorView] = []
        self.outputs: list[TensorView] = []
        self._tensor_of: dict[Value, TensorView] = {}
        self._is_abstract = inputs is None
        recorded = UnsimplifiedGraph(records, inputs)
        self.arguments, self._next_index = recorded.arguments, recorded.next_index
        for ref, record in recorded.producers.items():
            self._add_recorded(ref, record, recorded.values[ref])
        for value in recorded.outputs:
            self._add_output(value)

    def tensor_of(self, value: Value) -> TensorView | None:
        return self._tensor_of.get(value)

    def nodes(self) -> list[Node]:
        return upstream(x.value for x in self.outputs)

    def add(self, tensor: TensorView) -> TensorView:
        """Adds a tensor that no record made, under the next free index."""
        ref, self._next_index = Ref("T", self._next_index), self._next_index + 1
        tensor.name, self.tensors[ref] = f"{ref} ({tensor.name})", tensor
        self._tensor_of.setdefault(tensor.value, tensor)
        return tensor

    def cache_after(self, tensor: TensorView, load: AccessKind | None) -> TensorView:
        readers = [node for node in self.nodes() if tensor.value in node.args]
        if not readers and not is_empty(tensor.value):
            raise ScheduleError(f"nothing reads {tensor}")
        op = tensor.value.node.args[0].node.op
        in_memory = isinstance(op, Input) and (op.layout or self._is_abstract)
        if load and not (tensor in self.inputs and in_memory):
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
        value = copy_of(node.args[0])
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
        name, value = f"after {tensor.name}", copy_of(tensor.value)
        return self.add(TensorView(name, value, None, tensor.kept, [*tensor.kept]))

    def _add_recorded(self, ref: Ref, record: Record, copy: Value) -> None:
        """Adds a record's result, and a tensor for each further reduction inside its op."""
        (value,) = copy.node.args
        source = value.node.args[0] if isinstance(value.node.op, Cast) else value
        inner = upstream([value], self._tensor_of.__contains__)
        reductions = {n.results[0]: n.op.dims for n in inner if isinstance(n.op, Reduce)}
        own = (source, reductions.pop(source)) if source in reductions else (None, ())
        self.inner[ref] = [
            self.add(TensorView.of(f"inside {record.origin}", result, result, dims))
            for result, dims in reductions.items()
        ]
        tensor = TensorView.of(f"{ref} ({record.origin})", copy, *own)
        tensor.order = _order(value)
        self.tensors[ref] = self._tensor_of[tensor.value] = tensor
        if record.name == "define_tensor":
            tensor.memory = Memory.GLOBAL
            self.inputs.append(tensor)

    def _add_output(self, value: Value) -> None:
        tensor = self._tensor_of.get(value) or self._tensor_of[value.node.args[0]]
        order = _order(value) or tensor.order
        if tensor.memory is Memory.GLOBAL:  # an input, or an output already
            tensor = self._copy(tensor)
        tensor.memory, tensor.order = Memory.GLOBAL, order
        self.outputs.append(tensor)


def _order(value: Value) -> Dims | None:
    return value.node.op.order if isinstance(value.node.op, Copy) else None
