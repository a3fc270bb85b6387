"""A directed graph that stays acyclic, and sorted, while its vertices merge."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

V = TypeVar("V", bound="Vertex")


class Vertex:
    def __init__(self, position: int) -> None:
        self.position = position  # rises along every edge
        self.before: set[Self] = set()
        self.after: set[Self] = set()

    def follow(self, other: Self) -> None:
        self.before.add(other)
        other.after.add(self)

    def can_merge(self, later: Self) -> bool:
        """Whether no path leads to `later` through a third vertex."""
        return later.before.isdisjoint(self._descendants_before(later))

    def replace(self, first: Self, second: Self) -> None:
        """Takes over both vertices' edges. Only those between the two move (Pearce and Kelly)."""
        earlier = _reach(second.before, lambda v: v.before, lambda v: v.position > first.position)
        ancestors, descendants = in_order(earlier), in_order(first._descendants_before(second))
        free = sorted(v.position for v in (first, second, *ancestors, *descendants))
        del free[len(ancestors) + 1]
        for vertex, position in zip([*ancestors, self, *descendants], free, strict=True):
            vertex.position = position
        merged = {first, second}
        self.before = (first.before | second.before) - merged
        self.after = (first.after | second.after) - merged
        for edges in [v.after for v in self.before] + [v.before for v in self.after]:
            edges -= merged
            edges.add(self)

    def _descendants_before(self, limit: Self) -> Iterator[Self]:
        return _reach(self.after, lambda v: v.after, lambda v: v.position < limit.position)


def in_order(vertices: Iterable[V]) -> list[V]:
    return sorted(vertices, key=lambda vertex: vertex.position)


def _reach(
    start: Iterable[V], neighbours: Callable[[V], Iterable[V]], within: Callable[[V], bool]
) -> Iterator[V]:
    found: set[V] = set()
    stack = list(start)
    while stack:
        if (vertex := stack.pop()) not in found and within(vertex):
            yield vertex
            found.add(vertex)
            stack.extend(neighbours(vertex))
