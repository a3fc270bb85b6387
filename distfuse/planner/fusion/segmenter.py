"""Groups a graph's nodes into kernels, merging first whichever two save the most memory traffic."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

from distfuse.codegen.gpu import MAX_PARAMETERS
from distfuse.codegen.schedulers import can_schedule
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current
from distfuse.ir.op import Opaque
from distfuse.ir.ops.copies import Boundary, Snapshot, Update
from distfuse.ir.ops.reduce import Partials, Reduce
from distfuse.ir.ops.views import divides_indices
from distfuse.ir.shapes import Shape
from distfuse.ir.simplify import is_empty
from distfuse.planner.fusion.dag import Vertex, in_order
from distfuse.planner.fusion.matmul_policy import MatmulPolicy
from distfuse.planner.layouts import MemoryPlan
from distfuse.planner.recompute import MAX_DIVISIONS

_MAX_NODES = 256  # per kernel, so that compiling takes time in proportion to the graph
_MAX_ROUNDS = 4  # of reductions that wait for each other; each computes its operand afresh
# A kernel's buffers all exist at once. So it joins only a few large ones from calls and
# collectives, or for them, which could otherwise have come and gone in turn.
_MAX_HELD, _LARGE_BYTES = 3, 4 << 20
_SIBLINGS = 4  # how many earlier readers of a tensor each reader is tried with


def segment(
    graph: Graph, memory: MemoryPlan, gpu: GpuSpec, choice: MatmulPolicy
) -> list[Segment | Node]:
    """The kernels, library calls and collectives, in an order that they can run in."""
    return _Segmenter(graph, memory, gpu, choice).run()


class _Group(Vertex):
    def __init__(self, position: int, nodes: list[Node], reads: set[Value], size: int) -> None:
        super().__init__(position)
        self.nodes, self.reads = nodes, reads
        self.size = size  # the most elements that it computes of one value
        self.values = {value for node in nodes for value in node.results}
        self.fusible = not isinstance(nodes[0].op, Opaque | Snapshot)
        self.multiplies = False  # whether it has a matrix product that we could generate
        self.segment: Segment | None = None  # if it was made by a merge, or of a product
        self.neighbours: set[_Group] = set()  # those that merging with might save traffic


class _Segmenter:
    def __init__(
        self, graph: Graph, memory: MemoryPlan, gpu: GpuSpec, choice: MatmulPolicy
    ) -> None:
        self._storage, self._gpu, self._choice = memory.storage, gpu, choice
        self._required = {strided.base for strided in memory.views.values()}
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.results)]
        self._rank = {value: k for k, value in enumerate(values)}
        self._bytes = {value: current(value.type.nbytes) for value in self._storage}
        awaited = (v for v in self._storage if isinstance(v.node.op, Opaque))
        kept = {memory.views[v].base for v in graph.outputs}
        passing = self._required.union(awaited) - kept
        self._passing = {v for v in passing if self._bytes[v] >= _LARGE_BYTES}
        self._readers: dict[Value, dict[_Group, None]] = defaultdict(dict)
        self._groups: set[_Group] = set()
        self._offers: list[tuple[int, int, int, _Group, _Group]] = []
        self._offer_count = itertools.count()
        self._start(graph)

    def run(self) -> list[Segment | Node]:
        for group in in_order(self._groups):
            self._offer(group, (g for g in group.neighbours if g.position < group.position))
        self._merge_offered()
        self._offer_products()
        self._merge_offered()
        return [
            g.segment or (g.nodes[0] if isinstance(g.nodes[0].op, Opaque) else self._segment(g, g))
            for g in in_order(self._groups)
        ]

    def _merge_offered(self) -> None:
        while self._offers:
            pair = heapq.heappop(self._offers)[-2:]
            if self._groups.issuperset(pair):
                self._try_merge(*in_order(pair))

    def _offer_products(self) -> None:
        """To their readers, last: a kernel that reduces has the first claim to pointwise work."""
        for group in in_order(self._groups):
            if not self._choice.considers(group.nodes[0]):
                continue
            if not self._choice.may_join(alone := self._segment(group, group)):
                continue
            group.multiplies = True
            group.segment = alone if self._choice.wins_alone(alone) else None
            group.neighbours = {g for g in self._readers[group.nodes[0].results[0]] if g.fusible}
            for reader in group.neighbours:
                reader.neighbours.add(group)
            self._offer(group, group.neighbours)

    def _start(self, graph: Graph) -> None:
        """A group for each node whose result could be stored. The others join every reader."""
        sources = {value: {value} for value in graph.inputs}
        homes: dict[Value, _Group] = {}
        second_steps: dict[Shape, list[_Group]] = defaultdict(list)
        last_effect: _Group | None = None
        for position, node in enumerate(_needed(graph, self._required)):
            reads = set().union(*(sources[arg] for arg in _operands(node)))
            if node.results[0] not in self._storage:
                sources[node.results[0]] = reads
                continue
            size = max(current(product(value.shape)) for value in (*node.args, *node.results))
            group = _Group(position, [node], reads, size)
            self._groups.add(group)
            for value in reads & self._storage.keys():
                related = list(itertools.islice(reversed(self._readers[value]), _SIBLINGS))
                related = related if value.ndim else []  # sharing one number saves nothing
                self._readers[value][group] = None
                if value in homes:
                    group.follow(homes[value])
                    related.append(homes[value])
                if isinstance(value.node.op, Partials):  # second steps are small: one launch
                    related += second_steps[value.shape][-_SIBLINGS:]
                    second_steps[value.shape].append(group)
                for other in related:
                    if group.fusible and other.fusible:
                        group.neighbours.add(other)
                        other.neighbours.add(group)
            if isinstance(node.op, Update):
                for reader in self._readers[graph.inputs[node.op.position]].keys() - {group}:
                    group.follow(reader)
            if node.op.in_order if isinstance(node.op, Update) else node.op.has_effects:
                if last_effect:
                    group.follow(last_effect)
                last_effect = group
            for value in node.results:
                sources[value], homes[value] = {value}, group

    def _offer(self, group: _Group, partners: Iterable[_Group]) -> None:
        # Of equal savings the smallest go first, so that a long chain merges as a balanced tree.
        for other in in_order(partners):
            if (size := len(group.nodes) + len(other.nodes)) <= _MAX_NODES:
                offer = (-self._saving(group, other), size, next(self._offer_count), group, other)
                heapq.heappush(self._offers, offer)

    def _saving(self, a: _Group, b: _Group) -> int:
        shared = sum(self._bytes.get(value, 0) for value in a.reads & b.reads)
        # A larger reader would compute the value many times over, so that merge comes last.
        passed = [v for x, y in ((a, b), (b, a)) if y.size <= x.size for v in x.values & y.reads]
        return shared + sum(self._bytes[v] * (1 if self._escapes(v, a, b) else 2) for v in passed)

    def _escapes(self, value: Value, a: _Group, b: _Group) -> bool:
        return value in self._required or any(g not in (a, b) for g in self._readers[value])

    def _segment(self, a: _Group, b: _Group) -> Segment:
        values = a.values | b.values
        inputs = sorted((a.reads | b.reads) - values, key=self._rank.__getitem__)
        outputs = sorted((v for v in values if self._escapes(v, a, b)), key=self._rank.__getitem__)
        return Segment(
            {v: self._storage.get(v) for v in inputs}, {v: self._storage[v] for v in outputs}
        )

    def _holds_too_much(self, a: _Group, b: _Group) -> bool:
        def awaited(group: _Group) -> set[Value]:
            return {v for v in group.reads if isinstance(v.node.op, Opaque)} & self._passing

        def prepared(group: _Group) -> set[Value]:
            return group.values & self._passing

        return any(
            len(held(a) | held(b)) > max(_MAX_HELD, len(held(a)), len(held(b)))
            for held in (awaited, prepared)
        )

    def _try_merge(self, first: _Group, second: _Group) -> None:
        passed = first.values & second.reads
        if any(isinstance(v.node.op, Boundary) for v in passed) or not first.can_merge(second):
            return
        segment = self._segment(first, second)
        is_too_wide = len(segment.inputs) + len(segment.outputs) > MAX_PARAMETERS
        if is_too_wide or self._holds_too_much(first, second) or _is_too_deep(segment):
            return
        if not can_schedule(segment, self._gpu):
            return
        multiplies = first.multiplies or second.multiplies
        apart = (g.segment or self._segment(g, g) for g in (first, second))
        if multiplies and not self._choice.gains(segment, apart):
            return
        parts, size = {first, second}, max(first.size, second.size)
        merged = _Group(0, first.nodes + second.nodes, set(segment.inputs), size)
        merged.segment, merged.multiplies = segment, multiplies
        merged.replace(first, second)
        self._groups -= parts
        self._groups.add(merged)
        for part in parts:
            for value in part.reads:
                self._readers[value].pop(part, None)
        for value in merged.reads:
            self._readers[value][merged] = None
        merged.neighbours = (first.neighbours | second.neighbours) - parts
        for other in merged.neighbours:
            other.neighbours -= parts
            other.neighbours.add(merged)
        self._offer(merged, merged.neighbours)


def _operands(node: Node) -> tuple[Value, ...]:
    """A kernel reads nothing for an empty result."""
    return () if not isinstance(node.op, Opaque) and is_empty(node.results[0]) else node.args


def _needed(graph: Graph, required: set[Value]) -> list[Node]:
    """Without the nodes that only lead to empty results: their kernels would write nothing."""
    wanted, nodes = set(required), []
    for node in reversed(graph.nodes):
        is_kept = isinstance(node.op, Opaque) or node.op.has_effects
        if is_kept or not wanted.isdisjoint(node.results):
            nodes.append(node)
            wanted.update(_operands(node))
    return nodes[::-1]


def _is_too_deep(segment: Segment) -> bool:
    def has_path_past(limit: int, counts: Callable[[Node], bool]) -> bool:
        marked = set(filter(counts, segment.nodes))
        if len(marked) <= limit:
            return False
        lengths = dict.fromkeys(segment.inputs, 0)
        for node in segment.nodes:
            before = max(map(lengths.__getitem__, node.args), default=0)
            lengths[node.results[0]] = before + (node in marked)
        return max(lengths.values()) > limit

    has_many_rounds = has_path_past(_MAX_ROUNDS, lambda node: isinstance(node.op, Reduce))
    return has_many_rounds or has_path_past(MAX_DIVISIONS, divides_indices)
