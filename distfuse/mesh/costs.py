"""The cost model: how long work would take on a cluster of H100s, eight to a node.

It is the same on every machine, since all ranks must plan alike. Times are whole femtoseconds, so
that they are polynomials in the sizes, and comparing them leaves guards.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from distfuse.ir.expr import Int
from distfuse.ir.ops.collectives import Collective
from distfuse.ir.ops.library import Library
from distfuse.ir.placement import Mesh
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.shards import local_shape
from distfuse.mesh.spmd import ShardedValue

SECOND = 10**15
MICROSECOND = SECOND // 10**6
RANKS_PER_NODE = 8
LAUNCH = 5 * MICROSECOND
_MEMORY_RATE = 3_000 * 10**9  # bytes a second
_TENSOR_CORE_RATE, _PLAIN_RATE = 700 * 10**12, 50 * 10**12  # flops a second


@dataclass(frozen=True, slots=True)
class Link:
    name: str
    rate: int  # bytes a second, for each rank
    latency: int

    def time(self, nbytes: Int) -> Int:
        return self.latency + nbytes * (SECOND // self.rate)


NVLINK = Link("NVLink", 360 * 10**9, 10 * MICROSECOND)
INFINIBAND = Link("InfiniBand", 45 * 10**9, 25 * MICROSECOND)


def link_among(ranks: Iterable[int]) -> Link:
    return NVLINK if len({rank // RANKS_PER_NODE for rank in ranks}) <= 1 else INFINIBAND


@functools.lru_cache(maxsize=256)
def link_along(mesh: Mesh, axis: int) -> Link:
    """The slowest that any team along the axis has."""
    stride = mesh.stride(axis)
    neighbours = (
        (rank, mesh.ranks[k - stride])
        for k, rank in enumerate(mesh.ranks)
        if k // stride % mesh.shape[axis]
    )
    return INFINIBAND if INFINIBAND in map(link_among, neighbours) else NVLINK


def received_bytes(kind: type[Collective], ranks: int, operand_bytes: Int) -> Int:
    traffic = kind.traffic(ranks)
    return operand_bytes * traffic.numerator // traffic.denominator


def memory_time(nbytes: Int) -> Int:
    return nbytes * (SECOND // _MEMORY_RATE)


def arithmetic_time(op: Library, operands: Sequence[TensorType]) -> Int:
    rate = _TENSOR_CORE_RATE if operands and operands[0].dtype.itemsize <= 2 else _PLAIN_RATE
    return op.flops(*(x.shape for x in operands)) * (1000 * SECOND // rate) // 1000


def largest_shard(x: ShardedValue) -> TensorType:
    first = (0,) * len(x.placements)
    return TensorType(x.dtype, local_shape(x.mesh, x.value.shape, x.placements, first))


def shard_bytes(x: ShardedValue) -> Int:
    return largest_shard(x).nbytes
