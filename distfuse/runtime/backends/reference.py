"""The `torch` backend: runs a segment by its primitives' PyTorch references, not by a kernel.

It is the default for CPU tensors. The executor calls the result of `load` in place of a kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.codegen.segment import Segment
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.copies import PartialUpdate
from distfuse.ir.ops.indexing import scatter_into


def load(segment: Segment) -> Callable[..., None]:
    """Returns a function of an `Evaluate`, the segment's inputs, and the outputs to fill."""

    def run(evaluate: Evaluate, *arguments: Any) -> None:
        inputs, outputs = arguments[: len(segment.inputs)], arguments[len(segment.inputs) :]
        tensors = {
            value: torch.as_tensor(argument, dtype=value.dtype.torch, device="cpu")
            for value, argument in zip(segment.inputs, inputs)
        }
        for node in segment.nodes:
            operands: Sequence[torch.Tensor] = [tensors[arg] for arg in node.args]
            results = node.op.reference(evaluate, *operands)
            tensors.update(zip(node.results, [results] if torch.is_tensor(results) else results))
        writes = dict(zip(segment.outputs, outputs))
        parts = {x: writes.pop(x) for x in segment.partial_updates}
        needed = [*writes, *(arg for part in parts for arg in part.node.args)]
        if segment.overwritten:  # a result may be a view of what another replaces
            tensors = {value: tensors[value].clone() for value in needed}
        for value, output in writes.items():
            output.copy_(tensors[value])
        for value, argument in parts.items():
            op, layout = value.node.op, segment.outputs[value].layout
            assert isinstance(op, PartialUpdate)
            shape, strides = ([*map(evaluate, x)] for x in (op.shape, layout.strides))
            start = argument.storage_offset() + evaluate(layout.offset)
            values, *indices = (tensors[arg] for arg in value.node.args)
            target = argument.detach().as_strided(shape, strides, start)
            scatter_into(target, op.dims, indices, values, op.adds)

    return run
