"""Runs the step of one of PyTorch's optimisers under a `Recorder`, in place of Dynamo's capture."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from distfuse import _dynamo
from distfuse.pytorch.optim.kernels import ListKernels
from distfuse.pytorch.optim.recorder import PLAIN, Recorder
from distfuse.pytorch.optim.representatives import Representatives
from distfuse.runtime.jit.aliasing import overlapping

Function = Callable[..., Any]

_KERNELS: WeakKeyDictionary[Optimizer, tuple[ListKernels, Representatives]] = WeakKeyDictionary()


def install(backend: Function) -> None:
    """Fuses the steps that are taken under `torch.compile` with this backend, from now on."""
    _dynamo.replace_optimizer_steps(backend, _has_foreach_form, _with_hooks)


def _has_foreach_form(step: Function, optimizer: Optimizer) -> bool:
    """Dynamo keeps other optimisers, since it fuses them even if they make no foreach calls."""
    is_pytorchs = inspect.unwrap(step).__module__.startswith("torch.optim.")
    return is_pytorchs and "foreach" in optimizer.defaults


def _with_hooks(settings: Mapping[str, Any], step: Function, *args: Any, **kwargs: Any) -> Any:
    fused = functools.partial(_step, settings, step)
    return Optimizer.profile_hook_step(fused)(*args, **kwargs)


def _step(
    settings: Mapping[str, Any],
    step: Function,
    optimizer: Optimizer,
    closure: Function | None = None,
) -> Any:
    loss = None
    if closure:  # It runs the model, whose calls are compiled and not recorded.
        with torch.enable_grad():
            loss = torch.compile(closure, **settings)()
    if optimizer not in _KERNELS:
        kernels = ListKernels()
        _KERNELS[optimizer] = kernels, Representatives(kernels)
    kernels, representatives = _KERNELS[optimizer]
    explain = settings.get("options", {}).get("explain")
    with contextlib.ExitStack() as stack:
        for group in optimizer.param_groups:
            stack.enter_context(_in_foreach_form(group))
        is_unchanged = type(optimizer).__module__.startswith("torch.optim.")  # by a subclass
        if is_unchanged and representatives.step(optimizer, step, explain):
            return loss
        if not _has_shared_memory(optimizer):
            recorder = Recorder(functools.partial(kernels.run, explain=explain))
            stack.callback(recorder.flush)
            with recorder:
                step(optimizer)
            return loss
    step(optimizer)  # Each update must see the one before.
    return loss


def _has_shared_memory(optimizer: Optimizer) -> bool:
    """Whether a parameter overlaps a gradient, or another parameter as after `a.data = b.data`.

    DTensors are left out, since ranks with empty shards would decide otherwise.
    """
    parameters = {id(x): x for group in optimizer.param_groups for x in group["params"]}
    tensors = [*parameters.values(), *(x.grad for x in parameters.values())]
    plain = [x if type(x) in PLAIN and x.layout is torch.strided else None for x in tensors]
    return bool(overlapping(plain, {*range(len(parameters))}))


@contextlib.contextmanager
def _in_foreach_form(group: dict[str, Any]) -> Iterator[None]:
    """Unless it is `capturable`, that form takes no tensors as its hyperparameters."""
    changes: dict[str, Any] = {}
    if not (group.get("fused") or group.get("differentiable")):
        as_numbers = () if group.get("capturable") else {"lr", "betas"} & group.keys()
        changes = {"foreach": True, **{name: _as_numbers(group[name]) for name in as_numbers}}
    before = {name: group[name] for name in changes}
    group.update(changes)
    try:
        yield
    finally:
        group.update(before)


def _as_numbers(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple(map(_as_numbers, x))
    return x.item() if isinstance(x, torch.Tensor) else x
