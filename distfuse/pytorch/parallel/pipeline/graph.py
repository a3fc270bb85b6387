"""Turns the graph that Dynamo has captured of a pipelined call into stages, for execution.py."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.ir.errors import DefinitionError
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import hint
from distfuse.pytorch.parallel.pipeline import microbatches, sizes
from distfuse.pytorch.parallel.pipeline.dataflow import Dataflow
from distfuse.pytorch.parallel.pipeline.operators import Expansions, body_of
from distfuse.pytorch.parallel.pipeline.program import Program
from distfuse.pytorch.parallel.pipeline.results import Place
from distfuse.pytorch.parallel.pipeline.sizes import BATCH, value_of
from distfuse.pytorch.parallel.pipeline.split import piece_for, split
from distfuse.pytorch.stand_ins.call import ModelCall
from distfuse.pytorch.stand_ins.tensor import ParameterStandIn

# `forward_backward` marks the loss with this, since the graph may have other results.
LOSS = markers.declare("loss", "(Tensor x) -> Tensor", torch.empty_like)


class PipelineGraph:
    """`batch` has the ids of the inputs that are cut into microbatches.

    `of_modules` gives the meshes of the model's modules, by their ids.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        names: Sequence[str],
        call: ModelCall,
        place: Place,
        batch: Container[int],
        of_modules: Mapping[int, int],
    ) -> None:
        self.place, graph = place, module.graph
        given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.names = dict(zip(given, names))
        self.holders = {  # the mesh of each weight
            node: place.meshes.index(mesh)
            for node, x in given.items()
            if isinstance(x, ParameterStandIn)
            and (mesh := x.alias.storage.value.mesh) in place.meshes  # type: ignore[union-attr]
        }
        self.batched = [node for node, x in given.items() if id(x) in batch]
        self.loss = _take_loss(graph)
        self.outputs = _outputs_of(graph)
        self.statistics: list[fx.Node] = []
        if self.loss and self.batched:
            if len(self.outputs) > 1:
                raise DefinitionError(
                    "The model or a hook keeps a tensor beyond the call, which with microbatches "
                    "would hold only a part of the batch. Remove that, or give microbatches=1."
                )
            self.flow, self.statistics = microbatches.rewrite(
                module, self.holders, self.batched, self.names
            )
            self.outputs = _outputs_of(graph)
            self.loss = self.outputs[0]
        else:
            self.flow = Dataflow(module, self.holders, Expansions())
        self.split = split(self.flow, self.statistics, of_modules, self.holders)
        self.shardings = {
            x: _sharding_between_stages(module, x, call, place)
            for stage in self.split.stages
            for x in stage.sent
        }
        program = functools.partial(Program, self.flow, shardings=self.shardings, names=self.names)
        stages = enumerate(zip(self.split.stages, self.split.owners))
        self.programs = {k: program(stage) for k, (stage, mesh) in stages if mesh == place.index}
        read = {x for k in self.programs for x in self.split.stages[k].inputs}
        self.prologue = piece_for(self.flow, [x for x in self.statistics if x in read])
        self.prologue_program = program(self.prologue)
        self.readers = {x: set[int]() for x in given}  # the meshes that read each input
        for stage, mesh in zip(self.split.stages, self.split.owners):
            for x in filter(given.__contains__, stage.inputs):
                self.readers[x].add(mesh)
        lengths = [sizes.expression(value_of(x).shape[0]) for x in self.batched]
        self.sources = {s: x for s, x in sizes.sources([*given]).items() if s not in lengths}
        self.symbols = [lengths, [BATCH], *([symbol] for symbol in self.sources)]
        self.written = {k for k, x in enumerate(given) if x in self.split.writers}
        self.reached_from = functools.cache(self.flow.reached_from)


def _outputs_of(graph: fx.Graph) -> list[fx.Node]:
    outputs: Any = graph.output_node().args[0]
    return [*outputs]


def _take_loss(graph: fx.Graph) -> fx.Node | None:
    for marker in graph.find_nodes(op="call_function", target=LOSS):
        loss: fx.Node = marker.all_input_nodes[0]
        marker.replace_all_uses_with(loss)
        graph.erase_node(marker)
        return loss
    return None


def _sharding_between_stages(
    module: fx.GraphModule, node: fx.Node, call: ModelCall, place: Place
) -> Sharding:
    """Returns the value's sharding from `activations`, or else shards it like the batch."""
    made: Any = node
    if node.target is operator.getitem and (body := body_of(module, node.all_input_nodes[0])):
        made = body.result[node.args[1]]
    if getattr(made, "target", None) is markers.ANNOTATE:
        op = markers.spec_of(made.args[1]).op
        if isinstance(op, Reshard) and op.sharding.mesh == place.own:
            return op.sharding
    x: Tensor = value_of(node)
    return place.own.sharding(
        *(None if d else call.batch.get(hint(n)) for d, n in enumerate(x.shape))
    )
