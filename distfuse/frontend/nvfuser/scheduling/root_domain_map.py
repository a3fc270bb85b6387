"""Finds which root axes of any two tensors in a `ScheduledGraph` correspond.

`AxisMap` relates an op's operands to its result, and this module composes those maps along paths.
`transform_like` and its kin use it to replay loops, and `stages.py` to find the loops that two
tensors share.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator

from distfuse.frontend.nvfuser.axis_map import AxisMap
from distfuse.frontend.nvfuser.scheduling.iter_domain import RootAxis
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView

RootPairs = dict[RootAxis, RootAxis]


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
        """Maps the roots of `start` to those of each connected tensor.

        Of several paths to a tensor, the one that keeps the most roots wins.
        """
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
    """Yields each tensor that `reader` reads, with a map from its roots to the reader's."""
    computed = (reader.reduction or reader.value).node.args[0]
    axis_map = AxisMap(computed, lambda x: bool(graph.tensor_of(x)))
    for value in axis_map.operands:
        tensor = graph.tensor_of(value)
        assert tensor
        axes = ((x, axis_map.result_axis(value, d)) for d, x in enumerate(tensor.kept))
        pairs = {x: reader.roots[d] for x, d in axes if d is not None}
        # The graph stretches an axis of extent 1 by dropping it and broadcasting a new one. Such
        # an axis is mapped as NumPy aligns it, from the right, if the other axes agree with that.
        aligned = dict(zip(reversed(tensor.kept), reversed(reader.roots)))
        if pairs.items() <= aligned.items():
            pairs |= {x: y for x, y in aligned.items() if x.extent == 1}
        yield tensor, pairs
