"""How long a matrix product would take, with each choice of tiles and by cuBLAS.

Times are in microseconds. The constants are fitted to an H100; `benchmarks/matmul.py` checks them.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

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

_TILE = 128 * 256  # elements, of which the next constants speak
_MULTIPLY, _READ_SHARED = 0.53, 0.473  # a step
_KEEP, _INSTRUCTION = 1.77, 0.243  # finishing, by seven warps
_RELAY = 4.8  # sums, to the next part
_LOAD, _MULTICAST = 0.261 / 256, 0.379 / 256  # a row of an operand's tile, with all blocks at it
_STRADDLING = 2  # times as long, if rows do not start on half a cache line
_ROUND_TRIP, _ACROSS_CLUSTER = 0.9, 0.33  # of a slot
_START, _ZERO_COUNTERS = 4.6, 7.5
_SPARE_TURNS = 1.5
_BYTES_RATE = 3.7e6
# A long kernel meets the power limit. It then loses by a ring of three, and by loading unshared.
_LONG, _SHORT_RING, _UNSHARED = 2000, 0.07, 0.02
_VERY_LONG, _LAG = 10000, 0.07  # ours then falls behind cuBLAS, whatever its tiles
_LIBRARY_START, _LIBRARY_RATE, _LIBRARY_STORE_RATE = 5.3, 835e6 / 132, 6.5e6

_INSTRUCTIONS = dict.fromkeys([fn.SIGMOID, fn.TANH, fn.EXP], 4)
_INSTRUCTIONS |= dict.fromkeys([fn.ADD, fn.SUB, fn.MUL, fn.NEG, fn.MAXIMUM, fn.MINIMUM], 1)
_INSTRUCTIONS |= dict.fromkeys([fn.RELU, fn.CLAMP_MIN, fn.CLAMP_MAX], 1)
_INSTRUCTIONS |= dict.fromkeys([fn.LT, fn.LE, fn.GT, fn.GE, fn.EQ, fn.NE], 1)
_OTHER, _ACCESS = 20, 3  # instructions' worth


class Estimate(NamedTuple):
    time: float
    params: TileParams


class _Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    form: TileLimits
    straddles: bool
    is_fixed: bool

    @staticmethod
    def of(p: Matmuls) -> _Problem:
        batches, rows, columns, depth = map(current, p.extents)
        straddles = any(current(x.pitch) % (PANEL // 2) for x in (p.left, *p.rights))
        return _Problem(batches, rows, columns, depth, tile_limits(p), straddles, p.is_fixed)

    @property
    def memory_time(self) -> float:
        columns = self.form.results * self.columns
        read, written = (self.rows + columns) * self.depth, self.rows * self.columns
        return self.batches * (2 * read + self.form.itemsize * written) / _BYTES_RATE


def fastest(domain: Domain, gpu: GpuSpec) -> Estimate:
    assert domain.matmuls
    inner = [x.value.node.op for x in domain.elements if domain.operands[x]]
    accesses = domain.streamed_inputs + len(domain.outputs) + len(domain.matmuls.results) - 2
    instructions = sum(map(_instructions, inner)) + _ACCESS * accesses
    return _fastest(_Problem.of(domain.matmuls), instructions, gpu)


def library_time(matmuls: Matmuls, gpu: GpuSpec) -> float:
    """At its best, as if every tile were full and every multiprocessor busy."""
    p = _Problem.of(matmuls)
    results = p.batches * p.rows * p.columns
    work = 2 * results * (p.depth / (_LIBRARY_RATE * gpu.multiprocessors) + 1 / _LIBRARY_STORE_RATE)
    return _LIBRARY_START + max(work, p.memory_time)


def _instructions(op: Op) -> int:
    if isinstance(op, View | Leaf | fn.Cast | fn.Copy):
        return 0
    return _INSTRUCTIONS.get(op, _OTHER) if isinstance(op, fn.Function) else _ACCESS


@functools.lru_cache(maxsize=1024)  # a model repeats its layers
def _fastest(problem: _Problem, instructions: int, gpu: GpuSpec) -> Estimate:
    choices = candidates(problem.form, gpu)
    estimates = (Estimate(_time(problem, instructions, gpu, x), x) for x in choices)
    return min(estimates, key=lambda estimate: estimate.time)


def _time(p: _Problem, instructions: int, gpu: GpuSpec, params: TileParams) -> float:
    (down, across), rows, width = params.cluster, params.rows, params.columns * p.form.results
    clusters = -(-p.rows // (rows * down)) * -(-p.columns // (params.columns * across))
    blocks = p.batches * clusters * down * across * params.split_k
    if params.split_k > 1 and blocks > gpu.multiprocessors:  # such blocks overlap nothing
        return math.inf
    if across > 1 and width > rows > PANEL:  # sharing the smaller operand measured up to 10% slower
        return math.inf
    steps = -(-p.depth // (PANEL * params.split_k))
    turns: float = -(-blocks // gpu.multiprocessors)
    if not p.is_fixed:  # the plan's other sizes may leave a last turn nearly empty
        turns = blocks / gpu.multiprocessors + _SPARE_TURNS
    load = _LOAD * (_STRADDLING if p.straddles else 1)
    step = _overlapped(
        6,
        rows * width / _TILE * _MULTIPLY,
        rows * (PANEL + width) / _TILE * _READ_SHARED,
        (rows / across + width / down) * load * blocks / (turns * gpu.multiprocessors),
        (rows * (across > 1) + width * (down > 1)) * _MULTICAST,
        (_ROUND_TRIP + _ACROSS_CLUSTER * (down * across > 1)) / params.num_stages,
    )
    finish = rows * params.columns / _TILE * (_KEEP + _INSTRUCTION * instructions)
    finish *= math.sqrt(7 * WARP / epilogue_threads(p.form, params))
    work = _overlapped(4, turns * _overlapped(2, steps * step, finish), p.memory_time)
    loss = _SHORT_RING * (params.num_stages < 4) + _UNSHARED * (down * across == 1)
    work *= 1 + loss * min(work / _LONG, 1) + _LAG * min(work / _VERY_LONG, 1)
    relays = (params.split_k - 1) * rows * width / _TILE * _RELAY
    return _START + work + finish + relays + _ZERO_COUNTERS * (params.split_k > 1)


def _overlapped(sharpness: int, *times: float) -> float:
    """Somewhat more than the longest."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
