"""Meshes and shardings: how a tensor is distributed over ranks.

A `Sharding` has one placement for each axis of its `Mesh`: `Replicate`, `Shard` or `Partial`, as in
PyTorch's DTensor. These are plain values. The `mesh` package propagates them through a graph, and
`runtime.tensor` wraps them for users.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from distfuse.ir.expr import Int, memoised
from distfuse.ir.op import Combiner


@dataclass(frozen=True, slots=True)
class Mesh:
    """A grid of ranks with named axes. `ranks` lists them in row-major order."""

    ranks: tuple[int, ...]
    shape: tuple[int, ...]
    names: tuple[str, ...]
    # The desync check finds a set of ranks quickly if it is always given the same tuple.
    sorted_ranks: tuple[int, ...] = field(init=False, repr=False, compare=False)
    _hash: int = field(init=False, repr=False, compare=False)  # Every call hashes its meshes.

    def __post_init__(self) -> None:
        object.__setattr__(self, "sorted_ranks", tuple(sorted(self.ranks)))
        object.__setattr__(self, "_hash", hash((self.ranks, self.shape)))

    def __hash__(self) -> int:
        return self._hash

    def grid(self) -> torch.Tensor:
        """The ranks as a CPU tensor of the mesh's shape."""
        return torch.tensor(self.ranks, device="cpu").view(self.shape)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        return self.coordinates_at(self.ranks.index(rank))

    def coordinates_at(self, position: int) -> tuple[int, ...]:
        return tuple(position // self.stride(a) % n for a, n in enumerate(self.shape))

    def rank_at(self, coordinates: Sequence[int]) -> int:
        return self.ranks[sum(c * self.stride(a) for a, c in enumerate(coordinates))]

    @memoised
    def with_axis(self, extent: int) -> Mesh:
        """Appends an axis that divides tensors further but has no ranks, as chunks do.

        The result is good only for computing the shapes and offsets of shards.
        """
        return Mesh((), (*self.shape, extent), (*self.names, ""))

    @property
    def replicated(self) -> Placements:
        return (Replicate(),) * len(self.shape)

    def group_ranks(self, rank: int, axis: int) -> tuple[int, ...]:
        """Returns the ranks that differ from `rank` along `axis` alone, in mesh order."""
        stride = self.stride(axis)
        first = self.ranks.index(rank) - self.coordinates(rank)[axis] * stride
        return self.ranks[first : first + self.shape[axis] * stride : stride]

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def __str__(self) -> str:
        axes = " x ".join(f"{name}={n}" for name, n in zip(self.names, self.shape, strict=True))
        run = range(min(self.ranks), max(self.ranks) + 1)
        is_long_run = len(self.ranks) > 16 and self.ranks == tuple(run)
        return f"mesh({axes} on ranks {f'{run[0]} to {run[-1]}' if is_long_run else [*self.ranks]})"


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every rank along the mesh axis holds the same values."""


@dataclass(frozen=True, slots=True)
class Shard:
    """Each rank holds one slice of tensor axis `dim`.

    The axis is viewed as [outer, ranks, rest], and rank r holds [:, r, :]. `outer` is 1 for
    contiguous blocks. It is larger if another mesh axis shards the same tensor axis first, or if a
    reshape has merged an axis in front of the sharded one.
    """

    dim: int
    outer: Int = 1


@dataclass(frozen=True, slots=True)
class Partial:
    """Each rank holds a partial result. Reducing them with `combiner` would give the tensor."""

    combiner: Combiner


@dataclass(frozen=True, slots=True)
class Routed:
    """Along `dim`, each rank holds rows of a layer of experts in an order of its own.

    They are the `per_token` rows of each of its tokens, which are in `Shard(0, outer)`. Or, once
    `dispatched`, they are those that the ranks have sent to its experts. Users never see it.
    """

    dim: int
    outer: Int
    per_token: int
    dispatched: bool


Placement: TypeAlias = Replicate | Shard | Partial | Routed
Placements: TypeAlias = tuple[Placement, ...]  # one for each mesh axis


def routed_dim(placements: Placements) -> int | None:
    return next((p.dim for p in placements if isinstance(p, Routed)), None)


def is_dispatched(placements: Placements) -> bool:
    """Whether the number of rows in a shard may depend on the data."""
    return any(isinstance(p, Routed) and p.dispatched for p in placements)


@dataclass(frozen=True, slots=True)
class Sharding:
    """A placement for each axis of a mesh. `DeviceMesh.sharding` makes them."""

    mesh: Mesh
    placements: Placements
    ndim: int
    _hash: int = field(init=False, repr=False, compare=False)  # Every call hashes its shardings.
    is_dispatched: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.mesh, self.placements)))
        object.__setattr__(self, "is_dispatched", is_dispatched(self.placements))

    def __hash__(self) -> int:
        return self._hash

    def axes_on(self, dim: int) -> tuple[int, ...]:
        """Returns the mesh axes that shard `dim` into plain blocks, the outermost first."""
        shards = {a: p for a, p in enumerate(self.placements) if isinstance(p, Shard)}
        outer = {a: p.outer for a, p in shards.items() if p.dim == dim and isinstance(p.outer, int)}
        return tuple(sorted(outer, key=outer.__getitem__))

    @property
    def entries(self) -> tuple[str | tuple[str, ...] | None, ...]:
        """The arguments from which `DeviceMesh.sharding` would make this sharding."""
        names = (tuple(self.mesh.names[a] for a in self.axes_on(d)) for d in range(self.ndim))
        return tuple(axes if len(axes) > 1 else axes[0] if axes else None for axes in names)

    def __str__(self) -> str:
        return f"sharding({', '.join(map(repr, self.entries))}) of {self.mesh}"
