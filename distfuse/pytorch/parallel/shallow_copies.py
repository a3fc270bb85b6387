"""Makes `copy.copy` of a parallelised module run with its own attributes.

The objects that replace a module's methods (entries.py) are among its attributes, and refer to it.
A shallow copy would share them, so it gets new ones. It keeps the runner, as it keeps the weights.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn

from distfuse.pytorch.parallel.entries import (
    ForwardBackward,
    ParallelCall,
    ParallelForward,
    ParallelGenerate,
)
from distfuse.pytorch.parallel.integrations.saving import ParallelSave


@functools.cache
def install() -> None:
    set_state: Any = nn.Module.__setstate__

    def and_rebind(module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        if (original := ParallelCall.module_of(module)) is not None and original is not module:
            _rebind(module, original)

    nn.Module.__setstate__ = and_rebind  # type: ignore[method-assign]


def _rebind(module: nn.Module, original: Any) -> None:
    runner: Any = ParallelCall.runner_of(original)
    ParallelCall(runner, module)
    attributes = vars(module)
    for name, entry in [*attributes.items()]:
        if isinstance(entry, ForwardBackward):
            attributes[name] = ForwardBackward(runner, module)
        if not isinstance(entry, ParallelForward | ParallelGenerate | ParallelSave):
            continue
        method = entry.__wrapped__
        if inspect.ismethod(method) and method.__self__ is original:
            method = method.__func__.__get__(module)
        attributes[name] = method
        if isinstance(entry, ParallelForward):
            attributes[name] = ParallelForward(runner, module)
        elif isinstance(entry, ParallelGenerate):
            attributes[name] = ParallelGenerate(runner, method)
        else:
            attributes[name] = ParallelSave(module, runner.annotations.mesh, method)
