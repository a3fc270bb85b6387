"""The `torch` backend: runs a segment by its primitives' PyTorch references, with no generated
code.

It is the default for CPU tensors. The executor calls the result of `load` in place of a kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.codegen.segment import Segment
from distfuse.ir.op import Evaluate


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
            tensors[node.results[0]] = node.op.reference(evaluate, *operands)
        results = [tensors[value] for value in segment.outputs]
        if segment.overwritten:  # a result may be a view of what another replaces
            results = [result.clone() for result in results]
        for output, result in zip(outputs, results):
            output.copy_(result)

    return run
