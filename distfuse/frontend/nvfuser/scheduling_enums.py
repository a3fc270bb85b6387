"""The public enums that nvFuser's programs pass to `fd.sched` and set in scheduler parameters.

Some have a member `global`, which is a keyword. So the members are listed as text, and programs
reach that one with `getattr`.
"""

from enum import Enum

ParallelType = Enum(
    "ParallelType",
    "mesh_x grid_x grid_y grid_z block_x block_y block_z mma serial tma unroll unswitch vectorize",
)
SchedulerType = Enum(
    "SchedulerType",
    "none expr_eval no_op matmul reduction resize transpose pointwise "
    "inner_persistent outer_persistent inner_outer_persistent",
)
# nvFuser's programs read this table of members, which pybind11 gives its enums.
setattr(SchedulerType, "__entries", {x.name: (x, None) for x in SchedulerType})
MemoryType = Enum("MemoryType", "local shared global")
CacheOp = Enum("CacheOp", "unspecified all_levels streaming global")
LoadStoreOpType = Enum("LoadStoreOpType", "set load_matrix cp_async tma")

MatmulTileRasterizationOrder = Enum("MatmulTileRasterizationOrder", "row_major column_major")
MmaMacroArch = Enum("MmaMacroArch", "no_mma volta turing ampere hopper")
MatmulTilingStrategy = Enum(
    "MatmulTilingStrategy",
    "one_tile_per_cta distribute_tiles_across_sms distribute_stages_across_sms",
)
MatmulBufferingLoopLevel = Enum("MatmulBufferingLoopLevel", "cta_tiles warp_tiles")
MatmulCircularBufferingStrategy = Enum(
    "MatmulCircularBufferingStrategy", "pipelined warp_specialized"
)
