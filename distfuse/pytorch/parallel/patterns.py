"""Resolves the shell-style patterns in `parallelize`'s arguments, for layout.py.

Patterns with shardings and a model's names go in, and a sharding for each matched name comes out. A
pattern that matches nothing is an error that suggests similar names. One that loses every match to
earlier patterns gets a warning.
"""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Sharding


def matched(
    patterns: Mapping[str, Sharding], names: Collection[str], kind: str
) -> dict[str, Sharding]:
    """Returns the sharding of each name that a pattern fits. The first wins, and `*` spans dots."""
    winners: dict[str, str] = {}
    for pattern, sharding in patterns.items():
        if not isinstance(pattern, str) or not isinstance(sharding, Sharding):
            raise TypeError(
                f"parallelize maps patterns to mesh.sharding(...), not {pattern!r} to {sharding!r}."
            )
        found = fitting(pattern, names, kind)
        if all(name in winners for name in found):
            earlier = " and ".join(map(repr, dict.fromkeys(map(winners.get, found))))
            warnings.warn(
                f"parallelize: the pattern {pattern!r} has no effect, since each {kind} that it "
                f"matches is taken by {earlier}. The first match wins, so put it first.",
                stacklevel=5,
            )
        winners = dict.fromkeys(found, pattern) | winners
    return {name: patterns[pattern] for name, pattern in winners.items()}


def fitting(pattern: str, names: Collection[str], kind: str) -> list[str]:
    if not (found := [name for name in names if fnmatchcase(name, pattern)]):
        raise ShardingError(
            f"parallelize: the pattern {pattern!r} matches no {kind}. "
            f"The nearest are {_nearest(pattern, names)}."
        )
    return found


def check_axes(what: str, shape: Collection[int], sharding: Sharding) -> None:
    if len(shape) != sharding.ndim:
        raise ShardingError(
            f"parallelize: {what} has the shape {list(shape)}, but its {sharding} has "
            f"{sharding.ndim} axes."
        )


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the names most like the pattern, with layer numbers replaced by `*`.

    A pattern that starts with `*` is compared with the names' ends.
    """
    general = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names)

    def likeness(name: str) -> float:
        part = name[-len(pattern) :] if pattern.startswith("*") else name
        return difflib.SequenceMatcher(None, pattern, part).ratio()

    return sorted(general, key=likeness, reverse=True)[:4]
