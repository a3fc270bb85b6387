"""Which mesh each node runs on."""

from __future__ import annotations

from distfuse.ir.errors import ShardingError
from distfuse.ir.graph import Graph
from distfuse.ir.ops.collectives import Reshard
from distfuse.ir.ops.leaves import Input
from distfuse.ir.placement import Mesh


def meshes_of(graph: Graph) -> tuple[Mesh, ...]:
    """Those that the graph's shardings name, in the order in which they first appear."""
    ops = (node.op for node in (*(value.node for value in graph.inputs), *graph.nodes))
    shardings = (op.sharding for op in ops if isinstance(op, Input | Reshard))
    meshes = tuple(dict.fromkeys(sharding.mesh for sharding in shardings if sharding))
    if len(meshes) > 1:
        raise ShardingError("A definition runs on one mesh.")
    return meshes
