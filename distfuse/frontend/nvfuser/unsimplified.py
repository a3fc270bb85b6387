"""A definition's tensors as they were recorded, and which of their axes correspond."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distfuse.frontend.record.replay import Replay
from distfuse.frontend.trace.records import Record, Ref
from distfuse.frontend.trace.tracer import Tracer
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.guards import differ
from distfuse.ir.op import View
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.views import Reshape
from distfuse.ir.shapes import Shape


class _Place(NamedTuple):
    """Inside an op, an axis may be merged: it is then a digit of `dim`, behind `outer` values."""

    dim: int
    outer: Int = 1


class Probe(Tracer):
    """Traces for shapes alone, so it drops the writes to inputs."""

    def is_input(self, tensor: Value) -> bool:
        return True

    def update(self, target: Value, value: Value) -> None:
        pass


class UnsimplifiedGraph:
    """Each tensor is traced as a copy, so that nothing is simplified across two records."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.producers: dict[Ref, Record] = {}  # of the tensors
        self._values: dict[Ref, Value] = {}
        replay = Replay(probe := Probe())
        for record in records:
            for ref, _ in replay.apply(record.name, record.arguments, record.origin):
                if isinstance(value := replay.states[ref.index], Value):
                    (copy,) = Node(Copy(), [value], record.origin, [value.type]).results
                    if value in probe.reduced:
                        probe.reduced.add(copy)
                    replay.states[ref.index] = self._values[ref] = copy
                    self.producers[ref] = record
        self.count = len(replay.states)  # of the handles, of every kind
        self._named = set(self._values.values())

    def shape(self, tensor: Ref) -> Shape:
        return self._values[tensor].shape

    def name(self, tensor: Ref) -> str:
        return f"{tensor} ({self.producers[tensor].origin})"

    def follow(self, operand: Ref, axis: int, result: Ref) -> int | None:
        """The axis of an op's result that is this axis of its operand, by the factor rules."""
        start, end = self._values[operand], self._values[result]
        places, extent = {start: _Place(axis)}, start.shape[axis]
        for node in upstream([end], lambda x: x in self._named and x is not end):
            for k, arg in enumerate(node.args):
                if arg in places:
                    places = _through(node, k, places[arg], extent == 1) | places
        place = places.get(end)
        found = place is not None and place.outer == 1 and _alike(extent, end.shape[place.dim])
        return place.dim if place and found else None


def _through(node: Node, operand: int, place: _Place, is_unit: bool) -> dict[Value, _Place]:
    if isinstance(node.op, Reshape):
        moved = _reshaped(place, node.args[0].shape, node.op.shape, is_unit)
        return {node.results[0]: moved} if moved else {}
    rule = node.op.factors(*(arg.shape for arg in node.args))
    if (factor := rule.operands[operand][place.dim]) is None:
        return {node.results[0]: place} if isinstance(node.op, View) else {}  # it may be all kept
    return {
        value: _Place(labels.index(factor), place.outer)
        for value, labels in zip(node.results, rule.results)
        if factor in labels
    }


def _reshaped(place: _Place, source: Shape, target: Shape, is_unit: bool) -> _Place | None:
    """An axis of extent 1 counts too, since on a mesh of one rank that is what gets sharded."""
    old, new = ([d for d, n in enumerate(shape) if n != 1] for shape in (source, target))
    in_step = len(old) == len(new) and all(_alike(source[a], target[b]) for a, b in zip(old, new))
    if in_step and place.dim in old and not is_unit:
        return _Place(new[old.index(place.dim)], place.outer)
    ahead = product(source[: place.dim]) * place.outer
    starts = [product(target[:d]) for d in range(len(target))]
    if exact := [d for d, n in enumerate(starts) if n == ahead and (target[d] == 1) == is_unit]:
        return _Place(place.dim if place.dim in exact else exact[0])
    within = [d for d, n in enumerate(starts) if n != 0 and ahead % n == 0]
    return _Place(within[-1], ahead // starts[within[-1]]) if within else None


def _alike(a: Int, b: Int) -> bool:
    """Whether two extents may be those of one axis."""
    return (a == 1) == (b == 1) and not differ(a, b)
