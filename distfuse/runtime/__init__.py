"""Everything that touches a device, another rank, or state that outlives a call.

A frontend hands it a `Definition` and a call's arguments, and gets the results. In between it has
`planner` make a host program, compiles that, and runs it. From the top layer down:

- `jit`: checks the arguments, and finds or makes the plan whose guards they pass.
- `executor`: turns a host program into a Python function.
- `tensor`: the public `DeviceMesh` and `DistributedTensor`, and their conversions to DTensor.
- `comm`: rendezvous, the communicator, NCCL and Gloo groups, the watchdog and the simulation.
- `backends`: compiles and launches kernels, on a GPU or in the emulator.
- `cache`: the cache directory and the file format.
"""
