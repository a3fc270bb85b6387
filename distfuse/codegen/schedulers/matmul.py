"""The scheduler for matmuls on the tensor cores, with a fused epilogue.

The tile size is chosen in two steps. `candidates`, below, lists every tile shape, pipeline depth,
cluster shape and split-K factor that fits the GPU. `matmul_times.fastest` then picks the candidate
with the lowest estimated time. `build` turns those `TileParams`, or a user's, into a schedule of
two stages, the mainloop and the epilogue, which `lowering/matmul/` gives their own warps.

Blocks are normally persistent: each stays on its SM and claims one output tile after another, so
that one tile's epilogue overlaps the next one's mainloop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import WARP
from distfuse.codegen.matmul_operands import PANEL, VECTOR, Matmuls
from distfuse.codegen.schedule import (
    MEMBER,
    Binding,
    MainloopConfig,
    Memory,
    Nest,
    Pairing,
    Schedule,
    Stage,
    Target,
)
from distfuse.hardware import GpuSpec
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, ceildiv, minimum
from distfuse.ir.guards import current
from distfuse.ir.ops.reduce import TileReduce

_TILE_ROWS = (128, 64)  # the choices of a tile's M; `_tile_columns` has those of N, and K is PANEL
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_STAGES, _MAX_SPLIT_K = 8, 8
_ITEMSIZE, _TOTAL_ITEMSIZE, _MBARRIER_BYTES = 2, 4, 512
_GROUP_BYTES = 8  # in a grouped matmul's table
_MAX_UNROLL, _MAX_LOADS = 8, 16  # an epilogue thread's rows at a time, and its vectors in flight
_BAND = 2048  # rows or columns whose tiles run together, so that they share operands in L2
_MIN_BAND = 512  # With fewer rows, loading the weights would take longer than the arithmetic.


@dataclass(frozen=True, slots=True)
class TileParams:
    rows: int  # the tile's M
    columns: int  # the tile's N, for each matmul of a dual GEMM
    num_stages: int  # of the smem pipeline
    cluster: tuple[int, int] = (1, 1)  # blocks along the rows and the columns
    split_k: int = 1  # blocks that share a tile's K range
    persistent: bool = True
    band: int = _BAND  # the grid swizzle, in rows or columns


class TileLimits(NamedTuple):
    """The properties of a segment's matmuls that restrict their tile sizes."""

    results: int  # 2 for a dual GEMM, or for pairs of columns
    column_step: int  # a tile's N is a multiple of this
    itemsize: int  # of a result
    helpers: int = 0  # a warp that pulls the left operand from other ranks, or that trims tiles
    accumulators: int = 1  # for each element: 2 if float8 sums are promoted
    column_totals: int = 0  # reductions down the columns, whose parts are a tile's rows
    groups: int = 0  # of a grouped matmul
    copies: bool = False  # whether it has copy warps
    clusters: tuple[tuple[int, int], ...] = _CLUSTERS


def tile_limits(matmuls: Matmuls, gpu: GpuSpec) -> TileLimits:
    has_panels = matmuls.rights[0].transposed and matmuls.pairing is not Pairing.INTERLEAVED
    step = PANEL if has_panels else 32
    step = math.lcm(step, TileReduce.PART_SIZES[1]) if 1 in matmuls.reduced else step
    itemsize = matmuls.results[0].dtype.itemsize
    helpers = bool(matmuls.pulled_from) + (matmuls.trims and gpu.has_wgmma)
    # Only their multicasts keep a cluster's blocks in step, so TMA must load what they share.
    shared = zip(_CLUSTERS[1:], (matmuls.rights[0], matmuls.left))
    has_tma = gpu.has_wgmma and matmuls.suits_tma
    return TileLimits(
        2 if matmuls.pairing else len(matmuls.results),
        step,
        itemsize,
        helpers,
        accumulators=1 + matmuls.promotes,
        column_totals=matmuls.reduced.count(0),
        groups=matmuls.groups.count if matmuls.groups else 0,
        copies=matmuls.needs_cp_async(gpu),
        clusters=(_CLUSTERS[0], *(x for x, matrix in shared if has_tma and not matrix.gather)),
    )


