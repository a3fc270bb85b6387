"""What the schedulers of reductions share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from distfuse.codegen.domain import Domain, Work
from distfuse.codegen.elements import Element
from distfuse.codegen.schedule import Memory, Nest, Stage
from distfuse.ir.ops.reduce import Partials

# Of one result of each of a kernel's reductions. They take registers for each lane of a vector,
# and shared memory for each thread as well.
MAX_TOTAL_BYTES = 64


def rounds(domain: Domain) -> list[tuple[list[Work], list[Work]]]:
    """In turn, the reductions that can run together and the outputs that can be stored before."""
    results = {work.target.value: work.element for work in domain.reductions}
    first_round: dict[Element, int] = {}
    for element in domain.elements:
        if reduced := results.get(element.value):
            first_round[element] = first_round[reduced] + 1
        else:
            operands = domain.operands[element]
            first_round[element] = max(map(first_round.__getitem__, operands), default=0)
    reductions: dict[int, list[Work]] = defaultdict(list)
    outputs: dict[int, list[Work]] = defaultdict(list)
    for work in domain.reductions:
        reductions[first_round[work.element]].append(work)
    for work in domain.outputs:
        outputs[first_round[work.element]].append(work)
    outputs[len(reductions)] += domain.partials
    return [(reductions[n], outputs[n]) for n in range(len(reductions) + 1)]


def reduction_stages(
    domain: Domain, full: Nest, per_row: Nest, *, store_early: bool, depth: int = 0
) -> list[Stage]:
    """Storing early frees registers, but costs a pass over the row unless that is held there."""
    stages, waiting = [], []
    for reductions, outputs in rounds(domain):
        waiting += outputs
        if store_early or not reductions:
            for nest in (per_row, full):
                if targets := tuple(work.target for work in waiting if work.roots == nest.roots):
                    stages.append(Stage(targets, nest, Memory.GLOBAL, depth))
            waiting = []
        if reductions:
            stages.append(
                Stage(tuple(work.target for work in reductions), full, Memory.REGISTERS, depth)
            )
    return [*stages[:-1], replace(stages[-1], depth=0)]


def parts_of(domain: Domain) -> int:
    """How many blocks share each result."""
    op = domain.partials[0].target.value.node.op if domain.partials else None
    return op.parts if isinstance(op, Partials) else 1


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
