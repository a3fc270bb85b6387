"""A version string that compares as a version."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from packaging.version import InvalidVersion, Version

__all__ = ["NvfuserVersion", "Version"]


def _comparison(relation: Callable[[Version, Version], bool]) -> Callable[[str, object], Any]:
    def compare(self: str, other: object) -> Any:
        if not isinstance(other, str | Version):
            return NotImplemented
        try:
            return relation(_release(self), _release(other))
        except InvalidVersion:
            if relation in (operator.eq, operator.ne):
                return NotImplemented
            raise

    return compare


def _release(version: str | Version) -> Version:
    return Version(str(version).partition("+")[0])


class NvfuserVersion(str):
    """Compares with strings and `Version`s by their numbers. A `+suffix` does not count."""

    __slots__ = ()

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = str.__hash__
