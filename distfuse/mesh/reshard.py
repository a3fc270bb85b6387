"""Chooses the collectives that take a tensor from one sharding to another on the same mesh.

`reshard_plan` takes the two placements, and gives a list of transitions. Propagation compares their
costs, `insert_reshards.py` makes each a step of the SPMD program, and `local_reshard.py` builds a
rank's part of it. A transition changes one mesh axis, and its two placements decide the collective:

                     to Replicate    to Shard          to Partial
    from Replicate   -               none: a slice     none: all ranks but one take the identity
    from Shard       all-gather      all-to-all        through Replicate
    from Partial     all-reduce      reduce-scatter    through Replicate

For example, on a mesh (dp=2, tp=4), a tensor of 8 MB goes from (Shard(0), Partial) to (Replicate,
Shard(1)) in two transitions:

1. A reduce-scatter along tp gives (Shard(0), Shard(1)). Each rank has 4 MB, and receives 3 MB.
2. An all-gather along dp gives (Replicate, Shard(1)). Each rank has 1 MB, and receives 1 MB.

In the other order, a rank would receive 4 MB and then 6 MB.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from distfuse.cost_model import Time, link_along, transfer_time
from distfuse.hardware import Hardware
from distfuse.ir.expr import memoised
from distfuse.ir.guards import divides
from distfuse.ir.ops.collectives import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Replicate, Routed, Shard
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.shards import fits, is_even, shards_on


@dataclass(frozen=True, slots=True)
class Transition:
    """A change of placement along one mesh axis, which takes at most one collective."""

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


@memoised
def reshard_plan(
    mesh: Mesh, shape: Shape, source: Placements, target: Placements
) -> tuple[Transition, ...]:
    """The transitions from `source` to `target`, chosen greedily.

    Those that shrink the local tensor come first and all-gathers last, so that each moves as little
    as it can. If no axis can go straight to its target, one takes a detour or is gathered.
    """
    transitions: list[Transition] = []
    while source != target:
        wrong = [axis for axis in range(len(source)) if source[axis] != target[axis]]
        candidates = [(axis, _toward(source[axis], target[axis])) for axis in wrong]
        # Steps to a shard come first, and then all-reduces ahead of all-gathers.
        candidates.sort(
            key=lambda x: (not isinstance(x[1], Shard), isinstance(source[x[0]], Shard))
        )
        detours = [(axis, p) for axis in wrong for p in _detours(mesh, shape, source, target, axis)]
        candidates += detours
        candidates += [(axis, Replicate()) for axis in wrong if isinstance(source[axis], Shard)]
        # Uneven blocks nest, so a shard that is already right may have to be gathered too, if a
        # wrong one encloses it.
        for dim in {p.dim for axis in wrong if isinstance(p := source[axis], Shard)}:
            candidates += [(axis, Replicate()) for axis, _ in shards_on(mesh, source, dim)]
        for axis, placement in candidates:
            transition = Transition(axis, source, (*source[:axis], placement, *source[axis + 1 :]))
            is_useful = (axis, placement) in detours or not _blocks_later_step(
                mesh, transition.after, target, axis
            )
            if is_useful and _is_possible(mesh, shape, transition):
                transitions.append(transition)
                source = transition.after
                break
        else:
            raise AssertionError(f"no way from {source} to {target}")
    return tuple(transitions)


def _toward(current: Placement, target: Placement) -> Placement:
    """The next placement on the way: a shard or a partial goes to `Partial` by `Replicate`."""
    return target if isinstance(current, Replicate) or isinstance(target, Shard) else Replicate()


def _detours(
    mesh: Mesh, shape: Shape, source: Placements, target: Placements, axis: int
) -> list[Placement]:
    """Shards on unsharded tensor axes, through which a mesh axis can reach its target.

    One all-to-all cannot swap two digits of a tensor axis that overlap, but two can in this way.
    """
    old, new = source[axis], target[axis]
    if not (isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim):
        return []
    sharded = [p.dim for p in (*source, *target) if isinstance(p, Shard | Routed)]
    free = (d for d, n in enumerate(shape) if d not in sharded and divides(mesh.shape[axis], n))
    return [*map(Shard, free)] if sharded.count(old.dim) == 2 else []


def _is_possible(mesh: Mesh, shape: Shape, transition: Transition) -> bool:
    """An all-to-all within one tensor axis needs the old and new digits to be separate."""
    old, new = transition.before[transition.axis], transition.after[transition.axis]
    if isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim:
        return is_even(
            mesh.with_axis(mesh.shape[transition.axis]), shape, (*transition.before, new), new.dim
        )
    return fits(mesh, shape, transition.after)


def _blocks_later_step(mesh: Mesh, after: Placements, target: Placements, axis: int) -> bool:
    """Whether `axis` now shards a tensor axis that still has a shard to be removed."""
    placement = after[axis]
    if not isinstance(placement, Shard) or mesh.shape[axis] == 1:
        return False
    return any(after[a] != target[a] for a, _ in shards_on(mesh, after, placement.dim))


@dataclass(frozen=True, slots=True)
class ReshardCost:
    """The time that some collectives take, in two parts.

    Transfer times are compared first, and latencies break a tie. Adding the two would overrate
    latency, most of which bucketing removes later. It would also put a guard on the sizes at
    which the sums cross, and so cause replanning.
    """

    transfer: Time = field(default_factory=Time)
    latency: int = 0

    def __add__(self, other: ReshardCost) -> ReshardCost:
        return ReshardCost(self.transfer + other.transfer, self.latency + other.latency)

    def __lt__(self, other: ReshardCost) -> bool:
        if self.latency < other.latency:
            return not other.transfer < self.transfer
        return self.transfer < other.transfer


@memoised
def reshard_cost(
    hardware: Hardware, mesh: Mesh, tensor: TensorType, source: Placements, target: Placements
) -> ReshardCost:
    """The cost of the reshard plan. Shards count as even, so that sizes cancel in comparisons."""
    cost = ReshardCost()
    for transition in reshard_plan(mesh, tensor.shape, source, target):
        if kind := transition.collective(mesh):
            link, ranks = link_along(hardware, mesh, transition.axis), mesh.shape[transition.axis]
            pairs = zip(mesh.shape, transition.before)
            shards = (n for n, p in pairs if isinstance(p, Shard | Routed))
            transfer = transfer_time(link, kind, ranks, tensor.nbytes) / math.prod(shards)
            cost += ReshardCost(transfer, link.latency)
    return cost
