"""Copies that must reach memory."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.ir.ops.pointwise import Copy


@dataclass(frozen=True, eq=False)
class Boundary(Copy):
    """Only later kernels read its result."""


@dataclass(frozen=True, eq=False)
class Snapshot(Copy):
    """An argument's values at this point, where writes to another argument may change them."""

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Update(Copy):
    """A copy into the buffer of the argument at `position`.

    Every read of that argument sees its old values. Only snapshots tell when the write happens,
    and only if it is `in_order`.
    """

    position: int
    in_order: bool = False

    @property
    def has_effects(self) -> bool:
        return True
