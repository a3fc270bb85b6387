"""Chooses `parallelize`'s arguments for a `transformers` model, from the names of the mesh axes."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from distfuse.runtime.tensor.device_mesh import DeviceMesh


def shardings(model: nn.Module, mesh: DeviceMesh) -> dict[str, Any]:
    """Returns `parallelize`'s keyword arguments."""
    batch = mesh.sharding("dp" if "dp" in mesh.names else None, None)
    taken = inspect.signature(model.forward).parameters
    inputs = {name: batch for name in ("input_ids", "attention_mask", "labels") if name in taken}
    return {"shardings": {}, "inputs": inputs, "activations": {}}
