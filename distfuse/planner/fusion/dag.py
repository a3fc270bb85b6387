"""A DAG that stays topologically sorted while the segmenter merges its vertices.

The order bounds the search for cycles to the vertices that lie between the two being merged, as in
Pearce and Kelly's dynamic topological sort.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

V = TypeVar("V", bound="Vertex")


class Vertex:
    def __init__(self, position: int) -> None:
        self.position = position  # in the topological order
        self.predecessors: set[Self] = set()
        self.successors: set[Self] = set()

    def depend_on(self, other: Self) -> None:
        self.predecessors.add(other)
        other.successors.add(self)

    def can_merge(self, later: Self) -> bool:
        """Whether merging makes no cycle: no path leads to `later` through a third vertex."""
        return later.predecessors.isdisjoint(self._descendants_before(later))

    def replace(self, first: Self, second: Self) -> None:
        """Takes over the edges of both vertices, and reorders only those that lay between them."""
        earlier = _reach(
            second.predecessors, lambda v: v.predecessors, lambda v: v.position > first.position
        )
        ancestors, descendants = in_order(earlier), in_order(first._descendants_before(second))
        free = sorted(v.position for v in (first, second, *ancestors, *descendants))
        del free[len(ancestors) + 1]
        for vertex, position in zip([*ancestors, self, *descendants], free, strict=True):
            vertex.position = position
        merged = {first, second}
        self.predecessors = (first.predecessors | second.predecessors) - merged
        self.successors = (first.successors | second.successors) - merged
        for edges in [v.successors for v in self.predecessors] + [
            v.predecessors for v in self.successors
        ]:
            edges -= merged
            edges.add(self)

    def _descendants_before(self, limit: Self) -> Iterator[Self]:
        return _reach(
            self.successors, lambda v: v.successors, lambda v: v.position < limit.position
        )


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
