"""Makes shards out of tensors whose shapes differ by rank, for `from_local(..., pad=)`.

The ranks' tensors are taken to be concatenated along the sharded axes, and are padded to the
longest along the others. If two ranks have loaded [1, 5] and [3, 7], the whole is [4, 7]. The first
pads its row and receives one more, since a shard's place follows from the global shape alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from distfuse.ir.errors import ShardingError
from distfuse.ir.guards import current
from distfuse.ir.placement import Sharding
from distfuse.mesh.shards import span
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint

_Box = list[range]  # the indices of the global tensor that a rank has, for each axis
_WHAT = "from_local(..., pad=)"


def padded(x: Tensor, shape: Sequence[int], value: float) -> Tensor:
    """Returns `x`, filled up to `shape` at the end of each axis."""
    if x.shape == tuple(shape):
        return x
    result = x.new_full(tuple(shape), value)
    if x.numel():
        result[tuple(map(slice, x.shape))] = x
    return result


def shard_of(local: Tensor, sharding: Sharding, pad: float) -> tuple[Tensor, tuple[int, ...]]:
    """Returns this rank's shard and the global shape. Every rank of the mesh must call this."""
    communicator, mesh = Communicator.instance(), sharding.mesh
    with communicator.sharded_call(mesh.sorted_ranks):
        call = Fingerprint.named(f"{_WHAT} of {local.dtype} in {sharding}")
        communicator.check_desync(mesh.sorted_ranks, call, is_new=False)
        # The sizes go from host to host. Through a GPU they would wait for its queued work.
        own = torch.tensor([*local.shape, local.requires_grad], dtype=torch.int64, device="cpu")
        table = own.new_empty((len(mesh.ranks), len(own)))
        (hosts,) = communicator.groups([mesh.ranks], own.device)
        hosts.all_gather(table, own, _WHAT).wait()

        shape, held = _concatenated(dict(zip(mesh.ranks, table[:, :-1].tolist())), sharding)
        local = padded(local, [*map(len, held[communicator.rank()])], pad)
        wanted = {rank: _shard_box(shape, sharding, rank) for rank in mesh.ranks}
        if held == wanted:
            return local, shape
        if table[:, -1].any():
            raise ShardingError(
                f"from_local: rows must move between the ranks to make shards of {list(shape)}, "
                "and their gradient could not follow. Split the rows as torch.chunk does."
            )
        return _moved(local, sharding, held, wanted), shape


def _place(sharding: Sharding, rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    coordinates = sharding.mesh.coordinates(rank)
    return tuple(coordinates[axis] for axis in axes)


def _concatenated(
    shapes: dict[int, list[int]], sharding: Sharding
) -> tuple[tuple[int, ...], dict[int, _Box]]:
    """Returns the global shape, and where in it each rank's tensor lies once it is padded."""
    sharded = [axis for dim in range(sharding.ndim) for axis in sharding.axes_on(dim)]
    filled = [x for x in shapes.values() if all(x)] or [*shapes.values()]
    whole, boxes = [], {rank: _Box() for rank in shapes}
    for dim in range(sharding.ndim):
        axes = sharding.axes_on(dim)
        firsts: dict[tuple[int, ...], int] = {}
        for rank, shape in shapes.items():
            first = firsts.setdefault(_place(sharding, rank, axes or sharded), rank)
            if shape[dim] != shapes[first][dim]:
                raise ShardingError(
                    f"from_local: in {sharding}, ranks {first} and {rank} hold the same part of "
                    f"axis {dim}, but their shapes are {shapes[first]} and {shape}."
                )
        if axes:
            places = sorted(firsts)
            ends = [0, *itertools.accumulate(shapes[firsts[place]][dim] for place in places)]
            parts = dict(zip(places, itertools.starmap(range, itertools.pairwise(ends))))
        else:
            parts = {(): range(max(shape[dim] for shape in filled))}
        whole.append(max(part.stop for part in parts.values()))
        for rank, box in boxes.items():
            box.append(parts[_place(sharding, rank, axes)])
    return tuple(whole), boxes


def _shard_box(shape: tuple[int, ...], sharding: Sharding, rank: int) -> _Box:
    mesh, coordinates = sharding.mesh, sharding.mesh.coordinates(rank)
    spans = (span(mesh, shape, sharding.placements, d, coordinates) for d in range(len(shape)))
    return [range(current(start), current(start) + current(length)) for start, length in spans]


def _moved(
    local: Tensor, sharding: Sharding, held: dict[int, _Box], wanted: dict[int, _Box]
) -> Tensor:
    """Sends each element to the rank whose shard it belongs to."""
    communicator, mesh = Communicator.instance(), sharding.mesh
    me = communicator.rank()
    sharded = {axis for dim in range(sharding.ndim) for axis in sharding.axes_on(dim)}
    others = [axis for axis in range(len(mesh.shape)) if axis not in sharded]
    ranks = [r for r in mesh.ranks if _place(sharding, r, others) == _place(sharding, me, others)]

    def overlap(x: Tensor, own: _Box, other: _Box) -> Tensor:
        pairs = zip(own, other)
        return x[*(slice(max(b.start - a.start, 0), max(b.stop - a.start, 0)) for a, b in pairs)]

    shard = local.new_empty([*map(len, wanted[me])])
    sends = {r: overlap(local, held[me], wanted[r]).contiguous() for r in ranks}
    parts = {r: overlap(shard, wanted[me], held[r]) for r in ranks}
    parts.pop(me).copy_(sends.pop(me))
    receives = {r: part.new_empty(part.shape) for r, part in parts.items()}
    (group,) = communicator.groups([tuple(ranks)], local.device)
    transfers = ([(x, r) for r, x in by_rank.items()] for by_rank in (sends, receives))
    group.exchange(next(transfers), next(transfers), _WHAT).wait()
    for r, part in parts.items():
        part.copy_(receives[r])
    return shard
