"""Global hooks on `Optimizer.step`, which keep a step from going wrong silently.

Before a step, they refuse partial gradients (accumulation.py), and parameters that `parallelize`
has replaced, which would never train. After it, they raise the versions of DTensor parameters, so
that versions.py notices a step between a forward and its backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from distfuse import _torch
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.autograd.accumulation import PartialGradient, partial_gradient_error

_REPLACED = WeakIdKeyDictionary()  # the name of each replaced parameter that is still alive


def note_replaced(names: Mapping[Tensor, str]) -> None:
    """Records the tensors that `parallelize` has taken out of a model, with their names."""
    _REPLACED.update(names)
    watch_steps()


def replaced_name(x: object) -> str | None:
    """Returns the name that `x` had, if it is a parameter that `parallelize` has replaced."""
    return _REPLACED.get(x) if isinstance(x, nn.Parameter) else None


@functools.cache
def watch_steps() -> None:
    """Installs the hooks, once for the process."""
    register_optimizer_step_pre_hook(_check)
    register_optimizer_step_post_hook(_count_writes)


@_torch.disable_dynamo  # Dynamo would follow each parameter.
def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for x in group["params"]:
            if isinstance(x.grad, PartialGradient):  # before the step has changed anything
                raise partial_gradient_error()
            if x.grad is None and x in _REPLACED:
                raise DistfuseError(
                    f"This optimizer holds {_REPLACED[x]} as it was before parallelize replaced "
                    "it. Make the optimizer after parallelize."
                )


def _count_writes(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Raises the updated DTensors' versions, which the foreach and fused kernels do not."""
    held = (x for group in optimizer.param_groups for x in group["params"])
    increment_version([x for x in held if isinstance(x, DTensor) and x.grad is not None])
