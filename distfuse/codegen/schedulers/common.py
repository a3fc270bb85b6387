"""What several schedulers ask about a domain."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from distfuse.codegen.domain import Domain, Work
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Axis, Memory, Nest, Stage
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import Int, product, symbols
from distfuse.ir.graph import Value
from distfuse.ir.guards import current


def loads(segment: Segment, domain: Domain) -> Iterator[tuple[Value, Int]]:
    """Each input tensor with an address, over the roots, at which it is read."""
    for work in domain.reductions + domain.outputs:
        for value, index, _ in work.elements:
            if storage := segment.inputs.get(value):
                yield value, storage.layout.address(index)


def vector_width(segment: Segment, domain: Domain, along: Axis) -> int:
    """Elements per thread that make full-width accesses to the largest tensors."""
    moved = [value for value, address in loads(segment, domain) if along in symbols(address)]
    moved += [work.target.value for work in domain.outputs if along in work.roots]
    largest = max((current(product(value.shape)) for value in moved), default=0)
    sizes = [v.dtype.itemsize for v in moved if 4 * current(product(v.shape)) >= largest] or [4]
    # A thread's accesses to one tensor are adjacent: more than two would waste cache lines.
    return MAX_ACCESS_BYTES // max(min(sizes), max(sizes) // 2)


def rounds(domain: Domain) -> list[tuple[list[Work], list[Work]]]:
    """In turn, the reductions that can run together and the outputs that can be stored before."""
    ready: dict[Value, int] = {}
    reductions: dict[int, list[Work]] = defaultdict(list)
    outputs: dict[int, list[Work]] = defaultdict(list)

    def first_round(work: Work) -> int:
        return max(ready.get(element.value, 0) for element in work.elements)

    for work in domain.reductions:
        reductions[first_round(work)].append(work)
        ready[work.target.value] = first_round(work) + 1
    for work in domain.outputs:
        outputs[first_round(work)].append(work)
    return [(reductions[n], outputs[n]) for n in range(len(reductions) + 1)]


def reduction_stages(
    domain: Domain, full: Nest, per_row: Nest, *, store_early: bool
) -> list[Stage]:
    """Storing early frees registers, but costs a pass over the row unless that is held."""
    stages, waiting = [], []
    for reductions, outputs in rounds(domain):
        waiting += outputs
        if store_early or not reductions:
            for nest in (per_row, full):
                if targets := tuple(work.target for work in waiting if work.roots == nest.roots):
                    stages.append(Stage(targets, nest, Memory.GLOBAL))
            waiting = []
        if reductions:
            stages.append(Stage(tuple(work.target for work in reductions), full, Memory.REGISTERS))
    return stages


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
