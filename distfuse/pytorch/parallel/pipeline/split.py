"""Cuts Dynamo's graph into stages. It needs no ranks.

A node runs on the mesh of the module that made it. What a parent does between its children, such as
a residual connection or the loss, stays on the mesh of the node before it. A new stage starts
wherever the mesh changes. A value goes straight to each later stage that reads it, however far.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

from torch import fx

from distfuse.ir.errors import DefinitionError
from distfuse.pytorch.lower.graphs import origin_of
from distfuse.pytorch.parallel.pipeline.dataflow import Dataflow, memory_of
from distfuse.pytorch.parallel.pipeline.operators import body_of
from distfuse.pytorch.parallel.pipeline.schedule import Link
from distfuse.pytorch.parallel.pipeline.sizes import is_mapped, tensors_of, value_of


@dataclass
class Piece:
    """A part of the graph that is compiled alone. All lists are of the whole graph's nodes."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]  # the graph's inputs, batch statistics, and what earlier stages send
    sent: list[fx.Node]  # to later stages
    results: list[fx.Node]


@dataclass
class Split:
    stages: list[Piece]
    owners: tuple[int, ...]  # each stage's mesh
    links: dict[Link, list[fx.Node]]  # the values that one stage sends to another
    writers: dict[fx.Node, int]  # for each input that is written to, the stage that does


def split(
    flow: Dataflow,
    statistics: Collection[fx.Node],
    of_modules: Mapping[int, int],
    of_weights: Mapping[fx.Node, int],
) -> Split:
    """`of_modules` gives the mesh of modules by their ids, and `of_weights` that of parameters."""
    stage_of, owners = _assign(flow, of_modules, of_weights)
    stages = [Piece([], [], [], []) for _ in owners]
    for x in flow.module.graph.output_node().all_input_nodes:
        if tensors_of(x):
            stages[_source(flow, stage_of, x, len(stages))].results.append(x)
    links = defaultdict[Link, list[fx.Node]](list)
    for k, stage in reversed([*enumerate(stages)]):
        roots = [*(x for x in stage_of if stage_of[x] == k), *stage.results]
        is_given = {
            *flow.inputs,
            *statistics,
            *(x for x in stage_of if stage_of[x] != k),
        }.__contains__
        _fill(flow, stage, roots, is_given)
        for x in (x for x in stage.inputs if x in stage_of):
            if is_mapped(x):
                raise DefinitionError(
                    f"A stage ends inside vmap, after {origin_of(x)}. Put all that the mapped "
                    "function calls in one stage."
                )
            links[source := _source(flow, stage_of, x, k), k].append(x)
            if x not in stages[source].sent:
                stages[source].sent.append(x)
    _check_aliases(flow, stage_of, links)
    return Split(stages, owners, dict(sorted(links.items())), _writers(flow, stage_of, stages))


def piece_for(flow: Dataflow, results: list[fx.Node]) -> Piece:
    """Returns the piece that computes these nodes from the graph's inputs."""
    _fill(flow, piece := Piece([], [], [], results), [*results], {*flow.inputs}.__contains__)
    return piece


def _fill(
    flow: Dataflow, piece: Piece, roots: list[fx.Node], is_given: Callable[[fx.Node], bool]
) -> None:
    """Gives the piece the nodes that compute its roots, and the inputs that those need."""
    roots += (writer for x in piece.results for writer in flow.writers(x))
    piece.nodes = flow.needed_for(roots, lambda x: not is_given(x))
    read = {*piece.sent, *piece.results, *(x for y in piece.nodes for x in y.all_input_nodes)}
    piece.inputs = [x for x in flow.order if x in read and is_given(x) and tensors_of(x)]


