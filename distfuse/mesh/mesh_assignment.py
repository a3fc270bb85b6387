"""Which mesh each node runs on.

A node runs where its operands are; if they are on several meshes, on the one named last. What is
computed from no sharded tensor is computed again on each mesh that needs it.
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
class Stages:
    """Only a `Reshard` or a `Relocate` reads from another mesh, or an input that has no home."""

    graph: Graph
    meshes: tuple[Mesh, ...]
    homes: dict[Node, Mesh]


def meshes_of(graph: Graph) -> tuple[Mesh, ...]:
    """Those that the graph's shardings name, in the order in which they first appear."""
    return tuple(dict.fromkeys(filter(None, map(_named_mesh, _all_nodes(graph)))))


def check_updates(graph: Graph, meshes: tuple[Mesh, ...]) -> None:
    for node in graph.nodes if len(meshes) > 1 else ():
        if isinstance(node.op, Update):
            target = graph.inputs[node.op.position].node
            if not _named_mesh(target):
                raise ShardingError(
                    f"{node.origin} writes to the input from {target.origin}. In a definition "
                    "over several meshes, that input needs a sharding to say where it is."
                )


def assign_stages(graph: Graph, meshes: tuple[Mesh, ...]) -> Stages:
    if len(meshes) == 1:
        return Stages(graph, meshes, dict.fromkeys(_all_nodes(graph), meshes[0]))
    homes = {v.node: mesh for v in graph.inputs if (mesh := _named_mesh(v.node))}
    copies: dict[Value, dict[Mesh | None, Value]] = defaultdict(dict)  # the first is the original
    copies.update({value: {homes.get(value.node): value} for value in graph.inputs})
    nodes: list[Node] = []

    def add(node: Node, mesh: Mesh, originals: Sequence[Value]) -> None:
        nodes.append(node)
        homes[node] = mesh
        for original, value in zip(originals, node.results, strict=True):
            copies[original][mesh] = value

    def on(mesh: Mesh, value: Value, reader: Node) -> Value:
        if mesh not in copies[value]:
            first = next(iter(copies[value].values()))
            if isinstance(reader.op, Reshard) and first.node in homes:
                return first
            add(Node(Relocate(), [first], reader.origin, [value.type]), mesh, [value])
        return copies[value][mesh]

    for node, places in _places(graph, meshes).items():
        for mesh in places:
            args = [on(mesh, arg, node) for arg in node.args]
            add(
                Node(node.op, args, node.origin, (v.type for v in node.results)), mesh, node.results
            )
    outputs = [
        next((x for mesh, x in copies[v].items() if mesh and x.node.op == v.node.op), None)
        or on(meshes[0], v, v.node)
        for v in graph.outputs
    ]
    return Stages(Graph(graph.inputs, tuple(nodes), tuple(outputs)), meshes, homes)


def _places(graph: Graph, meshes: tuple[Mesh, ...]) -> dict[Node, list[Mesh]]:
    """The meshes on which each node runs."""
    bound: dict[Node, Mesh] = {}
    for node in _all_nodes(graph):
        around = (bound[arg.node] for arg in node.args if arg.node in bound)
        if isinstance(node.op, Update):
            bound[node] = bound[graph.inputs[node.op.position].node]
        elif mesh := _named_mesh(node) or max(around, key=meshes.index, default=None):
            bound[node] = mesh

    wanted: dict[Node, set[Mesh]] = defaultdict(set)
    for value in graph.outputs:
        wanted[value.node].add(meshes[0])
    places: dict[Node, list[Mesh]] = {}
    for node in reversed(graph.nodes):
        own = [bound[node]] if node in bound else sorted(wanted[node], key=meshes.index)
        # Two meshes might draw different numbers.
        is_unique = node.op.has_effects or isinstance(node.op, Random)
        places[node] = (own[:1] if is_unique else own) or [meshes[0]]
        for arg in node.args:
            wanted[arg.node].update(places[node])
    return dict(reversed(places.items()))


def _all_nodes(graph: Graph) -> list[Node]:
    return [*(value.node for value in graph.inputs), *graph.nodes]


def _named_mesh(node: Node) -> Mesh | None:
    sharding = node.op.sharding if isinstance(node.op, Input | Reshard) else None
    return sharding.mesh if sharding else None
