"""Computes a fusion's outputs op by op in PyTorch, for `validate` to compare with.

The graph is the one that a call is planned from, so this checks planning and generated code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from distfuse.frontend.inspect import validation
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.trace.concrete import concrete_inputs_of
from distfuse.ir.graph import Graph, Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops.copies import Snapshot, Update
from distfuse.ir.ops.leaves import Input
from distfuse.runtime.jit import rng
from distfuse.runtime.jit.arguments import check_call


class Validation:
    """It is made before the call, which may write to its arguments and advance the generator."""

    def __init__(
        self, entry: FusionEntry, arguments: Sequence[Any], device: torch.device | None
    ) -> None:
        self._definition, self._arguments = entry.fusion.definition, arguments
        self._call = check_call(self._definition, arguments, device)
        self._graph = self._definition.trace(concrete_inputs_of(entry.fusion, self._call))
        self._written: dict[int, torch.Tensor] = {}  # the new value of each updated argument

    def references(self) -> list[torch.Tensor]:
        """Evaluates the graph. It leaves the arguments and the generator as they are."""
        device, values, graph = self._call.device, [*self._arguments], self._graph
        if self._call.overlapping:
            raise ValueError("validate needs references if an updated input shares its memory.")
        with torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad(), device:
            values += rng.draw(device, count) if (count := self._definition.random_ops) else ()
            tensors = _evaluate(graph, values, device)
        # A result may be a view of an argument that the call is about to overwrite.
        kept = {x: y.clone() if self._definition.updated else y for x, y in tensors.items()}
        updates = [node for node in graph.nodes if isinstance(node.op, Update)]
        self._written = {_position(node.op): kept[node.results[0]] for node in updates}
        return [kept[x] for x in graph.outputs]

    def assert_close(self, outputs: Sequence[Any], references: Sequence[Any]) -> None:
        """Also compares the updated arguments, if `references` has computed them."""
        allowed = validation.tolerances(self._graph, references)
        validation.assert_close(outputs, references, allowed)
        if self._written:
            nodes = (node for node in self._graph.nodes if isinstance(node.op, Update))
            written = {_position(node.op): node.results[0] for node in nodes}
            graph = Graph(self._graph.inputs, self._graph.nodes, tuple(written.values()))
            given, wanted = ([x[k] for k in written] for x in (self._arguments, self._written))
            validation.assert_close(given, wanted, validation.tolerances(graph, wanted))


def _evaluate(
    graph: Graph, arguments: Sequence[Any], device: torch.device
) -> dict[Value, torch.Tensor]:
    """Returns the values of the outputs and the updates. Others are freed after their last use."""
    tensors = {
        x: torch.as_tensor(arguments[_position(x.node.op)], dtype=x.dtype.torch, device=device)
        for x in graph.inputs
    }
    kept = {*graph.outputs, *(n.results[0] for n in graph.nodes if isinstance(n.op, Update))}
    uses = Counter(x for node in graph.nodes for x in node.args)
    for node in graph.nodes:
        operands = [tensors[x] for x in node.args]
        is_copy = isinstance(node.op, Update | Snapshot)
        results = operands[0] if is_copy else node.op.reference(specialise, *operands)
        results = [results] if torch.is_tensor(results) else results
        tensors.update(zip(node.results, (x.to(device) for x in results)))
        uses.subtract(node.args)
        for x in {*node.args} - kept:
            if not uses[x]:
                del tensors[x]
    return {x: tensors[x] for x in kept}


def _position(op: object) -> int:
    assert isinstance(op, Input | Update)
    return op.position
