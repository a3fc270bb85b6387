"""Index maps between a stage's loop variables and its root axes.

`kernel.py` gives each loop of a `Nest` a kernel variable, and wraps them in a `Loops`. By replaying
the nest's transforms, that rewrites indices from roots to loop variables (`resolve`), derives the
bounds predicates of uneven splits (`in_range`), and maps back from roots to loops (`coordinates`).
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence

from distfuse.codegen.elements import Mask
from distfuse.codegen.schedule import (
    Axis,
    Binding,
    GroupedTiles,
    Loop,
    Merge,
    Nest,
    Shift,
    Split,
    Transform,
)
from distfuse.ir.expr import Int, Symbol, provably_le, substitute, symbols, total
from distfuse.ir.shapes import Index


class Loops:
    """A nest with its variables. The first `shared` loops are shared with neighbouring stages.

    Of the loops that run within a thread, `enclosing` lists the shared ones and `own` the others.
    `lane` is the variable of the vector loop, if there is one.
    """

    def __init__(
        self, nest: Nest, variables: Sequence[Axis], shared: int, place: Index | None = None
    ) -> None:
        self.nest, self._shared = nest, shared
        self.all = [Loop(v, loop.binding) for v, loop in zip(variables, nest.loops, strict=True)]
        self.place = place or tuple(v.index for v in variables)  # each loop's current iteration
        self.enclosing, self.own = (
            [x for x in part if is_sequential(x) and x.axis.extent != 1]
            for part in (self.all[:shared], self.all[shared:])
        )
        self.lane = next((x.axis for x in self.own if x.binding is Binding.VECTOR), None)
        self.values: dict[Symbol, Int] = {x.axis: at for x, at in zip(nest.loops, self.place)}
        self.indirect: dict[Symbol, int] = {}  # indirect indices, each with its level
        self._limits: dict[Symbol, Mask] = {}  # predicates of the axes that the loops overshoot
        for step in reversed(nest.steps):
            self._undo(step)
        self._resolved: dict[Int, Int] = {}  # cached, as most tensors of a stage have one layout

    def _undo(self, step: Transform) -> None:
        values, last = self.values, step.whole.extent - 1
        match step:
            case Split(whole, outer, inner):
                values[whole] = total([values[outer] * inner.extent, values[inner]])
                if not provably_le(outer.extent * inner.extent, whole.extent):
                    self._limits[whole] = (last - values[whole],)
            case Merge(whole, outer, inner, 1, 0):
                values[outer] = values[whole] // inner.extent
                values[inner] = values[whole] % inner.extent
            case Merge(whole, outer, inner, band):
                first = values[whole] // (band * inner.extent) * band
                within, width = values[whole] % (band * inner.extent), step.width(first)
                values[outer] = step.rotated(first + within % width)
                values[inner] = within // width % inner.extent
            case Shift(whole, shifted, amount):
                values[whole] = values[shifted] - substitute(amount, values)
                self._limits[whole] = (values[whole], last - values[whole])
                self._limits.pop(shifted, None)
            case GroupedTiles(_, rows, within, across):
                values[rows] = step.start.expr + values[within]
                values[across] = 0 if across.extent == 1 else step.column.expr
                self._limits[rows] = (step.end.expr - 1 - values[rows],)

    def at(self, variable: Axis, iteration: Int) -> Loops:
        """Returns the same loops, with one of them at another iteration."""
        place = tuple(
            iteration if x.axis is variable else at for x, at in zip(self.all, self.place)
        )
        return Loops(self.nest, [x.axis for x in self.all], self._shared, place)

    def without(self, finished: Collection[Loop]) -> Loops:
        rest = copy.copy(self)
        rest.own = [x for x in self.own if x not in finished]
        rest.lane = next((x.axis for x in rest.own if x.binding is Binding.VECTOR), None)
        return rest

    def resolve(self, x: Int) -> Int:
        """Rewrites an expression in the roots as one in the loop variables."""
        if x not in self._resolved:
            self._resolved[x] = substitute(x, self.values)
        return self._resolved[x]

    def derived(self, roots: Iterable[Symbol]) -> set[Symbol]:
        """Returns these roots, and the nest's axes that are derived from them."""
        axes = set(roots)
        for step in self.nest.steps:
            match step:
                case Split(whole, outer, inner) if whole in axes:
                    axes |= {outer, inner}
                case Merge(whole, outer, inner) if outer in axes or inner in axes:
                    axes.add(whole)
                case Shift(whole, shifted) if whole in axes:
                    axes.add(shifted)
                case GroupedTiles(whole, rows, within, across) if rows in axes or across in axes:
                    axes |= {whole, within} if rows in axes else {whole}
        return axes

    def made_from(self, roots: Iterable[Symbol]) -> list[Loop]:
        axes = self.derived(roots)
        return [x for x, loop in zip(self.all, self.nest.loops, strict=True) if loop.axis in axes]

    def in_range(self, roots: Iterable[Symbol], mask: Mask = ()) -> Mask:
        """Returns the predicate, in loop variables, that `roots` are in range and `mask` holds."""
        axes = self.derived([*roots, *(s for condition in mask for s in symbols(condition))])
        limits = [
            c for axis, conditions in self._limits.items() if axis in axes for c in conditions
        ]
        return self.simplified([*limits, *map(self.resolve, mask)])

    def simplified(self, conditions: Iterable[Int]) -> Mask:
        """Drops conditions that always hold, and makes others uniform across a vector if it can."""
        mask = []
        for condition in conditions:
            if self.lane in symbols(condition):
                assert self.lane
                per_vector = condition // self.lane.extent
                condition = condition if self.lane in symbols(per_vector) else per_vector
            mask.append(condition)
        return tuple(c for c in dict.fromkeys(mask) if not provably_le(0, c))

    def _uneven_splits(self) -> dict[tuple[Int, Int], tuple[Int, Int]]:
        """Returns the quotients and remainders that are valid only where the loops are in range."""
        values, splits = self.values, (x for x in self.nest.steps if isinstance(x, Split))
        return {
            (values[x.whole], x.inner.extent): (values[x.outer], values[x.inner])
            for x in splits
            if not self.derived([x.inner]).isdisjoint(self._limits)
        }

    def coordinates(self, roots: Index, reader: Loops) -> Index:
        """Returns each loop's iteration at these roots, in the reader's variables."""
        known = reader._uneven_splits()
        values: dict[Symbol, Int] = dict(zip(self.nest.roots, roots, strict=True))
        for step in self.nest.steps:
            match step:
                case Split(whole, outer, inner):
                    at, n = values[whole], inner.extent
                    values[outer], values[inner] = known.get((at, n)) or (at // n, at % n)
                case Merge(whole, outer, inner, band):
                    at = step.rotated(values[outer], -1)
                    first, rest = at // band * band, at % band
                    along = values[inner] * step.width(first)
                    values[whole] = total([first * inner.extent, along, rest])
                case Shift(whole, shifted, amount):
                    values[shifted] = values[whole] + substitute(amount, values)
        return tuple(values[loop.axis] for loop in self.nest.loops)

    def level(self, *exprs: Int) -> int:
        """Returns how many of the stage's own loops must be open to evaluate these expressions."""
        used = frozenset().union(*map(symbols, exprs))
        own = (k + 1 for k, loop in enumerate(self.own) if loop.axis in used)
        return max(self.indirect_level(*exprs), max(own, default=0))

    def indirect_level(self, *exprs: Int) -> int:
        """Returns how many of them must be open to know the indirect indices in these."""
        return max((self.indirect.get(s, 0) for x in exprs for s in symbols(x)), default=0)


def is_sequential(loop: Loop) -> bool:
    """Whether the loop runs within a thread, rather than across a dimension of the launch."""
    return loop.binding in (Binding.SERIAL, Binding.UNROLL, Binding.VECTOR, Binding.BULK)
