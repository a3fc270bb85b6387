"""Cuts a call's arguments into microbatches, along their first axis.

Each data-parallel rank cuts its own rows, so nothing is sent. A microbatch is then not a range of
the batch's rows, which changes nothing, since no example meets another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute


def of_one_length(arguments: Iterable[Tensor]) -> dict[int, Tensor]:
    """Returns by id those that are as long as the first, unless that is too short to be cut."""
    tensors = [x for x in arguments if x.ndim]
    return {id(x): x for x in tensors if len(x) == len(tensors[0]) > 1}


class Microbatches:
    """`rows` shards the batch's axis. There are fewer than `count` if some would be empty."""

    def __init__(self, length: int, rows: Sharding, count: int, given: Iterable[object]) -> None:
        shards = math.prod(rows.mesh.shape[axis] for axis in rows.axes_on(0))
        sharded = (x.sharding for x in given if isinstance(x, DistributedTensor))
        self._is_even = not length % shards and all(
            x.entries[0] == rows.entries[0] for x in sharded
        )
        self._shards = shards if self._is_even else 1
        count, own = max(min(count, length // shards), 1), length // self._shards
        # The longer ones come first, so that later ones find memory of their size.
        self._bounds = [*itertools.pairwise(-(-own * k // count) for k in range(count + 1))]
        self.lengths = [(end - start) * self._shards for start, end in self._bounds]

    def part(self, x: Tensor | DistributedTensor, k: int) -> Tensor | DistributedTensor:
        start, end = self._bounds[k]
        if len(self._bounds) == 1:
            return x
        if isinstance(x, Tensor):
            return torch.unflatten(x, 0, (self._shards, -1))[:, start:end].flatten(0, 1)
        if not self._is_even:
            return distribute(x.full_tensor()[start:end], x.sharding)
        return DistributedTensor(x.local[start:end], x.sharding, (self.lengths[k], *x.shape[1:]))
