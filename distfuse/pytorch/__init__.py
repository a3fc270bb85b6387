"""Runs PyTorch programs on distfuse: `torch.compile`, `parallelize`, and gradients of definitions.

A module or a function goes in. It is traced to FX graphs of ATen operators, which are lowered to
the IR and handed to runtime/jit, as a `FusionDefinition` is. PyTorch's autograd derives the
gradients, so the IR has no rules for them. From the entry points down:

- planning/: plans a model for GPUs and ranks that need not exist.
- parallel/: `parallelize`, which shards a module over a mesh. FSDP is in parallel/fsdp.py.
- backend.py: compiles a graph with AOTAutograd, and is the `torch.compile` backend.
- optim/: fuses an optimiser's step under that backend, without tracing it.
- autograd/: runs the forward and backward programs of such a graph.
- stand_ins/: tensors of the global shapes, for Python code that meets a sharded value.
- lower/: turns an FX graph into an IR graph, and runs it.
- fx/: tracing, passes on FX graphs, and the partition into a forward and a backward graph.

PyTorch's tracing takes seconds to import, so the functions here load it when first called.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

import torch
from torch import nn

from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel.meta import recording

M = TypeVar("M", bound=nn.Module)

recording.install()  # A meta model is built before `parallelize` is called.


def parallelize(
    model: M,
    shardings: Mapping[str, Sharding] | None = None,
    *,
    inputs: Mapping[str, Sharding] | None = None,
    activations: Mapping[str, Sharding] | None = None,
    fully_shard: str | None = None,
    recompute: Collection[str] = (),
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
) -> M:
    """Shards the model in place, and returns it. Every rank of the mesh must call this.

    The three mappings give shardings to parameters, to `forward`'s arguments and to submodules'
    outputs, by name patterns. `fully_shard` turns on FSDP: it names a mesh axis over which
    parameters are also sharded, and all-gathered shortly before each use. `recompute` lists
    patterns of submodules whose activations the backward pass computes again, to save memory.

    With `param_dtype`, the model computes with its floating-point parameters and arguments cast to
    that type, while parameters and gradients are stored as they were. The ranks sum a gradient in
    `reduce_dtype`, or else in the type in which its parameter is stored.

    With `cuda_graphs`, calls whose shapes repeat replay CUDA graphs, collectives included.
    """
    from distfuse.pytorch.parallel.convert import convert

    given = shardings or {}, inputs or {}, activations or {}
    convert(model, *given, fully_shard, param_dtype, reduce_dtype, cuda_graphs, recompute=recompute)
    return model


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the model's state as whole tensors on the CPU. Every rank must call this.

    Every rank gets the result, in which tied weights are still one tensor.
    """
    from distfuse.pytorch.parallel import parameters

    return parameters.full_state_dict(model)
