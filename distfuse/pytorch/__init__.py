"""PyTorch programs in: gradients, the `torch.compile` backend and `parallelize`.

PyTorch's tracing takes seconds to import, so these functions load it when they are first called.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from distfuse.ir.placement import Sharding

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    shardings: Mapping[str, Sharding] | None = None,
    *,
    inputs: Mapping[str, Sharding] | None = None,
    activations: Mapping[str, Sharding] | None = None,
    fully_shard: str | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> M:
    """Shards the model in place, and returns it. Every rank of the mesh must call this.

    The three mappings give shardings to parameters, to `forward`'s arguments and to submodules'
    outputs, by name patterns. `fully_shard` names a mesh axis that cuts the parameters further
    between uses. The ranks sum gradients in `reduce_dtype`.
    """
    from distfuse.pytorch.parallel.convert import convert

    convert(model, shardings or {}, inputs or {}, activations or {}, fully_shard, reduce_dtype)
    return model


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """Whole tensors on the CPU, on every rank; all of them must call this. Tied ones stay one."""
    from distfuse.pytorch.parallel import parameters

    return parameters.full_state_dict(model)
