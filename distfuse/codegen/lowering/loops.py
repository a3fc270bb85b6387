"""A nest whose loops have become variables of the kernel, and the maps to and from its roots."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from distfuse.codegen.elements import Mask
from distfuse.codegen.schedule import BLOCK, GRID, Axis, Binding, Loop, Nest, Split
from distfuse.ir.expr import Int, Symbol, provably_le, substitute, symbols, total
from distfuse.ir.shapes import Index


class Loops:
    def __init__(self, nest: Nest, variables: Sequence[Axis], shared: int) -> None:
        """The first `shared` loops belong to an enclosing scope."""
        self.nest = nest
        self.all = [Loop(v, loop.binding) for v, loop in zip(variables, nest.loops, strict=True)]
        self.own = [x for x in self.all[shared:] if is_sequential(x) and x.axis.extent != 1]
        self.lane = next((x.axis for x in self.own if x.binding is Binding.VECTOR), None)
        self.values: dict[Symbol, Int] = {
            loop.axis: v.index for loop, v in zip(nest.loops, variables, strict=True)
        }
        self.fetched: dict[Symbol, int] = {}  # positions read from memory, each with its level
        self._limits: dict[Symbol, Int] = {}  # for each axis that a split overshoots, a condition
        for step in reversed(nest.steps):
            if isinstance(step, Split):
                whole = total(
                    [self.values[step.outer] * step.inner.extent, self.values[step.inner]]
                )
                self.values[step.whole] = whole
                if not provably_le(step.outer.extent * step.inner.extent, step.whole.extent):
                    self._limits[step.whole] = step.whole.extent - 1 - whole
            else:
                self.values[step.outer] = self.values[step.whole] // step.inner.extent
                self.values[step.inner] = self.values[step.whole] % step.inner.extent

    def resolve(self, x: Int) -> Int:
        """An expression over the roots, as one over the loops."""
        return substitute(x, self.values)

    def derived(self, roots: Iterable[Symbol]) -> set[Symbol]:
        """These roots, and the nest's axes that are made from them."""
        axes = set(roots)
        for step in self.nest.steps:
            if isinstance(step, Split) and step.whole in axes:
                axes |= {step.outer, step.inner}
            elif not isinstance(step, Split) and not axes.isdisjoint((step.outer, step.inner)):
                axes.add(step.whole)
        return axes

    def made_from(self, roots: Iterable[Symbol]) -> list[Loop]:
        axes = self.derived(roots)
        return [x for x, loop in zip(self.all, self.nest.loops, strict=True) if loop.axis in axes]

    def in_range(self, roots: Iterable[Symbol], mask: Mask = ()) -> Mask:
        """Over the loops: these roots are in range, and `mask` holds."""
        axes = self.derived([*roots, *(s for condition in mask for s in symbols(condition))])
        limits = [condition for axis, condition in self._limits.items() if axis in axes]
        return self.simplified([*limits, *map(self.resolve, mask)])

    def simplified(self, conditions: Iterable[Int]) -> Mask:
        """Without what always holds, and where possible the same for a whole vector."""
        mask = []
        for condition in conditions:
            if self.lane in symbols(condition):
                assert self.lane
                per_vector = condition // self.lane.extent
                condition = condition if self.lane in symbols(per_vector) else per_vector
            mask.append(condition)
        return tuple(c for c in dict.fromkeys(mask) if not provably_le(0, c))

    def coordinates(self, roots: Index) -> Index:
        """Where each loop stands when the roots stand here."""
        values: dict[Symbol, Int] = dict(zip(self.nest.roots, roots, strict=True))
        for step in self.nest.steps:
            if isinstance(step, Split):
                values[step.outer] = values[step.whole] // step.inner.extent
                values[step.inner] = values[step.whole] % step.inner.extent
            else:
                values[step.whole] = total(
                    [values[step.outer] * step.inner.extent, values[step.inner]]
                )
        return tuple(values[loop.axis] for loop in self.nest.loops)

    def level(self, *exprs: Int) -> int:
        """How many of the own loops must be open to evaluate these."""
        used = frozenset().union(*map(symbols, exprs))
        own = (k + 1 for k, loop in enumerate(self.own) if loop.axis in used)
        return max(self.fetch_level(*exprs), max(own, default=0))

    def fetch_level(self, *exprs: Int) -> int:
        """How many of them must be open to know the fetched positions in these."""
        return max((self.fetched.get(s, 0) for x in exprs for s in symbols(x)), default=0)


def is_sequential(loop: Loop) -> bool:
    return loop.binding not in GRID + BLOCK
