"""nvFuser's public parameter classes, which `heuristics.py` fills in and a hook edits.

They also have fields that mean nothing here, so that nvFuser's programs run. Each class lists in
`_effective` the fields that can shape a kernel.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar

from distfuse.frontend.data_type import DataType
from distfuse.frontend.nvfuser.scheduling_enums import ParallelType
from distfuse.ir.errors import ScheduleError

_UNSET = -1  # a launch dimension that has not been given


@dataclass
class Parameters:
    """A base class that tracks which fields the user sets, and warns if one has no effect.

    Assigning a nested group, such as `lparams`, copies its values into the existing group.
    """

    _effective: ClassVar[Collection[str]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (x.name for x in fields(self)):
            raise AttributeError(f"{type(self).__name__} has no parameter {name}.")
        if name not in vars(self):  # by the constructor
            vars(self)[name] = value
        elif ignored := self._assign(name, value):
            names, verb = ", ".join(ignored), "have" if ignored[1:] else "has"
            warnings.warn(f"{type(self).__name__}: {names} {verb} no effect here.", stacklevel=2)

    def _assign(self, name: str, value: Any) -> list[str]:
        """Sets a field, and returns the names of the fields whose change has no effect."""
        old = getattr(self, name)
        if isinstance(old, Parameters):
            if type(value) is not type(old):
                raise ScheduleError(f"{name} must be a {type(old).__name__}, not {value!r}.")
            return [f"{name}.{x}" for x in old._take(value)]
        if name in self._effective:
            kind = type(old) if isinstance(old, Enum) else int
            if type(value) is not kind or (isinstance(value, int) and value < 1):
                wanted = "positive int" if kind is int else kind.__name__
                raise ScheduleError(f"{name} must be a {wanted}, not {value!r}.")
            vars(self)["_edited"] = {*edited(self), name}
        vars(self)[name] = value
        return [] if name in self._effective else [name]

    def _take(self, other: Parameters) -> list[str]:
        given = ((x.name, getattr(other, x.name), x.default) for x in fields(self))
        return [
            ignored
            for name, value, default in given
            if not value == default == _UNSET
            and (name in self._effective or value != getattr(self, name))
            for ignored in self._assign(name, value)
        ]


def edited(parameters: Parameters) -> Collection[str]:
    """The effective fields that the user has set."""
    names: Collection[str] = vars(parameters).get("_edited", ())
    return names


def edits(parameters: Parameters) -> dict[str, int]:
    """The effective fields that the user has set, with their values."""
    return {name: getattr(parameters, name) for name in edited(parameters)}


def copy_edits(source: Parameters, target: Parameters) -> None:
    """Sets in `target` the fields that the user has set in `source`, and in its nested groups."""
    for name, value in edits(source).items():
        setattr(target, name, value)
    for name, group in vars(source).items():
        if isinstance(group, Parameters) and hasattr(target, name):
            copy_edits(group, getattr(target, name))


def report(parameters: Parameters, **values: Any) -> None:
    """Fills in a scheduler's own choices, which do not count as edits."""
    vars(parameters).update(values)


def offer(parameters: Parameters, **values: int) -> None:
    """Like `report`, and also makes these the only fields that have an effect."""
    report(parameters, **values, _effective=tuple(values))


@dataclass
class LaunchParams(Parameters):
    _effective = ("bdimx", "bdimy")

    gdimx: int = _UNSET
    gdimy: int = _UNSET
    gdimz: int = _UNSET
    bdimx: int = _UNSET
    bdimy: int = _UNSET
    bdimz: int = _UNSET


@dataclass
class CompileParams(Parameters):
    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False


@dataclass
class SchedulerHyperParameters(Parameters):
    """Overrides for the automatic schedulers. Only the fields that a hook sets count."""

    _effective = (
        *("vectorize_factor", "unroll_factor"),
        *("threads_per_block_min", "threads_per_block_max"),
    )

    vectorize_factor: int = 1
    unroll_factor: int = 1
    threads_per_block_min: int = 1
    threads_per_block_max: int = 1


@dataclass
class HeuristicParams(Parameters):
    lparams: LaunchParams = field(default_factory=LaunchParams)
    cparams: CompileParams = field(default_factory=CompileParams)


@dataclass
class PointwiseParams(HeuristicParams):
    _effective = ("vectorization_factor", "unroll_factor_inner")

    break_point: int = 0
    split_block: bool = False
    split_grid_y_dim: bool = False
    flip_grid_binding: bool = False
    vectorization_factor: int = 1
    unroll_factor_inner: int = 1
    unroll_factor_outer: int = 1


@dataclass
class ReductionParams(HeuristicParams):
    _effective = (
        *("unroll_factor_inner_reduction", "unroll_factor_top_of_vectorization"),
        "unroll_factor_iter_dom",
    )

    fastest_dim: bool = False
    persistent_kernel: bool = False
    project_persistent_buffers: bool = False
    schedule_3D: bool = False
    flip_grid: bool = False
    multiple_reds_per_blk: bool = False
    static_bdimx: bool = False
    static_bdimy: bool = False
    compute_persistent_buffer_with_first_consumer: bool = False
    combined_inner_outer: bool = False
    combined_split_grid_inner_dim: bool = False
    tidx_for_outer_reduction: bool = False
    vectorization_factor_outer: int = 1
    vectorization_factor_tmp_gmem_write: int = 1

    cross_block_inner_reduction: bool = False
    cross_grid_inner_reduction: bool = False
    unroll_factor_inner_reduction: int = 1
    unroll_factor_top_of_vectorization: int = 1
    vectorize_inner_reduction: bool = False
    split_grid_dim_inner_reduction: bool = False
    pad_inner_reduction_to_warp: bool = False
    batches_per_block_inner_reduction: int = 1
    block_dim_inner_reduction: ParallelType = ParallelType.serial
    block_dim_inner_reduction_extra: ParallelType = ParallelType.serial
    grid_dim_inner_reduction: ParallelType = ParallelType.serial

    cross_block_outer_reduction: bool = False
    cross_grid_outer_reduction: bool = False
    unroll_factor_outer_reduction: int = 1
    pad_outer_reduction_to_warp: bool = False
    batches_per_block_outer_reduction: int = 1
    block_dim_outer_reduction: ParallelType = ParallelType.serial
    grid_dim_outer_reduction: ParallelType = ParallelType.serial

    unroll_factor_iter_dom: int = 1
    vectorize_iter_dom: bool = False
    split_grid_dim_iter_dom_inner: bool = False
    split_grid_dim_iter_dom_outer: bool = False
    block_dim_iter_dom: ParallelType = ParallelType.serial
    grid_dim_iter_dom: ParallelType = ParallelType.serial
