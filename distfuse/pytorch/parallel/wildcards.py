"""Shortens a value for each of many names to a few of `parallelize`'s patterns."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")


def as_patterns(values: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """Returns patterns that give these values, and match none of the other `names`.

    A `*` stands for the layers' numbers wherever all layers agree.
    """
    alike: dict[str, list[str]] = {}
    for name in values:
        alike.setdefault(re.sub(r"(?<![^._])\d+(?![^.])", "*", glob.escape(name)), []).append(name)
    patterns: dict[str, T] = {}
    left = dict.fromkeys(names)
    for pattern, members in alike.items():
        if not (members := [name for name in members if name in left]):
            continue  # A `*` spans dots, so an earlier pattern has matched them.
        matched, value = fnmatch.filter(left, pattern), values[members[0]]
        if all(values.get(name) == value for name in matched):
            patterns[pattern] = value
        else:
            patterns |= by_last_digit({glob.escape(name): values[name] for name in members})
            matched = members
        for name in matched:
            del left[name]
    return patterns


def by_last_digit(values: Mapping[str, T]) -> dict[str, T]:
    """Joins names of equal value whose last digits run on, as in `layers.1[0-4]`."""
    runs: list[list[re.Match[str]]] = []
    for name in values:
        found = re.fullmatch(r"(.*)(\d)(\D*)|.*", name)
        assert found
        last = runs[-1][-1] if runs else None
        follows = (
            last and last[2] not in (None, "9") and name == f"{last[1]}{int(last[2]) + 1}{last[3]}"
        )
        if last and follows and values[name] == values[last[0]]:
            runs[-1].append(found)
        else:
            runs.append([found])
    return {
        f"{x[1]}[{x[2]}-{rest[-1][2]}]{x[3]}" if rest else x[0]: values[x[0]] for x, *rest in runs
    }
