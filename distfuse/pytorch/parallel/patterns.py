"""Shardings for names, from shell-style patterns."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Sharding


def matched(
    patterns: Mapping[str, Sharding], names: Collection[str], kind: str
) -> dict[str, Sharding]:
    """The first pattern that fits a name wins. `*` spans dots."""
    found: dict[str, Sharding] = {}
    for pattern, sharding in patterns.items():
        if not isinstance(pattern, str) or not isinstance(sharding, Sharding):
            raise TypeError(
                f"parallelize maps patterns to mesh.sharding(...), not {pattern!r} to {sharding!r}."
            )
        if not (fitting := [name for name in names if fnmatchcase(name, pattern)]):
            raise ShardingError(
                f"parallelize: the pattern {pattern!r} matches no {kind}. "
                f"The nearest are {_nearest(pattern, names)}."
            )
        found = dict.fromkeys(fitting, sharding) | found
    return found


def check_axes(what: str, shape: Collection[int], sharding: Sharding) -> None:
    if len(shape) != sharding.ndim:
        raise ShardingError(
            f"parallelize: {what} has the shape {list(shape)}, but its {sharding} has "
            f"{sharding.ndim} axes."
        )


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    """Layers count as one, and a pattern that starts with `*` is compared with the names' ends."""
    general = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names)

    def likeness(name: str) -> float:
        part = name[-len(pattern) :] if pattern.startswith("*") else name
        return difflib.SequenceMatcher(None, pattern, part).ratio()

    return sorted(general, key=likeness, reverse=True)[:4]
