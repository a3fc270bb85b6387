"""The cost model: how long memory traffic, arithmetic and collectives take on given hardware.

Sharding propagation, chunking, the matmul policy and `explain` all take their times from here.
`codegen/schedulers/matmul_times.py` builds on it to rank the tile sizes of our own matmul.
Every time is in microseconds. A collective takes its link's latency, plus the bytes that a rank
receives on a ring divided by the link's bandwidth.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from distfuse.hardware import GpuSpec, Hardware, Link
from distfuse.ir.expr import Int
from distfuse.ir.guards import less
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.collectives import Collective
from distfuse.ir.ops.library import Library
from distfuse.ir.placement import Mesh
from distfuse.ir.tensor_type import TensorType

# The fractions of a GPU's peak rates that a memory-bound kernel and a typical library call reach.
_MEMORY_EFFICIENCY = Fraction("0.955")
_TENSOR_CORE_EFFICIENCY, _FLOAT32_EFFICIENCY = Fraction("0.708"), Fraction("0.746")
# The part of the launch latency that remains if a kernel is queued while another one runs.
_QUEUED_LAUNCH = Fraction("0.4")

# A large 16-bit matmul does better than a typical call. These are fitted to an H100, and some
# exceed 1: the boost clock is above the data sheet's, and the L2 cache takes part of the traffic.
_MMA_EFFICIENCY, _MATMUL_MEMORY_EFFICIENCY = 1.05624, 1.10448
_CUBLAS_MMA_EFFICIENCY, _CUBLAS_STORE_EFFICIENCY = 0.84429, 1.9403
_CUBLAS_START = 1.06  # as a multiple of the launch latency


@dataclass(frozen=True, slots=True, eq=False)
class Time:
    """An exact number of microseconds, which may depend on symbolic sizes.

    It is never rounded, so equal costs tie exactly, and sizes that two costs share cancel. A
    comparison that still depends on the sizes leaves a guard, so every rank decides alike for
    every call that its plan serves.
    """

    numerator: Int = 0
    denominator: int = 1

    def __add__(self, other: Time) -> Time:
        if self.is_zero or other.is_zero:
            return other if self.is_zero else self
        common = math.lcm(self.denominator, other.denominator)
        ours, theirs = (x.numerator * (common // x.denominator) for x in (self, other))
        return Time(ours + theirs, common)

    def __sub__(self, other: Time) -> Time:
        return self + other * -1

    def __mul__(self, factor: int | Fraction) -> Time:
        return Time(self.numerator * factor.numerator, self.denominator * factor.denominator)

    def __truediv__(self, divisor: int | Fraction) -> Time:
        return Time(self.numerator * divisor.denominator, self.denominator * divisor.numerator)

    def __lt__(self, other: Time) -> bool:
        return less(0, (other - self).numerator)

    @property
    def is_zero(self) -> bool:
        """Whether it is zero for all sizes. This leaves no guard."""
        return self.numerator == 0

    def microseconds(self, evaluate: Evaluate) -> float:
        return evaluate(self.numerator) / self.denominator


def launch_time(gpu: GpuSpec, *, queued: bool = False) -> Time:
    return Time(gpu.launch_latency) * (_QUEUED_LAUNCH if queued else 1)


def memory_time(gpu: GpuSpec, nbytes: Int) -> Time:
    return Time(nbytes, gpu.memory_bandwidth) / _MEMORY_EFFICIENCY


def arithmetic_time(gpu: GpuSpec, op: Library, operands: Sequence[TensorType]) -> Time:
    flops = op.flops(*(x.shape for x in operands))
    if operands and operands[0].dtype.itemsize <= 2:
        rate = gpu.tensor_core_flops * gpu.multiprocessors * 2 // operands[0].dtype.itemsize
        return Time(flops, rate) / _TENSOR_CORE_EFFICIENCY
    return Time(flops, gpu.float32_flops * gpu.multiprocessors) / _FLOAT32_EFFICIENCY


# These three choose among kernels for the present call's sizes, so they are plain floats.


def mma_time(gpu: GpuSpec, flops: int) -> float:
    """The time of one multiprocessor's tensor cores, while they are kept busy."""
    return flops / (_MMA_EFFICIENCY * gpu.tensor_core_flops)


def matmul_memory_time(gpu: GpuSpec, nbytes: int) -> float:
    return nbytes / (_MATMUL_MEMORY_EFFICIENCY * gpu.memory_bandwidth)


def best_cublas_time(gpu: GpuSpec, results: int, depth: int, nbytes: int) -> float:
    """A 16-bit matmul by cuBLAS, as if every tile were full and every multiprocessor busy."""
    flops = _CUBLAS_MMA_EFFICIENCY * gpu.tensor_core_flops * gpu.multiprocessors
    work = 2 * results * (depth / flops + 1 / (_CUBLAS_STORE_EFFICIENCY * gpu.memory_bandwidth))
    return _CUBLAS_START * gpu.launch_latency + max(work, matmul_memory_time(gpu, nbytes))


def transfer_time(link: Link, kind: type[Collective], ranks: int, operand_bytes: Int) -> Time:
    """The time of a collective among `ranks` ranks, without the link's latency."""
    return Time(operand_bytes, link.bandwidth) * kind.traffic(ranks)


@functools.lru_cache(maxsize=256)
def link_along(hardware: Hardware, mesh: Mesh, axis: int) -> Link:
    """The link for collectives along a mesh axis: that of the slowest of its groups."""
    groups = mesh.grid().movedim(axis, -1).reshape(-1, mesh.shape[axis]).tolist()
    return min(map(hardware.link_among, groups), key=lambda x: (x.bandwidth, -x.latency))
