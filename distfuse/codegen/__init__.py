"""Code generation: a `Segment` of the graph goes in, and one kernel's CUDA C++ comes out.

The planner calls `generate.generate` for each segment, and `runtime/backends` compiles the result.
Nothing here touches a GPU. In pipeline order:

- `segment`: the input, a subgraph together with the memory layouts of its inputs and outputs.
- `elements`, `matmul_operands` and `domain`: analyses that find the segment's iteration domain.
- `schedulers/`: heuristics that choose a `Schedule`, and with it every block size, vector width and
  tile size. For the matmul's tile size, start at `schedulers/matmul.py`.
- `schedule`: the schedule as data, with a loop nest for each stage, as in Halide and TVM.
- `lowering/`: the one lowering from any schedule to `kernel_ir`.
- `printer`: kernel IR to CUDA C++, returned as a `source.KernelSource`.
- `include/`: the device headers that kernels include. `include/host/` emulates them on the CPU.

`generate` runs these steps in order. `gpu` has CUDA's fixed limits; the target GPU is a
`hardware.GpuSpec`.
"""
