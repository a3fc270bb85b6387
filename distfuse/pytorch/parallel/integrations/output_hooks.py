"""Lets a call that must be one graph ask transformers for hidden states or router logits.

transformers collects those with hooks, which it installs in the first call that needs them. It
does so under a lock, which is a graph break.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from distfuse import _torch

_IS_INSTALLED = "_output_capturing_hooks_installed"
HOOKS_MODULE, _ROUTER_LOGITS = "transformers.utils.output_capturing", "output_router_logits"
_READY = weakref.WeakSet[nn.Module]()  # Searching a model in each step would take too long.


def captured(function: Callable[..., Any], model: nn.Module, *args: Any) -> Any:
    """Calls a function from `capturing`, and again if it has stopped for want of those hooks."""
    try:
        return function(model, *args)
    except _torch.DynamoError as error:
        if "maybe_install_capturing_hooks" not in str(error):
            raise
    _install(model)
    return function(model, *args)


def install_for_router_logits(model: nn.Module, kwargs: Mapping[str, Any]) -> None:
    """An auxiliary loss needs them in every step, and Dynamo would keep the first one's break."""
    if model in _READY:
        return
    default = getattr(vars(model).get("config"), _ROUTER_LOGITS, False)
    if kwargs.get(_ROUTER_LOGITS, default) is True and HOOKS_MODULE in sys.modules:
        _install(model)
        _READY.add(model)


def _install(model: nn.Module) -> None:
    from transformers import PreTrainedModel
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    for part in (x for x in model.modules() if isinstance(x, PreTrainedModel)):
        # It installs those of the inner models too, even if they have them already.
        if not any(getattr(x, _IS_INSTALLED, False) for x in part.modules()):
            maybe_install_capturing_hooks(part)
