"""An automatic scheduler's choices, under nvFuser's names, for a hook to edit."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distfuse.codegen.domain import Domain, find_domain
from distfuse.codegen.generate import generate
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.schedule import Binding, Memory, Nest, Schedule, Stage
from distfuse.codegen.schedulers import columns, rows
from distfuse.codegen.schedulers.accesses import misalignment, streams, vector_width
from distfuse.codegen.segment import Segment
from distfuse.ir.errors import ScheduleError
from distfuse.ir.guards import current
from distfuse.plan import host_ir as h

_LAUNCH = "gdimx gdimy gdimz bdimx bdimy bdimz"
_COMPILE = "index_type maxrregcount enable_magic_zero enable_ptxas_verbose"
_POINTWISE = "break_point split_block split_grid_y_dim flip_grid_binding unroll_factor_outer"
_REDUCTION = """
    fastest_dim persistent_kernel project_persistent_buffers schedule_3D flip_grid
    multiple_reds_per_blk unroll_factor_top_of_vectorization static_bdimx static_bdimy
    compute_persistent_buffer_with_first_consumer combined_inner_outer combined_split_grid_inner_dim
    tidx_for_outer_reduction vectorization_factor_outer vectorization_factor_tmp_gmem_write
    vectorize_inner_reduction split_grid_dim_inner_reduction block_dim_inner_reduction_extra
    pad_inner_reduction_to_warp pad_outer_reduction_to_warp unroll_factor_iter_dom
    vectorize_iter_dom block_dim_iter_dom grid_dim_iter_dom split_grid_dim_iter_dom_inner
    split_grid_dim_iter_dom_outer
    cross_block_inner_reduction cross_grid_inner_reduction unroll_factor_inner_reduction
    batches_per_block_inner_reduction block_dim_inner_reduction grid_dim_inner_reduction
    cross_block_outer_reduction cross_grid_outer_reduction unroll_factor_outer_reduction
    batches_per_block_outer_reduction block_dim_outer_reduction grid_dim_outer_reduction
"""


class Parameters:
    """Those without a meaning here read as None, and warn when they are set."""

    def __init__(self, meaningful: Mapping[str, Any], others: str) -> None:
        vars(self).update(dict.fromkeys(others.split()), **meaningful, _first=dict(meaningful))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            raise AttributeError(f"These scheduler parameters have no {name}.")
        if not isinstance(self._first.get(name), int):
            warnings.warn(f"The scheduler parameter {name} has no effect here.", stacklevel=2)
        elif type(value) is not int or value < 1:
            raise ScheduleError(f"{name} must be a positive int, not {value!r}.")
        else:
            vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"These scheduler parameters have no {name}.")

    def __repr__(self) -> str:
        return f"Parameters({', '.join(f'{name}={vars(self)[name]}' for name in self._first)})"


class Heuristics:
    """Of the first kernel of a program. A second one only adds up partial results."""

    def __init__(self, program: h.Program, gpu: GpuSpec) -> None:
        self._program, self._gpu = program, gpu
        launches = [step for step in program.steps if isinstance(step, h.Launch)]
        domain = find_domain(launches[0].segment) if launches else None
        if domain is None or (domain.reductions and domain.partials):
            raise ScheduleError("this fusion's kernel has no parameters to edit")
        self._launch, self._domain, segment = launches[0], domain, launches[0].segment
        self._by_column = len(domain.roots) == 2 and columns.suits(segment, domain)
        x, y, _ = self._launch.kernel.source.block
        if len(domain.roots) == 1:
            names, block = ("vectorization_factor", "unroll_factor_inner"), {"bdimx": x}
        elif self._by_column:
            names = "unroll_factor_iter_dom", "unroll_factor_inner_reduction"
            block = {"bdimx": x, "bdimy": y}
        else:
            names = "unroll_factor_inner_reduction", "unroll_factor_top_of_vectorization"
            block = {"bdimx": x, "bdimy": y}
        loops = max((s.nest.loops for s in self._launch.kernel.schedule.stages), key=len)
        extents = {loop.binding: current(loop.axis.extent) for loop in loops}
        factors = dict(zip(names, (extents.get(b, 1) for b in (Binding.VECTOR, Binding.UNROLL))))
        groups = {"lparams": Parameters(block, _LAUNCH), "cparams": Parameters({}, _COMPILE)}
        others = _POINTWISE if len(domain.roots) == 1 else _REDUCTION
        self.parameters, self._names = Parameters(factors | groups, others), names
        self._defaults = self._choices()

    def program(self) -> h.Program:
        if self._choices() == self._defaults:
            return self._program
        segment = self._launch.segment
        edited = h.Launch(segment, generate(segment, self._gpu, self._schedule(segment)))
        steps = (edited if step is self._launch else step for step in self._program.steps)
        return replace(self._program, steps=tuple(steps))

    def _choices(self) -> tuple[int, ...]:
        launch = self.parameters.lparams
        return *(getattr(self.parameters, x) for x in self._names), launch.bdimx, launch.bdimy or 1

    def _schedule(self, segment: Segment) -> Schedule:
        domain, (vector, unroll, x, y) = self._domain, self._choices()
        _check_vector(segment, domain, vector, along=0 if self._by_column else -1)
        if self._by_column:
            return columns.build(domain, columns.ColumnParams(vector, x, y, unroll, 0))
        if len(domain.roots) == 2:
            return rows.build(segment, domain, rows.RowParams(vector, 0, x, unroll, None, y))
        nest = Nest.over(*domain.roots).tile(0, unroll, x, vector)
        nest = nest.bind(Binding.GRID_X, Binding.UNROLL, Binding.BLOCK_X, Binding.VECTOR)
        targets = tuple(work.target for work in domain.outputs)
        return Schedule("pointwise", (Stage(targets, nest, Memory.GLOBAL),))


def _check_vector(segment: Segment, domain: Domain, vector: int, along: int) -> None:
    accesses = streams(segment, domain, root := domain.roots[along])
    if vector_width(accesses, root) % vector or misalignment(accesses, root, vector) != 0:
        raise ScheduleError(f"a vector of {vector} cannot be aligned, or is wider than 16 bytes")
