"""The geometry of shards: which placements fit a shape, and what each rank then holds.

`Shard(dim, outer)` views a tensor axis as [outer, ranks, rest], and gives each rank one slice of
the middle. That middle is called a *digit*, as of an index written in mixed radix. Digits let a
sharding survive a reshape: [2, 8] in `Shard(1)` flattens to [16] in `Shard(0, outer=2)`, where the
first of two ranks holds elements 0 to 3 and 8 to 11.

*Plain blocks* are the case in which each rank holds one contiguous range, as `torch.chunk` gives.
Only they are seen by users. The passes of this package, and the runtime's distributed tensors, all
take their shard shapes from here.

A shard is *ragged* if the ranks do not divide what follows `outer`. That is then cut as by
`torch.chunk`: [2, 3] in `Shard(1)` flattens to [6] in `Shard(0, outer=2)`, where the first rank
holds elements 0, 1, 3 and 4. Any further mesh axis on that tensor axis cuts those blocks again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cmp_to_key

from distfuse.ir.expr import Int, ceildiv, maximum, memoised, minimum
from distfuse.ir.guards import at_most, divides, equal, less
from distfuse.ir.placement import (
    Mesh,
    Placements,
    Replicate,
    Routed,
    Shard,
    is_dispatched,
    routed_dim,
)
from distfuse.ir.shapes import Shape, with_entry


def shards_on(mesh: Mesh, placements: Placements, dim: int) -> list[tuple[int, Int]]:
    """(mesh axis, outer) for each axis of several ranks that shards `dim`, outermost first."""
    shards = [
        (axis, p.outer)
        for axis, p in enumerate(placements)
        if isinstance(p, Shard) and p.dim == dim and mesh.shape[axis] > 1
    ]
    return sorted(shards, key=cmp_to_key(_by_outer))


def _by_outer(a: tuple[int, Int], b: tuple[int, Int]) -> int:
    return -1 if less(a[1], b[1]) else 1


@memoised
def is_even(mesh: Mesh, shape: Shape, placements: Placements, dim: int) -> bool:
    """Whether the mesh axes on `dim` take separate digits of it, so that all shards are alike."""
    covered: Int = 1
    for axis, outer in shards_on(mesh, placements, dim):
        if not divides(covered, outer):
            return False
        covered = outer * mesh.shape[axis]
    return divides(covered, shape[dim])


def block_axes(mesh: Mesh, placements: Placements, dim: int) -> list[int]:
    """The outermost mesh axes on `dim` that shard it into plain blocks, each within the last."""
    axes: list[int] = []
    for axis, outer in shards_on(mesh, placements, dim):
        if not equal(outer, math.prod(mesh.shape[a] for a in axes)):
            break
        axes.append(axis)
    return axes


def block_counts(mesh: Mesh) -> set[int]:
    """The numbers of blocks into which the mesh's axes can shard a tensor axis."""
    return set(map(math.prod, itertools.product(*((1, ranks) for ranks in mesh.shape))))


def in_blocks(mesh: Mesh, placements: Placements, dim: int) -> bool:
    return len(block_axes(mesh, placements, dim)) == len(shards_on(mesh, placements, dim))


def ragged_axes(mesh: Mesh, shape: Shape, placements: Placements, dim: int) -> list[int]:
    """The innermost mesh axes on `dim` that take no digit of it, outermost first."""
    if is_even(mesh, shape, placements, dim):
        return []
    shards = shards_on(mesh, placements, dim)
    ragged = itertools.dropwhile(lambda x: divides(x[1] * mesh.shape[x[0]], shape[dim]), shards)
    return [axis for axis, _ in ragged]


@memoised
def fits(mesh: Mesh, shape: Shape, placements: Placements) -> bool:
    """Whether the placements are valid for the shape."""
    sharded = {p.dim for p in placements if isinstance(p, Shard)}
    return routed_dim(placements) not in sharded and all(
        in_blocks(mesh, placements, dim)
        or is_even(mesh, shape, placements, dim)
        or _ends_in_blocks(mesh, shape, placements, dim)
        for dim in sharded
    )


def _ends_in_blocks(mesh: Mesh, shape: Shape, placements: Placements, dim: int) -> bool:
    """Whether the mesh axes on `dim` take separate digits, and then ragged blocks that nest."""
    ragged = ragged_axes(mesh, shape, placements, dim)
    covered: Int = 1
    for axis, outer in shards_on(mesh, placements, dim):
        if axis in ragged[1:]:
            follows = equal(covered, outer)
        else:
            follows = divides(covered, outer) and divides(outer, shape[dim])
        if not follows:
            return False
        covered = outer * mesh.shape[axis]
    return True


def as_blocks(mesh: Mesh, placements: Placements) -> Placements:
    """The nearest placements that a user can hold: plain blocks, and otherwise replicated."""
    result = list(placements)
    for axis, p in enumerate(placements):
        if isinstance(p, Shard) and mesh.shape[axis] == 1:
            result[axis] = p if isinstance(p.outer, int) else Shard(p.dim)
        elif isinstance(p, Shard) and axis in (axes := block_axes(mesh, placements, p.dim)):
            result[axis] = Shard(p.dim, math.prod(mesh.shape[a] for a in axes[: axes.index(axis)]))
        else:
            result[axis] = Replicate()
    return tuple(result)


