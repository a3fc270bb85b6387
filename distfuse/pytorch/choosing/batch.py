"""Finds the batch in an example of `forward`'s arguments, and makes examples of fewer samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from distfuse._torch import pytree
from distfuse.pytorch.parallel.arguments import positional_names
from distfuse.pytorch.parallel.layout import argument_names


class Batch:
    """It is the first axis of the first tensor, and of every other that is as long."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._example = example = {**example} if isinstance(example, Mapping) else example
        positional = example if isinstance(example, tuple) else (example,)
        named = (
            example
            if isinstance(example, dict)
            else dict(zip(positional_names(model.forward), positional))
        )
        self.tensors = {name: x for name, x in named.items() if isinstance(x, Tensor) and x.ndim}
        self.size = next((len(x) for x in self.tensors.values()), 1)
        known = argument_names(model, named)  # `inputs` can name no others.
        self.names = [k for k, x in self.tensors.items() if len(x) == self.size and k in known]

    def of(self, size: int) -> Any:
        """Arguments that are one tensor stay so."""
        made: dict[int, Tensor] = {}

        def cut(x: Tensor) -> Tensor:
            if size == self.size or x.shape[:1] != (self.size,):
                return x
            return made.setdefault(
                id(x),
                x.new_empty((size, *x.shape[1:]), device="meta").requires_grad_(x.requires_grad),
            )

        return pytree.tree_map_only(Tensor, cut, self._example)
