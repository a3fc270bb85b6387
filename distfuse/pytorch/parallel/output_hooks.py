"""Lets a call that must be one graph ask transformers for hidden states or router logits.

transformers collects those with hooks, which it installs in the first call that needs them. It
does so under a lock, which is a graph break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from distfuse import _torch

_IS_INSTALLED = "_output_capturing_hooks_installed"


def captured(function: Callable[..., Any], model: nn.Module, *args: Any) -> Any:
    """Calls a function from `capturing`, and again if it has stopped for want of those hooks."""
    try:
        return function(model, *args)
    except _torch.DynamoError as error:
        if "maybe_install_capturing_hooks" not in str(error):
            raise
    from transformers import PreTrainedModel
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    for part in (x for x in model.modules() if isinstance(x, PreTrainedModel)):
        # It installs those of the inner models too, even if they have them already.
        if not any(getattr(x, _IS_INSTALLED, False) for x in part.modules()):
            maybe_install_capturing_hooks(part)
    return function(model, *args)
