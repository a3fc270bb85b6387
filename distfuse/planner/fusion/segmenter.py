"""The segmenter: groups a graph's nodes into segments, each of which becomes one kernel.

It takes a graph with its `MemoryPlan`, and returns segments and opaque nodes in execution order.
Each node whose result could be stored starts as a group of its own. The other nodes are cheap, and
every group that reads one recomputes it. Merging is greedy. The candidates are a producer with its
consumer, or two readers of one tensor, and the pair that saves the most memory traffic goes first.

Take this graph, in which every matrix has B bytes:

    a = x * y
    s = sum(a, axis=1)
    c = a / s             # cheap, so it joins the copy that stores it for the matmul
    m = matmul(c, w)      # a library call
    out = m + a

The groups start as {a}, {s}, {c}, {m} and {out}. The candidates are tried in this order:

1. {s} and {c} merge. They then read `a` once, and `s` is never stored, which saves just over B.
2. {a} and {out} would save B, but are refused. The path a -> c -> m -> out leaves the merged
   kernel and comes back to it, so the kernel would have to run both before and after the matmul.
3. {a} and {s, c} merge, which saves the read of `a`. It is still written, because `out` needs it.
4. {a, s, c} and {out} are refused, for the same cycle.

The result is one kernel that writes `a` and `c`, the matmul, and a kernel for `out`.

A merge is also refused if it crosses a `Boundary` or a `Fence`, if it exceeds one of the limits
below, or if no scheduler accepts the result, as when a reduction needs all results of another one.
Matmuls become candidates only after all other merges, and then only if the `MatmulPolicy` agrees.
They need no such consent to take in a collective that the partitioner has chosen to run with them.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from distfuse.codegen.gpu import MAX_PARAMETERS
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current
from distfuse.ir.op import Opaque
from distfuse.ir.ops.collectives import Coalesced, Fence
from distfuse.ir.ops.copies import Boundary, PartialUpdate, Snapshot, Update, Updated
from distfuse.ir.ops.peer import Pull, Receive, Send, scatters
from distfuse.ir.ops.reduce import Partials, Reduce, TileReduce
from distfuse.ir.ops.views import divides_indices
from distfuse.ir.shapes import Shape
from distfuse.ir.simplify import is_empty
from distfuse.planner.fusion.dag import Vertex, in_order
from distfuse.planner.fusion.matmul_policy import MatmulPolicy, policy_for
from distfuse.planner.kernels import Kernels
from distfuse.planner.layouts import MemoryPlan
from distfuse.planner.recompute import MAX_DIVISIONS

_MAX_NODES = 256  # per kernel, so that compiling takes time in proportion to the graph
_MAX_ROUNDS = 4  # dependent reductions in a kernel; each of them computes its operand afresh
# All of a kernel's buffers are alive at once. To keep peak memory near eager PyTorch's, a kernel
# may read only a few large results of library calls and collectives, and write only a few for them.
_MAX_LARGE_BUFFERS, _LARGE_BYTES = 3, 4 << 20
_SIBLINGS = 4  # how many earlier readers of a tensor each reader is tried with


class _Group(Vertex):
    """A set of nodes that will share a kernel, or one opaque node."""

    def __init__(self, position: int, nodes: list[Node], reads: set[Value], size: int) -> None:
        super().__init__(position)
        self.nodes, self.reads = nodes, reads
        self.size = size  # the most elements that it computes of one value
        self.values = {value for node in nodes for value in node.results}
        self.fusible = not isinstance(nodes[0].op, Opaque | Snapshot)
        self.policy: MatmulPolicy | None = None  # if it has a matmul that we could generate
        self.segment: Segment | None = None  # set by a merge, or for a matmul that we generate
        self.neighbours: set[_Group] = set()  # the candidates for a merge with it


class Segmenter:
    def __init__(
        self, graph: Graph, memory: MemoryPlan, kernels: Kernels, policies: Sequence[MatmulPolicy]
    ) -> None:
        self._storage, self._ask, self._policies = memory.storage, kernels.ask, policies
        self._can_schedule = kernels.can_schedule
        self._required = {strided.base for strided in memory.views.values()}
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.results)]
        self._index = {value: k for k, value in enumerate(values)}
        self._bytes = {value: current(value.type.nbytes) for value in self._storage}
        from_calls = (v for v in self._storage if isinstance(v.node.op, Opaque))
        kept = {memory.views[v].base for v in graph.outputs}
        pulled = {v for v in self._storage if isinstance(v.node.op, Pull)}  # its exchange counts
        temporaries = self._required.union(from_calls) - kept - pulled
        self._large_temporaries = {v for v in temporaries if self._bytes[v] >= _LARGE_BYTES}
        self._readers: dict[Value, dict[_Group, None]] = defaultdict(dict)
        self._groups: set[_Group] = set()
        self._candidates: list[tuple[int, int, int, _Group, _Group]] = []
        self._tiebreak = itertools.count()
        self._make_groups(graph)
        for group in in_order(self._groups):
            self._queue(group, (g for g in group.neighbours if g.position < group.position))
        self._merge_queued()

    def parts(self) -> list[Segment | Node]:
        """Returns the segments, library calls and collectives, in a valid execution order."""
        self._queue_matmuls()
        self._merge_pulls()
        self._merge_queued()
        return [
            g.segment or (g.nodes[0] if isinstance(g.nodes[0].op, Opaque) else self._segment(g, g))
            for g in in_order(self._groups)
        ]

    def _merge_queued(self) -> None:
        while self._candidates:
            pair = heapq.heappop(self._candidates)[-2:]
            if self._groups.issuperset(pair):
                self._try_merge(*in_order(pair))

    def _queue_matmuls(self) -> None:
        """Queues each matmul with its readers, to fuse them as its epilogue.

        This comes last, because a kernel that reduces has the first claim to pointwise work.
        """
        for group in in_order(self._groups):
            if not (policy := policy_for(group.nodes[0], self._policies)):
                continue
            if not self._ask(policy.may_join, alone := self._segment(group, group)):
                continue
            group.policy = policy
            group.segment = alone if self._ask(policy.wins_alone, alone) else None
            group.neighbours = {g for g in self._readers[group.nodes[0].results[0]] if g.fusible}
            for reader in group.neighbours:
                reader.neighbours.add(group)
            self._queue(group, group.neighbours)

    def _merge_pulls(self) -> None:
        """Merges each `Pull` into the first matmul that can take it. Otherwise it is a kernel."""
        for group in in_order(g for g in self._groups if isinstance(g.nodes[0].op, Pull)):
            group.segment = self._segment(group, group)
            for reader in in_order(self._readers[group.nodes[0].results[0]]):
                if reader.policy and group in self._groups:
                    self._try_merge(group, reader)

    def _make_groups(self, graph: Graph) -> None:
        """Makes a group for each node whose result could be stored, with its dependences.

        A node that is recomputed gets no group. Its readers read its stored `sources` instead.
        """
        sources = {value: {value} for value in graph.inputs}
        producer_group: dict[Value, _Group] = {}
        second_steps: dict[Shape, list[_Group]] = defaultdict(list)
        last_effect: _Group | None = None
        since_fence: list[_Group] = []  # starting with the last fence, if there was one
        contents = dict(enumerate(graph.inputs))  # the latest value of each argument
        for position, node in enumerate(_needed(graph, self._required)):
            reads = set().union(*(sources[arg] for arg in _operands(node)))
            if node.results[0] not in self._storage:
                sources[node.results[0]] = reads
                continue
            size = max(current(product(value.shape)) for value in (*node.args, *node.results))
            group = _Group(position, [node], reads, size)
            self._groups.add(group)
            since_fence = _behind_fences(group, since_fence)
            if isinstance(node.op, Coalesced) and node.op.of_weights:
                second_steps.clear()  # Sharing a launch with later ones would hold up the bucket.
            for value in reads & self._storage.keys():
                related = list(itertools.islice(reversed(self._readers[value]), _SIBLINGS))
                related = related if value.ndim else []  # Sharing a scalar saves nothing.
                self._readers[value][group] = None
                if value in producer_group:
                    group.depend_on(producer_group[value])
                    related.append(producer_group[value])
                # The second steps of split reductions are small, so sharing a launch pays.
                if isinstance(value.node.op, Partials | TileReduce):
                    related += second_steps[value.shape][-_SIBLINGS:]
                    second_steps[value.shape].append(group)
                for other in related:
                    if group.fusible and other.fusible:
                        group.neighbours.add(other)
                        other.neighbours.add(group)
            if isinstance(node.op, Update):
                old = contents[node.op.position]
                for reader in self._readers[old].keys() - {group}:
                    group.depend_on(reader)
                # A partial update also follows the one before it, and the check of its indices.
                if isinstance(node.op, PartialUpdate):
                    for earlier in filter(None, (producer_group.get(old), last_effect)):
                        group.depend_on(earlier)
            elif isinstance(node.op, Updated):
                contents[node.op.position] = node.results[0]
            if node.op.in_order if isinstance(node.op, Update) else node.op.has_effects:
                if last_effect:
                    group.depend_on(last_effect)
                last_effect = group
            for value in node.results:
                sources[value], producer_group[value] = {value}, group

    def _queue(self, group: _Group, partners: Iterable[_Group]) -> None:
        # Ties go to the pair with the fewest nodes, so that a long chain merges as a balanced tree.
        for other in in_order(partners):
            if (size := len(group.nodes) + len(other.nodes)) <= _MAX_NODES:
                candidate = (-self._saving(group, other), size, next(self._tiebreak), group, other)
                heapq.heappush(self._candidates, candidate)

    def _saving(self, a: _Group, b: _Group) -> int:
        """Returns the bytes of reads and writes that merging the two groups would avoid."""
        shared = sum(self._bytes.get(value, 0) for value in a.reads & b.reads)
        # A larger reader would compute the value many times over, so that merge comes last.
        passed = [v for x, y in ((a, b), (b, a)) if y.size <= x.size for v in x.values & y.reads]
        return shared + sum(self._bytes[v] * (1 if self._escapes(v, a, b) else 2) for v in passed)

    def _escapes(self, value: Value, a: _Group, b: _Group) -> bool:
        """Whether the value must still be stored after the two groups have merged."""
        return value in self._required or any(g not in (a, b) for g in self._readers[value])

    def _segment(self, a: _Group, b: _Group) -> Segment:
        values = a.values | b.values
        inputs = sorted((a.reads | b.reads) - values, key=self._index.__getitem__)
        outputs = sorted((v for v in values if self._escapes(v, a, b)), key=self._index.__getitem__)
        return Segment(
            {v: self._storage.get(v) for v in inputs}, {v: self._storage[v] for v in outputs}
        )

    def _raises_peak_memory(self, a: _Group, b: _Group) -> bool:
        def from_calls(group: _Group) -> set[Value]:
            return {
                v for v in group.reads if isinstance(v.node.op, Opaque)
            } & self._large_temporaries

        def for_calls(group: _Group) -> set[Value]:
            return group.values & self._large_temporaries

        return any(
            len(held(a) | held(b)) > max(_MAX_LARGE_BUFFERS, len(held(a)), len(held(b)))
            for held in (from_calls, for_calls)
        )

    def _try_merge(self, first: _Group, second: _Group) -> None:
        passed = first.values & second.reads
        if any(isinstance(v.node.op, Boundary) for v in passed) or not first.can_merge(second):
            return
        segment = self._segment(first, second)
        is_too_wide = len(segment.inputs) + len(segment.outputs) > MAX_PARAMETERS
        if is_too_wide or self._raises_peak_memory(first, second):
            return
        if self._ask(_is_too_deep, segment) or not self._ask(self._can_schedule, segment):
            return
        policy = first.policy or second.policy
        apart = (g.segment or self._segment(g, g) for g in (first, second))
        # A dual GEMM has twice as long to hide its all-gather in.
        is_dual = first.policy and second.policy and segment.pulled is not None
        overlaps = is_dual or any(map(_awaits_matmul, (first, second)))
        if policy and not overlaps and not self._ask(policy.gains, segment, *apart):
            return
        parts, size = {first, second}, max(first.size, second.size)
        merged = _Group(0, first.nodes + second.nodes, set(segment.inputs), size)
        merged.segment, merged.policy = segment, policy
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
        self._queue(merged, merged.neighbours)


def _awaits_matmul(group: _Group) -> bool:
    """Whether the group has no matmul, and a collective that is meant to overlap with one."""
    return not group.policy and any(
        isinstance(op := node.op, Pull)
        or (isinstance(op, Send) and op.collective.with_matmul and scatters(op.collective))
        for node in group.nodes
    )


def _behind_fences(group: _Group, since_fence: list[_Group]) -> list[_Group]:
    """Makes a group follow the last fence, and a fence follow all groups since then."""
    if isinstance(group.nodes[0].op, Fence):
        for earlier in since_fence:
            group.depend_on(earlier)
        return [group]
    if since_fence and isinstance(since_fence[0].nodes[0].op, Fence):
        group.depend_on(since_fence[0])
    since_fence.append(group)
    return since_fence


def _operands(node: Node) -> tuple[Value, ...]:
    """Returns the operands that the node reads. A kernel reads none for an empty result."""
    return () if not isinstance(node.op, Opaque) and is_empty(node.results[0]) else node.args


def _needed(graph: Graph, required: set[Value]) -> list[Node]:
    """Drops the nodes that only lead to empty results, since their kernels would write nothing."""
    wanted, nodes = set(required), []
    for node in reversed(graph.nodes):
        is_write = node.op.has_effects and not isinstance(node.op, Receive)
        is_kept = isinstance(node.op, Opaque) or is_write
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
