"""The table of every call that can be recorded, from its name to the functions that trace it.

The modules in `ops/` fill it with `@operator` and `@recorded`. A function's annotated signature is
the op's API: `resolve` checks a user's arguments against it, and words the `TypeError` from it.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from distfuse.frontend.trace.records import Argument, Ref
from distfuse.frontend.trace.tracer import ScalarValue, Tracer, VectorValue
from distfuse.ir.graph import Value

F = TypeVar("F", bound=Callable[..., Any])

KINDS = {Value: "T", ScalarValue: "S", VectorValue: "V"}


class Overload:
    """One function that traces a call. Its first parameter, the tracer, is hidden from users."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        signature = inspect.signature(self.function, eval_str=True)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    @functools.cached_property
    def packing(self) -> Any:
        """`tuple` or `list` if the function returns several results, and otherwise None."""
        container = typing.get_origin(self.signature.return_annotation)
        return container if container in (tuple, list) else None

    def bind(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> dict[str, Argument]:
        """Returns an argument for every parameter. Raises TypeError if the call does not fit."""
        bound = self.signature.bind(*args, **kwargs)
        for name, argument in bound.arguments.items():
            if not _fits(argument, hint := self.signature.parameters[name].annotation):
                raise TypeError(f"{name} must be {_describe(hint)}, not {_show(argument)}")
        bound.apply_defaults()
        return bound.arguments

    def call(self, tracer: Tracer, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)
        return self.function(tracer, *bound.args, **bound.kwargs)


OVERLOADS: dict[str, list[Overload]] = {}  # by what follows "fd.", as in "ops.add"


def recorded(name: str) -> Callable[[F], F]:
    """Makes the function `fd.<name>`. Overloads of a name are tried in order."""

    def register(function: F) -> F:
        OVERLOADS.setdefault(name, []).append(Overload(function))
        return function

    return register


def operator(function: F) -> F:
    """Makes the function a member of `fd.ops`. A trailing underscore is dropped from its name."""
    return recorded(f"ops.{function.__name__.removesuffix('_')}")(function)


def resolve(
    name: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> dict[str, Argument]:
    """Binds a call's arguments to the first overload that takes them."""
    problems = []
    for overload in OVERLOADS[name]:
        try:
            return overload.bind(args, kwargs)
        except TypeError as error:
            problems.append(str(error))
    raise TypeError(f"fd.{name}: {'; or '.join(dict.fromkeys(problems))}")


def overload_of(name: str, arguments: Mapping[str, Argument]) -> Overload:
    """Finds the overload that bound these arguments. No two have the same parameter names."""
    return next(o for o in OVERLOADS[name] if list(o.signature.parameters) == list(arguments))


def _options(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint) if is_union else (hint,)


def _fits(argument: Argument, hint: Any) -> bool:
    if len(options := _options(hint)) > 1:
        return any(_fits(argument, option) for option in options)
    if typing.get_origin(hint) is Sequence:
        (entry,) = typing.get_args(hint)
        if isinstance(argument, Ref):
            return argument.kind == "V" and ScalarValue in _options(entry)
        return isinstance(argument, tuple) and all(_fits(x, entry) for x in argument)
    if isinstance(argument, Ref):
        return KINDS.get(hint) == argument.kind
    if type(argument) is int:
        return hint in (int, float) or (hint is bool and argument in (0, 1))
    return isinstance(argument, hint)


_NAMES = {
    "T": "a Tensor",
    "S": "a Scalar",
    "V": "a Vector",
    "DType": "a DataType",
    "NoneType": "None",
    "int": "an int",
}


def _describe(hint: Any) -> str:
    if len(options := _options(hint)) > 1:
        return " or ".join(map(_describe, options))
    if typing.get_origin(hint) is Sequence:
        return f"a list (each entry {_describe(typing.get_args(hint)[0])})"
    name = KINDS.get(hint) or hint.__name__
    return _NAMES.get(name, f"a {name}")


def _show(argument: Argument) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(_show, argument))}]"
    return _NAMES[argument.kind] if isinstance(argument, Ref) else str(argument)
