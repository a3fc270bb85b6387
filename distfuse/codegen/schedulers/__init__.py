"""The schedulers: heuristics that choose a `Schedule` for a segment. They emit no code.

The segmenter asks `can_schedule` before it fuses, and `generate.py` lowers what `choose_schedule`
returns. That tries the schedulers in this order:

- `scatter`: a single scatter.
- `scan_sort`: a single scan, top-k, histogram or counting sort.
- `attention`: a single flash attention kernel.
- `pull`: an all-gather from peer memory that no matmul has taken.
- `matmul`: matmuls with their epilogue. It lists the candidate tile sizes, and `matmul_times` picks
  the one with the lowest estimated time.
- `transpose`, and then `pointwise`: segments without reductions.
- `columns`, and then `rows`: outer and inner reductions.

`skinny` schedules matmuls of a few rows. The planner calls it itself, for several segments.

They share `accesses` (memory access patterns), `common` (the stages of a reduction kernel) and
`persistent_buffers` (what stays on the chip between passes over a row).
"""

from distfuse.codegen.domain import Domain, find_domain
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.schedulers import (
    attention,
    columns,
    matmul,
    matmul_times,
    pointwise,
    pull,
    rows,
    scan_sort,
    scatter,
    transpose,
)
from distfuse.codegen.schedulers.common import MAX_TOTAL_BYTES
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.ops.attention.flash import Flash
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.scan_sort_kernels import ScanOrSortKernel


def can_schedule(segment: Segment, gpu: GpuSpec) -> bool:
    domain = find_domain(segment)
    if domain is None:
        return False
    totals = (x.target.value for x in domain.reductions + domain.partials)
    if sum(total.dtype.itemsize for total in totals) > MAX_TOTAL_BYTES:
        return False
    if domain.matmuls and domain.partials:  # Their totals may leave no room for a pipeline.
        return any(matmul.candidates(matmul.tile_limits(domain.matmuls, gpu), gpu))
    return (
        not (domain.reductions and domain.partials) or rows.choose(segment, domain, gpu) is not None
    )


def choose_schedule(segment: Segment, gpu: GpuSpec) -> Schedule:
    first = next(iter(segment.outputs))
    if isinstance(first.node.op, Scatter):
        return scatter.build(first)
    if isinstance(first.node.op, ScanOrSortKernel):
        return scan_sort.build(first.node)
    if isinstance(first.node.op, Flash):
        return attention.build(first.node, gpu)
    if [*segment.outputs] == [segment.pulled]:
        return pull.build(first, gpu)
    domain = find_domain(segment, at_any_cost=True)
    assert domain, "the segmenter makes only segments that can be scheduled"
    if domain.matmuls:
        return matmul.build(domain, gpu, matmul_times.fastest(domain, gpu).params)
    if len(domain.roots) == 1:
        return transpose.schedule(segment, gpu) or pointwise.schedule(segment, domain, gpu)
    return _reduction(segment, domain, gpu)


def _reduction(segment: Segment, domain: Domain, gpu: GpuSpec) -> Schedule:
    if columns.suits(segment, domain):
        return columns.build(domain, columns.choose(segment, domain, gpu))
    params = rows.choose(segment, domain, gpu)
    assert params
    return rows.build(segment, domain, params)
