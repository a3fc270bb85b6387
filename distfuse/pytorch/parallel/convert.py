"""The body of `parallelize`, which converts a module in place.

It resolves the user's patterns to shardings, replaces the parameters by DTensors (parameters.py),
and installs the `Runner` that takes over `forward` (runner.py).
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel import fsdp, parameters, patterns, recomputation
from distfuse.pytorch.parallel.activations import ReshardingHook
from distfuse.pytorch.parallel.entries import ParallelForward
from distfuse.pytorch.parallel.runner import Annotations, Runner
from distfuse.runtime.tensor.device_mesh import DeviceMesh, own_coordinates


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
    for option, dtype in (("param_dtype", param_dtype), ("reduce_dtype", reduce_dtype)):
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise TypeError(f"parallelize: {option} is a floating-point type, not {dtype!r}.")
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    given = patterns.matched(shardings, names, "parameter")
    inputs = patterns.matched(inputs, _argument_names(model, inputs), "argument of forward")
    modules = [name for name, _ in model.named_modules()]
    activations = _outermost(patterns.matched(activations, modules, "submodule"))
    mesh = _one_mesh([*given.values(), *inputs.values(), *activations.values()], fully_shard)
    recomputed = recomputation.matched(model, recompute)

    in_use = stored = parameters.shardings_in_use(model, given, mesh)
    if fully_shard:
        stored = {
            name: fsdp.stored_sharding(x.shape, in_use[name], fully_shard)
            for name, x in model.named_parameters()
        }
    parameters.shard(model, stored, mesh, read)
    for name, sharding in activations.items():
        model.get_submodule(name).register_forward_hook(ReshardingHook(name, sharding))
    for name in recomputed:
        recomputation.install(model.get_submodule(name))
    kept = frozenset(name for name, s in in_use.items() if s == stored[name])
    annotations = Annotations(mesh, inputs, fully_shard, kept, param_dtype, cuda_graphs)
    Runner(model, annotations, reduce_dtype).install()


def _argument_names(model: nn.Module, wanted: Mapping[str, Sharding]) -> list[str]:
    """Returns the names of `forward`'s arguments. One that names none may take any keyword.

    Its `**kwargs` stand for the arguments of its submodules, to which a wrapper passes them on.
    """
    declared = inspect.signature(model.forward).parameters.values()
    if not (named := _named(declared)):
        return [*wanted]
    if any(p.kind is p.VAR_KEYWORD for p in declared):
        for module in {type(x): x for x in model.modules()}.values():
            with contextlib.suppress(ValueError):  # A built-in function has no signature.
                inner = _named(inspect.signature(module.forward).parameters.values())
                named += [name for name in inner if name in wanted and name not in named]
    return named


def _named(declared: Iterable[inspect.Parameter]) -> list[str]:
    return [p.name for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _outermost(matches: dict[str, Sharding]) -> dict[str, Sharding]:
    """Drops nested matches, so that `layers.*` means each layer and not every module inside one."""
    return {
        name: sharding
        for name, sharding in matches.items()
        if not any(name.startswith(f"{other}.") and matches[other] is sharding for other in matches)
    }


def _one_mesh(shardings: list[Sharding], fully_shard: str | None) -> DeviceMesh:
    meshes = dict.fromkeys(sharding.mesh for sharding in shardings)
    if len(meshes) != 1:
        named = " and ".join(map(str, meshes)) or "none"
        raise ShardingError(
            f"parallelize needs shardings that name one mesh, but they name {named}."
        )
    (mesh,) = meshes
    assert isinstance(mesh, DeviceMesh)
    own_coordinates(mesh)
    mesh.sharding(fully_shard)  # which checks the name
    return mesh
