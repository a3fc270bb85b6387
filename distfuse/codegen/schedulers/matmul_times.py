"""Estimates a matmul's time for each choice of tiles, and for cuBLAS. This picks the tile size.

`fastest` takes a kernel's domain, and gives the best of `matmul.candidates`, from which the matmul
scheduler builds its schedule. `planner/fusion/matmul_policy.py` compares that time with
`library_time` to decide whether to use our kernel at all.

The GPU's rates come from `cost_model.py`. This adds what depends on our tiles and pipeline.
The constants are fitted to an H100, and `benchmarks/matmul.py` checks them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from distfuse import cost_model
from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import WARP
from distfuse.codegen.matmul_operands import PANEL, Matmuls
from distfuse.codegen.schedulers.matmul import (
    TileLimits,
    TileParams,
    candidates,
    epilogue_threads,
    tile_limits,
)
from distfuse.hardware import GpuSpec
from distfuse.ir.guards import current
from distfuse.ir.op import Op, View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Leaf
from distfuse.ir.ops.reduce import TileReduce

# Fixed costs, as multiples of the GPU's launch latency. Split-K must first zero its counters.
_START, _ZERO_COUNTERS = 0.92, 1.5

# Times inside a multiprocessor, for which `GpuSpec` has no rates. They are for a tile of this size.
_TILE = 128 * 256
_READ_SHARED = 0.473  # a mainloop step's reads of shared memory
_EPILOGUE, _INSTRUCTION = 1.77, 0.243  # on seven warps: the base, and each instruction per element
_SPLIT_K_REDUCTION = 4.8  # passing the partial sums on to the next block
# Times to load one row of an operand's tile while all blocks are loading.
_LOAD, _MULTICAST = 0.261 / 256, 0.379 / 256
_STRADDLING = 2  # A load takes this many times as long if rows do not start on half a cache line.
# The latency of refilling a pipeline stage, and what a cluster adds to it.
_ROUND_TRIP, _ACROSS_CLUSTER = 0.9, 0.33
_SPARE_WAVES = 1.5
# A grouped matmul's waste in each group, in tiles, and what a step takes in addition (on an H200).
_RAGGED, _GROUPED_STEP = 0.35, 0.05
# A kernel this long meets the power limit. It then loses these fractions if it has fewer than four
# pipeline stages, and if it does not multicast.
_LONG, _FEW_STAGES, _NO_MULTICAST = 2000, 0.07, 0.02
_VERY_LONG, _LAG = 10000, 0.07  # Ours then falls behind cuBLAS, whatever its tiles.
_PROMOTION = 1.05  # cuBLAS takes this many times as long for float8 without fast accumulation.
_LONE_PROMOTION = 1.4  # Ours does with one warpgroup, as the tensor cores idle while that adds.

# The cost of an epilogue's ops, in instructions per element.
_INSTRUCTIONS: dict[Op, int] = dict.fromkeys([fn.SIGMOID, fn.TANH, fn.EXP], 4)
_INSTRUCTIONS |= dict.fromkeys([fn.ADD, fn.SUB, fn.MUL, fn.NEG, fn.MAXIMUM, fn.MINIMUM], 1)
_INSTRUCTIONS |= dict.fromkeys([fn.RELU, fn.CLAMP_MIN, fn.CLAMP_MAX], 1)
_INSTRUCTIONS |= dict.fromkeys([fn.LT, fn.LE, fn.GT, fn.GE, fn.EQ, fn.NE], 1)
_INSTRUCTIONS |= dict.fromkeys([fn.Where(), fn.ISNAN, fn.BITWISE_AND, fn.BITWISE_OR], 1)
_OTHER, _ACCESS = 20, 3  # any other function, and a load or a store


class Estimate(NamedTuple):
    time: float
    params: TileParams


class _Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int  # in 16-bit elements, since two float8 ones take as long to load and multiply
    limits: TileLimits
    straddles: bool
    is_fixed: bool
    element_bytes: int  # that the epilogue loads and stores for each element
    is_ragged: bool = False  # whether `rows` is only the mean of the batches'

    @staticmethod
    def of(matmuls: Matmuls, gpu: GpuSpec) -> _Problem:
        batches, rows, columns, depth = map(current, matmuls.extents)
        pitches = (current(x.pitch) for x in (matmuls.left, *matmuls.rights))
        straddles = any(pitch % (matmuls.k_tile // 2) for pitch in pitches)
        limits, depth = tile_limits(matmuls, gpu), -(-depth * PANEL // matmuls.k_tile)
        problem = _Problem(
            batches, rows, columns, depth, limits, straddles, matmuls.is_fixed, limits.itemsize
        )
        if not matmuls.groups:
            return problem
        # The offsets are unknown, so this takes the groups to be about equal.
        if matmuls.groups.cuts == "k":
            return problem._replace(depth=depth // matmuls.groups.padding // batches + 1)
        rows = -(-rows // matmuls.groups.padding)
        batches = min(matmuls.groups.count, rows)
        return problem._replace(batches=batches, rows=rows // batches, is_ragged=True)

    @property
    def nbytes(self) -> int:
        columns = self.limits.results * self.columns
        read, written = (self.rows + columns) * self.depth, self.rows * self.columns
        return self.batches * (2 * read + self.element_bytes * written)


def fastest(domain: Domain, gpu: GpuSpec) -> Estimate:
    return estimates(domain, gpu)[0]


def estimates(domain: Domain, gpu: GpuSpec) -> Sequence[Estimate]:
    """Returns one for each candidate, the fastest first."""
    assert domain.matmuls
    inner = [x.value.node.op for x in domain.elements if domain.operands[x]]
    moved = [*domain.streamed_inputs, *(x.target.value for x in domain.outputs)]
    accesses = len(moved) + len(domain.matmuls.results) - 2
    instructions = sum(map(_instructions, inner)) + _ACCESS * accesses
    instructions += sum(_reducing(x.target.value.node.op) for x in domain.partials)
    problem = _Problem.of(domain.matmuls, gpu)
    problem = problem._replace(element_bytes=sum(x.dtype.itemsize for x in moved))
    return _ranked(problem, instructions, gpu)


def library_time(matmuls: Matmuls, gpu: GpuSpec) -> float:
    p = _Problem.of(matmuls, gpu)
    time = cost_model.best_cublas_time(gpu, p.batches * p.rows * p.columns, p.depth, p.nbytes)
    return time * (_PROMOTION if matmuls.promotes else 1)


def _instructions(op: Op) -> int:
    if isinstance(op, View | Leaf | fn.Cast | fn.Copy):
        return 0
    return _INSTRUCTIONS.get(op, _OTHER if isinstance(op, fn.Function) else _ACCESS)


def _reducing(op: Op) -> int:
    assert isinstance(op, TileReduce)
    across_lanes = _ACCESS if op.dims == (1,) else 0
    return 1 + across_lanes + (0 if type(op) is TileReduce else _INSTRUCTIONS[fn.EXP])


@functools.lru_cache(maxsize=1024)  # a model repeats its layers
def _ranked(problem: _Problem, instructions: int, gpu: GpuSpec) -> Sequence[Estimate]:
    choices = candidates(problem.limits, gpu)
    timed = (Estimate(_time(problem, instructions, gpu, x), x) for x in choices)
    return sorted(timed, key=lambda estimate: estimate.time)


def _time(p: _Problem, instructions: int, gpu: GpuSpec, params: TileParams) -> float:
    (down, across), rows, width = params.cluster, params.rows, params.columns * p.limits.results
    row_tiles: float = -(-p.rows // (rows * down))
    if p.is_ragged:  # On average, half of a group's last tile is empty. Idle warps give some back.
        row_tiles = max(p.rows / (rows * down) + (_RAGGED if rows * down > PANEL else 0.5), 1)
    clusters = row_tiles * -(-p.columns // (params.columns * across))
    blocks = p.batches * clusters * down * across * params.split_k
    if params.split_k > 1 and blocks > gpu.multiprocessors:  # split-K only helps idle SMs
        return math.inf
    is_grouped = p.limits.groups > 0
    if across > 1 and width > rows > PANEL and not is_grouped:
        # Multicasting the smaller operand measured up to 10% slower.
        return math.inf
    if down * across > 1 and rows == 64 and not is_grouped:
        return math.inf  # On an H200, such clusters were up to 47% slower, and seldom faster.
    steps = -(-p.depth // (PANEL * params.split_k))
    waves: float = -(-blocks // gpu.multiprocessors)
    if is_grouped:  # Its tiles differ, and the blocks that finish early claim more of them.
        waves = max(blocks / gpu.multiprocessors + 0.5, 1)
    elif not p.is_fixed:  # the plan's other sizes may leave the last wave nearly empty
        waves = blocks / gpu.multiprocessors + _SPARE_WAVES
    load = _LOAD * (_STRADDLING if p.straddles else 1)
    # A mainloop step is bound by the tensor cores, shared memory, loads, multicast or latency.
    step = _overlapped(
        6,
        cost_model.mma_time(gpu, 2 * rows * width * PANEL),
        rows * (PANEL + width) / _TILE * _READ_SHARED,
        (rows / across + width / down) * load * blocks / (waves * gpu.multiprocessors),
        (rows * (across > 1) + width * (down > 1)) * _MULTICAST,
        (_ROUND_TRIP + _ACROSS_CLUSTER * (down * across > 1)) / params.num_stages,
    )
    step += is_grouped * _GROUPED_STEP
    step *= _LONE_PROMOTION if p.limits.accumulators > 1 and rows == 64 else 1
    epilogue = rows * params.columns / _TILE * (_EPILOGUE + _INSTRUCTION * instructions)
    epilogue *= math.sqrt(7 * WARP / epilogue_threads(p.limits, params))
    memory = cost_model.matmul_memory_time(gpu, p.nbytes)
    work = _overlapped(4, waves * _overlapped(2, steps * step, epilogue), memory)
    loss = _FEW_STAGES * (params.num_stages < 4 and not is_grouped) + _NO_MULTICAST * (
        down * across == 1
    )
    work *= 1 + loss * min(work / _LONG, 1) + _LAG * min(work / _VERY_LONG, 1)
    reduction = (params.split_k - 1) * rows * width / _TILE * _SPLIT_K_REDUCTION
    start = (_START + _ZERO_COUNTERS * (params.split_k > 1)) * gpu.launch_latency
    return start + work + epilogue + reduction


def _overlapped(sharpness: int, *times: float) -> float:
    """The time of concurrent activities: a p-norm, so somewhat more than the longest."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
