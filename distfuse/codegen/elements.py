"""Element-level dataflow: which elements of its operands one element of a value needs.

An `Element` is a value at a symbolic index. `walk` follows elements back through pointwise ops,
views and gathers, which turns views into index arithmetic. `domain.py` uses it to check that a
segment fuses, and `lowering/values.py` to emit the code.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from distfuse.ir.expr import Int, Symbol, memoised, provably_le, symbols
from distfuse.ir.graph import Value, post_order
from distfuse.ir.guards import specialise
from distfuse.ir.op import View
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.peer import Receive
from distfuse.ir.ops.views import sources_of
from distfuse.ir.shapes import Index, with_entry

Mask = tuple[Int, ...]  # a predicate, which holds where every expression is >= 0


class Element(NamedTuple):
    """A value at an index. Where `mask` fails, the index may be out of range and is not used."""

    value: Value
    at: Index
    mask: Mask = ()


class IndirectIndex(Symbol):
    """An index that is loaded from an index tensor at run time, and clamped to `low..high`."""

    __slots__ = ("source",)

    def __init__(self, source: Element, low: int, high: Int) -> None:
        super().__init__("at", low, high)
        self.source = source


@memoised
def indirect_indices(index: Index) -> tuple[IndirectIndex, ...]:
    return tuple(s for position in index for s in symbols(position) if isinstance(s, IndirectIndex))


def operands(element: Element) -> list[Element]:
    """Returns the elements that `element` is computed from.

    For a view they are alternatives: each applies where its mask holds and no earlier one's does.
    """
    value, index, mask = element
    node = value.node
    if isinstance(node.op, Gather):
        table, position, dim = node.args[0], Element(node.args[1], index, mask), node.op.dim
        fetched = IndirectIndex(position, 0, table.shape[dim] - 1).expr
        return [position, Element(table, with_entry(index, dim, fetched), mask)]
    if isinstance(node.op, Receive):
        buffer, skips = node.args[0], [Element(x, index, mask) for x in node.args[1:]]
        mask += tuple(IndirectIndex(skip, -1, 0).expr for skip in skips)
        entries = range(specialise(buffer.shape[0]))
        return [*skips, *(Element(buffer, (k, *index), mask) for k in entries)]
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
    """Yields each element that the roots need, with its operands, in post-order.

    An element for which `stop` holds is a leaf, and those in `done` are skipped.
    """
    return post_order(roots, lambda element: [] if stop(element) else operands(element), done)
