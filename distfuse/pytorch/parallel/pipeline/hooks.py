"""Keeps a weight's gradient hooks from running twice in a pipeline's backward pass.

That pass accumulates the gradients itself, and then returns None for each weight. Autograd calls
both kinds of hook even for None.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distfuse import _torch


class _Arrival:
    """A hook that notes whether a gradient has come. Post-accumulate hooks cannot see that."""

    is_none = False

    def __call__(self, gradient: Tensor | None) -> None:
        self.is_none = gradient is None


@dataclass(frozen=True)
class _UnlessNone:
    hook: Callable[[Tensor], Any]
    arrival: _Arrival | None  # for a post-accumulate hook, whose argument is the weight

    def __call__(self, x: Tensor | None) -> Any:
        return None if x is None or (self.arrival and self.arrival.is_none) else self.hook(x)


def skip_hooks_for_none(weight: Tensor) -> None:
    """Wraps the hooks under their own keys, so that a handle still removes its hook."""
    before, after = _torch.gradient_hook_tables(weight)
    arrival = next((x for x in before.values() if isinstance(x, _Arrival)), None)
    if after and not arrival:
        weight.register_hook(arrival := _Arrival())
    for table, own in ((before, None), (after, arrival)):
        for key, hook in [*table.items()]:
            if not isinstance(hook, _Arrival | _UnlessNone):
                table[key] = _UnlessNone(hook, own)
