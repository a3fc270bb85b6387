"""What code generation needs to know about a GPU, so that it needs none."""

from dataclasses import dataclass

WARP = 32
WARPGROUP = 4 * WARP
MAX_THREADS = 1024
MAX_ACCESS_BYTES = 16
MAX_PARAMETERS = 448  # tensors and numbers of one kernel; its sizes have the rest of 32,764 bytes


@dataclass(frozen=True, slots=True)
class GpuSpec:
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    max_cluster: int  # how many blocks can write to each other's shared memory
    has_pdl: bool = False  # whether a kernel can start while the one before it still runs
    has_tma: bool = False  # whether it has TMA
    has_wgmma: bool = False


H100 = GpuSpec(132, 227 * 1024, max_cluster=8, has_pdl=True, has_tma=True, has_wgmma=True)
A100 = GpuSpec(108, 163 * 1024, max_cluster=1)
