"""Refuses an optimiser's step that would silently train nothing, or on part of a gradient."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.accumulation import Unsummed, unsummed_error


def note_replaced(names: Mapping[Tensor, str]) -> None:
    _replaced().update(names)


@functools.cache
def _replaced() -> Any:
    """Only while something else still holds them."""
    register_optimizer_step_pre_hook(_check)
    return WeakIdKeyDictionary()


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    replaced = _replaced()
    for group in optimizer.param_groups:
        for x in group["params"]:
            if isinstance(x.grad, Unsummed):  # before the step has changed anything
                raise unsummed_error()
            if x.grad is None and x in replaced:
                raise DistfuseError(
                    f"This optimizer holds {replaced[x]} as it was before parallelize replaced it. "
                    "Make the optimizer after parallelize."
                )
