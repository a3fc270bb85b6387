"""Which values a kernel that passes over a row several times should keep on the chip."""

from __future__ import annotations

from collections import defaultdict

from distfuse.codegen.domain import Domain
from distfuse.codegen.elements import Element, fetched_in
from distfuse.codegen.schedule import Target
from distfuse.codegen.schedulers.common import rounds
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import product, symbols
from distfuse.ir.graph import Value


def persistent_values(
    segment: Segment, domain: Domain, *, eager: bool = False
) -> tuple[Target, ...]:
    """The values nearest to the inputs that span the domain and are needed in several passes.

    If `eager`, in any pass, and weights too: all loads then wait for memory together.
    """
    column, size = domain.roots[1], product(root.extent for root in domain.roots)
    # A gather does not read what is held, so it is no reason against holding it.
    direct = {element.value for element in domain.elements if not fetched_in(element.at)}
    aside = {x for x in domain.elements if x.value in direct and fetched_in(x.at)}
    uses: dict[Value, set[Element]] = defaultdict(set)
    passes: dict[Value, set[int]] = defaultdict(set)
    for number, (reductions, outputs) in enumerate(rounds(domain)):
        for stage, works in enumerate((outputs, reductions), 2 * number):
            for element in set(domain.taken_by(works)) - aside:
                uses[element.value].add(element)
                passes[element.value].add(stage)
    orders = dict.fromkeys(work.target.order for work in domain.works)

    def as_target(element: Element) -> Target | None:
        value = element.value
        if (
            len(passes[value]) < 2 - eager
            or uses[value] != {element._replace(mask=())}
            or product(value.shape) != size
        ):
            return None
        targets = (
            Target(value, o) for o in (*orders, tuple(range(value.ndim))) if len(o) == value.ndim
        )
        return next((t for t in targets if t.index(domain.roots, value.shape) == element.at), None)

    held: dict[Value, Target] = {}
    streamed: set[Value] = set()  # made from input that varies along the row, and not yet held
    late = {work.target.value for work in domain.reductions}  # made from a reduction
    for element in domain.elements:
        value, sources = element.value, {operand.value for operand in domain.operands[element]}
        if sources & late:
            late.add(value)
        varies = value in segment.inputs and any(column in symbols(i) for i in element.at)
        if element in aside or value in late or value in held:
            continue
        if not (varies or sources & streamed):
            continue
        if target := as_target(element):
            held[value] = target
        elif eager or _spans_rows(element, domain) or sources & streamed:
            streamed.add(value)
    return tuple(held.values())


def _spans_rows(element: Element, domain: Domain) -> bool:
    """Weights are the same in each row, and come from the cache."""
    return any(
        s is not domain.roots[1] and s.high is not None for i in element.at for s in symbols(i)
    )


def per_row_inputs(segment: Segment, domain: Domain) -> tuple[Target, ...]:
    """Those with one element for each row, such as saved statistics."""
    row, places = domain.roots[0], defaultdict(set)
    for element in domain.elements:
        if segment.inputs.get(element.value):
            places[element.value].add(element)
    targets = (
        Target(value, tuple(range(value.ndim)))
        for value in places
        if product(value.shape) == row.extent
    )
    return tuple(
        t for t in targets if places[t.value] == {Element(t.value, t.index((row,), t.value.shape))}
    )
