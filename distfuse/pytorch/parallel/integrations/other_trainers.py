"""Refuses a parallelised model to libraries that would parallelise it again.

They take a rank's loss for that of its own rows, and scale it or average its gradient. Ours is the
global batch's already. None of those libraries is imported here.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from distfuse.ir.errors import DistfuseError

_PREPARED = "_is_accelerate_prepared"  # the first thing that accelerate's `prepare` asks a model
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")


def _refusal(what: str) -> DistfuseError:
    return DistfuseError(
        f"{what} cannot take a model that distfuse has parallelised, whose loss and gradients are "
        "those of all ranks' rows already. Use dh.Trainer (import distfuse.huggingface as dh), "
        "which takes transformers.Trainer's arguments, or call the model in a loop of your own."
    )


class _Unpreparable:
    def __bool__(self) -> bool:
        raise _refusal("accelerate's prepare, which the stock Trainer calls,")


def protect(model: nn.Module) -> None:
    """Makes it an error to wrap or prepare the model, or any module that holds it."""
    vars(model)[_PREPARED] = _Unpreparable()
    _watch_wrappers()


@functools.cache
def _watch_wrappers() -> None:
    register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    kinds = [kind.__name__ for kind in type(parent).__mro__ if kind.__name__ in _WRAPPERS]
    held = child.modules() if kinds and child is not None else ()
    if any(isinstance(vars(module).get(_PREPARED), _Unpreparable) for module in held):
        raise _refusal(kinds[0])


def check_caller(model: nn.Module) -> None:
    """Raises in a call by the stock Trainer, whichever of its methods a subclass has replaced."""
    if not isinstance(vars(model).get(_PREPARED), _Unpreparable):
        return
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame is not None:
        if frame.f_globals.get("__name__") == "transformers.trainer":
            outermost = frame
        frame = frame.f_back
    trainer = outermost and outermost.f_locals.get("self")
    if trainer is not None and not getattr(trainer, "supports_parallelized_models", False):
        raise _refusal("transformers.Trainer")
