"""What the axis numbers in `fd.sched` calls mean, in both hooks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from distfuse.ir.errors import ScheduleError

AxisT = TypeVar("Loop")


class LoopDomain(Generic[AxisT]):
    """A tensor's loops as they are now. Refusals show the tensor by its `__str__`."""

    loops: list[AxisT]

    def reduces(self, loop: AxisT) -> bool:
        raise NotImplementedError

    def _mutable_position(self, axis: int) -> int:
        """The position of a loop, if it may still change."""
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
        outer, inner = (
            self.loops[k := self._mutable_position(axis)],
            self.loops[self._mutable_position(k + 1)],
        )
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
        first = {self.loops[self.position(axis)] for axis in axes}
        if not first or not first < set(filter(self.reduces, self.loops)):
            raise ScheduleError(f"{list(axes)} must be some, not all, reduced axes of {self}")
        return first
