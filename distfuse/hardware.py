"""The hardware that programs are planned for, as plain data, so that planning needs no GPU.

`runtime/backends/choice.py` describes the local GPU as a `GpuSpec`, for which kernels are
scheduled. Sharding instead reads a whole `Hardware` record that is the same on every machine,
because all ranks must choose the same collectives. `cost_model.py` turns the figures into times.

Times are in microseconds, and rates are per microsecond.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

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
    memory_bytes: int = 80 * 10**9
    is_measured: bool = False  # whether whole steps on it have calibrated the cost model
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
    """A cluster of equal nodes, each of which holds `ranks_per_node` consecutive ranks.

    `Hardware.preset` makes one, and printing it shows which of its figures are nominal.
    """

    gpu: GpuSpec
    intra_node: Link
    inter_node: Link  # of one GPU's network card
    ranks_per_node: int

    @staticmethod
    def preset(
        name: str,
        *,
        ranks_per_node: int = 8,
        memory_bytes: float | None = None,
        intra_node_bandwidth: float | None = None,
        inter_node_bandwidth: float | None = None,
    ) -> Hardware:
        """Returns nodes of "A100", "H100", "H200" or "B200" GPUs, with any figures of your own.

        A bandwidth is in bytes a second, in one direction, for one GPU.
        """
        if (made := PRESETS.get(str(name).upper())) is None:
            raise ValueError(f"The hardware presets are {', '.join(PRESETS)}, not {name!r}.")
        if type(ranks_per_node) is not int or ranks_per_node < 1:
            raise ValueError(f"ranks_per_node is a positive integer, not {ranks_per_node!r}.")

        def figure(option: str, given: float | None, unit: int, default: int) -> int:
            if given is None:
                return default
            if not (isinstance(given, int | float) and 1e6 <= given < math.inf):
                raise ValueError(f"{option} is counted in bytes, such as 80e9, not {given!r}.")
            return round(given / unit)

        gpu, inner, outer = made.gpu, made.intra_node, made.inter_node
        memory = figure("memory_bytes", memory_bytes, 1, gpu.memory_bytes)
        within = figure("intra_node_bandwidth", intra_node_bandwidth, 10**6, inner.bandwidth)
        between = figure("inter_node_bandwidth", inter_node_bandwidth, 10**6, outer.bandwidth)
        links = replace(inner, bandwidth=within), replace(outer, bandwidth=between)
        return Hardware(replace(gpu, memory_bytes=memory), *links, ranks_per_node)

    def link_among(self, ranks: Iterable[int]) -> Link:
        """Between nodes, NCCL runs a ring through each member's card, and a tree for latency."""
        members = Counter(rank // self.ranks_per_node for rank in ranks)
        if len(members) <= 1:
            return self.intra_node
        link, cards = self.inter_node, min(members.values())
        bandwidth = min(cards * link.bandwidth, max(self.intra_node.bandwidth, link.bandwidth))
        return Link(link.name, bandwidth, link.latency * (len(members) - 1).bit_length())

    def __str__(self) -> str:
        gpu, lines = self.gpu, [f"nodes of {self.ranks_per_node} {self.gpu.name} GPUs"]
        memory = f"{gpu.memory_bytes / 1e9:,.0f} GB at {gpu.memory_bandwidth / GB_PER_S:,.0f} GB/s"
        tflops = gpu.tensor_core_flops * gpu.multiprocessors / TFLOP_PER_S
        lines.append(f"nominal: {memory}, and {tflops:,.0f} TFLOP/s in 16 bits")
        for link in (self.intra_node, self.inter_node):
            rate = f"{link.bandwidth / GB_PER_S:,.4g} GB/s"
            lines.append(f"nominal: {link.name} at {rate}, after {link.latency} us")
        source = "measured on this GPU" if gpu.is_measured else "assumed to be as on an H100"
        return "\n  ".join([*lines, f"{source}: the shares of the GPU's rates that a step reaches"])


H100 = GpuSpec(
    "H100",
    multiprocessors=132,
    shared_bytes=227 * 1024,
    memory_bandwidth=3350 * GB_PER_S,
    tensor_core_flops=989 * TFLOP_PER_S // 132,
    float32_flops=67 * TFLOP_PER_S // 132,
    is_measured=True,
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
H200 = replace(H100, name="H200", memory_bandwidth=4800 * GB_PER_S, memory_bytes=141 * 10**9)
B200 = replace(
    H100,
    name="B200",
    multiprocessors=148,
    memory_bandwidth=7700 * GB_PER_S,
    tensor_core_flops=2250 * TFLOP_PER_S // 148,
    float32_flops=75 * TFLOP_PER_S // 148,
    memory_bytes=180 * 10**9,
    is_measured=False,
    has_wgmma=False,
)


def _nodes_of(gpu: GpuSpec, nvlink: int, infiniband: int) -> Hardware:
    """Takes the data sheets' GB/s in one direction. Collectives reach 80% and 90% of them."""
    within = Link("NVLink", nvlink * GB_PER_S * 8 // 10, latency=10)
    between = Link("InfiniBand", infiniband * GB_PER_S * 9 // 10, latency=25)
    return Hardware(gpu, within, between, ranks_per_node=8)


PRESETS = {
    "A100": _nodes_of(A100, 300, 25),
    "H100": _nodes_of(H100, 450, 50),
    "H200": _nodes_of(H200, 450, 50),
    "B200": _nodes_of(B200, 900, 50),
}
H100_CLUSTER = PRESETS["H100"]
