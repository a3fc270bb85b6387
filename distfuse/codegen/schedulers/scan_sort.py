"""The scheduler for a scan, a top-k, a histogram or a counting sort, each alone in its segment.

The nest has the same four loops for all. A *group* of lanes, at most a warp, takes one row or one
chunk of a row, and each lane holds several *items* at a time. A block that counts keys has one
chunk, of which each of its warps takes a part.
"""

from __future__ import annotations

from distfuse.codegen.gpu import WARP
from distfuse.codegen.schedule import Axis, Binding, Memory, Nest, Schedule, Stage, Target
from distfuse.codegen.schedulers.common import next_power_of_two
from distfuse.hardware import GpuSpec
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, ceildiv
from distfuse.ir.graph import Node
from distfuse.ir.guards import at_most, current, roughly_at_most, within_octave
from distfuse.ir.ops.scan_sort_kernels import KEYS_PER_CHUNK, ChunkedScan, RowTopK, ScanOrSortKernel
from distfuse.ir.shapes import Shape

_THREADS = 128
_ITEMS = 8  # loads that a lane has in flight
_MIN_COLUMNS = 16  # With this many, lanes that each scan a column of their own coalesce.
_MAX_UNSPLIT_STEPS = 4  # A shorter scan takes less time than the launches that would split it.
_ENOUGH_THREADS, _FULL_THREADS = 256, 2048  # per SM


def capacity(size: Int) -> int:
    """Returns a constant that the size is guarded not to exceed."""
    if isinstance(size, int):
        return size
    at_most(size, limit := next_power_of_two(current(size)))
    return limit


def chunk_length(shape: Shape, dtype: DType, gpu: GpuSpec) -> int | None:
    """Returns how long a scan's chunks should be to fill the GPU, or None if it needs none."""
    outer, length, inner = shape
    lanes, items = _scan_group(length, inner)
    threads, step = outer * inner * lanes, lanes * items
    shuffles = 2 if lanes > 1 and dtype.itemsize == 8 else 1  # for each exchange of an item
    is_short = roughly_at_most(length, step * _MAX_UNSPLIT_STEPS // shuffles)
    if is_short or roughly_at_most(_ENOUGH_THREADS * gpu.multiprocessors, threads):
        return None
    steps = current(threads * length) // (step * _FULL_THREADS * gpu.multiprocessors)
    return step * next_power_of_two(max(steps, 1 if lanes == WARP else 4))


def _scan_group(length: Int, inner: Int) -> tuple[int, int]:
    """Returns the lanes and the items of a scan."""
    if roughly_at_most(WARP * _ITEMS, length):
        span = WARP * _ITEMS
    else:
        span = next_power_of_two(current(length))
        within_octave(length)
    lanes = 1 if roughly_at_most(_MIN_COLUMNS, inner) else min(span, WARP)
    return lanes, min(span // lanes, _ITEMS)


def build(node: Node) -> Schedule:
    op, shape = node.op, node.args[0].shape
    assert isinstance(op, ScanOrSortKernel)
    if isinstance(op, RowTopK):
        width = capacity(shape[1])
        lanes = min(next_power_of_two(-(-width // _ITEMS)), WARP)
        groups, per_block, items = shape[0], _THREADS // lanes, -(-width // lanes)
    elif isinstance(op, ChunkedScan):
        outer, length, inner = shape
        lanes, items = _scan_group(length, inner)
        groups = outer * inner * (ceildiv(length, op.chunk) if op.chunk else 1)
        per_block = _THREADS // lanes
    else:
        lanes, items, per_block = WARP, _ITEMS, KEYS_PER_CHUNK // (WARP * _ITEMS)
        groups = shape[0] * ceildiv(shape[1], KEYS_PER_CHUNK) * per_block
    nest = Nest.over(Axis("group", groups), Axis("lane", lanes), Axis("item", items))
    bindings = Binding.GRID_X, Binding.BLOCK_Y, Binding.BLOCK_X, Binding.UNROLL
    targets = tuple(Target(x, tuple(range(x.ndim))) for x in node.results)
    return Schedule(
        op.name, (Stage(targets, nest.split(0, per_block).bind(*bindings), Memory.GLOBAL),)
    )
