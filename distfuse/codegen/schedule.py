"""Schedules: frozen data that says which thread computes what, and where results wait."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum

from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, Symbol, bounds, ceildiv, memoised, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import differ, less
from distfuse.ir.shapes import Dims, Index, Shape, inverse, pick, reindex


class Binding(Enum):
    """What runs a loop."""

    GRID_X = "bx"
    GRID_Y = "by"
    GRID_Z = "bz"
    CLUSTER = "cx"  # blocks that run together, and can send each other results
    BLOCK_X = "tx"
    BLOCK_Y = "ty"
    BLOCK_Z = "tz"
    SERIAL = "serial"
    UNROLL = "unroll"  # and all of its loads are issued before any is used
    VECTOR = "vector"  # unrolled, with one wide access where neighbours are adjacent in memory
    BULK = "bulk"  # all iterations at once, by the copy engine or the tensor cores


GRID = (Binding.GRID_X, Binding.GRID_Y, Binding.GRID_Z)
BLOCK = (Binding.BLOCK_X, Binding.BLOCK_Y, Binding.BLOCK_Z)


class Memory(Enum):
    REGISTERS = "registers"
    SHARED = "shared"
    GLOBAL = "global"


class AccessKind(Enum):
    """How a stage must reach global memory. The lowering refuses it if it cannot."""

    VECTORS = "vectors"  # of an input that it copies or an output: as wide as its vector loop
    ASYNC_COPIES = "cp_async"  # of an input, past the registers
    TMA_TILES = "tma"  # of an input, whose sides are the bulk loops


class Axis(Symbol):
    """A variable that counts from 0 to below `extent`."""

    __slots__ = ("extent", "index")

    def __init__(self, name: str, extent: Int) -> None:
        super().__init__(name, 0, extent - 1)
        self.extent = extent
        self.index: Int = 0 if extent == 1 else self.expr


# Kernels share their variables, so that what is known about one kernel's indices serves the next.
variable = memoised(Axis)


@dataclass(frozen=True, slots=True)
class Split:
    """whole = outer * inner.extent + inner; iterations past the whole's extent do nothing."""

    whole: Axis
    outer: Axis
    inner: Axis


@dataclass(frozen=True, slots=True)
class Merge:
    whole: Axis
    outer: Axis
    inner: Axis


@dataclass(frozen=True, slots=True)
class Shift:
    """whole = shifted - amount, which lines a row's vectors up with those of memory."""

    whole: Axis
    shifted: Axis
    amount: Int  # over the other roots


@dataclass(frozen=True, slots=True)
class Loop:
    axis: Axis
    binding: Binding = Binding.SERIAL


@dataclass(frozen=True, slots=True)
class Nest:
    """Loops, outermost first, and the steps that made them from the `roots`."""

    roots: tuple[Axis, ...]
    steps: tuple[Split | Merge | Shift, ...]
    loops: tuple[Loop, ...]

    @staticmethod
    def over(*roots: Axis) -> Nest:
        return Nest(roots, (), tuple(map(Loop, roots)))

    def split(self, position: int, inner: Int, outer: Int | None = None) -> Nest:
        """`outer` may fix the outer loop's extent where the whole's is symbolic."""
        whole = self.loops[position].axis
        outer = ceildiv(whole.extent, inner) if outer is None else outer
        if less(outer * inner, whole.extent):
            raise ScheduleError(f"{outer} x {inner} iterations do not cover {whole.extent}")
        step = Split(whole, Axis(f"{whole}o", outer), Axis(f"{whole}i", inner))
        return self._with(step, position, 1, step.outer, step.inner)

    def merge(self, position: int) -> Nest:
        outer, inner = (loop.axis for loop in self.loops[position : position + 2])
        step = Merge(Axis(f"{outer}_{inner}", outer.extent * inner.extent), outer, inner)
        return self._with(step, position, 2, step.whole)

    def shift(self, position: int, amount: Int) -> Nest:
        whole, (low, high) = self.loops[position].axis, bounds(amount)
        if amount == 0:
            return self
        if low < 0 or math.isinf(high) or self.steps:
            raise ScheduleError(f"only a nest's first step can be a shift, by a bounded {amount}")
        step = Shift(whole, Axis(f"{whole}s", whole.extent + int(high)), amount)
        return self._with(step, position, 1, step.shifted)

    def tile(self, position: int, *inner: Int, outer: Int | None = None) -> Nest:
        """Splits a loop into an outer one and loops of these extents."""
        nest = self.split(position, product(inner), outer)
        for k in range(1, len(inner)):
            nest = nest.split(position + k, product(inner[k:]))
        return nest

    def reorder(self, *positions: int) -> Nest:
        if sorted(positions) != list(range(len(self.loops))):
            raise ScheduleError(f"{positions} is no order of {len(self.loops)} loops")
        return replace(self, loops=tuple(self.loops[p] for p in positions))

    def bind(self, *bindings: Binding) -> Nest:
        loops = (Loop(loop.axis, b) for loop, b in zip(self.loops, bindings, strict=True))
        return replace(self, loops=tuple(loops))

    def _with(self, step: Split | Merge | Shift, position: int, count: int, *axes: Axis) -> Nest:
        loops = (*self.loops[:position], *map(Loop, axes), *self.loops[position + count :])
        return Nest(self.roots, (*self.steps, step), loops)

    def __str__(self) -> str:
        return " ".join(f"{x.axis}:{x.binding.value}({x.axis.extent})" for x in self.loops)