def _assign(
    flow: Dataflow, of_modules: Mapping[int, int], of_weights: Mapping[fx.Node, int]
) -> tuple[dict[fx.Node, int], tuple[int, ...]]:
    """Returns the stage of each node that has one, and the mesh of each stage."""
    stage_of: dict[fx.Node, int] = {}
    owners: list[int] = []
    unread = dict(of_weights)

    def of_module(module: fx.GraphModule, node: fx.Node) -> int | None:
        ids = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
        found = [of_modules.get(int(x)) for x in ids if x.isdigit()]
        if body := body_of(module, node):  # A checkpoint may be around the module's call.
            calls = (x for x in body.module.graph.nodes if x.op.startswith("call"))
            found += (of_module(body.module, x) for x in calls)
        return next((k for k in found if k is not None), None)

    meshes = {x: of_module(flow.module, x) for x in flow.live}
    for node in filter(is_mapped, reversed(flow.live)):  # A vmap starts where its function runs.
        found = (meshes.get(x) for x in (node, *node.users) if is_mapped(x))
        meshes[node] = next((k for k in found if k is not None), None)
    for node in flow.live:
        if node not in flow.placed or not node.op.startswith("call"):
            continue
        first = next(iter(node.all_input_nodes), None)
        if node.target is operator.getitem and first in stage_of and len(tensors_of(first)) != 1:
            stage_of[node] = stage_of[first]  # A tuple is not sent.
            continue
        # A weight that was read before is tied, and comes to its reader.
        new = [unread.pop(x) for x in node.all_input_nodes if x in unread]
        mesh = next(iter(new), None) if meshes[node] is None else meshes[node]
        if mesh is not None and [mesh] != owners[-1:]:
            owners.append(mesh)
        stage_of[node] = max(len(owners) - 1, 0)
    return _without_detours(stage_of, owners or [0], of_weights)


def _without_detours(
    stage_of: dict[fx.Node, int], owners: list[int], weights: Collection[fx.Node]
) -> tuple[dict[fx.Node, int], tuple[int, ...]]:
    """Spares the way back to a mesh for no more than a norm, whose weights are sent instead."""
    read = ((k, x) for node, k in stage_of.items() for x in node.all_input_nodes if x in weights)
    with_matrices = {k for k, x in read if value_of(x).ndim > 1}
    kept: list[int] = []
    numbers = []
    for k, mesh in enumerate(owners):
        if mesh not in kept or (k in with_matrices and mesh != kept[-1]):
            kept.append(mesh)
        numbers.append(len(kept) - 1)
    return {node: numbers[k] for node, k in stage_of.items()}, (*kept,)


def _source(flow: Dataflow, stage_of: Mapping[fx.Node, int], x: fx.Node, reader: int) -> int:
    """Returns the stage that has made `x` or last written to it, before the stage `reader`."""
    earlier = (stage_of[y] for y in (x, *flow.writers(x)) if y in stage_of and stage_of[y] < reader)
    return max(earlier, default=reader - 1)


def _check_aliases(
    flow: Dataflow, stage_of: Mapping[fx.Node, int], links: Mapping[Link, list[fx.Node]]
) -> None:
    """Refuses a write that would have to reach two copies of one tensor."""
    copies = defaultdict[tuple[Hashable, fx.Node], set[fx.Node]](set)
    for (source, target), values in links.items():
        for x in values:
            for writer in (
                y for y in flow.writers(x) if y in stage_of and source < stage_of[y] <= target
            ):
                copies[memory_of(x), writer].add(x)
    for (_, writer), values_sent in copies.items():
        if len(values_sent) > 1:
            raise DefinitionError(
                f"{origin_of(writer)} writes to a tensor of which an earlier stage has sent "
                "several views. Do that out of place, or put it in the same stage."
            )


def _writers(
    flow: Dataflow, stage_of: Mapping[fx.Node, int], stages: list[Piece]
) -> dict[fx.Node, int]:
    found = {}
    for x in filter(flow.writers, flow.inputs):
        found[x] = k = stage_of[(writer := flow.writers(x)[0])]
        others = (y for j, stage in enumerate(stages) if j != k for y in stage.inputs)
        if any(
            memory_of(y) is memory_of(x) for y in (*others, *stages[k].inputs) if y is not x
        ) or (sum(x in stage.inputs for stage in stages) > 1):
            raise DefinitionError(
                f"{origin_of(writer)} writes to a buffer or an argument that another stage uses "
                "too. Put all its uses in one stage."
            )
    return found
