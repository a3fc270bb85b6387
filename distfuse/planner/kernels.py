"""Schedules and generates the kernels of one plan, through `codegen`.

A model repeats its layers, so many segments are structurally equal. The work is done once for each
`Segment.structural_hash`.
"""

from __future__ import annotations

from collections.abc import Hashable

from distfuse.codegen.generate import GeneratedKernel, generate
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.schedulers import choose_schedule
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec


class Kernels:
    """A cache for one plan. It must not serve another, which would lack the guards of a hit."""

    def __init__(self, gpu: GpuSpec) -> None:
        self._gpu = gpu
        self._schedules: dict[Hashable, tuple[Segment, Schedule]] = {}
        self._generated: dict[Hashable, GeneratedKernel] = {}

    def schedule(self, segment: Segment) -> Schedule:
        if known := self._schedules.get(segment.structural_hash):
            first, schedule = known
            return schedule.renamed(dict(zip(first.values, segment.values, strict=True)))
        schedule = choose_schedule(segment, self._gpu)
        self._schedules[segment.structural_hash] = segment, schedule
        return schedule

    def generate(
        self, segment: Segment, schedule: Schedule, *, follows: bool = False
    ) -> GeneratedKernel:
        """Equal segments get the same kernel, whose schedule names the first one's values.

        `follows` says that the previous step launches a kernel too, which allows PDL.
        """
        key = segment.structural_hash, follows
        if (kernel := self._generated.get(key)) is None:
            kernel = self._generated[key] = generate(segment, self._gpu, schedule, follows=follows)
        return kernel
