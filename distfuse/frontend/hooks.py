"""The `schedule` and `multidevice_schedule` hooks of a definition."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import torch

from distfuse.ir.errors import ScheduleError

_MAX_SIGNATURES = 1024


class SchedOperators:
    """`fd.sched`. It refuses every method, so that no schedule is ever silently ignored."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ScheduleError(
            f"fd.sched.{name}: user schedules are not supported yet. Pass "
            "override_user_schedule=True to have the fusion scheduled automatically, and in place "
            "of multidevice_schedule give define_tensor a sharding."
        )


class Hooks:
    """Calls a definition's hook once for each device and each layout of its inputs."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def run(
        self,
        fd: object,
        arguments: Sequence[Any],
        device: torch.device | None,
        *,
        override: bool,
        again: bool = False,
    ) -> None:
        schedule = getattr(fd, "schedule", None)
        multidevice = getattr(fd, "multidevice_schedule", None)
        if schedule and multidevice:
            raise AssertionError("A definition has schedule or multidevice_schedule, never both.")
        # Shardings decide what the arguments mean, so they cannot be overridden.
        hook = multidevice or (None if override else schedule)
        if hook is None:
            return
        signature = (hook, device, *map(_layout, arguments))
        if again or signature not in self._seen:
            hook()
            if len(self._seen) >= _MAX_SIGNATURES:
                self._seen.clear()
            self._seen.add(signature)


def _layout(x: Any) -> Hashable:
    x = getattr(x, "local", x)
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return None
    return x.device, x.shape, x.stride(), x.data_ptr() % 16