@dataclass(frozen=True, slots=True)
class Target:
    """A value, and the order in which a nest's roots run through its axes, slowest first.

    In the stage that computes a reduction, these are the axes of the reduction's operand.
    """

    value: Value
    order: Dims

    def index(self, roots: tuple[Axis, ...], shape: Shape) -> Index:
        """The element at which the roots stand."""
        return _index_at(roots, shape, self.order)

    def locate(self, roots: tuple[Axis, ...], shape: Shape, index: Index) -> Index:
        """Where the roots stand at an element."""
        extents = tuple(root.extent for root in roots)
        return reindex(pick(index, self.order), pick(shape, self.order), extents)


@memoised  # the guard of a hit is with its sizes already
def _index_at(roots: tuple[Axis, ...], shape: Shape, order: Dims) -> Index:
    extents = tuple(root.extent for root in roots)
    if differ(product(extents), product(shape)):
        raise ScheduleError(f"loops of {list(extents)} do not cover a shape of {list(shape)}")
    ordered = reindex(tuple(root.index for root in roots), extents, pick(shape, order))
    return pick(ordered, inverse(order))


@dataclass(frozen=True, slots=True)
class MainloopConfig:
    """How the operands of a stage's matrix products reach the tensor cores."""

    num_stages: int  # of the ring in shared memory
    split_k: int = 1  # how many blocks share the summed axis, each adding to the last one's sums


@dataclass(frozen=True, slots=True)
class Stage:
    """Computes its targets, from inputs and from what earlier stages keep on the chip.

    Values that no stage names are computed wherever they are needed. A value that is named again
    is copied, and later stages read the copy.
    """

    targets: tuple[Target, ...]
    nest: Nest
    memory: Memory
    depth: int = 0  # how many of its outer loops it shares with the next stage
    prefetch: int = 0  # how many iterations of the shared loop it runs ahead of its readers
    padding: tuple[int, int] = (1, 0)  # after how many elements how many are left out
    mainloop: MainloopConfig | None = (
        None  # then it has warps of its own, and runs a tile ahead of its readers
    )
    access: AccessKind | None = None
    label: str = ""  # what refusals call it; a user's text, which must never reach the code

    def padded(self, position: Int) -> Int:
        every, gap = self.padding
        return position + position // every * gap if gap else position


@dataclass(frozen=True, slots=True)
class Schedule:
    scheduler: str
    stages: tuple[Stage, ...]
    is_horizontal: bool = False  # whether each stage has blocks of its own, along the grid's x
    resident: int = 1  # how many blocks must fit on a multiprocessor, which limits registers

    def renamed(self, values: Mapping[Value, Value]) -> Schedule:
        stages = (
            replace(stage, targets=tuple(Target(values[t.value], t.order) for t in stage.targets))
            for stage in self.stages
        )
        return replace(self, stages=tuple(stages))

    def __str__(self) -> str:
        return "\n".join(
            f"{stage.memory.value} {', '.join(str(t.value.type) for t in stage.targets)}"
            f" at depth {stage.depth}: {stage.nest}"
            for stage in self.stages
        )
