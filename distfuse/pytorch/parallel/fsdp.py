"""FSDP (fully sharded data parallelism), which `parallelize(fully_shard=axis)` turns on.

A parameter has two shardings: the one that the model uses it in, and the one that it is stored in,
which also splits it over `axis`. No code here calls a collective. They follow from the difference:

- convert.py stores each parameter in its `stored_sharding`.
- runner.py gives its stand-in the `sharding_in_use`.
- fx/parameters/fsdp_gathers.py marks a `Reshard` to that sharding just before the weight's first
  use. mesh/ turns it into the all-gather.
- fx/parameters/packed_qkv.py passes the marker on when it reshards a packed weight.
- fx/partition/min_cut.py (`_mark_recomputation`) makes the backward pass gather again, so the whole
  weight is freed after its use in the forward pass. Only the weights that end the forward pass are
  kept.
- mesh/narrow_gathers.py moves autocast's cast ahead of the all-gather, and
  fx/parameters/parameter_casts.py puts the cast to `param_dtype` there.
- autograd/backward.py casts the gradient to the type of its sum, and reshards it to the stored
  sharding, which is the reduce-scatter.
- mesh/overlap/weight_buckets.py buckets both collectives, and prefetches the all-gathers.
"""

from __future__ import annotations

import torch

from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.device_mesh import DeviceMesh


def stored_sharding(shape: torch.Size, sharding: Sharding, axis: str) -> Sharding:
    """Returns `sharding`, further split over the mesh axis `axis`.

    It splits the first unsharded tensor axis that divides evenly, or else the longest. A parameter
    that has no unsharded axis, or is already sharded over `axis`, keeps its sharding.
    """
    mesh, entries = sharding.mesh, [*sharding.entries]
    assert isinstance(mesh, DeviceMesh)
    position = mesh.names.index(axis)
    free = [d for d, entry in enumerate(entries) if entry is None]
    if not free or sharding.placements[position] != mesh.replicated[position]:
        return sharding
    even = (d for d in free if shape[d] % mesh.shape[position] == 0)
    entries[next(even, max(free, key=shape.__getitem__))] = axis
    return mesh.sharding(*entries)


def sharding_in_use(stored: Sharding, axis: str) -> Sharding:
    """Undoes `stored_sharding`."""
    assert isinstance(stored.mesh, DeviceMesh)
    return stored.mesh.sharding(*(None if entry == axis else entry for entry in stored.entries))
