"""Finds which axis of an op's result corresponds to an axis of one of its operands.

One recorded op may be several primitives. For instance, `linear` has reshapes and a permute.
An axis is followed through them by their factor rules, which sharding propagation reads too.
`multidevice/` uses the answer to pass a sharding on, and `scheduling/` to replay loop transforms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.guards import differ, is_known
from distfuse.ir.op import View
from distfuse.ir.ops.views import Reshape
from distfuse.ir.shapes import Shape


class _AxisPosition(NamedTuple):
    """Where an axis lies in an intermediate value. A reshape may have merged it into `dim`."""

    dim: int
    outer: Int = 1  # the product of the extents that were merged in ahead of it


class AxisMap:
    """Maps the axes of one op's operands to the axes of `result`.

    The op consists of the primitives between `result` and the values that pass `is_operand`.

    As in nvFuser, there are two modes. An exact map follows an axis only while every primitive
    keeps it as an axis of its own, so that a loop over it is a loop over its counterpart. A
    permissive map also follows it through a merge that a later reshape undoes, and through a
    slice that may keep its whole extent. That is enough for a sharding to carry over.
    """

    def __init__(
        self, result: Value, is_operand: Callable[[Value], bool], *, permissive: bool = False
    ) -> None:
        self._result, self._permissive = result, permissive
        self._nodes = upstream([result], is_operand)
        read = (result, *(arg for node in reversed(self._nodes) for arg in node.args))
        self.operands = [*dict.fromkeys(filter(is_operand, read))]

    def result_axis(self, operand: Value, axis: int, *, resized: bool = False) -> int | None:
        """The result's axis for this axis of an operand, or None if it has no counterpart.

        If `resized`, that may also be the outer part of the axis, or have it as its outer part.
        """
        positions, extent = {operand: _AxisPosition(axis)}, operand.shape[axis]
        for node in self._nodes:
            for k, arg in enumerate(node.args):
                if arg in positions:
                    positions = self._through(node, k, positions[arg], extent == 1) | positions
        found = positions.get(self._result)
        if found is None or found.outer != 1:
            return None
        return found.dim if resized or _may_match(extent, self._result.shape[found.dim]) else None

    def _through(
        self, node: Node, operand: int, position: _AxisPosition, is_unit: bool
    ) -> dict[Value, _AxisPosition]:
        """Where an axis of one primitive's operand lies in each result that keeps it."""
        if isinstance(node.op, Reshape) and (self._permissive or _only_renames_sizes(node)):
            moved = _through_reshape(position, node.args[0].shape, node.op.shape, is_unit)
            return {node.results[0]: moved} if moved else {}
        rule = node.op.factors(*(arg.shape for arg in node.args))
        read = rule.operands[operand]
        if (factor := read[position.dim]) is None:
            is_followed = self._permissive and isinstance(node.op, View)
            return {node.results[0]: position} if is_followed else {}
        # A reshape gives one factor to all the axes that it splits or merges.
        return {
            value: _AxisPosition(made.index(factor), position.outer)
            for value, made in zip(node.results, rule.results)
            if factor in made
            and (self._permissive or made.count(factor) == read.count(factor) == 1)
        }


def _only_renames_sizes(reshape: Node) -> bool:
    """Whether an abstract trace added it only because two equal sizes have different symbols."""
    source, target = ([n for n in x.shape if n != 1] for x in (*reshape.args, *reshape.results))
    is_abstract = not all(map(is_known, (*source, *target)))
    return is_abstract and len(source) == len(target) and reshape.origin.call != "reshape"


def _through_reshape(
    position: _AxisPosition, source: Shape, target: Shape, is_unit: bool
) -> _AxisPosition | None:
    """Finds an axis again after a reshape, by the product of the extents ahead of it.

    An axis of extent 1 (`is_unit`) is followed too, because on a mesh of one rank that is what
    gets sharded.
    """
    old, new = ([d for d, n in enumerate(shape) if n != 1] for shape in (source, target))
    only_units_move = len(old) == len(new) and all(
        _may_match(source[a], target[b]) for a, b in zip(old, new)
    )
    if only_units_move and position.dim in old and not is_unit:
        return _AxisPosition(new[old.index(position.dim)], position.outer)
    ahead = product(source[: position.dim]) * position.outer
    starts = [product(target[:d]) for d in range(len(target))]
    if exact := [d for d, n in enumerate(starts) if n == ahead and (target[d] == 1) == is_unit]:
        return _AxisPosition(position.dim if position.dim in exact else exact[0])
    # A size that was inferred from -1 is unknown, so the extents behind the axis are tried too.
    behind = product(source[position.dim :])
    ends = [d for d, n in enumerate(target) if n != 1 and product(target[d:]) == behind]
    if ends and position.outer == 1 and not is_unit:
        return _AxisPosition(ends[0])
    within = [d for d, n in enumerate(starts) if n != 0 and ahead % n == 0]
    return _AxisPosition(within[-1], ahead // starts[within[-1]]) if within else None


def _may_match(a: Int, b: Int) -> bool:
    """Whether two extents, which may be symbolic, could belong to the same axis."""
    return (a == 1) == (b == 1) and not differ(a, b)
