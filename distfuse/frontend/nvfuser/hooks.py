"""The `schedule` and `multidevice_schedule` hooks of a definition."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import torch

from distfuse.frontend.handles import HandleOwner
from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.ir.errors import ScheduleError
from distfuse.runtime.jit.aliasing import overlapping
from distfuse.runtime.jit.definition import NumberParameter
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, local_of

if TYPE_CHECKING:  # few definitions have a hook, so what serves one is imported when it first runs
    from distfuse.frontend.nvfuser.multidevice.annotator import ShardingAnnotator
    from distfuse.frontend.nvfuser.scheduling.scheduler import UserScheduler
    from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph

_MAX_SIGNATURES = 1024

_ANNOTATOR: ContextVar[ShardingAnnotator | UserScheduler | None] = ContextVar(
    "annotator", default=None
)
_ABSTRACT_GRAPHS: weakref.WeakKeyDictionary[Fusion, UnsimplifiedGraph] = weakref.WeakKeyDictionary()


class HookOwner(HandleOwner, Protocol):
    """What running a hook needs of a `FusionDefinition`."""

    schedule: Callable[[], None] | None
    multidevice_schedule: Callable[[], None] | None


class SchedOperators:
    """`fd.sched`. It refuses what the running hook cannot do, so that nothing is ignored."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        if (annotator := _ANNOTATOR.get()) is None:
            raise ScheduleError(
                f"fd.sched.{name} works only in schedule() and multidevice_schedule()."
            )
        if name not in annotator.METHODS:
            raise ScheduleError(
                f"fd.sched.{name} is not available in {annotator.HOOK}(), which may use "
                f"{', '.join(annotator.METHODS)}."
            )
        return functools.partial(_call, annotator, name)


def _call(
    annotator: ShardingAnnotator | UserScheduler, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return getattr(annotator, name)(*args, **kwargs)
    except ScheduleError as error:
        raise ScheduleError(f"fd.sched.{name}: {error}.") from None
    except TypeError as error:
        raise TypeError(f"fd.sched.{name} cannot take these arguments: {error}") from error


class Hooks:
    """Calls a definition's hook once for each device and each layout of its inputs."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, FusionEntry] = {}

    def run(
        self,
        fd: HookOwner,
        entry: FusionEntry,
        arguments: Sequence[Any],
        device: torch.device | None,
        *,
        override: bool,
        again: bool = False,
    ) -> FusionEntry:
        """What to run in place of `entry`."""
        schedule, multidevice = fd.schedule, fd.multidevice_schedule
        if schedule and multidevice:
            raise AssertionError("A definition has schedule or multidevice_schedule, never both.")
        # Shardings decide what the arguments mean, so they cannot be overridden.
        hook = multidevice or (None if override else schedule)
        if hook is None:
            return entry
        signature = _signature(hook, entry, arguments, device)
        if not again and (known := self._seen.get(signature)):
            return known
        if multidevice:
            entry = _run_multidevice_schedule(fd, hook, entry)
        else:
            entry = _run_schedule(fd, hook, entry, arguments, device)
        if len(self._seen) >= _MAX_SIGNATURES:
            self._seen.clear()
        self._seen[signature] = entry
        return entry

    def has_run(
        self,
        fd: HookOwner,
        entry: FusionEntry,
        arguments: Sequence[Any],
        device: torch.device | None,
    ) -> bool:
        return _signature(fd.schedule, entry, arguments, device) in self._seen


def _signature(
    hook: Any, entry: FusionEntry, arguments: Sequence[Any], device: torch.device | None
) -> Hashable:
    """With all else that a graph depends on, since a schedule is made for one graph."""
    pairs = zip(entry.fusion.definition.parameters, arguments)
    numbers = (repr(x) for p, x in pairs if isinstance(p, NumberParameter) and p.shapes_graph)
    updated = entry.fusion.definition.updated
    layouts = [*map(_layout, arguments)]
    strided = (local_of(x) if layout else None for x, layout in zip(arguments, layouts))
    return hook, device, updated and overlapping([*strided], updated), *layouts, *numbers


def _run_schedule(
    fd: HandleOwner,
    hook: Callable[[], None],
    entry: FusionEntry,
    arguments: Sequence[Any],
    device: torch.device | None,
) -> FusionEntry:
    from distfuse.frontend.nvfuser.scheduling.planning import scheduled
    from distfuse.frontend.nvfuser.scheduling.scheduled_call import ScheduledCall
    from distfuse.frontend.nvfuser.scheduling.scheduler import UserScheduler

    with _answering(scheduler := UserScheduler(fd, ScheduledCall(entry, arguments, device))):
        hook()
    try:
        return scheduled(scheduler)
    except ScheduleError as error:
        raise ScheduleError(f"The schedule is refused: {error}.") from None


@contextlib.contextmanager
def _answering(annotator: ShardingAnnotator | UserScheduler) -> Iterator[None]:
    token = _ANNOTATOR.set(annotator)
    try:
        yield
    finally:
        _ANNOTATOR.reset(token)


def _run_multidevice_schedule(
    fd: HandleOwner, hook: Callable[[], None], entry: FusionEntry
) -> FusionEntry:
    from distfuse.frontend.nvfuser.multidevice.annotator import ShardingAnnotator
    from distfuse.frontend.nvfuser.multidevice.translate import translate
    from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph

    if entry.fusion not in _ABSTRACT_GRAPHS:
        _ABSTRACT_GRAPHS[entry.fusion] = UnsimplifiedGraph(entry.records)
    annotator = ShardingAnnotator(fd, graph := _ABSTRACT_GRAPHS[entry.fusion])
    with _answering(annotator):
        hook()
    return entry_of(translate(graph, annotator.annotations)) if annotator.annotations else entry


def _layout(x: Any) -> Hashable:
    if type(x) is DistributedTensor:
        x = x.local
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return None
    return x.device, x.shape, x.stride(), x.data_ptr() % 16
