"""Assigns each node of a global graph to a mesh. It is the partitioner's first pass.

A node runs where its operands are; if they are on several meshes, on the one named last. What is
computed from no sharded tensor is computed again on each mesh that needs it. The result is a new
graph with those duplicates, and with a `Relocate` wherever a value changes mesh.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from distfuse.ir.errors import ShardingError
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.annotations import Relocate, Reshard
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.random import Random
from distfuse.ir.placement import Mesh


@dataclass(frozen=True)
class MeshAssignment:
    """A graph, and the mesh of each of its nodes.

    Only a `Reshard` or a `Relocate` reads from another mesh, or reads an input that belongs to no
    mesh. Such an input is missing from `mesh_of`.
    """

    graph: Graph
    meshes: tuple[Mesh, ...]
    mesh_of: dict[Node, Mesh]


def meshes_of(graph: Graph) -> tuple[Mesh, ...]:
    """The meshes that the graph's shardings name, in the order in which they first appear."""
    return tuple(dict.fromkeys(filter(None, map(_named_mesh, _all_nodes(graph)))))


def check_updates(graph: Graph, meshes: tuple[Mesh, ...]) -> None:
    """Refuses an in-place update of an input that belongs to none of several meshes."""
    for node in graph.nodes if len(meshes) > 1 else ():
        if isinstance(node.op, Update):
            target = graph.inputs[node.op.position].node
            if not _named_mesh(target):
                raise ShardingError(
                    f"{node.origin} writes to the input from {target.origin}. In a definition "
                    "over several meshes, that input needs a sharding to say where it is."
                )


def assign_meshes(graph: Graph, meshes: tuple[Mesh, ...]) -> MeshAssignment:
    if len(meshes) == 1:
        return MeshAssignment(graph, meshes, dict.fromkeys(_all_nodes(graph), meshes[0]))
    mesh_of = {v.node: mesh for v in graph.inputs if (mesh := _named_mesh(v.node))}
    # Each value's copy on each mesh. The first is the original.
    copies: dict[Value, dict[Mesh | None, Value]] = defaultdict(dict)
    copies.update({value: {mesh_of.get(value.node): value} for value in graph.inputs})
    nodes: list[Node] = []

    def add(node: Node, mesh: Mesh, originals: Sequence[Value]) -> None:
        nodes.append(node)
        mesh_of[node] = mesh
        for original, value in zip(originals, node.results, strict=True):
            copies[original][mesh] = value

    def on(mesh: Mesh, value: Value, reader: Node) -> Value:
        if mesh not in copies[value]:
            first = next(iter(copies[value].values()))
            if isinstance(reader.op, Reshard) and first.node in mesh_of:
                return first
            add(Node(Relocate(), [first], reader.origin, [value.type]), mesh, [value])
        return copies[value][mesh]

    for node, meshes_by_node in _meshes_by_node(graph, meshes).items():
        for mesh in meshes_by_node:
            args = [on(mesh, arg, node) for arg in node.args]
            add(
                Node(node.op, args, node.origin, (v.type for v in node.results)), mesh, node.results
            )
    outputs = [
        next((x for mesh, x in copies[v].items() if mesh and x.node.op == v.node.op), None)
        or on(meshes[0], v, v.node)
        for v in graph.outputs
    ]
    return MeshAssignment(Graph(graph.inputs, tuple(nodes), tuple(outputs)), meshes, mesh_of)


def _meshes_by_node(graph: Graph, meshes: tuple[Mesh, ...]) -> dict[Node, list[Mesh]]:
    """The meshes on which each node runs."""
    bound: dict[Node, Mesh] = {}
    for node in _all_nodes(graph):
        around = (bound[arg.node] for arg in node.args if arg.node in bound)
        if isinstance(node.op, Update):
            bound[node] = bound.get(graph.inputs[node.op.position].node, meshes[0])
        elif mesh := _named_mesh(node) or max(around, key=meshes.index, default=None):
            bound[node] = mesh

    wanted: dict[Node, set[Mesh]] = defaultdict(set)
    for value in graph.outputs:
        wanted[value.node].add(meshes[0])
    meshes_by_node: dict[Node, list[Mesh]] = {}
    for node in reversed(graph.nodes):
        own = [bound[node]] if node in bound else sorted(wanted[node], key=meshes.index)
        # An effect must happen once, and two meshes might draw different random numbers.
        is_unique = node.op.has_effects or isinstance(node.op, Random)
        meshes_by_node[node] = (own[:1] if is_unique else own) or [meshes[0]]
        for arg in node.args:
            wanted[arg.node].update(meshes_by_node[node])
    return dict(reversed(meshes_by_node.items()))


def _all_nodes(graph: Graph) -> list[Node]:
    return [*(value.node for value in graph.inputs), *graph.nodes]


def _named_mesh(node: Node) -> Mesh | None:
    sharding = node.op.sharding if isinstance(node.op, Input | Reshard) else None
    return sharding.mesh if sharding else None
