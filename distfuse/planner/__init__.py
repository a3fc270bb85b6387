"""Turns a graph of global tensors into the host program of one rank, with its generated kernels.

`runtime.jit` calls `planner.plan`, and `runtime.executor` runs the result. Planning touches no
device and no other rank. After `mesh` has partitioned the graph, the steps are:

1. `passes/` rewrite the rank's graph.
2. `layouts` decides which values are stored and with what strides, and inserts copies. It asks
   `axis_orders` for each value's memory order, `recompute` what is not worth storing, and
   `in_place` which scatters write straight into an argument.
3. `fusion/` groups the nodes into segments, each of which becomes one kernel.
4. `kernels` has `codegen` schedule and generate each distinct segment. `donation` lets one
   overwrite a large input.
5. `emitter` emits the `host_ir`.
6. `comm_schedule` reorders the host IR so that communication overlaps with compute.

`inspect/` reads finished programs, for `explain` and for the deadlock check.
"""
