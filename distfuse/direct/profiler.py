"""`PythonProfiler`, which measures the fusions that run inside its `with` block."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import torch

from distfuse.frontend.inspect.profile import FusionProfile, Profiler
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.ir.errors import DistfuseError

ACTIVE: ContextVar[PythonProfiler | None] = ContextVar("profiler", default=None)


class PythonProfiler:
    """`auto_scheduled` is nvFuser's, which must be told what the executor here knows itself."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self._profile: FusionProfile | None = None

    def __enter__(self) -> Self:
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        ACTIVE.reset(self._token)

    @property
    def profile(self) -> FusionProfile:
        """The measurements of the last fusion that ran."""
        if self._profile is None:
            raise DistfuseError("There is no profile: no fusion ran in the profiler's block.")
        return self._profile

    def run(
        self, entry: FusionEntry, arguments: Sequence[Any], device: torch.device | None, user: bool
    ) -> list[Any]:
        """`user` says that a `KernelExecutor` runs it, whose kernels are all listed as "user"."""
        profiler = Profiler()
        outputs = profiler.run(entry.fusion, arguments, device)
        profile = profiler.result(entry.id, arguments, outputs)
        kernels = [replace(x, scheduler="user") if user else x for x in profile.kernel_profiles]
        self._profile = replace(profile, kernel_profiles=kernels)
        return outputs
