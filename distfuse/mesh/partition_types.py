"""The argument and the result of `partition.partition`.

They are apart from it so that planning an unsharded program need not import the partitioner.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distfuse.ir.expr import Int
from distfuse.ir.graph import Graph, Origin
from distfuse.ir.placement import Mesh, Sharding


@dataclass(frozen=True)
class MeshCoordinates:
    """A rank's position in each mesh. With one mesh, the coordinates may be symbols."""

    meshes: tuple[Mesh, ...]
    coordinates: Mapping[Mesh, Sequence[Int]]  # only in the meshes that the rank belongs to


@dataclass(frozen=True)
class Arithmetic:
    """The FLOPs of a user's call, each of which is done by `copies` ranks."""

    origin: Origin
    copies: int
    axes: tuple[str, ...]  # of the mesh, along which the copies lie
    flops: Int


@dataclass(frozen=True)
class Partitioned:
    """One rank's graph, with what the host program records of the SPMD program."""

    graph: Graph
    shardings: Sequence[Sharding | None]  # of the outputs
    communications: tuple[str, ...] = ()  # of all ranks together, in order
    notes: tuple[str, ...] = ()  # why overlaps were not applied
    free_layouts: frozenset[int] | None = None  # see `replicas.py`
    arithmetic: tuple[Arithmetic, ...] = ()  # of all ranks together
