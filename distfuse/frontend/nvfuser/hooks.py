"""Runs the `schedule` or `multidevice_schedule` hook of a definition.

`FusionDefinition` passes in its entry and a call's arguments, and gets back the entry to run. Few
definitions have a hook, so `scheduling/` and `multidevice/` are imported when one first runs.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch

from distfuse.frontend.handles import HandleOwner
from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.ir.errors import ScheduleError
from distfuse.lru import LruCache
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.tensor_spec import call_key

if TYPE_CHECKING:
    from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph

_MAX_CACHED_CALLS = 1024


class HookOwner(HandleOwner, Protocol):
    """What running a hook needs of a `FusionDefinition`."""

    schedule: Callable[[], None] | None
    multidevice_schedule: Callable[[], None] | None


class _SchedTarget(Protocol):
    """The object to which `fd.sched` forwards its calls while a hook runs."""

    HOOK: ClassVar[str]  # the hook's name
    METHODS: ClassVar[tuple[str, ...]]  # what that hook may call


_SCHED_TARGET: ContextVar[_SchedTarget | None] = ContextVar("sched_target", default=None)
_UNSIMPLIFIED_GRAPHS: weakref.WeakKeyDictionary[Fusion, UnsimplifiedGraph] = (
    weakref.WeakKeyDictionary()
)


class SchedOperators:
    """`fd.sched`. It refuses a call that the running hook does not support, so none is ignored."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        if (target := _SCHED_TARGET.get()) is None:
            raise ScheduleError(
                f"fd.sched.{name} works only in schedule() and multidevice_schedule()."
            )
        if name not in target.METHODS:
            raise ScheduleError(
                f"fd.sched.{name} is not available in {target.HOOK}(), which may use "
                f"{', '.join(target.METHODS)}."
            )
        return functools.partial(_call, target, name)


def _call(target: _SchedTarget, name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return getattr(target, name)(*args, **kwargs)
    except ScheduleError as error:
        raise ScheduleError(f"fd.sched.{name}: {error}.") from None
    except TypeError as error:
        raise TypeError(f"fd.sched.{name} cannot take these arguments: {error}") from error


class Hooks:
    """Calls a definition's hook once for each device and each layout of its inputs."""

    def __init__(self) -> None:
        self._entries: LruCache[Hashable, FusionEntry] = LruCache(_MAX_CACHED_CALLS)

    def run(
        self,
        fd: HookOwner,
        entry: FusionEntry,
        arguments: Sequence[Any],
        device: torch.device | None,
        *,
        override: bool,
        rerun: bool = False,
    ) -> FusionEntry:
        """Returns the entry to run in place of `entry`.

        `override` skips a `schedule` hook. `rerun` calls the hook even if its result is cached.
        """
        schedule, multidevice = fd.schedule, fd.multidevice_schedule
        if schedule and multidevice:
            raise AssertionError("A definition has schedule or multidevice_schedule, never both.")
        # Shardings decide what the arguments mean, so they cannot be overridden.
        hook = multidevice or (None if override else schedule)
        if hook is None:
            return entry
        key = _key(hook, entry, arguments, device)
        if not rerun and (known := self._entries.get(key)):
            return known
        if multidevice:
            entry = _run_multidevice_schedule(fd, hook, entry)
        else:
            entry = _run_schedule(fd, hook, entry, arguments, device)
        return self._entries.put(key, entry)

    def has_run(
        self,
        fd: HookOwner,
        entry: FusionEntry,
        arguments: Sequence[Any],
        device: torch.device | None,
    ) -> bool:
        return self._entries.get(_key(fd.schedule, entry, arguments, device)) is not None


def _key(
    hook: object, entry: FusionEntry, arguments: Sequence[Any], device: torch.device | None
) -> Hashable:
    """A schedule is made for one graph, so the key has everything that a graph depends on."""
    definition = entry.fusion.definition
    return hook, device, call_key(arguments, definition.by_value, definition.updated)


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

    with _forwarding_to(scheduler := UserScheduler(fd, ScheduledCall(entry, arguments, device))):
        hook()
    try:
        return scheduled(scheduler)
    except ScheduleError as error:
        raise ScheduleError(f"The schedule is refused: {error}.") from None


@contextlib.contextmanager
def _forwarding_to(target: _SchedTarget) -> Iterator[None]:
    token = _SCHED_TARGET.set(target)
    try:
        yield
    finally:
        _SCHED_TARGET.reset(token)


def _run_multidevice_schedule(
    fd: HandleOwner, hook: Callable[[], None], entry: FusionEntry
) -> FusionEntry:
    from distfuse.frontend.nvfuser.multidevice.annotator import ShardingAnnotator
    from distfuse.frontend.nvfuser.multidevice.translate import translate
    from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph

    if entry.fusion not in _UNSIMPLIFIED_GRAPHS:
        _UNSIMPLIFIED_GRAPHS[entry.fusion] = UnsimplifiedGraph(entry.records)
    annotator = ShardingAnnotator(fd, graph := _UNSIMPLIFIED_GRAPHS[entry.fusion])
    with _forwarding_to(annotator):
        hook()
    return entry_of(translate(graph, annotator.annotations)) if annotator.annotations else entry
