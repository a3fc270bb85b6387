"""Lists the strategies that each node of a joint graph may take along one mesh axis, with prices.

They come from the same rules as propagation's (mesh/strategies.py), and the prices from the cost
model. A parameter or a boundary is offered only plain blocks, since a pattern can say no more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping

from distfuse.cost_model import arithmetic_time, memory_time
from distfuse.hardware import Hardware
from distfuse.ir.dtypes import Category
from distfuse.ir.expr import Int
from distfuse.ir.graph import Node, Value
from distfuse.ir.guards import current
from distfuse.ir.op import Factors, Opaque, View
from distfuse.ir.ops.leaves import Leaf
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.pointwise import Cast, CastTerms
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Broadcast
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Shard
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.context.rule import rule_for
from distfuse.mesh.reshard import reshard_cost
from distfuse.mesh.shards import block_axes, block_counts, local_shape
from distfuse.mesh.strategies import AxisChoice, ShardingRule, Strategy
from distfuse.pytorch.choosing.joint import JointGraph

Strategies = Mapping[Node, Strategy]  # for the first of each set of tied nodes


class Options:
    """Times are in microseconds, and bytes are those of the first rank, which has the most."""

    def __init__(self, graph: JointGraph, mesh: Mesh, hardware: Hardware) -> None:
        self.graph, self.mesh, self.hardware = graph, mesh, hardware
        self._outers: list[Int] = [*sorted(block_counts(mesh))]
        self._rules = {x: self._rule(x) for x in graph.nodes if graph.tied[x] is x}
        self._saved = {*graph.saved.values(), *graph.returned, *graph.gradients}
        self.nbytes = functools.cache(self._nbytes)
        self.reshard_time = functools.cache(self._reshard_time)
        self.work_time = functools.cache(self._work_time)

    def _rule(self, node: Node) -> ShardingRule:
        if (x := node.results[0]) in self.graph.parameters:
            return ShardingRule(self.mesh, node, self._outers, Factors((), ((*range(x.ndim),),)))
        return rule_for(self.mesh, node, self._outers, self.hardware)

    def replicated(self) -> Strategies:
        choices = (Replicate(),) * len(self.mesh.shape)
        return {x: y for x, rule in self._rules.items() if (y := rule.strategy(choices))}

    def along(self, axis: int, chosen: Strategies) -> dict[Node, list[Strategy]]:
        """Returns each node's strategies that are as `chosen` along the other axes."""
        found: dict[Node, list[Strategy]] = {}
        for node, old in chosen.items():
            arrivals = [self._placements(x, axis, found) for x in node.args]
            choices = filter(None, dict.fromkeys(self._choices(node, old, axis, arrivals)))
            whole = ((*old.choices[:axis], x, *old.choices[axis + 1 :]) for x in choices)
            found[node] = [*filter(None, map(self._rules[node].strategy, whole))]
        return found

    def _placements(
        self, value: Value, axis: int, found: Mapping[Node, list[Strategy]]
    ) -> list[Placement]:
        value = self.graph.saved.get(value, value)
        k, strategies = value.node.results.index(value), found[self.graph.tied[value.node]]
        return [*dict.fromkeys(x.results[k][axis] for x in strategies)]

    def _choices(
        self, node: Node, old: Strategy, axis: int, arrivals: list[list[Placement]]
    ) -> Iterator[AxisChoice | None]:
        mesh, rule = self.mesh, self._rules[node]
        yield Replicate()
        tensors = zip((*node.args, *node.results), (*old.operands, *old.results))
        for k, (x, placements) in enumerate(tensors):
            for dim, extent in enumerate(map(current, x.shape)):
                outer = math.prod(mesh.shape[a] for a in block_axes(mesh, placements, dim))
                if extent >= outer * mesh.shape[axis]:
                    yield rule.choice_for(k, Shard(dim, outer))
        if node in self.graph.boundaries:
            return
        for k, possible in enumerate(arrivals):
            yield from (rule.choice_for(k, p) for p in possible)
        if arrivals and Partial(SUM) in arrivals[0] and _passes_sums(node):
            yield Partial(SUM)

    def shard_shape(self, tensor: TensorType, placements: Placements) -> list[int]:
        shape = local_shape(self.mesh, tensor.shape, placements, (0,) * len(placements))
        return [*map(current, shape)]

    def _nbytes(self, tensor: TensorType, placements: Placements) -> int:
        return math.prod(self.shard_shape(tensor, placements)) * tensor.dtype.itemsize

    def _reshard_time(
        self, tensor: TensorType, source: Placements, target: Placements, in_bucket: bool = False
    ) -> float:
        cost = reshard_cost(self.hardware, self.mesh, tensor, source, target)
        return cost.transfer.microseconds(current) + (0 if in_bucket else cost.latency)

    def _work_time(self, node: Node, strategy: Strategy) -> float:
        """Other ops than library calls fuse, so only what enters or leaves a run of them counts."""
        op, gpu = node.op, self.hardware.gpu
        tensors = [*zip((*node.args, *node.results), (*strategy.operands, *strategy.results))]
        if isinstance(op, View | Leaf):
            return 0
        if not isinstance(op, Opaque):
            moved = [*map(self._is_read, node.args), *map(self._is_written, node.results)]
            tensors = [x for x, is_moved in zip(tensors, moved) if is_moved]
        sizes = [(self.nbytes(x.type, p), current(x.type.nbytes)) for x, p in tensors]
        time = memory_time(gpu, sum(local for local, _ in sizes)).microseconds(current)
        if isinstance(op, Library):
            share = min((local / whole for local, whole in sizes if whole), default=1)
            arithmetic = arithmetic_time(gpu, op, [x.type for x in node.args])
            time = max(time, share * arithmetic.microseconds(current))
        return time

    def _is_read(self, x: Value) -> bool:
        op = x.node.op
        if isinstance(op, View) and not isinstance(op, Broadcast):
            return any(map(self._is_read, x.node.args))
        return isinstance(op, Opaque | Leaf) or x in self._saved

    def _is_written(self, x: Value) -> bool:
        return x in self._saved or any(
            isinstance(user.op, Opaque)
            or (isinstance(user.op, View) and self._is_written(user.results[0]))
            for user in self.graph.users[x]
        )


def _passes_sums(node: Node) -> bool:
    """The partitioner regroups sums across casts (mesh/partial_sums.py), so those count too."""
    is_float = all(x.dtype.category is Category.FLOAT for x in (*node.args, *node.results))
    return node.op.commutes_with(SUM) or (is_float and isinstance(node.op, Cast | CastTerms))
