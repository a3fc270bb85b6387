"""Replays an IR graph as PyTorch calls, so that autograd can derive its gradients.

frontend/autograd.py traces `interpret` with joint.py. Most ops run their reference implementation.
Annotations and random numbers become the custom operators of markers.py, so that they survive the
round trip to the IR.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import specialise
from distfuse.ir.op import Op, Opaque
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Annotation, InChunks
from distfuse.ir.ops.attention import Attention, AttentionBackward
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.leaves import OFFSET, SEED, Constant, Input, Iota
from distfuse.ir.ops.random import Normal, Random
from distfuse.ir.shapes import Layout, inverse
from distfuse.pytorch.fx import markers


def _with_number_bound(clamp: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Gives a clamp by a tensor the gradient of a clamp by a number.

    The IR holds its bounds, which are numbers, in tensors. From PyTorch 2.14, an element at a bound
    gets no gradient if the bound is a number, but half of it if the bound is a tensor.
    """
    if torch.__version__ < "2.14":
        return clamp
    return lambda x, bound: torch.where(x == bound, x.detach(), clamp(x, bound))


# These ops' references handle special cases in ways that would give autograd the wrong gradient.
_DIFFERENTIABLE: dict[Op, Callable[..., Tensor]] = {
    fn.MAXIMUM: torch.maximum,
    fn.MINIMUM: torch.minimum,
    fn.RELU: lambda x, zero: torch.relu(x),
    fn.CLAMP_MIN: _with_number_bound(torch.clamp_min),
    fn.CLAMP_MAX: _with_number_bound(torch.clamp_max),
}


def interpret(
    graph: Graph, draws: int, device: torch.device, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Returns the graph's outputs for these inputs. `draws` is its number of random ops."""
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
            spec = markers.AnnotationSpec(op, node.origin, op if isinstance(op, InChunks) else None)
            return markers.annotated(args[0], spec)
        case fn.Function() if op in _DIFFERENTIABLE and args[0].is_floating_point():
            return replace(op, torch_form=_DIFFERENTIABLE[op]).reference(specialise, *args)
        case Attention() | AttentionBackward():
            args = [_accepted(op, k, x) for k, x in enumerate(args)]
    return op.reference(specialise, *args)


def _accepted(op: Opaque, operand: int, x: Tensor) -> Tensor:
    """Returns `x` in a layout that attention's kernels take. Some misread others silently."""
    if op.accepts(operand, tuple(x.shape), Layout(x.stride(), int(x.storage_offset()))):
        return x
    order = op.operand_order(operand, x.ndim)
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))
