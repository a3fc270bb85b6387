"""Calls in a form that outlives this version: ops may gain parameters, and files must not care."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping

from distfuse.frontend.trace.records import Argument, canonical
from distfuse.frontend.trace.registry import OVERLOADS, overload_of
from distfuse.ir.errors import DefinitionError


def labelled(name: str, arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    """By keyword, or by position where there is none: such a parameter's name is not promised."""
    parameters = overload_of(name, arguments).signature.parameters.values()
    return {_label(k, p): arguments[p.name] for k, p in enumerate(parameters)}


def rebound(name: str, stored: Mapping[str, Argument]) -> dict[str, Argument]:
    """Undoes `labelled`. Parameters that it did not know get their defaults."""
    args = [argument for label, argument in stored.items() if label.isdecimal()]
    kwargs = {label: argument for label, argument in stored.items() if not label.isdecimal()}
    for overload in sorted(OVERLOADS.get(name, ()), key=lambda o: len(o.signature.parameters)):
        with contextlib.suppress(TypeError):
            return overload.bind(args, kwargs)
    raise DefinitionError(f"this distfuse has no fd.{name} that takes ({_spelt(stored)})")


def canonical_call(name: str, arguments: Mapping[str, Argument]) -> str:
    """Files hold keys made of this. It leaves out defaults, so a new parameter changes no key."""
    parameters = list(overload_of(name, arguments).signature.parameters.values())
    given = {
        _label(k, p): arguments[p.name]
        for k, p in enumerate(parameters)
        if p.default is p.empty
        or p.kind is p.POSITIONAL_ONLY
        or canonical(arguments[p.name]) != canonical(p.default)
    }
    if len(OVERLOADS[name]) > 1 and list(rebound(name, given)) != list(arguments):
        given = labelled(name, arguments)  # the defaults are all that tells the overloads apart
    return f"{name}({_spelt(given)})"


def _label(position: int, parameter: inspect.Parameter) -> str:
    return str(position) if parameter.kind is parameter.POSITIONAL_ONLY else parameter.name


def _spelt(arguments: Mapping[str, Argument]) -> str:
    return ", ".join(f"{label}={canonical(arguments[label])}" for label in sorted(arguments))
