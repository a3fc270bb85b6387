"""Attention's strategies along a mesh axis that shards its sequence, for `propagate.py`.

    choice     queries       keys          the ranks exchange
    HEAD       by heads      by heads      nothing: all-to-alls come before and after the op
    BOTH       by sequence   by sequence   parts of K and V, by one of the `schemes`
    KEY        whole         by sequence   their partial results, which are small
    QUERY      by sequence   whole         nothing

Propagation takes the one that sends least. It does not price arithmetic or memory, so a choice is
offered only where it keeps the ranks equally busy and makes no long sequence whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from distfuse.cost_model import Time, link_along, transfer_time
from distfuse.hardware import Hardware
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node
from distfuse.ir.guards import at_most, divides, less
from distfuse.ir.op import Factors, Labels
from distfuse.ir.ops.attention.formulas import Axis
from distfuse.ir.ops.attention.op import FIRST_CAPTURE, AttentionBackward, AttentionPass
from distfuse.ir.ops.collectives import AllGather, AllToAll, Shift
from distfuse.ir.ops.experts import RoutingOp
from distfuse.ir.placement import Mesh, Placement, Placements, Replicate, Shard
from distfuse.ir.shapes import with_entry
from distfuse.mesh.context.schemes import Scheme, masks_by_query
from distfuse.mesh.experts.rule import RoutingRule, moves_rows
from distfuse.mesh.shards import as_one_axis, block_counts, fits, in_blocks, is_even, shards_on
from distfuse.mesh.strategies import AxisChoice, ShardFactor, ShardingRule, Strategy

BOTH = len(Axis)  # the factor of a mesh axis that shards the queries and the keys
SEQUENCE = 2  # the axis of q, k, v and the results


def rule_for(mesh: Mesh, node: Node, outers: list[Int], hardware: Hardware) -> ShardingRule:
    """The rule of any node. Attention and experts have more strategies than factors give."""
    if isinstance(node.op, RoutingOp):
        return RoutingRule(mesh, node, outers, hardware)
    if isinstance(node.op, AttentionPass):
        return _AttentionRule(mesh, node, outers, hardware)
    return ShardingRule(mesh, node, outers)


class _AttentionRule(ShardingRule):
    def __init__(self, mesh: Mesh, node: Node, outers: list[Int], hardware: Hardware) -> None:
        op, factors = node.op, factors_with_keys(node)
        assert isinstance(op, AttentionPass)
        super().__init__(mesh, node, outers, factors)
        self._node, self._hardware = node, hardware
        self._is_backward = isinstance(op, AttentionBackward)
        self._masks_by_query = masks_by_query(op)
        self._together = ShardingRule(mesh, node, outers, _sharded_together(factors))

    def choice_for(self, tensor: int, placement: Placement | None) -> ShardFactor | None:
        choice = super().choice_for(tensor, placement)
        if choice and choice.factor == Axis.QUERY and self._masks_by_query:
            return ShardFactor(BOTH, choice.outer)  # Blocks of queries would have unequal work.
        return choice

    def options(
        self, axis: int, operands: Sequence[Placement], preference: Placement | None
    ) -> list[AxisChoice]:
        """What to do with a mesh axis, or nothing if no sequence arrives or is wanted sharded."""
        keys = _by_sequence(*operands[1:3])
        wanted = _by_sequence(preference) if operands[0] == Replicate() else None
        shard, ranks = self._queries_in(operands) or keys or wanted, self._mesh.shape[axis]
        if not shard or ranks == 1:
            return []
        kept = filter(None, map(self.choice_for, range(3), operands))
        options: list[AxisChoice] = [x for x in kept if x.factor < Axis.QUERY]
        key_heads = self._shapes[1][Axis.HEAD]
        outers = (n for n in sorted(block_counts(self._mesh)) if divides(n * ranks, key_heads))
        options += (ShardFactor(Axis.HEAD, outer) for outer in outers)
        if keys:
            options.append(ShardFactor(Axis.KEY, keys.outer))
        elif not self._masks_by_query:
            options.append(ShardFactor(Axis.QUERY, shard.outer))
        options += [ShardFactor(BOTH, shard.outer), ShardFactor(BOTH, 1), Replicate()]
        return [*dict.fromkeys(options)]

    def handed_on(self, strategy: Strategy, operands: Sequence[Placements]) -> Strategy:
        """Has readers find results by sequence again, if that is how the queries arrived.

        Readers follow their operands, so the rest of the model would otherwise run by heads.
        """
        results = [*strategy.results]
        for axis, arrivals in enumerate(zip(*operands)):
            if shard := self._queries_in(arrivals):
                for k, (placements, x) in enumerate(zip(results[:3], self._node.results)):
                    moved = (*placements[:axis], shard, *placements[axis + 1 :])
                    is_by_heads = isinstance(p := placements[axis], Shard) and p.dim == Axis.HEAD
                    if is_by_heads and fits(self._mesh, x.shape, moved):
                        results[k] = moved
        return replace(strategy, handed_on=tuple(results))

    def _queries_in(self, operands: Sequence[Placement]) -> Shard | None:
        """A backward pass may have saved q by heads, but still gets its gradient by sequence."""
        return _by_sequence(operands[0], operands[-2] if self._is_backward else None)

    def _strategy(self, choices: tuple[AxisChoice, ...]) -> Strategy | None:
        mesh, (q, k) = self._mesh, self._shapes[:2]
        both, by_key, by_query = (axes_with(mesh, choices, x) for x in (BOTH, Axis.KEY, Axis.QUERY))
        # An axis of one rank shards nothing, whatever it chooses.
        place = self._together.strategy if both else super()._strategy
        foreign = (Axis.QUERY, Axis.KEY) if both else (BOTH,)
        own = (Replicate() if _factor(x) in foreign else x for x in choices)
        if (both and (by_key or by_query)) or not (strategy := place(tuple(own))):
            return None
        pairs = [*zip((q, k), strategy.operands)]
        is_grouped = q[Axis.HEAD] != k[Axis.HEAD]
        if is_grouped and not all(is_even(mesh, *pair, Axis.HEAD) for pair in pairs):
            return None
        if both:
            if not all(
                in_blocks(mesh, placements, SEQUENCE)
                and less(0, shape[SEQUENCE])
                and (len(both) == 1 or is_even(mesh, shape, placements, SEQUENCE))
                for shape, placements in pairs
            ):
                return None
            return replace(strategy, choices=choices, transfer=self._time_in_parts(strategy))
        ranks = math.prod(mesh.shape[axis] for axis in by_key)
        if by_key and not at_most(ranks * q[SEQUENCE], k[SEQUENCE]):
            return None
        if by_key and not self._is_backward:
            nbytes, share = self._node.results[0].type.nbytes, self._share(strategy.results[0])
            times = (
                transfer_time(link_along(self._hardware, mesh, a), AllGather, mesh.shape[a], nbytes)
                for a in by_key
            )
            return replace(strategy, transfer=sum(times, Time()) / share)
        return strategy

    def _time_in_parts(self, strategy: Strategy) -> Time:
        """The time of a scheme's transfers, of which those of small tensors do not count."""
        q, k, v = (x.type for x in self._node.args[:3])
        scheme, _ = scheme_of(self._mesh, self._node, strategy.operands[0])
        link = link_along(self._hardware, scheme.mesh, scheme.axis)
        token = sum(product(with_entry(x.shape, SEQUENCE)) * x.dtype.itemsize for x in (k, v))
        nbytes = token * scheme.received_keys() * (1 + self._is_backward)
        time = transfer_time(link, Shift, scheme.ranks, nbytes)
        if scheme.moves_queries:  # q and the output, and in a backward pass their gradients too
            nbytes = product(q.shape[:3]) * (q.shape[3] + v.shape[3]) * q.dtype.itemsize
            time += transfer_time(link, AllToAll, scheme.ranks, nbytes * (1 + self._is_backward))
        return time / self._share(strategy.operands[0])

    def _share(self, placements: Placements) -> int:
        return math.prod(n for n, p in zip(self._mesh.shape, placements) if isinstance(p, Shard))


