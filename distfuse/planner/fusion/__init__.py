"""Decides which nodes of a rank's graph share a kernel.

It takes the graph and the memory plan from `layouts`, and gives the planner a sequence of scheduled
segments, library calls and collectives.

- `segmenter` merges nodes into segments. `dag` keeps the merges from forming a cycle, and
  `matmul_policy` says which matmuls to take from cuBLAS.
- `epilogue_reductions` comes before the layouts, and splits the reductions that a matmul may begin.
- `skinny` joins matmuls of a few rows with each other, and with the norm before them.
- `horizontal` then joins independent pointwise segments into one launch.
"""
