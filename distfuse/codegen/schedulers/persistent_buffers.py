"""Chooses the persistent buffers of a kernel that passes over each row several times.

A persistent buffer keeps a value in registers or shared memory between the passes, as a softmax
keeps its input, so that global memory is read once. The `rows` scheduler passes in a domain, and
makes a stage of the targets that it gets back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

from distfuse.codegen.domain import Domain
from distfuse.codegen.elements import Element, indirect_indices
from distfuse.codegen.schedule import Target
from distfuse.codegen.schedulers.common import reduction_passes
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import product, symbols
from distfuse.ir.graph import Value, post_order
from distfuse.ir.ops.pointwise import Function


def persistent_values(
    segment: Segment, domain: Domain, *, eager: bool = False
) -> tuple[Target, ...]:
    """Returns the values nearest to the inputs that span the domain and that several passes need.

    With `eager`, one pass is enough, and weights count too. All loads are then in flight together.
    """
    column, size = domain.roots[1], product(root.extent for root in domain.roots)
    # A gather does not read persistent buffers, so it is no reason against making one.
    direct = {element.value for element in domain.elements if not indirect_indices(element.at)}
    gathered = {x for x in domain.elements if x.value in direct and indirect_indices(x.at)}
    uses: dict[Value, set[Element]] = defaultdict(set)
    passes: dict[Value, set[int]] = defaultdict(set)
    for number, (reductions, outputs) in enumerate(reduction_passes(domain)):
        for stage, computations in enumerate((outputs, reductions), 2 * number):
            for element in set(domain.taken_by(computations)) - gathered:
                uses[element.value].add(element)
                passes[element.value].add(stage)
    orders = dict.fromkeys(computation.target.order for computation in domain.computations)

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

    persistent: dict[Value, Target] = {}
    # These are derived from input that varies along the row, and are not yet buffered.
    streamed: set[Value] = set()
    after_reduction = {computation.target.value for computation in domain.reductions}
    for element in domain.elements:
        value, sources = element.value, {operand.value for operand in domain.operands[element]}
        if sources & after_reduction:
            after_reduction.add(value)
        varies = value in segment.inputs and any(column in symbols(i) for i in element.at)
        if element in gathered or value in after_reduction or value in persistent:
            continue
        if not (varies or sources & streamed):
            continue
        if target := as_target(element):
            persistent[value] = target
        elif eager or _spans_rows(element, domain) or sources & streamed:
            streamed.add(value)
    if eager or not _are_computed(persistent.keys(), domain):
        return tuple(persistent.values())

    # Loads cannot go straight to such buffers anyway, so a later value may stand for several. The
    # gradient of RoPE is one tensor, where its terms are four.
    later = (x for x in domain.elements if x.value not in after_reduction and x not in gathered)
    persistent = _still_read(persistent, domain)
    for target in filter(None, map(as_target, later)):
        fewer = _still_read(persistent | {target.value: target}, domain)
        persistent = min(persistent, fewer, key=lambda xs: sum(x.dtype.itemsize for x in xs))
    return tuple(persistent.values())


def _are_computed(values: Set[Value], domain: Domain) -> bool:
    """Whether arithmetic lies between the segment's inputs and any of these."""
    own = (x for x in domain.elements if x.value in values)
    behind = (x for x, _ in post_order(own, domain.operands.__getitem__) if domain.operands[x])
    return any(isinstance(x.value.node.op, Function) for x in behind)


def _still_read(buffers: dict[Value, Target], domain: Domain) -> dict[Value, Target]:
    """Drops the buffers that only other buffers are computed from."""
    wanted = (computation.element for computation in domain.computations)
    read = post_order(wanted, lambda x: [] if x.value in buffers else domain.operands[x])
    values = {x.value for x, _ in read}
    return {value: target for value, target in buffers.items() if value in values}


def _spans_rows(element: Element, domain: Domain) -> bool:
    """Whether the element differs between rows. Weights do not, and so come from the cache."""
    return any(
        s is not domain.roots[1] and s.high is not None for i in element.at for s in symbols(i)
    )


def per_row_inputs(
    segment: Segment, domain: Domain, persistent: tuple[Target, ...]
) -> tuple[Target, ...]:
    """Returns the inputs with one element for each row, such as saved statistics.

    It leaves out those behind a `persistent` value, which is computed for a later row.
    """
    behind = {target.value for target in persistent}
    for element in reversed(domain.elements):
        if element.value in behind:
            behind.update(operand.value for operand in domain.operands[element])
    row, places = domain.roots[0], defaultdict(set)
    for element in domain.elements:
        if segment.inputs.get(element.value) and element.value not in behind:
            places[element.value].add(element)
    targets = (
        Target(value, tuple(range(value.ndim)))
        for value in places
        if product(value.shape) == row.extent
    )
    return tuple(
        t for t in targets if places[t.value] == {Element(t.value, t.index((row,), t.value.shape))}
    )
