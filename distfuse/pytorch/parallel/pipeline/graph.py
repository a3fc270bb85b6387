"""Turns the graph that Dynamo has captured of a pipelined call into stages. It needs no ranks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from distfuse.ir.errors import DefinitionError
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import hint, outputs_of
from distfuse.pytorch.parallel.pipeline import microbatches, sizes
from distfuse.pytorch.parallel.pipeline.dataflow import Dataflow
from distfuse.pytorch.parallel.pipeline.loss import take_loss
from distfuse.pytorch.parallel.pipeline.operators import Expansions, body_of
from distfuse.pytorch.parallel.pipeline.program import Program
from distfuse.pytorch.parallel.pipeline.sizes import BATCH, value_of
from distfuse.pytorch.parallel.pipeline.split import piece_for, split
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class PipelineGraph:
    """The stages of a graph, with their shardings on `mesh`, which is any of the stages' meshes.

    `holders` gives the number of each weight's mesh, and `of_modules` that of modules by their ids.
    The `batched` inputs are cut into microbatches. `rows` has the mesh axes that shard the batch,
    by its length.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        names: Sequence[str],
        holders: Mapping[fx.Node, int],
        batched: Sequence[fx.Node],
        of_modules: Mapping[int, int],
        mesh: DeviceMesh,
        rows: Mapping[int, Any],
    ) -> None:
        graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
        self.names, self.holders, self.batched = dict(zip(inputs, names)), holders, batched
        self.loss, self.outputs = take_loss(graph), outputs_of(graph)
        statistics: list[fx.Node] = []
        if self.loss and batched:
            if len(self.outputs) > 1:
                raise DefinitionError(
                    "The model or a hook keeps a tensor beyond the call, which with microbatches "
                    "would hold only a part of the batch. Remove that, or give microbatches=1."
                )
            self.flow, statistics = microbatches.rewrite(module, holders, batched, self.names)
            self.outputs = outputs_of(graph)
            self.loss = self.outputs[0]
        else:
            self.flow = Dataflow(module, holders, Expansions())
        self.split = split(self.flow, statistics, of_modules, holders)
        sent = (x for stage in self.split.stages for x in stage.sent)
        self.shardings = {x: _sharding_between_stages(module, x, mesh, rows) for x in sent}
        program = functools.partial(Program, self.flow, shardings=self.shardings, names=self.names)
        self.programs = [*map(program, self.split.stages)]
        self.readers = {x: set[int]() for x in (*inputs, *statistics)}  # the meshes that read each
        for stage, owner in zip(self.split.stages, self.split.owners):
            for x in filter(self.readers.__contains__, stage.inputs):
                self.readers[x].add(owner)
        # By mesh, what computes the batch statistics that it reads.
        self.prologues = {
            owner: program(piece_for(self.flow, read))
            for owner in self.split.owners
            if (read := [x for x in statistics if owner in self.readers[x]])
        }
        lengths = [sizes.expression(value_of(x).shape[0]) for x in batched]
        self.sources = {s: x for s, x in sizes.sources(inputs).items() if s not in lengths}
        self.symbols = [lengths, [BATCH], *([symbol] for symbol in self.sources)]
        self.written = {k for k, x in enumerate(inputs) if x in self.split.writers}
        self.reached_from = functools.cache(self.flow.reached_from)

    def describe(self, own: int, lengths: Sequence[int]) -> str:
        """Returns the text for `explain`, on the mesh with the number `own`."""
        lines = [f"microbatches of {[*lengths]} rows" if self.batched else "the whole batch"]
        lines[0] += f", in stages on the meshes {[*self.split.owners]}. This rank is in mesh {own}."
        for (source, target), values in self.split.links.items():
            sent = (f"{x.name} in sharding{self.shardings[x].entries}" for x in values)
            lines.append(f"  stage {source} sends stage {target}: {', '.join(sent)}")
        for x, holder in self.holders.items():
            if others := sorted(self.readers[x] - {holder}):
                lines.append(f"  mesh {holder} sends {self.names[x]} to the meshes {others}")
        return "\n".join(lines)


def _sharding_between_stages(
    module: fx.GraphModule, node: fx.Node, mesh: DeviceMesh, rows: Mapping[int, Any]
) -> Sharding:
    """Returns the value's sharding from `activations`, or else shards it like the batch."""
    made: Any = node
    if node.target is operator.getitem and (body := body_of(module, node.all_input_nodes[0])):
        made = body.result[node.args[1]]
    if getattr(made, "target", None) is markers.ANNOTATE:
        op = markers.spec_of(made.args[1]).op
        if isinstance(op, Reshard) and op.sharding.mesh == mesh:
            return op.sharding
    x: Tensor = value_of(node)
    return mesh.sharding(*(None if d else rows.get(hint(n)) for d, n in enumerate(x.shape)))
