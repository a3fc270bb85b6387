"""The whole way from a segment to a kernel's source."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.lowering.kernel import lower
from distfuse.codegen.printer import print_kernel
from distfuse.codegen.schedule import GRID, Schedule
from distfuse.codegen.schedulers import choose_schedule
from distfuse.codegen.segment import Segment
from distfuse.codegen.source import KernelSource
from distfuse.ir.expr import Int


@dataclass(frozen=True, slots=True)
class Generated:
    """Its arguments are the segment's inputs, then its outputs, then the `sizes`."""

    source: KernelSource
    grid: tuple[Int, ...]
    sizes: tuple[Int, ...]
    schedule: Schedule


def generate(segment: Segment, gpu: GpuSpec, schedule: Schedule | None = None) -> Generated:
    schedule = schedule or choose_schedule(segment, gpu)
    kernel = lower(segment, schedule, gpu)
    source, sizes = print_kernel(kernel)
    x, y, z = map(kernel.extent, GRID)
    return Generated(source, (x * source.cluster, y, z), tuple(s.expr for s in sizes), schedule)
