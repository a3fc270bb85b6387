"""`validate`, which compares a call's outputs with references, or with its ops run in PyTorch.

The graph is the one that a call is planned from, so this checks planning and generated code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from distfuse.direct.executors import Runner
from distfuse.frontend.inspect import checking
from distfuse.frontend.inspect.validation import assert_close, tolerances
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.trace.concrete import concrete_inputs_of
from distfuse.ir.graph import Graph
from distfuse.ir.guards import specialise
from distfuse.ir.op import Op
from distfuse.ir.ops.copies import Snapshot, Update
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.scan_sort import ArgSort, TopK
from distfuse.planner.passes.scans_and_sorts import suits_top_k_kernel
from distfuse.runtime.backends.choice import Backend, backend_for
from distfuse.runtime.jit import rng
from distfuse.runtime.jit.arguments import check_call


def validate(
    runner: Runner,
    entry: FusionEntry,
    inputs: Sequence[Any],
    references: Sequence[Any] | None,
    execute: Callable[[], list[Any]],
    device: torch.device | None = None,
) -> list[Any]:
    """Calls `execute`, which runs the entry on the inputs, and checks and returns its outputs."""
    definition, arguments = entry.fusion.definition, runner.arguments(inputs)
    if references is None and definition.meshes:
        checking.check(entry, arguments)
        return execute()
    call = check_call(definition, arguments, device)
    graph = definition.trace(concrete_inputs_of(entry.fusion, call))
    if references is not None:
        outputs = execute()
        assert_close(outputs, references, tolerances(graph, references))
        return outputs
    if call.overlapping:
        raise ValueError("validate needs references if an updated input shares its memory.")
    # The inputs that it updates are compared too, as further outputs.
    written = {x.op.position: x.results[0] for x in graph.nodes if isinstance(x.op, Update)}
    graph = replace(graph, outputs=(*graph.outputs, *written.values()))
    # This comes first, since the call may write to its arguments and advance the generator.
    device, values = call.device, [*arguments]
    with torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad(), device:
        values += rng.draw(device, count) if (count := definition.random_ops) else ()
        # A result may be a view of an argument that the call is about to overwrite.
        expected = [x.clone() if written else x for x in _evaluate(graph, values, device)]
    expected, outputs = runner.outputs(expected), execute()
    given = [*outputs, *(arguments[k] for k in written)]
    assert_close(given, expected, tolerances(graph, expected, rounds_alike=True))
    return outputs


def _evaluate(graph: Graph, arguments: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    """Returns the graph's outputs. Other tensors are freed after their last use."""
    tensors = {
        x: torch.as_tensor(arguments[_position(x.node.op)], dtype=x.dtype.torch, device=device)
        for x in graph.inputs
    }
    kept = {*graph.outputs}
    uses = Counter(x for node in graph.nodes for x in node.args)
    for node in graph.nodes:
        operands = [tensors[x] for x in node.args]
        results = _reference(node.op, operands, device)
        results = [results] if torch.is_tensor(results) else results
        tensors.update(zip(node.results, (x.to(device) for x in results)))
        uses.subtract(node.args)
        for x in {*node.args} - kept:
            if not uses[x]:
                del tensors[x]
    return [tensors[x] for x in graph.outputs]


def _reference(op: Op, operands: Sequence[torch.Tensor], device: torch.device) -> Any:
    if isinstance(op, Update | Snapshot):
        return operands[0]
    if isinstance(op, TopK) and backend_for(device) is not Backend.TORCH:
        (x,), k = operands, specialise(op.k)
        # PyTorch leaves open the order of equal or unsorted elements. Our kernel sorts stably.
        if suits_top_k_kernel(x.shape[op.dim], k):
            order = ArgSort(op.dim, op.largest, stable=True).reference(specialise, x)
            return x.gather(op.dim, first := order.narrow(op.dim, 0, k)), first
    return op.reference(specialise, *operands)


def _position(op: object) -> int:
    assert isinstance(op, Input)
    return op.position
