"""Refuses an optimiser that was made before `parallelize`, which would silently train nothing."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from distfuse.ir.errors import DistfuseError


def note_replaced(names: Mapping[Tensor, str]) -> None:
    _replaced().update(names)


@functools.cache
def _replaced() -> Any:
    """Only while something else still holds them."""
    register_optimizer_step_pre_hook(_check)
    return WeakIdKeyDictionary()


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups if (replaced := _replaced()) else ():
        for x in group["params"]:
            if x.grad is None and x in replaced:
                raise DistfuseError(
                    f"This optimizer holds {replaced[x]} as it was before parallelize replaced it. "
                    "Make the optimizer after parallelize."
                )
