"""The objects through which calls of a parallelised model and its submodules reach the `Runner`.

While Dynamo captures the model, each passes the call straight on to the unmodified module.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from distfuse import _torch
from distfuse.pytorch.stand_ins.call import current

_ATTRIBUTE = "_distfuse_call"


class Runs(Protocol):
    name: str  # which no other model in this process has

    def run(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def generating(self) -> contextlib.AbstractContextManager[None]: ...


class ParallelCall:
    """Takes over `module(...)`, hooks included, in the way that `module.compile()` does."""

    def __init__(self, runner: Runs, module: nn.Module) -> None:
        self._runner, self._module = runner, module
        vars(module)[_ATTRIBUTE] = self  # A copy of the module keeps only this attribute.
        if isinstance(vars(module).get(_torch.CALL_OVERRIDE), ParallelCall | None):
            vars(module)[_torch.CALL_OVERRIDE] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        ParallelCall.__init__(self, state["_runner"], state["_module"])

    @staticmethod
    def runner_of(module: nn.Module) -> Runs | None:
        entry = vars(module).get(_ATTRIBUTE)
        return entry._runner if isinstance(entry, ParallelCall) else None

    @staticmethod
    def module_of(module: nn.Module) -> nn.Module | None:
        """Returns the module that its entry calls. One that is being unpickled has none yet."""
        return getattr(vars(module).get(_ATTRIBUTE), "_module", None)

    @staticmethod
    def is_installed(runner: Runs, module: nn.Module) -> bool:
        entry = vars(module).get(_ATTRIBUTE)
        return isinstance(entry, ParallelCall) and (entry._runner, entry._module) == (
            runner,
            module,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _running() is not None:
            return _torch.call_with_hooks(self._module, *args, **kwargs)
        return self._runner.run(self._module, None, *args, **kwargs)


class ParallelForward:
    """Replaces the model's `forward`. `inspect` still finds the original signature."""

    def __init__(self, runner: Runs, module: nn.Module) -> None:
        self._runner, self._module, self.__wrapped__ = runner, module, module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _running() == self._runner.name:
            return self.__wrapped__(*args, **kwargs)
        return self._runner.run(self._module, self.__wrapped__, *args, **kwargs)


class ParallelGenerate:
    """Replaces `generate`, so that all ranks sample the same token between calls of `forward`."""

    def __init__(self, runner: Runs, generate: Callable[..., Any]) -> None:
        self._runner, self.__wrapped__ = runner, generate

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._runner.generating():
            return self.__wrapped__(*args, **kwargs)


class ForwardBackward:
    """The model's `forward_backward`, which pipeline/runner.py carries out."""

    def __init__(self, runner: Any, module: nn.Module) -> None:
        self.runner, self._module = runner, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model on these arguments, adds its loss's gradients, and returns the loss.

        The loss is what the model returns, or else its `loss`, or the first item of a tuple.
        """
        return self.runner.forward_backward(self._module, self._module, 1.0, args, kwargs)

    def of(self, function: Callable[..., Any], scale: torch.Tensor, /, **kwargs: Any) -> Any:
        """Does the same for a function that calls the model. `scale` is the loss's gradient."""
        return self.runner.forward_backward(self._module, function, scale, (), kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _running() -> str | None:
    """Names the model that is being captured. Under a user's `torch.compile` there is none."""
    call = current()
    return call.model.name if call else None


# These only pass a call on, so they are not worth a capture of their own.
_torch.skip_code(ParallelCall.__call__.__code__)
_torch.skip_code(ParallelForward.__call__.__code__)
