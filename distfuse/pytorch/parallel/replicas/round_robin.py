"""Chooses which of a model's replicated values to compare at each turn.

Reading a large model whole on every call would cost a good part of a step. So its parameters and
buffers are cut into pieces, and each turn takes the next few. All ranks cut them alike, since only
global shapes decide.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from distfuse.ir.placement import Mesh, Replicate
from distfuse.runtime.tensor.distributed_tensor import from_dtensor, is_dtensor

_SHARES = 128  # A turn takes one such share of the elements or of the pieces, whichever is first.
MAX_TURNS = 2 * _SHARES  # in which every element is read
_MIN_ELEMENTS, _MIN_PIECES = 1 << 18, 32  # of a turn, so that a small model takes only one


class Replica(NamedTuple):
    """This rank's copy of values that the ranks along some mesh axes should all have."""

    name: str
    local: Tensor
    axes: tuple[int, ...]


class _Piece(NamedTuple):
    name: str
    number: int
    parts: int  # into which its tensor is cut
    elements: int


class RoundRobin:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._turns = deque[list[_Piece]]()

    def next_turn(self, state: Mapping[str, Tensor]) -> list[Replica]:
        """Returns the next pieces of the model's tensors, which may have changed since the last."""
        self._turns = self._turns or self._plan(state)
        replicas = []
        for name, number, parts, _ in self._turns.popleft():
            if name in state and (replica := self._replica(name, state[name])).axes:
                if parts > 1:
                    length = math.ceil(replica.local.numel() / parts)
                    vector = replica.local.detach().reshape(-1)
                    replica = replica._replace(local=vector[number * length :][:length])
                replicas.append(replica)
        return replicas

    def _plan(self, state: Mapping[str, Tensor]) -> deque[list[_Piece]]:
        sizes = {}  # of an even shard
        for name, x in sorted(state.items()):
            if axes := self._replica(name, x).axes:
                copies = math.prod(self._mesh.shape[axis] for axis in axes)
                sizes[name] = math.ceil(x.numel() * copies / len(self._mesh.ranks))
        elements = max(math.ceil(sum(sizes.values()) / _SHARES), _MIN_ELEMENTS)
        pieces = [
            _Piece(name, number, parts, math.ceil(size / parts))
            for name, size in sizes.items()
            for parts in [math.ceil(size / elements)]
            for number in range(parts)
        ]
        count = max(math.ceil(len(pieces) / _SHARES), _MIN_PIECES)
        turns, taken = deque[list[_Piece]]([[]]), 0
        for piece in sorted(pieces, key=lambda piece: piece.elements):  # Equal sizes share kernels.
            if taken >= elements or len(turns[-1]) >= count:
                turns.append([])
                taken = 0
            turns[-1].append(piece)
            taken += piece.elements
        return turns

    def _replica(self, name: str, x: Tensor) -> Replica:
        mesh, placements = self._mesh, self._mesh.replicated
        if is_dtensor(x):
            if not any(n > 1 and p.is_replicate() for n, p in zip(mesh.shape, x.placements)):
                return Replica(name, x, ())  # as most are under FSDP, whose turns are few
            shard = from_dtensor(x)
            x = shard.local
            placements = shard.sharding.placements if shard.sharding.mesh == mesh else ()
        axes = (a for a, p in enumerate(placements) if p == Replicate() and mesh.shape[a] > 1)
        return Replica(name, x, tuple(axes) if is_readable(x) else ())


def is_readable(x: Tensor) -> bool:
    return x.layout is torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)
