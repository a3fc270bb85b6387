"""Turns a host program into a Python function that allocates, launches and communicates.

`runtime/jit/` passes in a plan's program (`planner/host_ir.py`) and calls the result on every run.
Kernels are loaded through `runtime/backends/`, and collectives go to the groups of `runtime/comm/`.

    host_function  generates the function's source and compiles it
    communication  the calls of collectives in it
    reuse          which small buffers it uses again
    intrinsics     the helpers that the generated function calls
"""