def candidates(limits: TileLimits, gpu: GpuSpec) -> Iterator[TileParams]:
    """Yields the configurations to choose from, each with the deepest pipeline that fits."""
    for rows, columns in itertools.product(_tile_rows(limits), _tile_columns(limits, gpu)):
        output_bytes = limits.results * rows * (columns + VECTOR) * limits.itemsize
        threads = epilogue_threads(limits, TileParams(rows, columns, 2))
        total_bytes = limits.column_totals * threads * VECTOR * _TOTAL_ITEMSIZE
        free = gpu.shared_bytes - _MBARRIER_BYTES - output_bytes - total_bytes
        free -= _GROUP_BYTES * limits.groups
        stage_bytes = (rows + limits.results * columns) * PANEL * _ITEMSIZE
        num_stages = min(free // stage_bytes, _MAX_STAGES)
        if num_stages >= 2:
            yield from (
                TileParams(rows, columns, num_stages, cluster) for cluster in limits.clusters
            )
            for split_k in range(2, 0 if limits.groups else _MAX_SPLIT_K + 1):
                yield TileParams(rows, columns, num_stages, split_k=split_k, persistent=False)


def check(limits: TileLimits, gpu: GpuSpec, params: TileParams) -> None:
    """Raises a `ScheduleError` if a user's parameters cannot be lowered."""
    if params.rows not in _TILE_ROWS or params.columns not in _tile_columns(limits, gpu):
        raise ScheduleError(
            f"a tile of {params.rows} x {params.columns} does not suit the tensor cores: it has 64 "
            f"or 128 rows, and here a multiple of {limits.column_step} columns, "
            f"{_tile_columns(limits, gpu)[0]} at most"
        )
    if params.rows not in _tile_rows(limits):
        raise ScheduleError(f"to reduce down its columns, a tile has {_tile_rows(limits)[0]} rows")
    if limits.groups and (params.split_k > 1 or not params.persistent):
        raise ScheduleError("a grouped matmul has persistent blocks, and no split-K")
    if params.num_stages < 2:
        raise ScheduleError("the smem pipeline needs at least 2 stages")
    if params.cluster not in _CLUSTERS:
        raise ScheduleError(f"a cluster has 2 blocks at most, not {params.cluster}")
    if params.cluster != (1, 1) and not gpu.has_wgmma:
        raise ScheduleError("a cluster needs a Hopper GPU")
    if params.cluster not in limits.clusters:
        raise ScheduleError("a cluster can share only an operand that TMA loads")
    if params.cluster != (1, 1) and params.split_k > 1:
        raise ScheduleError("a cluster does not go with split-K")


def _tile_rows(limits: TileLimits) -> tuple[int, ...]:
    return TileReduce.PART_SIZES[:1] if limits.column_totals else _TILE_ROWS


def _tile_columns(limits: TileLimits, gpu: GpuSpec) -> range:
    # With copy warps a block has 16 warps, whose registers hold no more than 192 columns.
    most = 128 if not gpu.has_wgmma else 192 if limits.copies else 256
    widest = most // (limits.results * limits.accumulators)
    return range(widest - widest % limits.column_step, 0, -limits.column_step)


def epilogue_threads(limits: TileLimits, params: TileParams) -> int:
    """Returns the epilogue's thread count. Wide tiles leave registers for only 12 warps a block."""
    accumulators = params.rows * params.columns * limits.results * limits.accumulators
    warps = 3 if accumulators > 128 * 192 or limits.copies else 7
    return (warps - limits.helpers) * WARP


def build(domain: Domain, gpu: GpuSpec, params: TileParams) -> Schedule:
    """The schedule of a matmul kernel with the tile size and pipeline in `params`."""
    matmuls = domain.matmuls
    assert matmuls
    tiles, shared = _tiles(domain, params), (Binding.GRID_X, Binding.CLUSTER)
    count, is_even = tiles.loops[0].axis.extent, not matmuls.groups
    persistent = _clusters(count, gpu, params, is_even) if params.persistent else None
    mainloop = Stage(
        tuple(Target(value, tuple(range(value.ndim))) for value in matmuls.results),
        tiles.bind(*shared, Binding.BULK, Binding.BULK),
        Memory.SHARED,
        depth=len(shared),
        padding=(params.columns * (2 if matmuls.pairing else 1), VECTOR),
        mainloop=MainloopConfig(params.num_stages, params.split_k, persistent, matmuls.pairing),
    )
    # A thread stays in the same columns, so it loads a row vector only once for a tile.
    at_once = min(
        epilogue_threads(tile_limits(matmuls, gpu), params) // (params.columns // VECTOR),
        params.rows,
    )
    if 1 in matmuls.reduced:  # Shuffles need whole warps.
        at_once -= at_once % (WARP // math.gcd(WARP, params.columns // VECTOR))
    passes = -(-params.rows // at_once)
    most = min(max(_MAX_LOADS // max(len(domain.streamed_inputs), 1), 2), _MAX_UNROLL)
    unroll = -(-passes // -(-passes // most))
    nest = tiles.split(3, VECTOR).tile(2, unroll, at_once).merge(4)
    nest = nest.bind(*shared, Binding.SERIAL, Binding.UNROLL, Binding.BLOCK_X, Binding.VECTOR)
    epilogue = Stage(tuple(x.target for x in domain.computations), nest, Memory.GLOBAL)
    return Schedule("matmul", (mainloop, epilogue))


def _tiles(domain: Domain, params: TileParams) -> Nest:
    """Returns loops over the clusters' tiles, a cluster's blocks, and a tile's M and N."""
    (down, across), matmuls = params.cluster, domain.matmuls
    assert matmuls
    nest = Nest.over(*domain.roots).tile(2, across, params.columns)
    if matmuls.groups and matmuls.groups.cuts == "m":
        span = down * params.rows
        nest = nest.grouped(1, matmuls.groups.count, span, max(params.band * 3 // 2 // span, 1))
        return nest.split(2, params.rows).reorder(0, 1, 2, 4, 3, 5).merge(2).merge(0)
    nest = nest.tile(1, down, params.rows).reorder(0, 1, 4, 2, 5, 3, 6).merge(3)
    # Bands of rows are swept column by column, or the other way round if that divides better.
    spans = down * params.rows, across * params.columns
    if ranks := matmuls.pulled_from or matmuls.sent_to:
        # The ranks go round their rows in a ring, so that each link has one transfer at a time.
        # A rank's own rows need none. They come first if it pulls, and last if it sends.
        shard = matmuls.rows // ranks
        start = ceildiv((MEMBER.expr + (not matmuls.pulled_from)) * shard, spans[0])
        band = min(params.band, max(current(shard), _MIN_BAND)) // spans[0]
        return nest.merge(1, max(band, 1), start).merge(0)
    bands = [_band(nest.loops[1 + n].axis.extent, params.band // spans[n]) for n in range(2)]
    if bands[0][0] < bands[1][0]:
        nest, bands = nest.reorder(0, 2, 1, 3, 4, 5), bands[::-1]
    return nest.merge(1, bands[0][1]).merge(0)


def _clusters(tiles: Int, gpu: GpuSpec, params: TileParams, is_even: bool) -> Int:
    """Returns the number of persistent clusters: for equal tiles, the fewest with no extra wave."""
    most = gpu.multiprocessors // math.prod(params.cluster)
    if isinstance(tiles, int) and is_even:
        return ceildiv(tiles, ceildiv(tiles, most))
    return minimum(tiles, most)


def _band(tiles: Int, wanted: int) -> tuple[float, int]:
    """Returns a score and the best band width, in tiles. An uneven last band shares less."""

    def merit(width: int) -> float:
        nearness = min(width, wanted) / max(width, wanted)
        if not isinstance(tiles, int):
            return nearness / 4
        return 1.0 if width == tiles else nearness / (1 if tiles % width == 0 else 3)

    wanted = max(wanted, 1)
    width = max(range(1, min(current(tiles), wanted * 3 // 2) + 1), key=merit)
    return merit(width), width
