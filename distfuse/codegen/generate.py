"""The whole way from a segment to a kernel's source."""

from __future__ import annotations

from dataclasses import dataclass, replace

from distfuse.codegen.kernel_ir import Array, TensorMap
from distfuse.codegen.lowering.kernel import lower
from distfuse.codegen.printer import print_kernel
from distfuse.codegen.schedule import GRID, Schedule
from distfuse.codegen.schedulers import choose_schedule
from distfuse.codegen.segment import Segment
from distfuse.codegen.source import KernelSource
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int
from distfuse.ir.guards import current

_SMALL_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class GeneratedKernel:
    """Its arguments are the segment's inputs, its outputs, the `scratch`, `maps` and `sizes`."""

    source: KernelSource
    grid: tuple[Int, ...]
    sizes: tuple[Int, ...]
    schedule: Schedule
    scratch: tuple[tuple[Array, bool], ...]  # with whether it must hold zeros
    maps: tuple[tuple[int, TensorMap], ...]  # with the position of its input


def generate(
    segment: Segment, gpu: GpuSpec, schedule: Schedule | None = None, *, follows: bool = False
) -> GeneratedKernel:
    """A small kernel that `follows` another starts early, which hides part of its launch."""
    schedule = schedule or choose_schedule(segment, gpu)
    kernel = lower(segment, schedule, gpu)
    if follows and gpu.has_pdl:
        nbytes = sum(current(value.type.nbytes) for value in (*segment.inputs, *segment.outputs))
        kernel = replace(kernel, uses_pdl=nbytes <= _SMALL_BYTES)
    source, sizes = print_kernel(kernel)
    x, y, z = map(kernel.extent, GRID)
    grid = x * source.cluster, y, z
    maps = tuple((kernel.inputs.index(m.array), m) for m in kernel.maps)
    return GeneratedKernel(
        source, grid, tuple(s.expr for s in sizes), schedule, kernel.scratch, maps
    )
