"""The steps that take a tensor from one placement to another, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass

from distfuse.ir.expr import Int
from distfuse.ir.guards import divides
from distfuse.ir.ops.collectives import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Shard
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.shards import fits, is_even, shards_on


@dataclass(frozen=True, slots=True)
class Step:
    """A change along one mesh axis, which takes one collective or none."""

    axis: int
    before: Placements
    after: Placements

    def collective(self, mesh: Mesh) -> type[Collective] | None:
        match self.before[self.axis], self.after[self.axis]:
            case _ if mesh.shape[self.axis] == 1:
                return None
            case Shard(), target:
                return AllToAll if isinstance(target, Shard) else AllGather
            case Partial(), target:
                return ReduceScatter if isinstance(target, Shard) else AllReduce
        return None


def route(mesh: Mesh, shape: Shape, source: Placements, target: Placements) -> list[Step]:
    """Steps that shrink the local tensor come first, so that the others move less."""
    steps: list[Step] = []
    while source != target:
        wrong = [axis for axis in range(len(source)) if source[axis] != target[axis]]
        moves = [(axis, _toward(source[axis], target[axis])) for axis in wrong]
        moves.sort(
            key=lambda move: (not isinstance(move[1], Shard), isinstance(source[move[0]], Shard))
        )
        detours = [(axis, p) for axis in wrong for p in _detours(mesh, shape, source, target, axis)]
        moves += detours
        moves += [(axis, Replicate()) for axis in wrong if isinstance(source[axis], Shard)]
        # Uneven blocks nest, so a right one must go too if a wrong one lies outside it.
        for dim in {p.dim for axis in wrong if isinstance(p := source[axis], Shard)}:
            moves += [(axis, Replicate()) for axis, _ in shards_on(mesh, source, dim)]
        for axis, placement in moves:
            step = Step(axis, source, (*source[:axis], placement, *source[axis + 1 :]))
            is_useful = (axis, placement) in detours or not _buries(mesh, step.after, target, axis)
            if is_useful and _is_possible(mesh, shape, step):
                steps.append(step)
                source = step.after
                break
        else:
            raise AssertionError(f"no way from {source} to {target}")
    return steps


def _toward(current: Placement, target: Placement) -> Placement:
    return target if isinstance(current, Replicate) or isinstance(target, Shard) else Replicate()


def _detours(
    mesh: Mesh, shape: Shape, source: Placements, target: Placements, axis: int
) -> list[Placement]:
    """Digits of one tensor axis that overlap are swapped by two all-to-alls, over a free axis."""
    old, new = source[axis], target[axis]
    if not (isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim):
        return []
    cut = [p.dim for p in (*source, *target) if isinstance(p, Shard)]
    free = (d for d, n in enumerate(shape) if d not in cut and divides(mesh.shape[axis], n))
    return [*map(Shard, free)] if cut.count(old.dim) == 2 else []


def _is_possible(mesh: Mesh, shape: Shape, step: Step) -> bool:
    """An all-to-all within one tensor axis swaps two separate digits of it."""
    old, new = step.before[step.axis], step.after[step.axis]
    if isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim:
        return is_even(mesh.with_axis(mesh.shape[step.axis]), shape, (*step.before, new), new.dim)
    return fits(mesh, shape, step.after)


def _buries(mesh: Mesh, after: Placements, target: Placements, axis: int) -> bool:
    """Whether the step shards an axis on which a shard that has to go remains."""
    placement = after[axis]
    if not isinstance(placement, Shard) or mesh.shape[axis] == 1:
        return False
    return any(after[a] != target[a] for a, _ in shards_on(mesh, after, placement.dim))


def cost(mesh: Mesh, tensor: TensorType, source: Placements, target: Placements) -> Int:
    """In proportion to the bytes that each rank receives, on a ring."""
    shares = 0
    for step in route(mesh, tensor.shape, source, target):
        if kind := step.collective(mesh):
            holders = (n for n, p in zip(mesh.shape, step.before) if not isinstance(p, Shard))
            traffic = kind.traffic(mesh.shape[step.axis])
            shares += int(traffic * math.prod(holders) * math.prod(mesh.shape))
    return tensor.nbytes * shares if shares else 0
