"""`fd.ops`, which has a method for each op in the registry.

A method only passes its name and arguments to the definition, whose `Recorder` checks them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distfuse.frontend import ops  # noqa: F401  (importing it fills the registry)
from distfuse.frontend.handles import HandleOwner
from distfuse.frontend.trace.registry import OVERLOADS


class Operators:
    def __init__(self, fd: HandleOwner) -> None:
        self._fd = fd

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...


def _method(name: str) -> Callable[..., Any]:
    def method(self: Operators, *args: Any, **kwargs: Any) -> Any:
        return self._fd._record(name, args, kwargs)

    method.__name__ = name.removeprefix("ops.")
    method.__doc__ = OVERLOADS[name][0].function.__doc__
    return method


for _name in OVERLOADS:
    if _name.startswith("ops."):
        setattr(Operators, _name.removeprefix("ops."), _method(_name))
