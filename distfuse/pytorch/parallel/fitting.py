"""Fits the sharding of an input or an activation to the tensor that a call brings.

Their shapes are unknown when `parallelize` is called: labels have one axis or several, a mask two
or four, and a sequence has length 1 in `generate`.
"""

from __future__ import annotations

import functools

from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.device_mesh import DeviceMesh


@functools.lru_cache(maxsize=1024)
def fitted(sharding: Sharding, is_one: tuple[bool, ...]) -> Sharding:
    """Returns the sharding for a tensor whose axes have length 1 where `is_one` says so.

    The axes that `sharding` leaves out at the end are replicated. So are those of length 1, which
    would leave all ranks but one with nothing, and are usually broadcast next.
    """
    assert isinstance(sharding.mesh, DeviceMesh)
    entries = (*sharding.entries, *[None] * len(is_one))
    return sharding.mesh.sharding(*(None if one else x for x, one in zip(entries, is_one)))
