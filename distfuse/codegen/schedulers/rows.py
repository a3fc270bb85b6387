"""The scheduler for inner reductions and normalisations, whose rows are contiguous in memory.

`choose` picks the `RowParams` for a domain, and `build` turns them into a schedule. Some lanes of a
warp, some warps of a block or some blocks of a cluster share a row. They read it once into a
persistent buffer in registers or shared memory; a row that does not fit is read again in each pass.

A kernel that also accumulates partial results down the columns, as a norm's backward pass does, has
persistent blocks: each loops over many rows, and prefetches the next ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import MAX_ACCESS_BYTES, WARP
from distfuse.codegen.schedule import Binding, Memory, Nest, Schedule, Stage
from distfuse.codegen.schedulers.accesses import loads, misalignment, streams, vector_width
from distfuse.codegen.schedulers.common import next_power_of_two, parts_of, reduction_stages
from distfuse.codegen.schedulers.persistent_buffers import per_row_inputs, persistent_values
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int, known_divisor
from distfuse.ir.guards import at_most, current, roughly_at_most, roughly_less, with_headroom

_THREADS_PER_BLOCK = 128  # short rows share a block
_THREADS = 256  # for a long row
_MAX_THREADS = 512  # leaves each 128 registers
_ACCESSES = 4  # per thread and tensor, in flight together
_REGISTER_BYTES = 32 << 10  # of a row, in one block
_SHARED_BYTES = 32 << 10  # likewise; with several blocks on an SM, one is always loading
_SCRATCH_BYTES = 8 << 10  # of shared memory, set aside for the block's reductions
_LATENCY = 1.3  # microseconds of loads that a persistent block keeps in flight
_PERSISTENT_COLUMNS = 32  # per thread
_SHORT_ROW, _SHORT_COLUMNS = 512, 24  # columns in all, and per thread
_ACCUMULATORS = 48 << 10  # registers per SM
_MAX_ACCUMULATORS = 192  # per thread
_SHARING_ROWS = 16  # per SM, from which sharing one load of misaligned weights pays
_IDLE_ROWS = 8  # per block, up to which a second launch costs more than too few blocks
_PERIOD = 8  # rows this far apart are aligned alike
MAX_PERSISTENT_LENGTH = 5 << 15
MAX_LENGTH = 1 << 18  # past it, a few rows are better split across the grid


@dataclass(frozen=True, slots=True)
class RowParams:
    vector: int  # elements per access
    shift: Int  # of each row, so that its accesses are aligned
    threads: int  # per row, in each block
    unroll: int  # accesses per thread and step
    steps: int | None = 1  # None: as many as the row takes
    rows: int = 1  # per block
    cluster: int = 1  # blocks per row
    persistent_buffer: Memory | None = None  # where the row stays between passes
    persistent: int | None = None  # how many persistent blocks or clusters loop over the rows
    prefetch: int = 0  # how many rows ahead a persistent block loads
    resident: int = 1  # blocks per SM
    eager: bool = False  # whether even what one pass needs is loaded at the start


def parts(rows: Int, gpu: GpuSpec) -> int:
    """Returns how many blocks should share each of a few very long rows."""
    return max(8 * gpu.multiprocessors // current(rows), 2)


def persistent_parts(columns: int, gpu: GpuSpec) -> int:
    """Returns the number of persistent blocks or clusters: nearly all that fit the GPU at once."""
    _, cluster, resident = _persistent_shape(columns, gpu)
    count = _one_wave(cluster, resident, gpu)
    if columns % _PERIOD == 0:
        return count
    # Rounding one wave of clusters down to a multiple of the period would idle too many SMs.
    return _whole_periods(min(cluster, 2) * count)


def _whole_periods(count: int) -> int:
    """Rounds a number of persistent blocks down, so that all the rows of one are aligned alike."""
    return max(count // _PERIOD, 1) * _PERIOD


def _one_wave(cluster: int, resident: int, gpu: GpuSpec) -> int:
    """Returns how many clusters run at once. Wide ones leave some SMs over."""
    blocks = gpu.multiprocessors * resident
    return max((blocks if cluster <= 2 else blocks * 7 // 8) // cluster, 1)


def choose(segment: Segment, domain: Domain, gpu: GpuSpec) -> RowParams | None:
    """Returns None if partial results down the columns do not fit, or have too few parts."""
    row, column = domain.roots
    accesses, count = streams(segment, domain, column), parts_of(domain)
    down_columns = bool(domain.reductions and domain.partials)
    vector = vector_width(accesses, column)
    shift: Int = 0
    if roughly_less(256 if isinstance(column.extent, int) else 512, column.extent):
        shift = misalignment(accesses, column, vector, period=count if down_columns else None)
    else:
        vector = math.gcd(vector, known_divisor(column.extent))
    streaming = RowParams(vector, shift, _MAX_THREADS, _ACCESSES, steps=None)
    if domain.partials and not down_columns:
        return replace(streaming, threads=_THREADS)
    if (capacity := _capacity(column.extent)) is None:
        return None if down_columns else streaming

    vectors = -(-(capacity + (vector - 1) * (shift != 0)) // vector)
    buffer_bytes = vector * sum(t.value.dtype.itemsize for t in persistent_values(segment, domain))
    if any(
        computation.target.value.dtype.itemsize not in (4, 8) for computation in domain.reductions
    ):
        gpu = replace(gpu, max_cluster=1)
    if down_columns:
        # A count that was chosen for another kind of kernel could leave most of the GPU idle.
        wanted = persistent_parts(capacity, gpu)
        if 4 * count < wanted and roughly_less(_IDLE_ROWS * wanted, row.extent):
            return None
        return _persistent(streaming, domain, capacity, vectors, buffer_bytes, gpu)
    params = _one_row_each(streaming, row.extent, vectors, buffer_bytes, gpu)
    weights = [
        x for x in loads(segment, domain) if x.moves_along(column) and not x.moves_along(row)
    ]
    weight_bytes = vector * sum(x.value.dtype.itemsize for x in weights)
    if params.persistent_buffer and shift != 0 and weight_bytes > buffer_bytes:
        return _reusing_weights(params, row.extent, vectors, gpu)
    return params


def _reusing_weights(base: RowParams, rows: Int, vectors: int, gpu: GpuSpec) -> RowParams:
    """Makes the blocks persistent, so that several rows share one load of misaligned weights.

    Realigning the weights for every row would cost more than the row itself.
    """
    if roughly_less(rows, _SHARING_ROWS * gpu.multiprocessors):
        return base
    params = replace(base, persistent_buffer=Memory.SHARED, steps=1, prefetch=1)
    if base.persistent_buffer is Memory.SHARED:
        cluster = next_power_of_two(-(-vectors // (_THREADS_PER_BLOCK * 2 * _ACCESSES)))
        if cluster > gpu.max_cluster:
            return base
        unroll = -(-vectors // (cluster * _THREADS_PER_BLOCK))
        params = replace(params, threads=_THREADS_PER_BLOCK, unroll=unroll, cluster=cluster)
    # A thread with few weights needs few registers.
    threads = _MAX_THREADS * 3 // 2 if params.unroll < _ACCESSES else _MAX_THREADS
    resident = threads // (params.threads * params.rows)
    count = 2 * _one_wave(params.cluster, resident, gpu)
    return replace(params, persistent=_whole_periods(count), resident=resident)


def _capacity(length: Int) -> int | None:
    """Returns the row length to compile for. Symbolic lengths share wide buckets."""
    if isinstance(length, int):
        return length if length <= MAX_LENGTH else None
    buckets = [128, 512, 1024, 2048, *(m << n for n in range(10, 18) for m in (3, 4))]
    wanted = min(with_headroom(length), MAX_LENGTH)
    for bucket in (b for b in buckets if b <= MAX_LENGTH):
        if roughly_at_most(length, bucket) and bucket >= wanted and at_most(length, bucket):
            return bucket
    return None


def _one_row_each(
    base: RowParams, rows: Int, vectors: int, buffer_bytes: int, gpu: GpuSpec
) -> RowParams:
    """Chooses for blocks that are not persistent.

    `buffer_bytes` is the size of the persistent buffers for each of a row's `vectors`.
    """
    cluster = 1
    if vectors * buffer_bytes > _REGISTER_BYTES:
        cluster = min(
            next_power_of_two(-(-vectors * buffer_bytes // _SHARED_BYTES)), gpu.max_cluster
        )
    while (
        cluster < gpu.max_cluster
        and vectors >= 2 * cluster * _MAX_THREADS
        and roughly_at_most(2 * cluster * rows, gpu.multiprocessors)
    ):
        cluster *= 2
    vectors = -(-vectors // cluster)
    # With few rows, latency is all that counts.
    is_few = roughly_at_most(rows * cluster, gpu.multiprocessors)
    accesses = max(_ACCESSES, MAX_ACCESS_BYTES // base.vector)
    fits_registers = (
        vectors * buffer_bytes <= _REGISTER_BYTES and vectors <= _MAX_THREADS * accesses
    )
    if fits_registers and (cluster == 1 or is_few):
        threads = next_power_of_two(-(-vectors // (1 if is_few else accesses)))
        threads = min(max(threads, min(WARP, next_power_of_two(vectors // 2))), _MAX_THREADS)
        rows_per_block = max((WARP if is_few else _THREADS_PER_BLOCK) // threads, 1)
        params = replace(
            base,
            threads=threads,
            unroll=-(-vectors // threads),
            steps=1,
            rows=rows_per_block,
            cluster=cluster,
            persistent_buffer=Memory.REGISTERS,
            eager=is_few and vectors <= threads,
        )
        return _trimmed(params, vectors)
    threads = _MAX_THREADS if is_few or vectors * buffer_bytes > 2 * _SHARED_BYTES else _THREADS
    unroll = 2 if base.shift != 0 else _ACCESSES
    steps = -(-vectors // (threads * unroll))
    if (
        buffer_bytes
        and steps * unroll * threads * buffer_bytes <= gpu.shared_bytes - _SCRATCH_BYTES
    ):
        params = replace(
            base,
            threads=threads,
            unroll=unroll,
            steps=steps,
            cluster=cluster,
            persistent_buffer=Memory.SHARED,
        )
        return _trimmed(params, vectors)
    return replace(base, cluster=cluster)


def _trimmed(params: RowParams, vectors: int) -> RowParams:
    """Drops the warps that would be idle with only `vectors` vectors for each block."""
    warps = -(-vectors // (params.unroll * (params.steps or 1) * WARP))
    return (
        replace(params, threads=max(warps, 2) * WARP)
        if params.threads >= 4 * WARP and params.rows == 1
        else params
    )


def _persistent_shape(columns: int, gpu: GpuSpec) -> tuple[int, int, int]:
    """Returns the threads per row in a block, the blocks per row, and the blocks per SM."""
    if columns <= _SHORT_ROW:
        return next_power_of_two(-(-columns // _SHORT_COLUMNS)), 1, 4
    wanted = next_power_of_two(-(-columns // _PERSISTENT_COLUMNS))
    wanted = _THREADS if wanted == _THREADS // 2 else wanted  # with half as many accumulators each
    threads = min(max(wanted, WARP), _THREADS)
    cluster = min(max(wanted // threads, 1), gpu.max_cluster)
    if wanted > threads * cluster:
        return _MAX_THREADS, cluster, 1
    return threads, cluster, 3 if threads <= _THREADS_PER_BLOCK else 2


def _persistent(
    base: RowParams, domain: Domain, capacity: int, vectors: int, buffer_bytes: int, gpu: GpuSpec
) -> RowParams | None:
    threads, cluster, resident = _persistent_shape(capacity, gpu)
    words = sum(-(-computation.target.value.dtype.itemsize // 4) for computation in domain.partials)
    if base.shift != 0 and cluster > 2 and threads == _THREADS and words > 1:
        # A thread masks its first and last vectors, which counts for less if it has more. With
        # fewer accumulators, more such blocks would be resident than the parts were counted for.
        threads //= 2
    unroll, rows = -(-vectors // (threads * cluster)), max(_THREADS_PER_BLOCK // threads, 1)
    accumulators = unroll * base.vector * words
    row_bytes = unroll * threads * rows * buffer_bytes
    scratch = _SCRATCH_BYTES // 2 + (4 * accumulators * threads * rows if rows > 1 else 0)
    if (
        capacity > MAX_PERSISTENT_LENGTH
        or accumulators * resident * threads * rows > _ACCUMULATORS
        or accumulators > _MAX_ACCUMULATORS
        or row_bytes + 2 * scratch > gpu.shared_bytes
    ):
        return None
    prefetch = 0
    if row_bytes:
        in_flight = gpu.memory_bandwidth * _LATENCY / gpu.multiprocessors
        spare_rows = (gpu.shared_bytes - 2 * scratch) // row_bytes - 1
        prefetch = min(1 if row_bytes * resident >= in_flight else 2, spare_rows)
    params = replace(
        base,
        threads=threads,
        unroll=unroll,
        steps=1,
        rows=rows,
        cluster=cluster,
        persistent_buffer=Memory.SHARED,
        persistent=parts_of(domain),
        prefetch=prefetch,
        resident=resident,
    )
    return _trimmed(params, -(-vectors // cluster))


def build(segment: Segment, domain: Domain, p: RowParams) -> Schedule:
    row, column = domain.roots
    across = (Binding.GRID_X, Binding.BLOCK_Y, Binding.SERIAL)
    on_grid = bool(domain.partials) and not p.persistent

    def distribute_rows(nest: Nest) -> Nest:
        if not p.persistent:
            return nest.tile(0, p.rows, 1)
        tiled = nest.tile(0, p.rows, p.persistent)
        return tiled.reorder(2, 1, 0, *range(3, len(tiled.loops)))

    blocks, binding = (
        (parts_of(domain), Binding.GRID_Y) if on_grid else (p.cluster, Binding.CLUSTER)
    )
    columns = (
        Nest.over(row, column)
        .shift(1, p.shift)
        .tile(1, p.unroll, blocks, p.threads, p.vector, outer=p.steps)
    )
    full = distribute_rows(columns).bind(
        *across, Binding.SERIAL, Binding.UNROLL, binding, Binding.BLOCK_X, Binding.VECTOR
    )
    per_row, depth = distribute_rows(Nest.over(row)).bind(*across), len(across)
    stages = reduction_stages(
        domain, full, per_row, store_early=p.persistent_buffer is not None, depth=depth
    )
    persistent = persistent_values(segment, domain, eager=p.eager) if p.persistent_buffer else ()
    if p.persistent_buffer and persistent:
        stages.insert(0, Stage(persistent, full, p.persistent_buffer, depth, p.prefetch))
    if p.prefetch and (statistics := per_row_inputs(segment, domain, persistent)):
        stages.insert(0, Stage(statistics, per_row, Memory.REGISTERS, depth, prefetch=1))
    return Schedule("rows", tuple(stages), resident=p.resident)
