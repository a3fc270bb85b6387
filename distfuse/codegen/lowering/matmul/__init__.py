"""Lowers the stages that multiply matrices on the tensor cores. `stages.py` calls each kind.

- `stage`: the warp-specialised mainloop, and how it hands its tiles to the epilogue. Start here.
- `smem_pipeline`: the operands' tiles in shared memory, and their loads.
- `grouped`: what a grouped matmul adds.
- `tile_reductions`: reductions in the epilogue.
- `skinny`: a mainloop of its own, for matmuls with few rows.
"""
