"""The steps that take a tensor from one placement to another, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass

from distfuse.ir.expr import Int
from distfuse.ir.graph import TensorType
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Shard
from distfuse.ir.shapes import Shape
from distfuse.mesh.shards import fits, shards_on


@dataclass(frozen=True, slots=True)
class Step:
    """A change along one mesh axis, which takes one collective or none."""

    axis: int
    before: Placements
    after: Placements


def route(mesh: Mesh, shape: Shape, source: Placements, target: Placements) -> list[Step]:
    """Steps that shrink the local tensor come first, so that the others move less."""
    steps: list[Step] = []
    while source != target:
        wrong = [axis for axis in range(len(source)) if source[axis] != target[axis]]
        moves = [(axis, _toward(source[axis], target[axis])) for axis in wrong]
        moves.sort(
            key=lambda move: (not isinstance(move[1], Shard), isinstance(source[move[0]], Shard))
        )
        # Uneven blocks nest, so a right one must go too if a wrong one lies outside it.
        for dim in {p.dim for axis in wrong if isinstance(p := source[axis], Shard)}:
            moves += [(axis, Replicate()) for axis, _ in shards_on(mesh, source, dim)]
        for axis, placement in moves:
            after = (*source[:axis], placement, *source[axis + 1 :])
            if fits(mesh, shape, after) and not _buries(mesh, after, target, axis):
                steps.append(Step(axis, source, after))
                source = after
                break
        else:
            raise AssertionError(f"no way from {source} to {target}")
    return steps


def _toward(current: Placement, target: Placement) -> Placement:
    direct = isinstance(current, Replicate) or (
        isinstance(current, Partial) and isinstance(target, Shard)
    )
    return target if direct else Replicate()


def _buries(mesh: Mesh, after: Placements, target: Placements, axis: int) -> bool:
    """Whether the step shards an axis on which a shard that has to go remains."""
    placement = after[axis]
    if not isinstance(placement, Shard) or mesh.shape[axis] == 1:
        return False
    return any(after[a] != target[a] for a, _ in shards_on(mesh, after, placement.dim))


def cost(mesh: Mesh, tensor: TensorType, source: Placements, target: Placements) -> Int:
    """The bytes that all ranks receive together, on a ring."""
    copies = 0
    for step in route(mesh, tensor.shape, source, target):
        ranks = mesh.shape[step.axis]
        holders = math.prod(
            n for n, p in zip(mesh.shape, step.before, strict=True) if not isinstance(p, Shard)
        )
        match step.before[step.axis], step.after[step.axis]:
            case Shard(), _:
                copies += holders * (ranks - 1)
            case Partial(), Shard():
                copies += holders // ranks * (ranks - 1)
            case Partial(), _:
                copies += 2 * holders // ranks * (ranks - 1)
    return tensor.nbytes * copies if copies else 0
