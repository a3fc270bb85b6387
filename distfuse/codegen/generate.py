"""The entry point of code generation: schedules, lowers and prints one segment.

`planner/kernels.py` calls `generate`, and puts the `GeneratedKernel` in a launch step of the host
IR.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from distfuse.codegen.kernel_ir import Array, Primitive, TensorMap
from distfuse.codegen.lowering.kernel import lower
from distfuse.codegen.printer import print_kernel
from distfuse.codegen.schedule import GRID, Schedule
from distfuse.codegen.schedulers import choose_schedule
from distfuse.codegen.segment import Segment
from distfuse.codegen.source import KernelSource
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int
from distfuse.ir.guards import current

_MAX_PDL_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class GeneratedKernel:
    """A kernel's source, and what the executor needs to launch it.

    The kernel's arguments are the segment's inputs, its outputs, and then `scratch`, the tensor
    maps in `maps`, and the symbolic `sizes`. Symmetric buffers are left out. Instead, the sizes
    follow the arena that the kernel receives from, if any, and the one that it sends through.
    """

    source: KernelSource
    grid: tuple[Int, ...]
    sizes: tuple[Int, ...]
    schedule: Schedule
    scratch: tuple[tuple[Array, bool], ...]  # workspaces, and whether each must start as zeros
    maps: tuple[
        tuple[int, TensorMap], ...
    ]  # each with the position of the argument that it describes


def generate(
    segment: Segment,
    gpu: GpuSpec,
    schedule: Schedule | None = None,
    *,
    follows: bool = False,
    triggers: bool = False,
    leads: bool = False,
) -> GeneratedKernel:
    """Generates the segment's kernel, with the heuristics' schedule unless one is given.

    A matmul or a small kernel that `follows` another uses programmatic dependent launch (PDL),
    which hides part of its launch latency. One that `triggers` lets such a kernel be launched while
    it runs. One that `leads` to a skinny matmul does so even before its own wait, so that the
    matmul's weights load during all kernels on the way.
    """
    schedule = schedule or choose_schedule(segment, gpu)
    kernel = lower(segment, schedule, gpu)
    if follows and gpu.has_pdl:
        nbytes = sum(current(value.type.nbytes) for value in (*segment.inputs, *segment.outputs))
        is_worth_it = (
            leads or schedule.scheduler in ("skinny", "matmul") or nbytes <= _MAX_PDL_BYTES
        )
        kernel = replace(kernel, uses_pdl=is_worth_it)
    kernel = replace(kernel, starts_next=leads and gpu.has_pdl)
    if triggers and gpu.has_pdl:
        kernel = replace(kernel, body=[Primitive("pdl_trigger"), *kernel.body])
    source, sizes = print_kernel(kernel)
    x, y, z = map(kernel.extent, GRID)
    grid = x * source.cluster, y, z
    maps = tuple(((*kernel.inputs, *kernel.outputs).index(m.array), m) for m in kernel.tensor_maps)
    return GeneratedKernel(
        source, grid, tuple(s.expr for s in sizes), schedule, kernel.scratch, maps
    )
