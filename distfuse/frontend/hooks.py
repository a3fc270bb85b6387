"""The `schedule` and `multidevice_schedule` hooks of a definition."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from distfuse.frontend.cache import entry_of
from distfuse.frontend.multidevice.annotator import Annotator
from distfuse.frontend.multidevice.outline import Outline
from distfuse.frontend.multidevice.translate import translate
from distfuse.ir.errors import ScheduleError
from distfuse.runtime.distributed_tensor import DistributedTensor
from distfuse.runtime.fusion import Fusion
from distfuse.runtime.fusion_cache import Entry

_MAX_SIGNATURES = 1024

_ANNOTATOR: ContextVar[Annotator | None] = ContextVar("annotator", default=None)
_OUTLINES = weakref.WeakKeyDictionary[Fusion, Outline]()


class SchedOperators:
    """`fd.sched`. It refuses what the running hook cannot do, so that nothing is ignored."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        if (annotator := _ANNOTATOR.get()) is None:
            raise ScheduleError(
                f"fd.sched.{name}: user schedules are not supported yet, so fd.sched works only in "
                "multidevice_schedule(). Pass override_user_schedule=True to have the fusion "
                "scheduled automatically."
            )
        if name not in annotator.METHODS:
            raise ScheduleError(
                f"fd.sched.{name} is not available in multidevice_schedule(), which may use "
                f"{', '.join(annotator.METHODS)}."
            )
        return functools.partial(_call, annotator, name)


def _call(annotator: Annotator, name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return getattr(annotator, name)(*args, **kwargs)
    except ScheduleError as error:
        raise ScheduleError(f"fd.sched.{name}: {error}.") from None


class Hooks:
    """Calls a definition's hook once for each device and each layout of its inputs."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Entry] = {}

    def run(
        self,
        fd: Any,
        entry: Entry,
        arguments: Sequence[Any],
        device: torch.device | None,
        *,
        override: bool,
        again: bool = False,
    ) -> Entry:
        """What to run in place of `entry`."""
        schedule, multidevice = fd.schedule, fd.multidevice_schedule
        if schedule and multidevice:
            raise AssertionError("A definition has schedule or multidevice_schedule, never both.")
        # Shardings decide what the arguments mean, so they cannot be overridden.
        hook = multidevice or (None if override else schedule)
        if hook is None:
            return entry
        signature = (hook, device, *map(_layout, arguments))
        if not again and (known := self._seen.get(signature)):
            return known
        if multidevice:
            entry = _annotated(fd, entry)
        else:
            hook()
        if len(self._seen) >= _MAX_SIGNATURES:
            self._seen.clear()
        self._seen[signature] = entry
        return entry


def _annotated(fd: Any, entry: Entry) -> Entry:
    if entry.fusion not in _OUTLINES:
        _OUTLINES[entry.fusion] = Outline(entry.records)
    annotator = Annotator(fd, outline := _OUTLINES[entry.fusion])
    token = _ANNOTATOR.set(annotator)
    try:
        fd.multidevice_schedule()
    finally:
        _ANNOTATOR.reset(token)
    return entry_of(translate(outline, annotator.nests)) if annotator.nests else entry


def _layout(x: Any) -> Hashable:
    if type(x) is DistributedTensor:
        x = x.local
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return None
    return x.device, x.shape, x.stride(), x.data_ptr() % 16
