"""FSDP (fully sharded data parallelism), which `parallelize(fully_shard=axis)` turns on.

A parameter has two shardings: the one that the model uses it in, and the one that it is stored in,
which also splits it over `axis`. No code here calls a collective. They follow from the difference:

- convert.py stores each parameter in its `stored_sharding`.
- While tracing, capture.py passes it through `all_gather`, which marks a `Reshard` to the sharding
  in use. mesh/ turns that into the all-gather.
- fx/joint.py (`_sink_fsdp_gathers`) moves the marker to just before the weight's first use.
- fx/packed_qkv.py passes the marker on when it reshards a packed weight.
- fx/min_cut.py (`_mark_recomputation`) makes the backward pass gather again, so the whole weight is
  freed after its use in the forward pass.
- autograd/gradients.py reshards the gradient to the stored sharding, which is the reduce-scatter.
"""

from __future__ import annotations

import torch
from torch import Tensor

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx.markers import AnnotationSpec, annotated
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


def all_gather(parameter: Tensor, name: str, in_use: Sharding) -> Tensor:
    """Traces the all-gather of a stored parameter, marked so that its result is never saved."""
    spec = AnnotationSpec(Reshard(in_use), Origin(f"the parameter {name}"), is_fsdp_gather=True)
    return annotated(parameter, spec)
