"""The limits of CUDA that hold on every supported GPU. What varies is in `distfuse/hardware.py`."""

WARP = 32
WARPGROUP = 4 * WARP
MAX_THREADS = 1024
MAX_ACCESS_BYTES = 16
MAX_PARAMETERS = 448  # tensors and numbers of one kernel; its sizes have the rest of 32,764 bytes
