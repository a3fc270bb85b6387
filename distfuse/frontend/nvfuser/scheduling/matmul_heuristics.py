"""Presents the choices of the matmul scheduler under nvFuser's names.

A planned matmul kernel goes in, and `automatic.py` hands its `MatmulParams` to the hook. If the
hook edits them, a new `Schedule` comes out.
"""

from __future__ import annotations

from dataclasses import replace

from distfuse.codegen.domain import find_domain
from distfuse.codegen.gpu import WARP, WARPGROUP
from distfuse.codegen.matmul_operands import PANEL
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.schedulers import matmul, matmul_times
from distfuse.frontend.nvfuser.scheduling.matmul_parameters import MatmulParams
from distfuse.frontend.nvfuser.scheduling.parameters import edited, offer, report
from distfuse.frontend.nvfuser.scheduling_enums import MatmulTilingStrategy, MmaMacroArch
from distfuse.hardware import GpuSpec
from distfuse.ir.errors import ScheduleError
from distfuse.ir.guards import current
from distfuse.planner import host_ir as h

_STRATEGIES = {
    True: MatmulTilingStrategy.distribute_tiles_across_sms,
    False: MatmulTilingStrategy.one_tile_per_cta,
}
_MMA_ROWS = 16  # of one warp


class MatmulHeuristics:
    """A matmul kernel's editable parameters. Those that the hook leaves adapt to those it sets."""

    def __init__(self, launch: h.Launch, gpu: GpuSpec) -> None:
        domain = find_domain(launch.segment)
        assert domain and domain.matmuls
        self.launch, self._domain, self._matmuls, self._gpu = launch, domain, domain.matmuls, gpu
        self._default = matmul_times.fastest(domain, gpu).params
        self.parameters = MatmulParams()
        offer(self.parameters.lparams)
        offer(self.parameters.tile_sizes.warp_tile)
        self._report(self._default)

    def schedule(self) -> Schedule | None:
        """Returns the schedule for the edited parameters, or None if nothing has changed."""
        if (chosen := self._chosen()) == self._default:
            return None
        matmul.check(matmul.tile_limits(self._matmuls, self._gpu), self._gpu, chosen)
        self._report(chosen)
        return matmul.build(self._domain, self._gpu, chosen)

    def _report(self, chosen: matmul.TileParams) -> None:
        p, (down, across) = self.parameters, chosen.cluster
        report(p.tile_sizes.cta_tile, m=chosen.rows, n=chosen.columns, k=PANEL)
        report(p.circular_buffer_options, smem_circular_buffer_stage=chosen.num_stages)
        report(p.cluster_dims, x=down, y=across)
        report(p, splitk_factor=chosen.split_k, tiling_strategy=_STRATEGIES[chosen.persistent])
        report(p, grid_swizzle_factor=max(chosen.band // (down * chosen.rows), 1))
        if self._gpu.has_wgmma:
            rows, width = (
                _MMA_ROWS * WARPGROUP // WARP,
                chosen.columns * len(self._matmuls.results),
            )
            report(p.mma_macro, arch=MmaMacroArch.hopper, m=rows, n=width, k=16)
        else:
            report(p.mma_macro, arch=MmaMacroArch.ampere, m=_MMA_ROWS, n=8, k=16)
        report(p.tile_sizes.warp_tile, m=p.mma_macro.m, n=chosen.columns, k=PANEL)

    def _chosen(self) -> matmul.TileParams:
        self._check()
        p, default = self.parameters, self._default
        tile, cluster = p.tile_sizes.cta_tile, (p.cluster_dims.x, p.cluster_dims.y)
        split_k, persistent = p.splitk_factor, p.tiling_strategy is _STRATEGIES[True]
        if "splitk_factor" not in edited(p):
            split_k = 1 if persistent or cluster != (1, 1) else split_k
        elif split_k > 1:
            cluster = cluster if edited(p.cluster_dims) else (1, 1)
            if persistent and "tiling_strategy" in edited(p):
                raise ScheduleError("split-K needs the tiling strategy one_tile_per_cta")
            persistent = False
        num_stages, band = p.circular_buffer_options.smem_circular_buffer_stage, default.band
        is_retiled = (tile.m, tile.n) != (default.rows, default.columns)
        if is_retiled and not edited(p.circular_buffer_options):
            choices = matmul.candidates(matmul.tile_limits(self._matmuls, self._gpu), self._gpu)
            num_stages = next(
                (x.num_stages for x in choices if (x.rows, x.columns) == (tile.m, tile.n)), 2
            )
        if "grid_swizzle_factor" in edited(p):
            band = p.grid_swizzle_factor * cluster[0] * tile.m
        return replace(
            default,
            rows=tile.m,
            columns=tile.n,
            num_stages=num_stages,
            cluster=cluster,
            split_k=split_k,
            persistent=persistent,
            band=band,
        )

    def _check(self) -> None:
        p, steps = self.parameters, -(-current(self._matmuls.depth) // PANEL)
        if p.tile_sizes.cta_tile.k != PANEL:
            raise ScheduleError(
                f"the k of cta_tile is always {PANEL}, not {p.tile_sizes.cta_tile.k}"
            )
        if p.cluster_dims.z != 1:
            raise ScheduleError("a cluster lies along a matmul's rows (x) or columns (y), not z")
        if p.tiling_strategy not in _STRATEGIES.values():
            raise ScheduleError(f"{p.tiling_strategy.name} is not supported: use splitk_factor")
        if "splitk_factor" in edited(p) and p.splitk_factor > steps:
            raise ScheduleError(
                f"splitk_factor is {p.splitk_factor}, but K has only {steps} steps of {PANEL}"
            )
