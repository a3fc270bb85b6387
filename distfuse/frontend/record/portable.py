"""Puts calls in a form that later versions can read, even if their ops have gained parameters.

A record's bound arguments go in. Out come the labelled arguments that cache files store, and the
canonical text from which the trie makes its keys.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping

from distfuse.frontend.trace.records import Argument, canonical
from distfuse.frontend.trace.registry import OVERLOADS, overload_of
from distfuse.ir.errors import DefinitionError


def labelled(name: str, arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    """Labels each argument by its keyword, or by its position if it is positional-only.

    The name of a positional-only parameter may change between versions.
    """
    parameters = overload_of(name, arguments).signature.parameters.values()
    return {_label(k, p): arguments[p.name] for k, p in enumerate(parameters)}


def rebound(name: str, stored: Mapping[str, Argument]) -> dict[str, Argument]:
    """Undoes `labelled`. Parameters that have been added since get their defaults."""
    args = [argument for label, argument in stored.items() if label.isdecimal()]
    kwargs = {label: argument for label, argument in stored.items() if not label.isdecimal()}
    for overload in sorted(OVERLOADS.get(name, ()), key=lambda o: len(o.signature.parameters)):
        with contextlib.suppress(TypeError):
            return overload.bind(args, kwargs)
    raise DefinitionError(f"this distfuse has no fd.{name} that takes ({_spelt(stored)})")


def canonical_call(name: str, arguments: Mapping[str, Argument]) -> str:
    """The text of a call, from which the keys in cache files are made.

    It leaves out default arguments, so that a new parameter changes no key.
    """
    parameters = list(overload_of(name, arguments).signature.parameters.values())
    given = {
        _label(k, p): arguments[p.name]
        for k, p in enumerate(parameters)
        if p.default is p.empty
        or p.kind is p.POSITIONAL_ONLY
        or canonical(arguments[p.name]) != canonical(p.default)
    }
    if len(OVERLOADS[name]) > 1 and list(rebound(name, given)) != list(arguments):
        given = labelled(name, arguments)  # Only the defaults tell the overloads apart.
    return f"{name}({_spelt(given)})"


def _label(position: int, parameter: inspect.Parameter) -> str:
    return str(position) if parameter.kind is parameter.POSITIONAL_ONLY else parameter.name


def _spelt(arguments: Mapping[str, Argument]) -> str:
    return ", ".join(f"{label}={canonical(arguments[label])}" for label in sorted(arguments))
