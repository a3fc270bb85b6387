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
            patterns |= {glob.escape(name): values[name] for name in members}
            matched = members
        for name in matched:
            del left[name]
    return patterns
