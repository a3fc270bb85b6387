"""Tracks the plain Python attributes of a model's modules, which a trace reads and may write.

runner.py makes their values part of a trace's key. capture.py records what `forward` assigns to
them while it is traced, and repeats those assignments after each call.
"""

from __future__ import annotations

import contextlib
import enum
import numbers
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distfuse import _torch
from distfuse.ir.errors import ArgumentError
from distfuse.pytorch.parallel import treedef

_PLAIN = (int, float, str, NoneType, FunctionType, torch.dtype, enum.Enum, np.bool_, numbers.Number)
_CONTAINERS = (tuple, list, dict)
_TABLES = frozenset(vars(nn.Module())) - {"training"}  # of parameters, children and hooks
_ABSENT = object()
_MAX_PATH = 8  # a container may contain itself

Path = tuple[Any, ...]  # a module, the name of an attribute, and the keys that lead into it


def settings(modules: Iterable[nn.Module]) -> Hashable:
    """Returns a key that is equal as long as the modules would trace alike.

    It covers hooks and plain values, also in containers, but does not look into other objects.
    """
    found: list[Any] = []
    for module in modules:
        found += (module, *_torch.module_hook_ids(module))
        found += (entry for entry in _values(module) if isinstance(entry[1], _PLAIN))
    return tuple(found)


def tensors_in(modules: Iterable[nn.Module]) -> dict[Path, Tensor]:
    """Returns the tensors among the attributes, other than parameters and buffers."""
    return {path: x for m in modules for path, x in _values(m) if isinstance(x, Tensor)}


def _values(module: nn.Module) -> list[tuple[Path, Any]]:
    """Returns the module's attributes, and the items of those that are containers."""
    found: list[tuple[Path, Any]] = [
        ((module, name), x) for name, x in vars(module).items() if name not in _TABLES
    ]
    for path, x in found:
        if isinstance(x, _CONTAINERS) and len(path) < _MAX_PATH:
            items = x.items() if isinstance(x, dict) else enumerate(x)
            found += (((*path, key), item) for key, item in items)
    return found


class AssignmentTracker:
    """Finds what a model assigns while it is traced, and then removes those fake tensors again."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._before = modules, [dict(vars(module)) for module in modules]
        self._buffers = [dict(_torch.buffer_table(module)) for module in modules]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        values = (entry for module in self._modules for entry in _values(module))
        containers = [(path[1], x, x.copy()) for path, x in values if type(x) in (list, dict)]
        try:
            yield
        finally:
            for module, before, buffers in zip(self._modules, self._before, self._buffers):
                treedef.overwrite(vars(module), before)
                treedef.overwrite(_torch.buffer_table(module), buffers)
            for name, container, old in containers:
                if _identities(container) != _identities(old):
                    treedef.overwrite(container, old)
                    warnings.warn(
                        f"A parallelised model does not keep what forward puts into self.{name}. "
                        "Return it, or assign it to an attribute.",
                        stacklevel=1,
                    )

    def assigned(self) -> dict[tuple[int, str], Any]:
        """Returns the new values by module position and name, with buffers that had none before."""
        found = {}
        for k, module in enumerate(self._modules):
            for name, x in vars(module).items():
                if x is not self._before[k].get(name, _ABSENT) and _is_copyable(x):
                    found[k, name] = x
            for name, x in _torch.buffer_table(module).items():
                if x is not None and self._buffers[k].get(name) is None:
                    found[k, name] = x
        return found


def assign(module: nn.Module, name: str, value: object) -> None:
    """Repeats an assignment that `AssignmentTracker` found, with real tensors."""
    buffers = _torch.buffer_table(module)
    table = buffers if name in buffers else vars(module)
    table[name] = value


def _identities(container: list[Any] | dict[Any, Any]) -> list[int]:
    return [*map(id, container.values() if isinstance(container, dict) else container)]


def _is_copyable(x: object) -> bool:
    """Returns whether `treedef.flatten` can take the value.

    It cannot take an RNN's weak references to its weights, which the RNN makes again when needed.
    """
    try:
        treedef.flatten(x)
    except ArgumentError:
        return False
    return True
