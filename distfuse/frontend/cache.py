"""`FusionCache`: the definitions that this process has recorded, and the files that keep them."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Sequence
from typing import ClassVar

from distfuse.frontend.walk import Walk
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.runtime.fusion_cache import Entry, FusionTable
from distfuse.runtime.records import Record

_TABLE = FusionTable(capacity=16384)


class FusionCache:
    """This process's definitions, each with its plans and kernels. `get` returns the only one."""

    _instance: ClassVar[FusionCache | None] = None
    _lock: ClassVar[threading.RLock] = threading.RLock()

    @classmethod
    def get(cls, max_fusions: int | None = None) -> FusionCache:
        """`max_fusions` is 16,384 until a call sets it."""
        _check_number("max_fusions", max_fusions, lowest=1)
        with cls._lock:
            if max_fusions is not None:
                _TABLE.resize(max_fusions)
            cls._instance = cls._instance or cls()
            return cls._instance

    @classmethod
    def reset(cls) -> None:
        """Forgets every definition. Those that a program still holds keep working."""
        _TABLE.clear()

    def num_fusions(self) -> int:
        return len(_TABLE)

    def stats(self) -> str:
        """Totals, and each fusion's hits, as text for people."""
        return "\n".join(_TABLE.statistics())

    def __repr__(self) -> str:
        return f"FusionCache(num_fusions={len(_TABLE)}, max_fusions={_TABLE.capacity})"


def serialize() -> None:
    """Writes the cache to this rank's default file."""
    raise DistfuseError("The FusionCache has no file format yet.")


def enable_automatic_serialization() -> None:
    """Calls `serialize` when the process exits."""
    atexit.unregister(serialize)
    atexit.register(serialize)


def disable_automatic_serialization() -> None:
    atexit.unregister(serialize)


def fusion_table() -> FusionTable:
    FusionCache.get()
    return _TABLE


def entry_by_id(fusion_id: int) -> Entry:
    entry = fusion_table().by_id(fusion_id)
    if entry is None:
        raise DefinitionError(f"The FusionCache holds no fusion with id {fusion_id!r}.")
    return entry


def entry_of(records: Sequence[Record]) -> Entry:
    """The entry of the definition that these records make, which is added if it is new."""
    walk = Walk(fusion_table())
    for record in records:
        walk.step(record.name, record.arguments, record.origin.location)
    return walk.finish()


def _check_number(name: str, number: object, lowest: int) -> None:
    if number is None:
        return
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"{name} must be an int, not a {type(number).__name__}")
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {number}")
