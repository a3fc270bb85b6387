"""A loop axis, as the splits and merges that made it. Axes that were made alike are equal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Root:
    dim: int
    extent: int
    reduced: bool = False


@dataclass(frozen=True)
class Piece:
    whole: Part
    factor: int
    inner_split: bool  # whether the factor is the extent of the inner piece
    is_inner: bool

    @property
    def extent(self) -> int:
        is_factor = self.is_inner == self.inner_split
        return self.factor if is_factor else -(-self.whole.extent // self.factor)

    @property
    def reduced(self) -> bool:
        return self.whole.reduced


@dataclass(frozen=True)
class Merged:
    outer: Part
    inner: Part

    @property
    def extent(self) -> int:
        return self.outer.extent * self.inner.extent

    @property
    def reduced(self) -> bool:
        return self.outer.reduced


Part: TypeAlias = Root | Piece | Merged


def lineage(part: Part) -> Iterator[Part]:
    """All that it was made from, earliest first, and then itself."""
    if isinstance(part, Piece):
        yield from lineage(part.whole)
    elif isinstance(part, Merged):
        yield from (*lineage(part.outer), *lineage(part.inner))
    yield part


def roots_of(part: Part) -> list[Root]:
    return [x for x in lineage(part) if isinstance(x, Root)]


def is_broadcast(part: Part) -> bool:
    return all(root.extent == 1 for root in roots_of(part))


def translated(part: Part, roots: Mapping[Root, Root]) -> Part | None:
    """Its counterpart in another tensor. A merge with an axis which that lacks is left out."""
    if isinstance(part, Root):
        return roots.get(part)
    if isinstance(part, Piece):
        whole = translated(part.whole, roots)
        return whole and Piece(whole, part.factor, part.inner_split, part.is_inner)
    if len({roots[root].reduced for root in roots_of(part) if root in roots}) > 1:
        return None
    outer, inner = translated(part.outer, roots), translated(part.inner, roots)
    return Merged(outer, inner) if outer and inner else outer or inner
