"""Finds the loss among what a model returns, and marks it in the graph that Dynamo captures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.ir.errors import DefinitionError
from distfuse.pytorch.fx import markers

# The graph may have other results, such as what a hook keeps.
LOSS = markers.declare("loss", "(Tensor x) -> Tensor", torch.empty_like)


@dataclass(frozen=True)
class MarkingLoss:
    """Dynamo traces this. It returns the loss, or else what is wrong with it."""

    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loss = loss_in(self.function(*args, **kwargs))
        return (None, loss) if isinstance(loss, str) else (LOSS(loss), None)


def loss_in(output: Any) -> Tensor | str:
    """Returns the loss, or else describes what the model gives in its place."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        return "returns none. A Hugging Face model needs labels for that"
    if output.ndim:
        return "returns a tensor with axes. Compute a scalar loss in forward"
    return output if output.requires_grad else "returns one that requires no gradient"


def checked(loss: Tensor | str) -> Tensor:
    if isinstance(loss, str):
        raise DefinitionError(f"forward_backward needs a loss, but the model {loss}.")
    return loss


def take_loss(graph: fx.Graph) -> fx.Node | None:
    """Removes the marker from Dynamo's graph, and returns the loss if there was one."""
    for marker in graph.find_nodes(op="call_function", target=LOSS):
        loss: fx.Node = marker.all_input_nodes[0]
        marker.replace_all_uses_with(loss)
        graph.erase_node(marker)
        return loss
    return None
