"""Reshards a tensor from one mesh to another, as between the stages of a pipeline.

The partitioner calls it for each `SendRecvStep`. It adds to one rank's graph the slices, the
send/recv and the concatenation by which each rank receives just the pieces that it lacks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, current, less
from distfuse.ir.ops.collectives import BroadcastFrom, ReduceTo, SendRecv
from distfuse.ir.ops.views import Cat, Reshape, Slice
from distfuse.ir.placement import Mesh, Partial, Placements, Replicate, Shard
from distfuse.ir.shapes import Shape, unflatten
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.shards import as_blocks, shards_on, span

Span: TypeAlias = tuple[Int, Int]  # a start and a length
Block: TypeAlias = tuple[Span, ...]


def send_placements(source: Mesh, own: Placements, target: Mesh, wanted: Placements) -> Placements:
    """The placements in which a tensor leaves: plain blocks, or partials for a single rank."""
    blocks = as_blocks(source, own)
    if len(target.ranks) == 1:
        return tuple(p if isinstance(p, Partial) else q for p, q in zip(own, blocks))
    is_settled = all(p == q or isinstance(p, Partial) for p, q in zip(own, wanted))
    return wanted if source.shape == target.shape and is_settled else blocks


@dataclass(frozen=True)
class BlockLayout:
    """A tensor of this global shape, in plain blocks on a mesh."""

    mesh: Mesh
    placements: Placements
    shape: Shape

    def block_at(self, coordinates: Sequence[int]) -> Block:
        dims = range(len(self.shape))
        return tuple(span(self.mesh, self.shape, self.placements, d, coordinates) for d in dims)

    def blocks(self, dim: int) -> Iterator[tuple[dict[int, int], Span]]:
        """The blocks of a tensor axis in order, each with its coordinates on the mesh axes."""
        axes = [axis for axis, _ in shards_on(self.mesh, self.placements, dim)]
        for position in itertools.product(*(range(self.mesh.shape[axis]) for axis in axes)):
            at = dict(zip(axes, position))
            coordinates = [at.get(axis, 0) for axis in range(len(self.placements))]
            yield at, span(self.mesh, self.shape, self.placements, dim, coordinates)

    def count(self, kind: type) -> int:
        """How many ranks lie along the mesh axes with this kind of placement."""
        return math.prod(n for n, p in zip(self.mesh.shape, self.placements) if isinstance(p, kind))


class CrossMeshReshard:
    """One transfer. Senders and receivers agree, since both decide by global sizes alone."""

    def __init__(self, source: BlockLayout, target: BlockLayout) -> None:
        self._source, self._target = source, target
        self._positions = {rank: k for k, rank in enumerate(source.mesh.ranks)}
        self._target_only = [rank for rank in target.mesh.ranks if rank not in self._positions]

    def build(self, b: Builder, rank: int, x: Value | None, tensor: TensorType) -> Value | None:
        """Takes this rank's source shard and gives its target shard. Either may be None."""
        source, target = self._source, self._target
        is_whole = source.count(Shard) == target.count(Shard) == source.count(Partial) == 1
        if is_whole and len(self._target_only) > len(source.mesh.ranks):
            spread = BroadcastFrom((source.mesh.ranks[0], *self._target_only), tensor)
            if rank in spread.ranks:
                received = b.add(spread, *filter(None, [x]))
                x = x or received
            return x if rank in target.mesh.ranks else None
        if x:
            for axis, p in enumerate(source.placements):
                if isinstance(p, Partial) and source.mesh.shape[axis] > 1:
                    x = b.add(ReduceTo(source.mesh, axis, p.combiner, self._replica(0)[axis]), x)
        return self._exchange(b, rank, x, tensor)

    def _exchange(self, b: Builder, rank: int, x: Value | None, tensor: TensorType) -> Value | None:
        source, target = self._source, self._target
        sent = dict(self._pieces_to_send(b, rank, x)) if x else {}
        own = sent.pop(rank, None)
        wanted: dict[int, TensorType] = {}
        counts: list[int] = []
        if is_target := rank in target.mesh.ranks:
            position = target.mesh.ranks.index(rank)
            target_block = target.block_at(target.mesh.coordinates_at(position))
            overlaps = [
                [
                    (at, part[1])
                    for at, block in source.blocks(d)
                    if (part := _intersection(block, mine))
                ]
                for d, mine in enumerate(target_block)
            ]
            counts = [*map(len, overlaps)]
            for piece in itertools.product(*overlaps):
                sender = self._sender(position, {a: c for at, _ in piece for a, c in at.items()})
                wanted[sender] = TensorType(tensor.dtype, tuple(length for _, length in piece))

        receives = tuple((peer, type_) for peer, type_ in wanted.items() if peer != rank)
        pieces: dict[int, Value] = {rank: own} if own else {}
        if self._target_only or source.count(Shard) > 1:
            group_ranks = tuple(sorted({*source.mesh.ranks, *target.mesh.ranks}))
            op = SendRecv(self._pattern(), group_ranks, tuple(sent), receives)
            pieces.update(zip((peer for peer, _ in receives), b.add_all(op, *sent.values())))
        if not is_target:
            return None
        shape = tuple(length for _, length in target_block)
        if not wanted:
            return compose.full(b, shape, 0, tensor.dtype)
        parts = [pieces[peer] for peer in wanted]
        for dim, n in reversed(list(enumerate(counts))):
            parts = [b.add(Cat(dim), *parts[k : k + n]) for k in range(0, len(parts), n)]
        return b.add(Reshape(shape), *parts)

    def _pieces_to_send(self, b: Builder, rank: int, x: Value) -> Iterator[tuple[int, Value]]:
        source, target = self._source, self._target
        coordinates = source.mesh.coordinates(rank)
        sharded_at = {
            a: c for a, c in enumerate(coordinates) if isinstance(source.placements[a], Shard)
        }
        mine, common = source.block_at(coordinates), functools.cache(_intersection)
        for position, peer in enumerate(target.mesh.ranks):
            if self._sender(position, sharded_at) != rank:
                continue
            theirs = target.block_at(target.mesh.coordinates_at(position))
            parts = [*filter(None, map(common, mine, theirs))]
            if len(parts) == len(theirs):
                piece = x
                for dim, ((start, length), (offset, _)) in enumerate(zip(parts, mine)):
                    piece = b.add(Slice(dim, start - offset, length), piece)
                yield peer, piece

    def _sender(self, position: int, block: dict[int, int]) -> int:
        """The rank that sends this block to the target mesh's rank at `position`."""
        return self._source.mesh.rank_at(
            [block.get(axis, c) for axis, c in enumerate(self._replica(position))]
        )

    def _replica(self, position: int) -> Sequence[int]:
        """The source coordinates from which the target mesh's rank at `position` reads.

        A rank uses its own replica if it has one. The others are spread over the replicas.
        """
        source, rank = self._source, self._target.mesh.ranks[position]
        if rank in self._positions:
            return source.mesh.coordinates_at(self._positions[rank])
        pairs = zip(source.mesh.shape, source.placements)
        replicas = [n if isinstance(p, Replicate) else 1 for n, p in pairs]
        return [*map(current, unflatten(position % math.prod(replicas), replicas))]

    def _pattern(self) -> str:
        is_sharded = (self._source.count(Shard) > 1, self._target.count(Shard) > 1)
        return {(False, True): "Scatter", (True, False): "Gather"}.get(is_sharded, "SendReceive")


def _intersection(a: Span, b: Span) -> Span | None:
    start = b[0] if at_most(a[0], b[0]) else a[0]
    end = sum(a) if at_most(sum(a), sum(b)) else sum(b)
    return (start, end - start) if less(start, end) else None
