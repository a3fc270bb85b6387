"""The body of `parallelize`, which converts a module in place.

It resolves the user's patterns to shardings (layout.py), replaces the parameters by DTensors
(parameters.py), and installs the `Runner` that takes over `forward` (runner.py).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import nn

from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel import parameters, recomputation
from distfuse.pytorch.parallel.activations import ReshardingHook
from distfuse.pytorch.parallel.entries import ParallelForward
from distfuse.pytorch.parallel.layout import check_dtypes, resolve
from distfuse.pytorch.parallel.runner import Annotations, Runner
from distfuse.runtime.tensor.device_mesh import own_coordinates


def convert(
    model: nn.Module,
    shardings: Mapping[str, Sharding],
    inputs: Mapping[str, Sharding],
    activations: Mapping[str, Sharding],
    fully_shard: str | None,
    param_dtype: torch.dtype | None,
    reduce_dtype: torch.dtype | None,
    cuda_graphs: bool,
    read: parameters.Reader | None = None,
    recompute: Collection[str] = (),
) -> None:
    if not isinstance(model, nn.Module) or isinstance(model.forward, ParallelForward):
        raise TypeError("parallelize takes an nn.Module that has not been parallelised yet.")
    check_dtypes(param_dtype=param_dtype, reduce_dtype=reduce_dtype)
    layout = resolve(model, shardings, inputs, activations, fully_shard)
    mesh, in_use, stored = layout.mesh, layout.in_use, layout.stored
    own_coordinates(mesh)
    recomputed = recomputation.matched(model, recompute)
    parameters.shard(model, stored, mesh, read)
    for name, sharding in layout.activations.items():
        model.get_submodule(name).register_forward_hook(ReshardingHook(name, sharding))
    for name in recomputed:
        recomputation.install(model.get_submodule(name))
    kept = frozenset(name for name, s in in_use.items() if s == stored[name])
    annotations = Annotations(mesh, layout.inputs, fully_shard, kept, param_dtype, cuda_graphs)
    Runner(model, annotations, reduce_dtype).install()
