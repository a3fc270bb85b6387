"""Which values are cheaper to compute again in each kernel that reads them than to store."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from distfuse.ir.graph import Node, Value
from distfuse.ir.guards import current
from distfuse.ir.op import View
from distfuse.ir.ops.leaves import Leaf
from distfuse.ir.ops.pointwise import Cast, Copy, Pointwise
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import divides_indices

MAX_DIVISIONS = 6  # views that divide indices, on one path through one kernel
_MAX_OPS = 8


@dataclass(frozen=True, slots=True)
class Recipe:
    """What it takes to compute a value from stored ones."""

    sources: frozenset[Value] = frozenset()
    ops: int = 0  # counted once for each path
    divisions: int = 0


class Recipes:
    def __init__(self, stored: Container[Value]) -> None:
        self._stored = stored
        self._recipes: dict[Value, Recipe] = {}
        self._statistics: set[Value] = set()  # reductions, and what is computed from them alone

    def of(self, value: Value) -> Recipe:
        return (
            Recipe(frozenset([value]))
            if value in self._stored
            else self._recipes.get(value, Recipe())
        )

    def adopt(self, node: Node) -> bool:
        """Whether its result is never stored."""
        op, result, parts = node.op, node.results[0], [self.of(arg) for arg in node.args]
        is_view = isinstance(op, Leaf) or (isinstance(op, View) and len(parts) == 1)
        is_free = is_view or (isinstance(op, Cast) and op.to.holds_all_of(node.args[0].dtype))
        recipe = Recipe(
            frozenset().union(*(part.sources for part in parts)),
            sum(part.ops for part in parts) + (not is_free),
            max((part.divisions for part in parts), default=0) + divides_indices(node),
        )
        own = current(result.type.nbytes)
        sizes = {source: current(source.type.nbytes) for source in recipe.sources}
        # What follows a reduction is small, and best computed once, in that reduction's kernel.
        follows = any(
            source in self._statistics and 2 * size >= own for source, size in sizes.items()
        )
        # Its sources must take no more reading than it would, small ones aside.
        is_cheap = (
            recipe.ops <= _MAX_OPS and 0 < sum(sizes.values()) <= own * 9 // 8 and not follows
        )
        if is_free or (is_cheap and isinstance(op, Pointwise) and not isinstance(op, Copy)):
            self._recipes[result] = recipe
        elif follows or isinstance(op, Reduce):
            self._statistics.add(result)
        return result in self._recipes
