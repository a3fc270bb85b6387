"""Resolves `parallelize`'s patterns to a sharding for each name, which needs no ranks.

convert.py applies the result to the model, and planning/ plans for it.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel import fsdp, parameters, patterns
from distfuse.pytorch.parallel.pipeline import stages as pipeline
from distfuse.runtime.tensor.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Layout:
    """Parameters go by their first names. Only under FSDP are they `stored` unlike `in_use`."""

    mesh: DeviceMesh
    in_use: Mapping[str, Sharding]
    stored: Mapping[str, Sharding]
    inputs: Mapping[str, Sharding]
    activations: Mapping[str, Sharding]
    stages: pipeline.Stages | None = None  # With these, each parameter is on one of their meshes.


def resolve(
    model: nn.Module,
    shardings: Mapping[str, Sharding],
    inputs: Mapping[str, Sharding],
    activations: Mapping[str, Sharding],
    fully_shard: str | None,
    stages: Mapping[str, DeviceMesh] | None = None,
) -> Layout:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    given = patterns.matched(shardings, names, "parameter")
    inputs = patterns.matched(inputs, argument_names(model, inputs), "argument of forward")
    modules = [name for name, _ in model.named_modules()]
    activations = _outermost(patterns.matched(activations, modules, "submodule"))
    staged = None if stages is None else pipeline.resolve(model, stages)
    if staged:
        given, inputs, activations = map(staged.on_all_ranks, (given, inputs, activations))
        mesh = staged.mesh
        staged.check_axis(fully_shard)
    else:
        mesh = _one_mesh([*given.values(), *inputs.values(), *activations.values()], fully_shard)

    in_use = stored = parameters.shardings_in_use(model, given, mesh)
    if staged:
        meshes = {name: staged.meshes[k] for name, k in staged.of_parameters.items()}
        in_use = stored = {name: pipeline.moved(x, meshes[name]) for name, x in in_use.items()}
    if fully_shard:
        stored = {
            name: fsdp.stored_sharding(x.shape, in_use[name], fully_shard)
            for name, x in model.named_parameters()
        }
    return Layout(mesh, in_use, stored, inputs, activations, staged)


def check_dtypes(**options: torch.dtype | None) -> None:
    for option, dtype in options.items():
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise TypeError(f"parallelize: {option} is a floating-point type, not {dtype!r}.")


def check_microbatches(count: object) -> None:
    if type(count) is not int or count < 1:
        raise ValueError(f"parallelize: microbatches is a positive integer, not {count!r}.")


def argument_names(model: nn.Module, wanted: Collection[str]) -> list[str]:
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
    mesh.sharding(fully_shard)  # which checks the name
    return mesh
