"""The tensors and meshes that users pass to sharded programs, and get back.

- `distributed_tensor`: `DistributedTensor`, `distribute` and `from_local`.
- `ragged`: makes shards of tensors whose shapes differ by rank, for `from_local(..., pad=)`.
- `dtensor`: converts shards and shardings to and from PyTorch's DTensor.
- `device_mesh`: `DeviceMesh`, the IR's `Mesh` with checks and this rank's coordinates.
- `torch_mesh`: converts meshes to and from PyTorch's.

`jit` unwraps these into local tensors for a call, and the executor wraps the results.
"""
