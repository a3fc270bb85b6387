"""Which axes of a workpiece's tensors correspond, by the ops' factor rules."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from distfuse.frontend.nvfuser.scheduling.iter_domain import RootAxis
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.ir.graph import Node, Value, upstream

RootPairs = dict[RootAxis, RootAxis]
_Labels = Sequence[RootAxis | None]


class RootDomainMap:
    def __init__(self, graph: ScheduledGraph) -> None:
        self._neighbours: dict[TensorView, list[tuple[TensorView, RootPairs]]] = defaultdict(list)
        self.readers: dict[TensorView, list[tuple[TensorView, RootPairs]]] = defaultdict(list)
        for reader in graph.tensors.values():
            same = [(reader.owner, {x: x for x in reader.roots})] if reader.owner else []
            for other, pairs in same or _operands(graph, reader):
                self._neighbours[other].append((reader, pairs))
                self._neighbours[reader].append((other, {y: x for x, y in pairs.items()}))
                self.readers[other] += [] if same else [(reader, pairs)]

    def mapped(self, start: TensorView) -> dict[TensorView, RootPairs]:
        """From its roots to those of each other tensor, by the way that keeps most of them."""
        found: dict[TensorView, RootPairs] = {}
        count = itertools.count(1)
        queue = [(0, 0, start, {x: x for x in start.roots})]
        while queue:
            *_, tensor, pairs = heapq.heappop(queue)
            if found.setdefault(tensor, pairs) is pairs:
                for other, step in self._neighbours[tensor]:
                    onward = {x: step[y] for x, y in pairs.items() if y in step}
                    heapq.heappush(queue, (-len(onward), next(count), other, onward))
        return found


def _operands(graph: ScheduledGraph, reader: TensorView) -> Iterator[tuple[TensorView, RootPairs]]:
    """Each, with the reader's roots for its own."""
    end = (reader.reduction or reader.value).node.args[0]
    labels: dict[Value, _Labels] = {end: reader.roots}
    for node in reversed(upstream([end], lambda x: bool(graph.named(x)))):
        for result in (x for x in node.results if x in labels):
            for k, operand in enumerate(node.args):
                labels.setdefault(operand, _back(node, result, k, labels[result]))
    for value, own in labels.items():
        if tensor := graph.named(value):
            pairs = {x: y for x, y in zip(tensor.kept, own) if y}
            aligned = dict(zip(reversed(tensor.kept), reversed(reader.roots)))
            if pairs.items() <= aligned.items():  # the graph drops an axis to stretch it
                pairs |= {x: y for x, y in aligned.items() if x.extent == 1}
            yield tensor, pairs


def _back(node: Node, result: Value, operand: int, labels: _Labels) -> _Labels:
    """A reshape gives several axes one factor, and those correspond to nothing."""
    rule = node.op.factors(*(x.shape for x in node.args))
    made, read = rule.results[node.results.index(result)], rule.operands[operand]
    return [
        labels[made.index(f)] if f is not None and made.count(f) == read.count(f) == 1 else None
        for f in read
    ]
