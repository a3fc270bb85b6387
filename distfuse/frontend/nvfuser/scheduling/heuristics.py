"""Presents the choices of the pointwise and reduction schedulers under nvFuser's names.

A planned kernel goes in, and `automatic.py` hands its parameters to the hook. If the hook edits
them, a new `Schedule` comes out.
"""

from __future__ import annotations

from dataclasses import replace

from distfuse.codegen.domain import Domain, find_domain
from distfuse.codegen.schedule import Binding, Memory, Nest, Schedule, Stage
from distfuse.codegen.schedulers import columns, rows
from distfuse.codegen.schedulers.accesses import misalignment, streams, vector_width
from distfuse.codegen.schedulers.persistent_buffers import persistent_values
from distfuse.codegen.segment import Segment
from distfuse.frontend.nvfuser.scheduling.parameters import (
    PointwiseParams,
    ReductionParams,
    SchedulerHyperParameters,
    edited,
    edits,
    offer,
    report,
)
from distfuse.frontend.nvfuser.scheduling.stages import MAX_THREAD_ELEMENTS
from distfuse.hardware import GpuSpec
from distfuse.ir.errors import ScheduleError
from distfuse.ir.guards import current
from distfuse.planner import host_ir as h


class KernelHeuristics:
    """The editable parameters of one pointwise or reduction kernel."""

    def __init__(self, launch: h.Launch, domain: Domain, gpu: GpuSpec) -> None:
        self.launch, self._domain, self._gpu = launch, domain, gpu
        is_flat = len(domain.roots) == 1
        self._by_column = not is_flat and columns.suits(launch.segment, domain)
        self.parameters = PointwiseParams() if is_flat else ReductionParams()
        if is_flat:
            self._names = "vectorization_factor", "unroll_factor_inner"
        elif self._by_column:
            self._names = "unroll_factor_iter_dom", "unroll_factor_inner_reduction"
        else:
            self._names = "unroll_factor_inner_reduction", "unroll_factor_top_of_vectorization"
            report(self.parameters, fastest_dim=True)
        loops = max((stage.nest.loops for stage in launch.kernel.schedule.stages), key=len)
        extents = {loop.binding: current(loop.axis.extent) for loop in loops}
        factors = (extents.get(binding, 1) for binding in (Binding.VECTOR, Binding.UNROLL))
        offer(self.parameters, **dict(zip(self._names, factors)))
        x, y, _ = launch.kernel.source.block
        offer(self.parameters.lparams, **{"bdimx": x} if is_flat else {"bdimx": x, "bdimy": y})
        self._defaults = self._choices()

    @staticmethod
    def of_main_kernel(program: h.Program, gpu: GpuSpec) -> KernelHeuristics | None:
        """Takes the first kernel that reduces, or else the first kernel.

        A later reduction only combines partial results.
        """
        launches = (step for step in program.steps if isinstance(step, h.Launch))
        found = [(x, domain) for x in launches if (domain := find_domain(x.segment))]
        main = max(found, key=lambda x: len(x[1].roots), default=None)
        return main and KernelHeuristics(*main, gpu)

    def follow(self, hyper: SchedulerHyperParameters) -> None:
        """Applies the hyperparameters that the hook has set."""
        given = edits(hyper)
        for theirs, ours in zip(("vectorize_factor", "unroll_factor"), self._names):
            if theirs in given:
                setattr(self.parameters, ours, given[theirs])
        *_, x, y = self._choices()
        least = given.get("threads_per_block_min", 1)
        most = given.get("threads_per_block_max", max(least, x * y))
        if least > most:
            raise ScheduleError(f"no block has at least {least} threads and at most {most}")
        if not least <= x * y <= most:
            threads = least if x * y < least else most
            x = x if threads % x == 0 and y > 1 else threads
            report(self.parameters.lparams, bdimx=x, **{"bdimy": threads // x} if y > 1 else {})

    def schedule(self) -> Schedule | None:
        """Returns the schedule for the edited parameters, or None if nothing has changed."""
        if self._choices() == self._defaults:
            return None
        segment, domain, (vector, unroll, x, y) = self.launch.segment, self._domain, self._choices()
        _check_vector(segment, domain, vector, along=0 if self._by_column else -1)
        _check_thread_elements(vector * unroll)
        if self._by_column:
            resident = self.launch.kernel.schedule.resident
            return columns.build(domain, columns.ColumnParams(vector, x, y, unroll, 0, resident))
        if len(domain.roots) == 2:
            return rows.build(segment, domain, self._by_rows())
        nest = Nest.over(*domain.roots).tile(0, unroll, x, vector)
        nest = nest.bind(Binding.GRID_X, Binding.UNROLL, Binding.BLOCK_X, Binding.VECTOR)
        targets = tuple(work.target for work in domain.outputs)
        return Schedule("pointwise", (Stage(targets, nest, Memory.GLOBAL),))

    def _choices(self) -> tuple[int, ...]:
        launch = self.parameters.lparams
        factors = (getattr(self.parameters, name) for name in self._names)
        return *factors, launch.bdimx, launch.bdimy if len(self._domain.roots) > 1 else 1

    def _by_rows(self) -> rows.RowParams:
        """The row scheduler's parameters. A row that is a persistent buffer stays one."""
        segment, domain, (vector, unroll, x, y) = self.launch.segment, self._domain, self._choices()
        base = rows.choose(segment, domain, self._gpu)
        assert base
        if not base.persistent and not (
            base.persistent_buffer and persistent_values(segment, domain)
        ):
            return rows.RowParams(vector, 0, x, unroll, None, y)
        accesses = -(-current(domain.roots[1].extent) // (vector * x * base.cluster))
        _check_thread_elements(accesses * vector)
        if base.steps == 1 and self._names[1] not in edited(self.parameters):
            unroll = accesses
        steps = -(-accesses // unroll)
        return replace(base, vector=vector, shift=0, threads=x, unroll=unroll, steps=steps, rows=y)


def _check_vector(segment: Segment, domain: Domain, vector: int, along: int) -> None:
    accesses = streams(segment, domain, root := domain.roots[along])
    if vector_width(accesses, root) % vector or misalignment(accesses, root, vector) != 0:
        raise ScheduleError(f"a vector of {vector} cannot be aligned, or is wider than 16 bytes")


def _check_thread_elements(count: int) -> None:
    if count > MAX_THREAD_ELEMENTS:
        raise ScheduleError(
            f"each thread would hold {count} elements; the limit is {MAX_THREAD_ELEMENTS}"
        )
