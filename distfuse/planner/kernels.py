"""The kernels of one plan. A model repeats its layers, so twin segments share the work on them."""

from __future__ import annotations

from collections.abc import Hashable

from distfuse.codegen.generate import GeneratedKernel, generate
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.schedulers import choose_schedule
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec


class Kernels:
    """It must not outlive its plan, which alone has the guards that the first twin left."""

    def __init__(self, gpu: GpuSpec) -> None:
        self._gpu = gpu
        self._schedules: dict[Hashable, tuple[Segment, Schedule]] = {}
        self._generated: dict[Hashable, GeneratedKernel] = {}

    def schedule(self, segment: Segment) -> Schedule:
        if known := self._schedules.get(segment.structural_hash):
            twin, schedule = known
            return schedule.renamed(dict(zip(twin.values, segment.values, strict=True)))
        schedule = choose_schedule(segment, self._gpu)
        self._schedules[segment.structural_hash] = segment, schedule
        return schedule

    def generate(
        self, segment: Segment, schedule: Schedule, *, follows: bool = False
    ) -> GeneratedKernel:
        """A twin gets the first one's kernel, whose schedule names that one's values."""
        key = segment.structural_hash, follows
        if (kernel := self._generated.get(key)) is None:
            kernel = self._generated[key] = generate(segment, self._gpu, schedule, follows=follows)
        return kernel
