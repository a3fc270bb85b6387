"""Builds the stages of a reduction kernel, for the `rows` and `columns` schedulers.

A scheduler supplies the loop nests. `reduction_stages` orders the domain's reductions and outputs
into passes over the data, and returns their stages.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from distfuse.codegen.domain import Computation, Domain
from distfuse.codegen.elements import Element
from distfuse.codegen.schedule import Memory, Nest, Stage
from distfuse.ir.ops.reduce import Partials

# The limit on the summed item sizes of a kernel's reductions. Their accumulators take registers for
# each lane of a vector, and shared memory for each thread as well.
MAX_TOTAL_BYTES = 64


def reduction_passes(domain: Domain) -> list[tuple[list[Computation], list[Computation]]]:
    """Groups the reductions into passes, each of which depends only on earlier ones.

    Each pass comes with the outputs that can be stored before it. The last has outputs alone.
    """
    results = {computation.target.value: computation.element for computation in domain.reductions}
    first_pass: dict[Element, int] = {}
    for element in domain.elements:
        if reduced := results.get(element.value):
            first_pass[element] = first_pass[reduced] + 1
        else:
            operands = domain.operands[element]
            first_pass[element] = max(map(first_pass.__getitem__, operands), default=0)
    reductions: dict[int, list[Computation]] = defaultdict(list)
    outputs: dict[int, list[Computation]] = defaultdict(list)
    for computation in domain.reductions:
        reductions[first_pass[computation.element]].append(computation)
    for computation in domain.outputs:
        outputs[first_pass[computation.element]].append(computation)
    outputs[len(reductions)] += domain.partials
    return [(reductions[n], outputs[n]) for n in range(len(reductions) + 1)]


def reduction_stages(
    domain: Domain, full: Nest, per_row: Nest, *, store_early: bool, depth: int = 0
) -> list[Stage]:
    """Returns the stages, given the nest over both roots (`full`) and the one over the rows alone.

    `store_early` stores each output as soon as it can. That frees registers, but costs another pass
    over the row unless the row is in a persistent buffer.
    """
    stages, waiting = [], []
    for reductions, outputs in reduction_passes(domain):
        waiting += outputs
        if store_early or not reductions:
            for nest in (per_row, full):
                if targets := tuple(
                    computation.target for computation in waiting if computation.roots == nest.roots
                ):
                    stages.append(Stage(targets, nest, Memory.GLOBAL, depth))
            waiting = []
        if reductions:
            stages.append(
                Stage(
                    tuple(computation.target for computation in reductions),
                    full,
                    Memory.REGISTERS,
                    depth,
                )
            )
    return [*stages[:-1], replace(stages[-1], depth=0)]


def parts_of(domain: Domain) -> int:
    """Returns how many blocks share each result of a split reduction, or 1."""
    op = domain.partials[0].target.value.node.op if domain.partials else None
    return op.parts if isinstance(op, Partials) else 1


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
