"""The plain Python attributes of a model's modules: a trace depends on them, and may write them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any

from torch import Tensor, nn

from distfuse.ir.errors import ArgumentError
from distfuse.pytorch import trees

_PLAIN = frozenset([bool, int, float, str, NoneType, FunctionType])
_ABSENT = object()


def settings(modules: Iterable[nn.Module]) -> Hashable:
    """Equal as long as the modules would trace alike. It does not look into other objects."""
    found: list[Any] = []
    for module in modules:
        found += (module, *module._forward_pre_hooks, *module._forward_hooks)
        for name, x in vars(module).items():
            if type(x) in _PLAIN:
                found += (name, x)
    return tuple(found)


def tensors_in(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """Those that are neither parameters nor buffers."""
    return [(m, name, x) for m in modules for name, x in vars(m).items() if isinstance(x, Tensor)]


class Watch:
    """Finds what a model assigns while it is traced, and then takes the stand-ins out again."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._before = modules, [dict(vars(module)) for module in modules]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        values = ((name, x) for before in self._before for name, x in before.items())
        containers = [
            (name, x, x.copy())
            for name, x in values
            if type(x) in (list, dict) and not name.startswith("_")
        ]
        try:
            yield
        finally:
            for module, before in zip(self._modules, self._before):
                vars(module).clear()
                vars(module).update(before)
            for name, container, old in containers:
                if _identities(container) != _identities(old):
                    trees.overwrite(container, old)
                    warnings.warn(
                        f"A parallelised model does not keep what forward puts into self.{name}. "
                        "Return it, or assign it to an attribute.",
                        stacklevel=1,
                    )

    def assigned(self) -> dict[tuple[int, str], Any]:
        """By the module's position, and name."""
        return {
            (k, name): x
            for k, (module, before) in enumerate(zip(self._modules, self._before))
            for name, x in vars(module).items()
            if x is not before.get(name, _ABSENT) and _is_copyable(x)
        }


def _identities(container: list[Any] | dict[Any, Any]) -> list[int]:
    return [*map(id, container.values() if isinstance(container, dict) else container)]


def _is_copyable(x: object) -> bool:
    """An RNN's weak references to its weights are not, and it makes them again when it must."""
    try:
        trees.taken_apart(x)
    except ArgumentError:
        return False
    return True
