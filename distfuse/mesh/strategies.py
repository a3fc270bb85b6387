"""The ways in which one node can run on a mesh, derived from its op's factor rule.

For each mesh axis, a node shards one of its factors, is replicated, or passes a partial value on.
`ShardingRule` turns such choices into the placements of the operands and results. For a matmul, (i,
k), (k, j) -> (i, j), sharding k gives Shard(1), Shard(0) -> Partial. Propagation picks among the
strategies, and chunking uses the same rules for its extra axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from distfuse.cost_model import Time
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node
from distfuse.ir.guards import divides, equal
from distfuse.ir.op import Factors, Labels
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Routed, Shard
from distfuse.mesh.shards import fits, in_blocks, is_even


@dataclass(frozen=True, slots=True)
class ShardFactor:
    """A mesh axis shards `factor`, seen as [outer, ranks, rest], along the middle."""

    factor: int
    outer: Int


@dataclass(frozen=True, slots=True)
class RoutedFactor(ShardFactor):
    """The factor runs along rows in this `placement`, which the listed `operands` have.

    Any other operand that has the factor is alike in all rows, as a broadcast constant is.
    """

    placement: Routed
    operands: tuple[int, ...]


AxisChoice: TypeAlias = ShardFactor | Replicate | Partial  # what a node does with one mesh axis


@dataclass(frozen=True, slots=True, eq=False)
class Strategy:
    """A node's choice for each mesh axis, and the placements that follow from them."""

    choices: tuple[AxisChoice, ...]
    operands: tuple[Placements, ...]
    results: tuple[Placements, ...]
    # Only attention and experts have these: the time of the transfers within the node, and the
    # placements in which readers should take its results to be, if not those above.
    transfer: Time = field(default_factory=Time)
    handed_on: tuple[Placements, ...] = ()


class ShardingRule:
    """A node's factor rule on a mesh. Its tensors are numbered operands first, then results."""

    def __init__(
        self, mesh: Mesh, node: Node, outers: list[Int], factors: Factors | None = None
    ) -> None:
        """The rules of a graph share `outers`, so that equal placements have one spelling."""
        self._outers = outers
        self._mesh, self._arity = mesh, len(node.args)
        self._shapes = [value.shape for value in (*node.args, *node.results)]
        self._factors = factors or node.op.factors(*self._shapes[: self._arity])
        self.scales = self._factors.scales
        self._labels: tuple[Labels, ...] = self._factors.operands + self._factors.results
        self._strategies: dict[tuple[AxisChoice, ...], Strategy | None] = {}

    def choice_for(self, tensor: int, placement: Placement | None) -> ShardFactor | None:
        """The choice that gives a tensor this placement, if there is one."""
        labels, shape = self._labels[tensor], self._shapes[tensor]
        if not isinstance(placement, Shard) or (factor := labels[placement.dim]) is None:
            return None
        ahead = product(shape[d] for d in range(placement.dim) if labels[d] == factor)
        return ShardFactor(factor, ahead * placement.outer)

    def options(
        self, axis: int, operands: Sequence[Placement], preference: Placement | None
    ) -> list[AxisChoice]:
        """What to do with a mesh axis, if the rule decides that and not propagation."""
        if routed := {k: p for k, p in enumerate(operands) if isinstance(p, Routed)}:
            first, rows = next(iter(routed.items()))
            factor = self._labels[first][rows.dim]
            assert factor is not None, f"{self._factors} does not treat each routed row alone"
            return [RoutedFactor(factor, rows.outer, rows, (*routed,))]
        if (leader := self._factors.leader) is None:
            return []
        return [self.choice_for(leader, operands[leader]) or Replicate()]

    def handed_on(self, strategy: Strategy, operands: Sequence[Placements]) -> Strategy:
        """The strategy with its `handed_on`, given the placements in which the operands arrive."""
        return strategy

    def strategy(self, choices: tuple[AxisChoice, ...]) -> Strategy | None:
        """The strategy with these choices, or None if some tensor cannot be placed so."""
        if choices not in self._strategies:
            self._strategies[choices] = self._strategy(choices)
        return self._strategies[choices]

    def _strategy(self, choices: tuple[AxisChoice, ...]) -> Strategy | None:
        tensors = []
        for tensor, shape in enumerate(self._shapes):
            located = (self._place(tensor, x, axis) for axis, x in enumerate(choices))
            placements = tuple(p for p in located if p is not None)
            if len(placements) < len(choices) or not fits(self._mesh, shape, placements):
                return None
            if self._factors.proportional and not all(
                is_even(self._mesh, shape, placements, dim) for dim in range(len(shape))
            ):
                return None
            tensors.append(placements)
        if not all(in_blocks(self._mesh, tensors[0], dim) for dim in self._factors.indexed):
            return None
        return Strategy(choices, tuple(tensors[: self._arity]), tuple(tensors[self._arity :]))

    def _place(self, tensor: int, choice: AxisChoice, axis: int) -> Placement | None:
        if not isinstance(choice, ShardFactor):
            return Replicate() if tensor in self.scales else choice
        dims = [d for d, label in enumerate(self._labels[tensor]) if label == choice.factor]
        if isinstance(choice, RoutedFactor):
            if tensor < self._arity and tensor not in choice.operands:
                return Replicate()
            return replace(choice.placement, dim=dims[0]) if len(dims) == 1 else None
        if not dims:
            combiner = self._factors.combiner
            is_result = tensor >= self._arity
            reduced = is_result or all(choice.factor not in x for x in self._factors.results)
            holds_positions = 1 <= tensor <= len(self._factors.indexed)
            is_whole = holds_positions or tensor in self.scales
            return Partial(combiner) if reduced and combiner and not is_whole else Replicate()
        if all(labels.count(choice.factor) <= 1 for labels in self._labels):
            return self._shard(dims[0], choice.outer)
        ahead: Int = 1
        ranks = self._mesh.shape[axis]
        for dim in dims:
            extent = self._shapes[tensor][dim]
            # Ragged blocks survive if they cut only the innermost axis, as a sequence's do.
            if divides(ahead, choice.outer) and (
                dim == dims[-1] or divides(choice.outer * ranks, ahead * extent)
            ):
                return self._shard(dim, choice.outer // ahead)
            ahead *= extent
        return None

    def _shard(self, dim: int, outer: Int) -> Shard:
        for known in self._outers:
            if equal(known, outer):
                return Shard(dim, known)
        self._outers.append(outer)
        return Shard(dim, outer)
