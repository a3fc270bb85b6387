"""Finds the size of an optimiser's state, by letting it take one step on a tiny parameter."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from distfuse._torch import pytree
from distfuse.ir.errors import DistfuseError

MakeOptimizer: TypeAlias = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class StateSizes:
    def __init__(self, make: MakeOptimizer) -> None:
        if not callable(make):
            raise TypeError(
                "plan: optimizer makes an optimiser from a list of parameters, as "
                f"torch.optim.AdamW does, and a {type(make).__name__} does not."
            )
        self._make = make
        self._states: dict[tuple[int, torch.dtype], list[Tensor]] = {}

    def nbytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        """The state for a shard of this shape. It may be factored, as Adafactor's is."""
        if (key := (len(shape), dtype)) not in self._states:
            self._states[key] = self._state(*key)
        extents = dict(zip(_tiny(len(shape)), shape))
        return sum(
            x.itemsize * math.prod(extents.get(n, n) for n in x.shape) for x in self._states[key]
        )

    def _state(self, ndim: int, dtype: torch.dtype) -> list[Tensor]:
        parameter = nn.Parameter(torch.ones(_tiny(ndim), dtype=dtype, device="cpu"))
        parameter.grad = torch.ones_like(parameter)
        try:
            with torch.device("cpu"):
                optimizer = self._make([parameter])
                for group in (x for x in optimizer.param_groups if x.get("capturable")):
                    group["capturable"] = False  # It needs a GPU, and adds no state.
                optimizer.step()
        except Exception as error:
            raise DistfuseError(
                "plan measures the optimiser's state by a step on one CPU parameter of shape "
                f"{[*parameter.shape]}, which raises {type(error).__name__}: {error}"
            ) from error
        state = pytree.tree_leaves(optimizer.state[parameter])
        return [x for x in state if isinstance(x, Tensor) and x.ndim == ndim]


def _tiny(ndim: int) -> tuple[int, ...]:
    """Each axis has another extent, by which it can be recognised in the state."""
    return (*range(2, ndim + 2),)
