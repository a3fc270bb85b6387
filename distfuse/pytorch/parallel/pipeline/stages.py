"""Resolves `parallelize(stages=)`: the meshes, and which one holds each parameter and module."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Mesh, Sharding
from distfuse.pytorch.parallel import patterns
from distfuse.pytorch.parallel.replicas.broadcast import STAGE_AXIS
from distfuse.runtime.tensor.device_mesh import DeviceMesh

AXIS = "pp"


@dataclass(frozen=True)
class Stages:
    """`mesh` has all ranks, with "pp" as its first axis, and `meshes` are its slices along that.

    A mesh runs one stage, or several if the model comes back to it. Parameters and modules go by
    every name that they have, and give an index into `meshes`. A module is listed if all its
    parameters are on one mesh.
    """

    mesh: DeviceMesh
    meshes: tuple[DeviceMesh, ...]
    of_parameters: Mapping[str, int]
    of_modules: Mapping[str, int]

    def check_axis(self, fully_shard: str | None) -> None:
        if fully_shard not in (None, *self.mesh.names[1:]):
            raise ShardingError(
                f"parallelize: fully_shard={fully_shard!r} is no axis of the stages' meshes, whose "
                f"axes are {[*self.mesh.names[1:]]}."
            )

    def on_all_ranks(self, shardings: Mapping[str, Sharding]) -> dict[str, Sharding]:
        """Returns the shardings on `mesh`. Only the names of their own mesh's axes count."""
        own = dict(zip(self.mesh.names[1:], self.mesh.shape[1:]))
        for pattern, sharding in shardings.items():
            for axis in (a for d in range(sharding.ndim) for a in sharding.axes_on(d)):
                name, ranks = sharding.mesh.names[axis], sharding.mesh.shape[axis]
                if own.get(name) != ranks:
                    raise ShardingError(
                        f"parallelize: {pattern!r} is sharded over {name}={ranks}, but the "
                        f"stages' meshes have the axes {own}."
                    )
        return {pattern: moved(sharding, self.mesh) for pattern, sharding in shardings.items()}


@functools.lru_cache(maxsize=4096)
def moved(sharding: Sharding, mesh: DeviceMesh) -> Sharding:
    """Returns the sharding over the axes of the same names on another mesh."""
    return mesh.sharding(*sharding.entries)


def resolve(model: nn.Module, stages: Mapping[str, DeviceMesh]) -> Stages:
    """A parameter goes by the first pattern that fits its name, or that of a module around it."""
    if not isinstance(stages, Mapping) or not all(
        isinstance(pattern, str) and isinstance(mesh, DeviceMesh)
        for pattern, mesh in stages.items()
    ):
        raise TypeError(f"parallelize: stages maps patterns to DeviceMeshes, unlike {stages!r}.")
    given = [*dict.fromkeys(stages.values())]
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    of_parameters: dict[str, int] = {}
    for pattern, mesh in stages.items():
        found = {*patterns.fitting(pattern, [*modules, *names], "submodule or parameter")}
        inside = [name for name in names if not found.isdisjoint(_with_parents(name))]
        if inside and of_parameters.keys() >= {*inside}:
            raise ShardingError(
                f"parallelize: the stage {pattern!r} gets no parameter, since earlier patterns "
                "take all that it matches. The first match wins, so put it first."
            )
        of_parameters = dict.fromkeys(inside, given.index(mesh)) | of_parameters
    if left := [name for name in names if name not in of_parameters]:
        more = f" and {len(left) - 3} more" * (len(left) > 3)
        raise ShardingError(
            f'parallelize: stages has no mesh for {", ".join(left[:3])}{more}. End it with "*".'
        )
    if idle := [mesh for k, mesh in enumerate(given) if k not in of_parameters.values()]:
        raise ShardingError(f"parallelize: stages gives the {idle[0]} no parameter.")
    used: dict[str, set[int]] = {}
    for name, k in of_parameters.items():
        for parent in _with_parents(name.rpartition(".")[0]):
            used.setdefault(parent, set()).add(k)
    of_modules = {name: min(ks) for name, ks in used.items() if len(ks) == 1}
    grid, axes = _stacked(given)
    meshes = tuple(DeviceMesh(part, (STAGE_AXIS, *axes)) for part in grid.split(1))
    return Stages(DeviceMesh(grid, (AXIS, *axes)), meshes, of_parameters, of_modules)


def _with_parents(name: str) -> Iterator[str]:
    yield name
    while name:
        yield (name := name.rpartition(".")[0])


def _stacked(meshes: Iterable[Mesh]) -> tuple[torch.Tensor, tuple[str, ...]]:
    """Returns the meshes' ranks along a new first axis, and the names of the other axes."""
    unit = (AXIS, 1), (STAGE_AXIS, 1)
    axes = {mesh: [x for x in zip(mesh.names, mesh.shape) if x not in unit] for mesh in meshes}
    if not axes:
        raise ShardingError("parallelize: stages is empty. Give it a mesh, or leave it out.")
    for first, second in itertools.combinations(axes, 2):
        if axes[first] != axes[second] or not {*first.ranks}.isdisjoint(second.ranks):
            raise ShardingError(
                "parallelize: the meshes of two stages are equal, or have the same axes on "
                f"different ranks. The {first} and the {second} are neither."
            )
    own = dict(next(iter(axes.values())))
    if AXIS in own:
        raise ShardingError(
            f"parallelize: a stage's mesh is one slice along {AXIS!r}, but has {own[AXIS]}."
        )
    ranks = torch.tensor([mesh.ranks for mesh in axes], device="cpu")
    return ranks.view(len(axes), *own.values()), (*own,)
