"""Which elements of which values it takes to compute an element."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from distfuse.ir.expr import Int, Symbol, memoised, provably_le, symbols
from distfuse.ir.graph import Value, post_order
from distfuse.ir.op import View
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.views import sources_of
from distfuse.ir.shapes import Index, with_entry

Mask = tuple[Int, ...]  # holds where every expression is >= 0


class Element(NamedTuple):
    """Outside of `mask` the index may be out of range, and the value does not matter."""

    value: Value
    at: Index
    mask: Mask = ()


class Fetched(Symbol):
    """A position that an element of an index tensor holds, forced into `low..high`."""

    __slots__ = ("source",)

    def __init__(self, source: Element, low: int, high: Int) -> None:
        super().__init__("at", low, high)
        self.source = source


@memoised
def fetched_in(index: Index) -> tuple[Fetched, ...]:
    return tuple(s for position in index for s in symbols(position) if isinstance(s, Fetched))


def operands(element: Element) -> list[Element]:
    """For a view, the alternatives: each applies where its mask holds and no earlier one does."""
    value, index, mask = element
    node = value.node
    if isinstance(node.op, Gather):
        table, position, dim = node.args[0], Element(node.args[1], index, mask), node.op.dim
        fetched = Fetched(position, 0, table.shape[dim] - 1).expr
        return [position, Element(table, with_entry(index, dim, fetched), mask)]
    if not isinstance(node.op, View):
        return [Element(arg, index, mask) for arg in node.args]
    sources = sources_of(node, index)
    if len(sources) == 1 and not sources[0].when:
        return [Element(node.args[sources[0].operand], sources[0].index, mask)]
    possible = [s for s in sources if not any(provably_le(c, -1) for c in s.when)] or sources[:1]
    return [
        Element(
            node.args[s.operand], s.index, mask + tuple(c for c in s.when if not provably_le(0, c))
        )
        for s in possible
    ]


def walk(
    roots: Iterable[Element], stop: Callable[[Element], bool], done: Container[Element] = ()
) -> Iterator[tuple[Element, list[Element]]]:
    """Each element that the roots need, once, after its operands. None are sought past `stop`."""
    return post_order(roots, lambda element: [] if stop(element) else operands(element), done)
