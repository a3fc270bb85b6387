"""The scheduler for outer reductions, whose reduced axis is not the fastest in memory.

Neighbouring threads take neighbouring results, so that their accesses coalesce. `choose` picks the
`ColumnParams` for a domain, and `build` turns them into a schedule. The planner asks `parts` how
far to split a long reduction across blocks.
"""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import WARP
from distfuse.codegen.schedule import Binding, Nest, Schedule
from distfuse.codegen.schedulers.accesses import (
    loads,
    misalignment,
    narrowed,
    stores,
    streams,
    vector_width,
)
from distfuse.codegen.schedulers.common import MAX_TOTAL_BYTES, parts_of, reduction_stages
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int
from distfuse.ir.guards import current, roughly_at_most, roughly_less

_THREADS = 128
_ROWS_PER_PART = 256  # so that partial results add under 1% to the traffic
_MIN_ROWS_PER_PART = 32
_MIN_WAVE = 32  # parts; rounding fewer down to a multiple of 8 would idle much of the GPU
_RESIDENT = 6  # blocks per SM; without it, ptxas saves registers by sinking loads to their uses
_LOADED_BYTES = 160  # per thread; half the registers that so many blocks leave it
_MAX_PARTS = 2048
MIN_RESULTS = 16  # fewer leave most of a warp idle
MIN_LONG = 1024  # one block does well enough on a shorter column


@dataclass(frozen=True, slots=True)
class ColumnParams:
    vector: int  # results per thread
    across: int  # threads with different results
    down: int  # threads per result
    unroll: int
    shift: Int
    resident: int  # blocks per SM


def suits(segment: Segment, domain: Domain) -> bool:
    """Whether most of the input is contiguous along the kept axis, not along the reduced one."""
    kept, reduced = domain.roots
    if domain.reductions and domain.partials:
        return False
    balance = sum(
        x.count * (x.starts_contiguous(kept) - x.starts_contiguous(reduced))
        for x in loads(segment, domain)
    )
    return balance > 0 and roughly_at_most(MIN_RESULTS, kept.extent)


def are_long_and_many(kept: Int, reduced: Int, gpu: GpuSpec) -> bool:
    """Whether unsplit columns keep every SM busy with a block of the widest tile."""
    return roughly_at_most(MIN_LONG, reduced) and roughly_at_most(
        8 * WARP * gpu.multiprocessors, kept
    )


def parts(kept: Int, reduced: Int, gpu: GpuSpec) -> int:
    """Returns how many blocks should share a column.

    It is a multiple of 8, so that all the rows of one block have the same alignment.
    """
    one_wave = _RESIDENT * gpu.multiprocessors // -(-current(kept) // (8 * WARP)) // 8 * 8
    fits_once = one_wave >= _MIN_WAVE  # then a second, thinly filled wave is what costs most
    count = 8
    while count < (one_wave if fits_once else _MAX_PARTS) and roughly_at_most(
        2 * count * (_MIN_ROWS_PER_PART if fits_once else _ROWS_PER_PART), reduced
    ):
        count *= 2
    return min(count, one_wave) if fits_once else count


def choose(segment: Segment, domain: Domain, gpu: GpuSpec) -> ColumnParams:
    kept, reduced = domain.roots
    accesses, count = streams(segment, domain, kept), parts_of(domain)
    vector = narrowed(vector_width(accesses, kept), kept.extent * reduced.extent, gpu)
    totals = sum(
        computation.target.value.dtype.itemsize
        for computation in domain.reductions + domain.partials
    )
    while vector > 1 and vector * totals > 2 * MAX_TOTAL_BYTES:
        vector //= 2
    has_per_row_output = any(len(computation.roots) == 1 for computation in domain.outputs)
    can_shift = domain.partials and not has_per_row_output
    shift = misalignment(accesses, kept, vector, period=count) if can_shift else 0
    if (
        shift == 0
        and misalignment(
            [x for x in stores(segment, domain) if x.moves_along(reduced)], kept, vector
        )
        != 0
    ):
        vector = 1  # stores of single elements coalesce only across threads
    # Narrow tiles make more blocks, down to one 32-byte sector for each row.
    across, narrowest = WARP, max(16 // vector, 2)
    while across > narrowest and (
        roughly_at_most(2 * kept.extent, across * vector)
        or (
            roughly_less(kept.extent * count, across * vector * gpu.multiprocessors)
            and roughly_less(count * 4 * _THREADS // across, reduced.extent)
        )
    ):
        across //= 2
    down = (_THREADS if domain.partials else 2 * _THREADS) // across
    while down > 1 and roughly_less(reduced.extent, count * down * 2):
        down //= 2
    across = max(across, 128 // down) if down < 8 else across
    if not domain.partials and are_long_and_many(kept.extent, reduced.extent, gpu):
        # So few threads keep the memory busy only if each has many loads in flight.
        return ColumnParams(vector, across, down, unroll=8, shift=shift, resident=2)
    unroll = 4 if roughly_less(count * down * 2, reduced.extent) else 2
    # The loads in flight must fit in registers, or the kernel spills and takes many times as long.
    loaded = (x for x in loads(segment, domain) if x.moves_along(kept) and x.moves_along(reduced))
    row_bytes = vector * sum(x.value.dtype.itemsize for x in loaded)
    while unroll > 1 and unroll * row_bytes > _LOADED_BYTES:
        unroll //= 2
    resident = _RESIDENT if row_bytes <= _LOADED_BYTES else _RESIDENT // 2
    return ColumnParams(vector, across, down, unroll, shift, resident if domain.partials else 1)


def build(domain: Domain, p: ColumnParams) -> Schedule:
    kept, reduced = domain.roots
    tiles = (Binding.GRID_X, Binding.BLOCK_X)
    per_result = Nest.over(kept).tile(0, p.across, p.vector).bind(*tiles, Binding.VECTOR)
    full = (
        Nest.over(kept, reduced)
        .shift(0, p.shift)
        .tile(1, p.unroll, p.down, parts_of(domain))
        .tile(0, p.across, p.vector)
        .reorder(0, 1, 6, 5, 3, 4, 2)
        .bind(
            *tiles, Binding.GRID_Y, Binding.BLOCK_Y, Binding.SERIAL, Binding.UNROLL, Binding.VECTOR
        )
    )
    stages = reduction_stages(domain, full, per_result, store_early=False)
    return Schedule("columns", tuple(stages), resident=p.resident)
