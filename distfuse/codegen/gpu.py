"""What code generation needs to know about a GPU, so that it needs none."""

from dataclasses import dataclass

WARP = 32
MAX_THREADS = 1024
MAX_ACCESS_BYTES = 16
MAX_PARAMETERS = 448  # tensors and numbers of one kernel; with its sizes, they take 4 KB at most


@dataclass(frozen=True, slots=True)
class GpuSpec:
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    max_cluster: int  # how many blocks can write to each other's shared memory
    starts_early: bool = False  # whether a kernel can start while the one before it still runs


H100 = GpuSpec(multiprocessors=132, shared_bytes=227 * 1024, max_cluster=8, starts_early=True)
A100 = GpuSpec(multiprocessors=108, shared_bytes=163 * 1024, max_cluster=1)
