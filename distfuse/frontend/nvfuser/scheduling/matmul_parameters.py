"""nvFuser's public parameter classes for a matmul, which `matmul_heuristics.py` fills and reads."""

from __future__ import annotations

from dataclasses import dataclass, field

from distfuse.frontend.nvfuser.scheduling.parameters import HeuristicParams, Parameters
from distfuse.frontend.nvfuser.scheduling_enums import (
    MatmulBufferingLoopLevel,
    MatmulCircularBufferingStrategy,
    MatmulTileRasterizationOrder,
    MatmulTilingStrategy,
    MmaMacroArch,
)


@dataclass
class GemmTile(Parameters):
    _effective = ("m", "n", "k")

    m: int
    n: int
    k: int


@dataclass
class MatMulTileOptions(Parameters):
    cta_tile: GemmTile = field(default_factory=lambda: GemmTile(128, 128, 64))
    warp_tile: GemmTile = field(default_factory=lambda: GemmTile(64, 128, 64))


@dataclass
class CircularBufferOptions(Parameters):
    _effective = ("smem_circular_buffer_stage",)

    circular_buffer_smem_write: bool = True
    circular_buffer_smem_read: bool = False
    smem_circular_buffer_stage: int = 2


@dataclass
class SupportedVectorization(Parameters):
    a: int = 8
    b: int = 8
    epilogue: int = 8


@dataclass
class ClusterDims(Parameters):
    _effective = ("x", "y", "z")

    x: int = 1
    y: int = 1
    z: int = 1


@dataclass
class MmaMacro(Parameters):
    arch: MmaMacroArch = MmaMacroArch.no_mma
    m: int = 0
    n: int = 0
    k: int = 0


@dataclass
class MatmulParams(HeuristicParams):
    _effective = ("grid_swizzle_factor", "splitk_factor", "tiling_strategy")

    tile_sizes: MatMulTileOptions = field(default_factory=MatMulTileOptions)
    circular_buffer_options: CircularBufferOptions = field(default_factory=CircularBufferOptions)
    supported_vec_size: SupportedVectorization = field(default_factory=SupportedVectorization)
    cluster_dims: ClusterDims = field(default_factory=ClusterDims)
    mma_macro: MmaMacro = field(default_factory=MmaMacro)
    async_gmem_load_operands: bool = True
    grid_swizzle_factor: int = 1
    use_smem_epilogue: bool = True
    promote_prologue_smem_reuse: bool = False
    splitk_factor: int = 1
    tiling_strategy: MatmulTilingStrategy = MatmulTilingStrategy.one_tile_per_cta
    buffering_loop_level: MatmulBufferingLoopLevel = MatmulBufferingLoopLevel.cta_tiles
    circular_buffering_strategy: MatmulCircularBufferingStrategy = (
        MatmulCircularBufferingStrategy.warp_specialized
    )
    cta_order: MatmulTileRasterizationOrder = MatmulTileRasterizationOrder.row_major