def reblocked(mesh: Mesh, shape: Shape, placements: Placements) -> Iterator[Placements]:
    """Plain blocks that avoid the all-gathers of `as_blocks`, on the same or a free axis."""
    blocks = as_blocks(mesh, placements)
    sharded = {p.dim for p in placements if isinstance(p, Shard)}
    pairs = enumerate(zip(placements, blocks))
    gathered = [axis for axis, (p, q) in pairs if isinstance(p, Shard) and q == Replicate()]
    if not gathered:
        return

    def nested(axes_by_dim: Mapping[int, Iterable[int]]) -> Placements:
        result = list(blocks)
        for dim, axes in axes_by_dim.items():
            outer = 1
            for axis in axes:
                result[axis], outer = Shard(dim, outer), outer * mesh.shape[axis]
        return tuple(result)

    yield nested({dim: [axis for axis, _ in shards_on(mesh, placements, dim)] for dim in sharded})
    for dim in (d for d in range(len(shape)) if d not in sharded):
        if at_most(math.prod(mesh.shape[axis] for axis in gathered), shape[dim]):
            yield nested({dim: gathered})


def block(extent: Int, ranks: int, coordinate: Int) -> tuple[Int, Int]:
    """The start and length of one rank's block, as `torch.chunk` cuts: the last may be empty."""
    length = ceildiv(extent, ranks)
    start = length * coordinate
    return minimum(start, extent), maximum(minimum(length, extent - start), 0)


def span(
    mesh: Mesh, shape: Shape, placements: Placements, dim: int, coordinates: Sequence[Int]
) -> tuple[Int, Int]:
    """Where one rank's part of an axis starts, if it is a plain block, and its length."""
    start: Int = 0
    length, even = shape[dim], is_even(mesh, shape, placements, dim)
    groups: Int = 1
    shards = dict(shards_on(mesh, placements, dim))
    axes = [*shards]
    if not even and not in_blocks(mesh, placements, dim):
        axes = ragged_axes(mesh, shape, placements, dim)
        length, groups = length // shards[axes[0]], _local_outer(mesh, placements, axes[0])
    for axis in axes:
        ranks, at = mesh.shape[axis], coordinates[axis]
        skipped, length = (
            (length // ranks * at, length // ranks) if even else block(length, ranks, at)
        )
        start += skipped
    return start, groups * length


def local_shape(
    mesh: Mesh, shape: Shape, placements: Placements, coordinates: Sequence[Int]
) -> Shape:
    sharded = {p.dim for p in placements if isinstance(p, Shard)}
    if (dim := routed_dim(placements)) is not None:
        shape = with_entry(shape, dim, routed_rows(mesh, shape, placements, coordinates))
    return tuple(
        span(mesh, shape, placements, d, coordinates)[1] if d in sharded else extent
        for d, extent in enumerate(shape)
    )


def routed_rows(
    mesh: Mesh, shape: Shape, placements: Placements, coordinates: Sequence[Int]
) -> Int:
    """How many routed rows a rank has, or if they are dispatched how many it may have."""
    routed = {axis: p for axis, p in enumerate(placements) if isinstance(p, Routed)}
    first = next(iter(routed.values()))
    tokens = tuple(Shard(0, p.outer) if isinstance(p, Routed) else Replicate() for p in placements)
    at = (0,) * len(placements) if is_dispatched(placements) else coordinates
    _, count = span(mesh, (shape[first.dim] // first.per_token,), tokens, 0, at)
    senders = math.prod(mesh.shape[axis] for axis, p in routed.items() if p.dispatched)
    return senders * count * first.per_token


@memoised
def as_one_axis(mesh: Mesh, axes: tuple[int, ...]) -> tuple[Mesh, int]:
    """The same ranks as a mesh in which these axes are one, and that axis."""
    if len(axes) == 1:
        return mesh, axes[0]
    others = tuple(a for a in range(len(mesh.shape)) if a not in axes)
    ranks = tuple(mesh.grid().permute(*others, *axes).flatten().tolist())
    shape = (*(mesh.shape[a] for a in others), math.prod(mesh.shape[a] for a in axes))
    names = (*(mesh.names[a] for a in others), " and ".join(mesh.names[a] for a in axes))
    return Mesh(ranks, shape, names), len(others)


@memoised
def digits(
    mesh: Mesh, shape: Shape, placements: Placements, axis: int, extent: Int
) -> tuple[Int, Int]:
    """(outer, length), such that a local `extent` is [outer, ranks, length] to mesh `axis`."""
    shard = placements[axis]
    assert isinstance(shard, Shard)
    outer = _local_outer(mesh, placements, axis)
    if axis in ragged_axes(mesh, shape, placements, shard.dim):
        return outer, ceildiv(extent // outer, mesh.shape[axis])
    return outer, extent // (outer * mesh.shape[axis])


def _local_outer(mesh: Mesh, placements: Placements, axis: int) -> Int:
    """What is left of a shard's `outer`, once the mesh axes outside it have taken their parts."""
    shard = placements[axis]
    assert isinstance(shard, Shard)
    axes = [a for a, _ in shards_on(mesh, placements, shard.dim)]
    return shard.outer // math.prod(mesh.shape[a] for a in axes[: axes.index(axis)])
