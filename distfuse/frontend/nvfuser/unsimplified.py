"""Replays a definition's records into a graph in which every recorded tensor still exists.

An ordinary trace simplifies as it goes: `x * 1` is `x`, and two equal ops are one node. But a hook
may name any tensor in an `fd.sched` call. So this replay puts a `Copy` behind each recorded tensor,
which no simplification looks through. `multidevice/` reads the abstract graph, and `scheduling/`
edits the graph of one call.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.frontend.nvfuser.axis_map import AxisMap
from distfuse.frontend.record.replay import Replay
from distfuse.frontend.trace.records import Record, Ref
from distfuse.frontend.trace.tracer import Tracer
from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Op, Pointwise, View
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import Shape
from distfuse.ir.simplify import is_empty
from distfuse.runtime.jit.definition import TraceInputs


class UnsimplifiedGraph:
    """The tensors of a definition by their refs. Without `inputs`, the trace is abstract."""

    def __init__(self, records: Sequence[Record], inputs: TraceInputs | None = None) -> None:
        self.records = records
        self.producers: dict[Ref, Record] = {}  # the record that made each tensor, in order
        self.values: dict[Ref, Value] = {}  # each is the result of a `Copy`
        replay = Replay(tracer := _UnsimplifyingTracer(inputs))
        for record in records:
            tracer.begin_record()
            for ref, _ in replay.apply(record.name, record.arguments, record.origin):
                if isinstance(value := replay.states[ref.index], Value):
                    replay.states[ref.index] = self.values[ref] = copy = copy_of(value)
                    self.producers[ref] = record
                    if value in tracer.reduced:
                        tracer.reduced.add(copy)
        self.arguments, self.outputs = tracer.finish(()).inputs, tracer.outputs
        self.next_index = len(replay.states)  # for a tensor that a hook adds
        self._recorded = set(self.values.values())

    def shape(self, tensor: Ref) -> Shape:
        return self.values[tensor].shape

    def name(self, tensor: Ref) -> str:
        return f"{tensor} ({self.producers[tensor].origin})"

    def result_axis(
        self, operand: Ref, axis: int, result: Ref, resized: bool = False
    ) -> int | None:
        """The axis of an op's result to which a sharding on this axis of its operand carries."""
        (computed,) = self.values[result].node.args
        axis_map = AxisMap(computed, self._recorded.__contains__, permissive=True)
        return axis_map.result_axis(self.values[operand], axis, resized=resized)


def copy_of(value: Value) -> Value:
    """A `Copy` of the value. It bypasses the builder, which would simplify it away."""
    return Node(Copy(), [value], value.node.origin, [value.type]).results[0]


class _UnsimplifyingTracer(Tracer):
    """Shares no node between two records, and does not fold a call's empty tensors away.

    It drops writes to inputs. The copies hide which values are inputs, and neither hook needs the
    writes: one reads only shapes, and the other refuses a definition that has them.
    """

    def begin_record(self) -> None:
        self._known.clear()

    def add_all(self, op: Op, *args: Value) -> tuple[Value, ...]:
        # A tensor that is empty in this call keeps its operands and its reduced axes, because the
        # hook names them in every call.
        if not self.is_abstract and isinstance(op, Pointwise | View | Reduce):
            results = self._node(op, args).results
            if is_empty(args[0] if isinstance(op, Reduce) else results[0]):
                return results
        return super().add_all(op, *args)

    def is_input(self, tensor: Value) -> bool:
        return True

    def update(self, target: Value, value: Value) -> None:
        pass
