"""The hardware that programs are planned for, as plain data, so that planning needs no GPU.

`runtime/backends/choice.py` describes the local GPU as a `GpuSpec`, for which kernels are
scheduled. Sharding instead reads a whole `Hardware` record that is the same on every machine,
because all ranks must choose the same collectives. `cost_model.py` turns the figures into times.

Times are in microseconds, and rates are per microsecond.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

GB_PER_S, TFLOP_PER_S = 10**3, 10**6


@dataclass(frozen=True, slots=True)
class GpuSpec:
    """One GPU. Its rates are the data sheet's peaks, of which real kernels reach a fraction."""

    name: str
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block can have
    memory_bandwidth: int
    tensor_core_flops: int  # of one multiprocessor, on dense 16-bit operands
    float32_flops: int  # of one multiprocessor, without tensor cores
    launch_latency: int = 5
    max_cluster: int = 1  # how many blocks can write to each other's shared memory
    has_pdl: bool = False  # programmatic dependent launch
    has_tma: bool = False
    has_wgmma: bool = False


@dataclass(frozen=True, slots=True)
class Link:
    """An interconnect, as a collective sees it."""

    name: str
    bandwidth: int  # at which each rank receives
    latency: int  # of one collective


@dataclass(frozen=True, slots=True)
class Hardware:
    """A cluster of equal nodes, each of which holds `ranks_per_node` consecutive ranks."""

    gpu: GpuSpec
    intra_node: Link
    inter_node: Link
    ranks_per_node: int

    def link_among(self, ranks: Iterable[int]) -> Link:
        nodes = {rank // self.ranks_per_node for rank in ranks}
        return self.inter_node if len(nodes) > 1 else self.intra_node


H100 = GpuSpec(
    "H100",
    multiprocessors=132,
    shared_bytes=227 * 1024,
    memory_bandwidth=3350 * GB_PER_S,
    tensor_core_flops=989 * TFLOP_PER_S // 132,
    float32_flops=67 * TFLOP_PER_S // 132,
    max_cluster=8,
    has_pdl=True,
    has_tma=True,
    has_wgmma=True,
)
A100 = GpuSpec(
    "A100",
    multiprocessors=108,
    shared_bytes=163 * 1024,
    memory_bandwidth=2039 * GB_PER_S,
    tensor_core_flops=312 * TFLOP_PER_S // 108,
    float32_flops=195 * TFLOP_PER_S // 1080,
)
H100_CLUSTER = Hardware(
    H100,
    intra_node=Link("NVLink", 360 * GB_PER_S, latency=10),
    inter_node=Link("InfiniBand", 45 * GB_PER_S, latency=25),
    ranks_per_node=8,
)
