"""What partitioning takes and gives, which an unsharded plan can name without loading it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distfuse.ir.expr import Int
from distfuse.ir.graph import Graph
from distfuse.ir.placement import Mesh, Sharding


@dataclass(frozen=True)
class MeshCoordinates:
    """Where a rank stands. With a single mesh, its coordinates may be symbols."""

    meshes: tuple[Mesh, ...]
    coordinates: Mapping[Mesh, Sequence[Int]]  # in those that it belongs to


@dataclass(frozen=True)
class Partitioned:
    graph: Graph
    shardings: Sequence[Sharding | None]  # of the outputs
    communications: tuple[str, ...] = ()  # of all ranks together, in order
    notes: tuple[str, ...] = ()  # why overlaps were not applied
    free_layouts: frozenset[int] | None = None  # see `mesh.replicas`
