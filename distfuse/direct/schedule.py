"""`fd.sched`: the calls that schedule many tensors at once, and the automatic schedulers.

Those that concern one tensor are methods of `TensorView`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from distfuse.direct.enums import ParallelType
from distfuse.direct.executors import Runner
from distfuse.direct.fusion import Fusion, innermost
from distfuse.direct.kernels import AppliedScheduler
from distfuse.direct.values import TensorView, checked
from distfuse.frontend.nvfuser.scheduling.automatic import AutomaticScheduling
from distfuse.frontend.nvfuser.scheduling.parameters import HeuristicParams
from distfuse.frontend.nvfuser.scheduling.scheduled_call import ScheduledCall
from distfuse.frontend.nvfuser.scheduling_enums import SchedulerType
from distfuse.frontend.trace.records import Ref
from distfuse.ir.errors import ScheduleError


def transform_like(reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()) -> None:
    """Gives the selected tensors, or all, the splits, merges and order of the reference."""
    _apply("transform_like", reference_tv, _refs(reference_tv, selected_tensors))


def parallelize_like(
    reference_tv: TensorView,
    pos: int = -1,
    selected_tensors: Sequence[TensorView] = (),
    selected_parallel_types: Collection[ParallelType] = (),
    propagate_padding: bool = True,
) -> None:
    """Parallelizes the loops that match the reference's first `pos`, as those are."""
    kinds = tuple(checked(kind, ParallelType) for kind in selected_parallel_types)
    selected = _refs(reference_tv, selected_tensors)
    _apply("propagate_parallel_types", reference_tv, pos, selected, kinds)


def inline_most(selected_tensors: Sequence[TensorView] = ()) -> None:
    """Makes the selected tensors, or all, share as many loops with their readers as they can."""
    if selected_tensors:
        refs = _refs(selected_tensors[0], selected_tensors)
        selected_tensors[0]._fd.schedule("inline_most", refs)
    else:
        innermost("fd.sched.inline_most").recording.schedule("inline_most", ())


def inline_at(
    reference_tv: TensorView,
    pos: int = -1,
    best_effort: bool = False,
    selected_tensors: Sequence[TensorView] = (),
) -> None:
    """Makes them share the loops that match the reference's first `pos`."""
    _apply("inline_at", reference_tv, pos, best_effort, _refs(reference_tv, selected_tensors))


def bounded_transform_backward(
    from_: TensorView, pos: int, to: Sequence[TensorView], propagate_parallel_type: bool = False
) -> None:
    """`transform_like`, and perhaps `parallelize_like`, for tensors between `to` and `from_`."""
    _apply("bounded_transform_backward", from_, pos, _refs(from_, to), propagate_parallel_type)


def warp_specialize(tv: TensorView, *args: object, **kwargs: object) -> None:
    """Warns that it has no effect: the threads that read a tile also wait for its load."""
    _apply("warp_specialize", tv)


def can_schedule(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> tuple[bool, str]:
    """Whether the scheduler takes the fusion, and if not, the reason."""
    return _automatic(fusion, inputs).can_schedule(scheduler_type)


def find_compatible_schedulers(fusion: Fusion, inputs: Sequence[Any]) -> list[SchedulerType]:
    return _automatic(fusion, inputs).find_compatible_schedulers()


def compute_heuristics(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> HeuristicParams:
    """The scheduler's choices, which may be edited and then passed to `schedule`."""
    return _automatic(fusion, inputs).compute_heuristics(scheduler_type)


def schedule(
    fusion: Fusion,
    scheduler_type: SchedulerType,
    inputs: Sequence[Any] | HeuristicParams | None = None,
    heuristic_params: HeuristicParams | None = None,
) -> HeuristicParams:
    """Applies a scheduler for `manual_execute`, with these parameters or those for these inputs."""
    given = inputs if heuristic_params is None else heuristic_params
    if given is None:
        raise TypeError("schedule takes either inputs or heuristic_params.")
    if not isinstance(given, HeuristicParams):
        given = compute_heuristics(fusion, scheduler_type, given)
    checked(fusion, Fusion).scheduler = AppliedScheduler(scheduler_type, given)
    return given


def _automatic(fusion: Fusion, inputs: Sequence[Any]) -> AutomaticScheduling:
    runner = Runner(checked(fusion, Fusion).recording.snapshot())
    return AutomaticScheduling(ScheduledCall(runner.snapshot.entry, runner.arguments(inputs), None))


def _apply(method: str, tensor: TensorView, *arguments: Any) -> None:
    checked(tensor, TensorView)._fd.schedule(method, tensor._ref, *arguments)


def _refs(reference: TensorView, tensors: Sequence[TensorView]) -> tuple[Ref, ...]:
    recording = checked(reference, TensorView)._fd
    if any(checked(tensor, TensorView)._fd is not recording for tensor in tensors):
        raise ScheduleError("The tensors belong to different fusions.")
    return tuple(tensor._ref for tensor in tensors)