def exchange_of(mesh: Mesh, node: Node, strategy: Strategy) -> str:
    """Says what the ranks send within a node, if anything. They compare it in the desync check."""
    if not isinstance(node.op, AttentionPass):
        return "an exchange of rows" * moves_rows(node)
    if axes_with(mesh, strategy.choices, BOTH):
        return str(scheme_of(mesh, node, strategy.operands[0])[0])
    names = [mesh.names[axis] for axis in axes_with(mesh, strategy.choices, Axis.KEY)]
    is_combined = names and not isinstance(node.op, AttentionBackward)
    return f"partial results over {' and '.join(names)}" if is_combined else ""


def axes_with(mesh: Mesh, choices: Sequence[AxisChoice], factor: int) -> list[int]:
    return [a for a, x in enumerate(choices) if _factor(x) == factor and mesh.shape[a] > 1]


def scheme_of(mesh: Mesh, node: Node, queries: Placements) -> tuple[Scheme, list[int]]:
    """The scheme for q in these placements, and its mesh axes, outermost first."""
    assert isinstance(node.op, AttentionPass)
    axes = [axis for axis, _ in shards_on(mesh, queries, SEQUENCE)]
    lengths = node.args[0].shape[SEQUENCE], node.args[1].shape[SEQUENCE]
    return Scheme.choose(*as_one_axis(mesh, tuple(axes)), *lengths, node.op), axes


def factors_with_keys(node: Node) -> Factors:
    """The op's factor rule, with the keys as a factor of the forward pass too.

    It is not `proportional`, since only grouped heads need even shards, and not the sequences.
    """
    assert isinstance(node.op, AttentionPass)
    factors = node.op.factors(*(x.shape for x in node.args))
    shared = node.op.operand_labels(Axis.KEY)
    operands = (*shared, *factors.operands[len(shared) :])
    return replace(factors, operands=operands, proportional=False)


def _sharded_together(factors: Factors) -> Factors:
    """Gives both sequences one factor. Positions, and captures along the keys, stay whole."""

    def relabelled(tensors: Sequence[Labels]) -> tuple[Labels, ...]:
        def label(k: int, x: int | None) -> int | None:
            if x == Axis.KEY:
                return BOTH if k < 3 else None
            return BOTH if x == Axis.QUERY else x

        return tuple(tuple(label(k, x) for x in labels) for k, labels in enumerate(tensors))

    operands = relabelled(factors.operands)
    operands = (*operands[:3], (None,), (None,), *operands[FIRST_CAPTURE:])
    return replace(factors, operands=operands, results=relabelled(factors.results))


def _by_sequence(*placements: Placement | None) -> Shard | None:
    return next((p for p in placements if isinstance(p, Shard) and p.dim == SEQUENCE), None)


def _factor(choice: AxisChoice) -> int | None:
    return choice.factor if isinstance(choice, ShardFactor) else None
