"""A loop axis (nvFuser's `IterDomain`), represented by the splits and merges that made it.

Axes that were made in the same way compare equal, which is how the loops of two tensors are
matched. `TensorView` holds them, and `nests.py` converts them for lowering.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class RootAxis:
    """An axis that the tensor has before any transform."""

    dim: int
    extent: int
    reduced: bool = False


@dataclass(frozen=True)
class SplitAxis:
    """The outer or the inner half of a split of `whole`."""

    whole: IterDomain
    factor: int
    inner_split: bool  # whether the factor is the extent of the inner half
    is_inner: bool

    @property
    def extent(self) -> int:
        is_factor = self.is_inner == self.inner_split
        return self.factor if is_factor else -(-self.whole.extent // self.factor)

    @property
    def reduced(self) -> bool:
        return self.whole.reduced


@dataclass(frozen=True)
class MergedAxis:
    outer: IterDomain
    inner: IterDomain

    @property
    def extent(self) -> int:
        return self.outer.extent * self.inner.extent

    @property
    def reduced(self) -> bool:
        return self.outer.reduced


IterDomain: TypeAlias = RootAxis | SplitAxis | MergedAxis


def ancestors(axis: IterDomain) -> Iterator[IterDomain]:
    """Yields every axis that this one was made from, the earliest first, and then itself."""
    if isinstance(axis, SplitAxis):
        yield from ancestors(axis.whole)
    elif isinstance(axis, MergedAxis):
        yield from (*ancestors(axis.outer), *ancestors(axis.inner))
    yield axis


def roots_of(axis: IterDomain) -> list[RootAxis]:
    return [x for x in ancestors(axis) if isinstance(x, RootAxis)]


def is_broadcast(axis: IterDomain) -> bool:
    return all(root.extent == 1 for root in roots_of(axis))


def replay_on(axis: IterDomain, roots: Mapping[RootAxis, RootAxis]) -> IterDomain | None:
    """Returns the axis's counterpart in another tensor, whose roots correspond as in `roots`.

    A merge with an axis that the other tensor lacks is left out. The result is None if that tensor
    has none of the roots, or if a reduced axis would be merged with one that is not.
    """
    if isinstance(axis, RootAxis):
        return roots.get(axis)
    if isinstance(axis, SplitAxis):
        whole = replay_on(axis.whole, roots)
        return whole and SplitAxis(whole, axis.factor, axis.inner_split, axis.is_inner)
    if len({roots[root].reduced for root in roots_of(axis) if root in roots}) > 1:
        return None
    outer, inner = replay_on(axis.outer, roots), replay_on(axis.inner, roots)
    return MergedAxis(outer, inner) if outer and inner else outer or inner
