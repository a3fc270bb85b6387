"""Copies that must reach global memory: kernel boundaries, and the handling of mutated arguments.

The graph stays functional. A write to an argument is an `Update` node, which the segmenter orders
after the reads of the old values.
"""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.ir.ops.pointwise import Copy


@dataclass(frozen=True, eq=False)
class Boundary(Copy):
    """A copy that only later kernels may read, which is how `segment_set` forces a cut."""


@dataclass(frozen=True, eq=False)
class Snapshot(Copy):
    """A copy of an argument as it is now, since writes to an overlapping argument may change it."""

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Update(Copy):
    """A copy into the buffer of the argument at `position`.

    Every read of that argument in the graph sees its old values. Only a `Snapshot` can observe when
    the write happens, so an update that is `in_order` keeps its place among the effects. The others
    are moved to the end.
    """

    position: int
    in_order: bool = False

    @property
    def has_effects(self) -> bool:
        return True
