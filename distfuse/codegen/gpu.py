"""The limits of CUDA that hold on every supported GPU. What varies is in `distfuse/hardware.py`."""

WARP = 32
WARPGROUP = 4 * WARP
MAX_THREADS = 1024
MAX_ACCESS_BYTES = 16
SWIZZLE_BYTES = 1024  # TMA's widest swizzle repeats after eight rows of 128 bytes
MAX_PARAMETERS = 448  # tensors and numbers of one kernel; its sizes have the rest of 32,764 bytes
