"""Reductions and normalisations along rows that lie together in memory.

Some lanes of a warp, or some warps of a block, share a row. If the row fits, they read it once
and hold it in registers; otherwise they read it again for each round of reductions.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from distfuse.codegen.domain import Domain
from distfuse.codegen.elements import Element
from distfuse.codegen.gpu import WARP
from distfuse.codegen.schedule import Binding, Memory, Nest, Schedule, Stage, Target
from distfuse.codegen.schedulers.common import next_power_of_two, reduction_stages, vector_width
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import Int, ceildiv, product, symbols, terms
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most

_THREADS_PER_BLOCK = 128  # short rows share a block
_MAX_THREADS = 512  # leaves each 128 registers
_ACCESSES = 4  # per thread and tensor, in flight together
_SHORTEST_BUCKET, _SECOND_BUCKET = 128, 512


@dataclass(frozen=True, slots=True)
class RowParams:
    vector: int  # elements per access
    threads: int  # per row
    unroll: int  # accesses per thread
    rows: int  # per block
    held: bool  # whether `unroll` accesses cover the row


def choose(segment: Segment, domain: Domain) -> RowParams:
    column = domain.roots[1]
    vector = math.gcd(vector_width(segment, domain, column), *terms(column.extent).values())
    accesses = max(_ACCESSES, 16 // vector)
    capacity = _capacity(column.extent, _MAX_THREADS * accesses * vector)
    if capacity is None:
        return RowParams(vector, _MAX_THREADS, accesses, rows=1, held=False)
    vectors = capacity // vector
    threads = max(
        next_power_of_two(-(-vectors // accesses)), min(WARP, next_power_of_two(vectors // 2))
    )
    rows = max(_THREADS_PER_BLOCK // threads, 1)
    return RowParams(vector, threads, -(-vectors // threads), rows, held=True)


def _capacity(length: Int, limit: int) -> int | None:
    """The row length to build for. One kernel serves a wide bucket of symbolic lengths."""
    if isinstance(length, int):
        return length if length <= limit else None
    buckets = [_SHORTEST_BUCKET, *(_SECOND_BUCKET << n for n in range(limit.bit_length()))]
    return next((b for b in buckets if b <= limit and at_most(length, b)), None)


def build(segment: Segment, domain: Domain, params: RowParams) -> Schedule:
    row, column = domain.roots
    step = params.unroll * params.threads * params.vector
    across = (Binding.GRID_X, Binding.BLOCK_Y)
    per_row = Nest.over(row).split(0, params.rows).bind(*across)
    full = (
        Nest.over(row, column)
        .split(1, step, outer=1 if params.held else ceildiv(column.extent, step))
        .split(2, params.vector)
        .split(2, params.threads)
        .split(0, params.rows)
        .bind(*across, Binding.SERIAL, Binding.UNROLL, Binding.BLOCK_X, Binding.VECTOR)
    )
    stages = reduction_stages(domain, full, per_row, store_early=params.held)
    if params.held and (held := _worth_holding(segment, domain)):
        stages.insert(0, Stage(held, full, Memory.REGISTERS))
    return Schedule("rows", tuple(stages))


def _worth_holding(segment: Segment, domain: Domain) -> tuple[Target, ...]:
    """The values nearest to the inputs that span the domain and are needed more than once."""
    column = domain.roots[1]
    size = product(root.extent for root in domain.roots)
    uses: dict[Value, list[Element]] = defaultdict(list)
    streamed: set[Value] = set()  # made from input that varies along the row, and not yet held
    late = {work.target.value for work in domain.reductions}  # made from a reduction
    works = domain.reductions + domain.outputs
    for work in works:
        for element in work.elements:
            uses[element.value].append(element)
    orders = dict.fromkeys(work.target.order for work in works)

    held: dict[Value, Target] = {}
    for work in works:
        for element, operands in work.elements.items():
            value, sources = element.value, {operand.value for operand in operands}
            if sources & late:
                late.add(value)
            varies = value in segment.inputs and any(column in symbols(i) for i in element.at)
            if value in late or value in held or not (varies or sources & streamed):
                continue
            if (
                len(uses[value]) > 1
                and set(uses[value]) == {element._replace(mask=())}
                and product(value.shape) == size
            ):
                targets = (
                    Target(value, o)
                    for o in (*orders, tuple(range(value.ndim)))
                    if len(o) == value.ndim
                )
                for target in targets:
                    if target.index(domain.roots, value.shape) == element.at:
                        held.setdefault(value, target)
            if value not in held:
                streamed.add(value)
    return tuple(held.values())
