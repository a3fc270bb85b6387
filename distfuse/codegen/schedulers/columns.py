"""Reductions along an axis that is not the fastest in memory.

Neighbouring threads take neighbouring results, so that their accesses coalesce.
"""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import WARP
from distfuse.codegen.schedule import Axis, Binding, Nest, Schedule
from distfuse.codegen.schedulers.common import loads, reduction_stages
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import Int, substitute
from distfuse.ir.guards import at_most, current


@dataclass(frozen=True, slots=True)
class ColumnParams:
    results: int  # per block
    threads: int  # per result
    unroll: int


def suits(segment: Segment, domain: Domain) -> bool:
    """Whether most of the input is contiguous along the kept axis, not along the reduced one."""
    kept, reduced = domain.roots

    def is_contiguous(address: Int, moving: Axis, fixed: Axis) -> bool:
        first, second = (substitute(address, {moving: n, fixed: 0}) for n in (0, 1))
        return second - first == 1

    balance = sum(
        current(value.type.nbytes)
        * (is_contiguous(at, kept, reduced) - is_contiguous(at, reduced, kept))
        for value, at in loads(segment, domain)
    )
    return balance > 0 and at_most(WARP // 2, kept.extent)


def choose(domain: Domain) -> ColumnParams:
    return ColumnParams(WARP, 4 if at_most(domain.roots[1].extent, 64) else 16, unroll=8)


def build(domain: Domain, params: ColumnParams) -> Schedule:
    kept, reduced = domain.roots
    across = (Binding.GRID_X, Binding.BLOCK_X)
    per_result = Nest.over(kept).split(0, params.results).bind(*across)
    full = (
        Nest.over(kept, reduced)
        .split(1, params.unroll * params.threads)
        .split(2, params.threads)
        .split(0, params.results)
        .bind(*across, Binding.SERIAL, Binding.UNROLL, Binding.BLOCK_Y)
    )
    return Schedule("columns", tuple(reduction_stages(domain, full, per_result, store_early=False)))
