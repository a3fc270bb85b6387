"""Traces a model's step to one graph of the IR, with all that solver.py needs to know of its nodes.

The output of each block gets an annotation, in both passes, on a mesh whose one axis has the
block's name. These *boundaries* cut the graph into the blocks' parts. Nodes that have the same
place in equal blocks are *tied*: the first of them stands for all, and they get one strategy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from distfuse.hardware import GpuSpec
from distfuse.ir.expr import product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.ops.views import Broadcast
from distfuse.pytorch.choosing.blocks import Blocks, Group
from distfuse.pytorch.lower.program import Described
from distfuse.pytorch.planning.capture import capture
from distfuse.pytorch.planning.halves import Halves
from distfuse.runtime.jit.arguments import check_call
from distfuse.runtime.jit.planning import Specialiser
from distfuse.runtime.jit.signature import Signature
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class JointGraph:
    """The graph of the model as it is now, which stands for the model with all its blocks."""

    def __init__(self, blocks: Blocks, example: Any, gpu: GpuSpec, **dtypes: Any) -> None:
        self._blocks, self._present = blocks, blocks.present()
        marks = {name: DeviceMesh([0], [name]).sharding() for name in self._present}
        captured = capture(blocks.model, example, gpu, activations=marks, **dtypes)
        with captured.resumed():
            halves = Halves(captured, None)
            forward, results = _traced(halves.forward.described([]))
            made = halves.backward()
            backward, gradients = _traced(made.program.described([])) if made else (None, [])

        tensors = {x: given.tensor for x, given in zip(forward.inputs, captured.inputs)}
        self.parameters: dict[Value, str] = {  # with the names of their first copies
            x: blocks.first_name[tensor]
            for x, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and tensor in blocks.first_name
        }
        self.returned = results[: halves.shown]
        self.gradients: dict[Value, Value] = {}  # each with its parameter
        self.saved: dict[Value, Value] = {}  # the forward pass's value, by the backward pass's
        if made and backward:
            owners = map(forward.inputs.__getitem__, made.gradients)
            self.gradients = {x: y for x, y in zip(gradients, owners) if y in self.parameters}
            for x, (kind, position) in zip(backward.inputs, made.sources):
                if kind != "tangent" and position is not None:
                    self.saved[x] = (forward.inputs if kind == "input" else results)[position]

        self.forward, self.nodes = {*forward.nodes}, list[Node]()
        self.users: dict[Value, list[Node]] = {}
        self.boundaries: dict[Node, Group] = {}
        self.group: dict[Node, Group] = {}  # of the block that a node is in, if any
        self.copies: dict[Node, int] = {}  # how many of the whole model's nodes it stands for
        self.tied: dict[Node, Node] = {}
        self._firsts: dict[Hashable, Node] = {}
        for graph in filter(None, (forward, backward)):
            self.users |= graph.users()
            self._add_inputs(x for x in graph.inputs if x not in self.saved)
            self._add_blocks(graph, is_forward=graph is forward)
        self.weights = self._weights()

    def _add(self, node: Node, likeness: Hashable, copies: int) -> None:
        self.nodes.append(node)
        self.tied[node], self.copies[node] = self._firsts.setdefault(likeness, node), copies

    def _add_inputs(self, inputs: Iterable[Value]) -> None:
        for x in inputs:
            self._add(x.node, self.parameters.get(x, x), 1)

    def _add_blocks(self, graph: Graph, *, is_forward: bool) -> None:
        """A boundary ends its block's forward part, and comes just before its backward part."""
        part, earlier = list[Node](), None
        for node in graph.nodes:
            part.append(node)
            # The other reshards are those of gradients, and of the state of the generator.
            is_inner = (x := node.results[0]).ndim and (is_forward or x not in graph.outputs)
            if isinstance(node.op, Reshard) and is_inner:
                block = self._present[node.op.sharding.mesh.names[0]]
                self.boundaries[node] = self._blocks.group_of[block]
                self._add_part(part, block if is_forward else earlier, is_forward)
                part, earlier = [], block
        self._add_part(part, None if is_forward else earlier, is_forward)

    def _add_part(self, nodes: list[Node], block: nn.Module | None, is_forward: bool) -> None:
        """The last block that is present also stands for those that are left out."""
        group, copies = None if block is None else self._blocks.group_of[block], 1
        if group:
            present = [x for x in self._present.values() if self._blocks.group_of[x] is group]
            copies += (len(group.members) - len(present)) * (block is present[-1])
            self.group |= dict.fromkeys(nodes, group)
        seen = Counter[Hashable]()
        for node in nodes:
            types = (*(x.type for x in (*node.args, *node.results)),)
            seen[kind := (node.origin, str(node.op), types)] += 1
            if node in self.boundaries:
                self._add(node, (self.boundaries[node], node.results[0].shape), copies)
            else:
                self._add(node, (group, is_forward, kind, seen[kind]), copies)

    def _weights(self) -> set[Value]:
        """Returns the parameters and their gradients, with the views and casts of both."""
        found = {*self.parameters}
        for node in self.nodes:
            if len(node.args) == 1 and self.saved.get(x := node.args[0], x) in found:
                found.update(() if isinstance(node.op, Broadcast) else node.results)
        found.update([x for x, saved in self.saved.items() if saved in found])
        for x in self.gradients:
            while x not in found:
                found.add(x)
                if len(args := x.node.args) == 1 and product(args[0].shape) == product(x.shape):
                    x = args[0]
        return found


def _traced(program: Described) -> tuple[Graph, list[Value]]:
    """Returns a program's global graph, whose sizes are constants, and its results."""
    definition = program.definition
    arguments = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        if isinstance(x, torch.Tensor)
        else x
        for x in program.examples
    ]
    call = check_call(definition, arguments, None)
    sizes = Specialiser(definition).measure(call)
    graph = definition.trace(Signature(definition, call, sizes, (), sharded=False).trace_inputs)
    return graph, [graph.outputs[k] for k in program.places]
