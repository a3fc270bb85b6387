"""A graph of primitives as a PyTorch function, so that autograd can derive its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops.annotations import Annotation, InChunks
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.leaves import OFFSET, SEED, Constant, Input, Iota
from distfuse.ir.ops.random import Normal, Random
from distfuse.pytorch import markers


def evaluated(
    graph: Graph, draws: int, device: torch.device, inputs: Sequence[Tensor]
) -> list[Tensor]:
    given = dict(enumerate(inputs))
    if draws:
        given[SEED], given[OFFSET] = markers.GENERATOR(draws, device=device)
    written = {node.op.position for node in graph.nodes if isinstance(node.op, Update)}
    tensors: dict[Value, Tensor] = {}
    for value in graph.inputs:
        op = value.node.op
        assert isinstance(op, Input)
        tensors[value] = (
            given[op.position].clone() if op.position in written else given[op.position]
        )
    for node in graph.nodes:
        with markers.attributed_to(node.origin):
            results = _results(node, tensors, device)
        tensors.update(zip(node.results, [results] if isinstance(results, Tensor) else results))
        if isinstance(node.op, Update):
            given[node.op.position].copy_(results.detach())
    return [tensors[value] for value in graph.outputs]


def _results(node: Node, tensors: dict[Value, Tensor], device: torch.device) -> Any:
    op, args, result = node.op, [tensors[arg] for arg in node.args], node.results[0]
    match op:
        case Constant(value):
            return torch.full((), value, dtype=result.dtype.torch, device=device)  # type: ignore[arg-type]
        case Iota(length):
            return torch.arange(specialise(length), device=device)
        case Random():
            seed, offset = (tensors[x if not x.ndim else x.node.args[0]] for x in node.args[2:])
            shape = [*map(specialise, result.shape)]
            return markers.DRAW(seed, offset, 0, isinstance(op, Normal), shape, op.of.torch)
        case Annotation():
            note = markers.Note(op, node.origin, op if isinstance(op, InChunks) else None)
            return markers.annotated(args[0], note)
    return op.reference(specialise, *args)
