"""Interprets and checks the axis numbers in `fd.sched` calls, for both hooks.

A number counts a tensor's *loop domain*: its axes after the splits, merges and reorders so far.
`TensorView` in `scheduling/` and `AnnotatedTensor` in `multidevice/` apply those transforms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from distfuse.ir.errors import ScheduleError

AxisT = TypeVar("AxisT")


class LoopDomain(Generic[AxisT]):
    """A tensor's current loop axes. Error messages show the tensor by its subclass's `__str__`."""

    loops: list[AxisT]

    def reduces(self, loop: AxisT) -> bool:
        raise NotImplementedError

    def _mutable_position(self, axis: int) -> int:
        """Like `position`, but raises if that loop may no longer be split or merged."""
        raise NotImplementedError

    def position(self, axis: int) -> int:
        if not isinstance(axis, int) or not -len(self.loops) <= axis < len(self.loops):
            raise ScheduleError(f"{self} has no loop axis {axis!r}")
        return axis % len(self.loops)

    def _to_split(self, axis: int, factor: int) -> int:
        if not isinstance(factor, int) or factor < 1:
            raise ScheduleError(f"the factor must be a positive int, not {factor!r}")
        return self._mutable_position(axis)

    def _to_merge(self, axis: int) -> int:
        k = self._mutable_position(axis)
        outer, inner = self.loops[k], self.loops[self._mutable_position(k + 1)]
        if self.reduces(outer) != self.reduces(inner):
            raise ScheduleError(f"of axes {k} and {k + 1} of {self}, only one is reduced")
        return k

    def _reordered(self, old2new: Mapping[int, int]) -> list[AxisT]:
        moved = {self.position(new): self.loops[self.position(old)] for old, new in old2new.items()}
        if len(set(moved.values())) < len(old2new):
            raise ScheduleError(f"{dict(old2new)} names an axis or a position twice")
        others = (loop for loop in self.loops if loop not in moved.values())
        return [moved[k] if k in moved else next(others) for k in range(len(self.loops))]

    def _to_rfactor(self, axes: Sequence[int]) -> set[AxisT]:
        """Checks an rfactor's axes, and returns the loops that are to be reduced first."""
        first = {self.loops[self.position(axis)] for axis in axes}
        if not first or not first < set(filter(self.reduces, self.loops)):
            raise ScheduleError(f"{list(axes)} must be some, not all, reduced axes of {self}")
        return first
