"""Schedules: immutable data that says which thread computes what, and where results are stored.

The schedulers, or a user's `fd.sched` calls, build a `Schedule`, and `lowering/` turns it into
kernel IR; `lowering/__init__.py` has a worked example. As in Halide and TVM, a schedule is a list
of stages. Each `Stage` computes some values in a loop `Nest`, which is made from the domain's root
axes by splitting, merging and reordering, and whose loops are bound to CUDA's parallel dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeAlias

from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, Symbol, bounds, ceildiv, maximum, memoised, minimum, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import differ, less
from distfuse.ir.ops.attention.flash import FlashConfig
from distfuse.ir.shapes import Dims, Index, Shape, inverse, pick, reindex, with_entry


class Binding(Enum):
    """How a loop's iterations run: across a dimension of the launch, or within one thread."""

    GRID_X = "bx"
    GRID_Y = "by"
    GRID_Z = "bz"
    CLUSTER = "cx"  # the blocks of a cluster, which can write each other's shared memory
    BLOCK_X = "tx"
    BLOCK_Y = "ty"
    BLOCK_Z = "tz"
    SERIAL = "serial"
    UNROLL = "unroll"  # unrolled, with all of its loads issued before any is used
    VECTOR = "vector"  # unrolled, with one wide access where neighbours are adjacent in memory
    BULK = "bulk"  # all iterations at once, by TMA or the tensor cores


GRID = (Binding.GRID_X, Binding.GRID_Y, Binding.GRID_Z)
BLOCK = (Binding.BLOCK_X, Binding.BLOCK_Y, Binding.BLOCK_Z)


class Memory(Enum):
    REGISTERS = "registers"
    SHARED = "shared"
    GLOBAL = "global"


class AccessKind(Enum):
    """How a stage must access global memory. The lowering raises a `ScheduleError` if it cannot."""

    VECTORS = "vectors"  # its input or output is accessed as wide as its vector loop
    ASYNC_COPIES = "cp_async"  # its input is copied by cp.async, bypassing the registers
    TMA_TILES = "tma"  # its input is loaded by TMA, in tiles that the bulk loops span


class Pairing(Enum):
    """How a row of 2 N elements holds N pairs, such as the gates and the values of SwiGLU."""

    HALVES = "halves"
    INTERLEAVED = "interleaved"

    def position(self, pair: Int, member: int, count: Int) -> Int:
        """Returns where member 0 or 1 of one of `count` pairs is."""
        return member * count + pair if self is Pairing.HALVES else 2 * pair + member


class Axis(Symbol):
    """A loop variable, which counts from 0 to `extent - 1`."""

    __slots__ = ("extent", "index")

    def __init__(self, name: str, extent: Int) -> None:
        super().__init__(name, 0, extent - 1)
        self.extent = extent
        self.index: Int = 0 if extent == 1 else self.expr


# This rank's place in a group with peer memory. Ranks share kernels, so only the launch knows it.
MEMBER = Symbol("member", 0, 7)

# Axes are interned, so that the index arithmetic cached for one kernel serves the next.
variable = memoised(Axis)


@dataclass(frozen=True, slots=True)
class Split:
    """`whole = outer * inner.extent + inner`. Iterations past the whole's extent are masked."""

    whole: Axis
    outer: Axis
    inner: Axis


@dataclass(frozen=True, slots=True)
class Merge:
    """`whole = outer * inner.extent + inner`, as one loop that replaces the two.

    With a wider `band`, that many values of `outer` come together for each of `inner`. The last
    band may be narrower. `outer` counts from `start`, and wraps around.
    """

    whole: Axis
    outer: Axis
    inner: Axis
    band: int = 1
    start: Int = 0

    def rotated(self, outer: Int, direction: int = 1) -> Int:
        return outer if self.start == 0 else (outer + direction * self.start) % self.outer.extent

    def width(self, first: Int) -> Int:
        """Returns the width of the band that starts after `first` values of `outer`."""
        if self.outer.extent % self.band == 0:
            return self.band
        return maximum(minimum(self.outer.extent - first, self.band), 1)


@dataclass(frozen=True, slots=True)
class Shift:
    """`whole = shifted - amount`, which aligns the vectors of a row that starts misaligned."""

    whole: Axis
    shifted: Axis
    amount: Int  # an expression in the other roots


@dataclass(frozen=True, slots=True)
class GroupedTiles:
    """One loop over the tiles of a grouped matmul, in place of its `rows` and its tiles `across`.

    Only the offsets tell where a tile lies, so the kernel looks up the four symbols for each. Then
    `rows = start + within`, masked from `end` on, and `across = column`. The loop's extent is only
    an upper bound.
    """

    whole: Axis
    rows: Axis
    within: Axis
    across: Axis
    band: int  # the most tiles down that come together for each of `across`
    group: Symbol
    start: Symbol
    end: Symbol
    column: Symbol


Transform: TypeAlias = Split | Merge | Shift | GroupedTiles


@dataclass(frozen=True, slots=True)
class Loop:
    axis: Axis
    binding: Binding = Binding.SERIAL


@dataclass(frozen=True, slots=True)
class Nest:
    """A loop nest: the loops, outermost first, and the transforms that made them from `roots`."""

    roots: tuple[Axis, ...]
    steps: tuple[Transform, ...]
    loops: tuple[Loop, ...]

    @staticmethod
    def over(*roots: Axis) -> Nest:
        return Nest(roots, (), tuple(map(Loop, roots)))

    def split(self, position: int, inner: Int, outer: Int | None = None) -> Nest:
        """Splits a loop in two. `outer` may fix the outer extent where the whole's is symbolic."""
        whole = self.loops[position].axis
        outer = ceildiv(whole.extent, inner) if outer is None else outer
        if less(outer * inner, whole.extent):
            raise ScheduleError(f"{outer} x {inner} iterations do not cover {whole.extent}")
        step = Split(whole, Axis(f"{whole}o", outer), Axis(f"{whole}i", inner))
        return self._with(step, position, 1, step.outer, step.inner)

    def merge(self, position: int, band: int = 1, start: Int = 0) -> Nest:
        outer, inner = (loop.axis for loop in self.loops[position : position + 2])
        step = Merge(
            Axis(f"{outer}_{inner}", outer.extent * inner.extent), outer, inner, band, start
        )
        return self._with(step, position, 2, step.whole)

    def shift(self, position: int, amount: Int) -> Nest:
        whole, (low, high) = self.loops[position].axis, bounds(amount)
        if amount == 0:
            return self
        if low < 0 or math.isinf(high) or self.steps:
            raise ScheduleError(f"only a nest's first step can be a shift, by a bounded {amount}")
        step = Shift(whole, Axis(f"{whole}s", whole.extent + int(high)), amount)
        return self._with(step, position, 1, step.shifted)

    def grouped(self, position: int, groups: int, span: int, band: int) -> Nest:
        """Replaces two loops by one over the groups' tiles, and one over a tile's `span` rows."""
        rows, across = (loop.axis for loop in self.loops[position : position + 2])
        # Each group may end in a ragged tile, and so may the rows past the last.
        whole = Axis("tile", (ceildiv(rows.extent, span) + groups) * across.extent)
        within, group = Axis(f"{rows}i", span), Symbol("group", 0, groups)
        start, end = (Symbol(x, 0, rows.extent) for x in ("start", "end"))
        column = Symbol("column", 0, across.extent - 1)
        step = GroupedTiles(whole, rows, within, across, band, group, start, end, column)
        return self._with(step, position, 2, whole, within)

    def tile(self, position: int, *inner: Int, outer: Int | None = None) -> Nest:
        """Splits a loop into an outer loop, followed by one loop for each extent in `inner`."""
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

    def _with(self, step: Transform, position: int, count: int, *axes: Axis) -> Nest:
        loops = (*self.loops[:position], *map(Loop, axes), *self.loops[position + count :])
        return Nest(self.roots, (*self.steps, step), loops)

    def __str__(self) -> str:
        return " ".join(f"{x.axis}:{x.binding.value}({x.axis.extent})" for x in self.loops)


@dataclass(frozen=True, slots=True)
class Target:
    """A value that a stage computes, and the order in which the roots traverse its axes.

    The order lists the slowest axis first. In the stage that computes a reduction, the axes are
    those of the reduction's operand.
    """

    value: Value
    order: Dims
    # If the roots count pairs along the fastest axis: how they lie, and which member this is.
    member: tuple[Pairing, int] | None = None

    def index(self, roots: tuple[Axis, ...], shape: Shape) -> Index:
        """Returns the value's index as expressions in the roots."""
        if not self.member:
            return _index_at(roots, shape, self.order)
        (pairing, member), last = self.member, self.order[-1]
        index = _index_at(roots, with_entry(shape, last, shape[last] // 2), self.order)
        return with_entry(index, last, pairing.position(index[last], member, shape[last] // 2))

    def locate(self, roots: tuple[Axis, ...], shape: Shape, index: Index) -> Index:
        """Returns the roots' values at an index, which inverts `index`."""
        extents = tuple(root.extent for root in roots)
        return reindex(pick(index, self.order), pick(shape, self.order), extents)


@memoised  # a cache hit loses no guard: the first call left it with the same sizes
def _index_at(roots: tuple[Axis, ...], shape: Shape, order: Dims) -> Index:
    extents = tuple(root.extent for root in roots)
    if differ(product(extents), product(shape)):
        raise ScheduleError(f"loops of {list(extents)} do not cover a shape of {list(shape)}")
    ordered = reindex(tuple(root.index for root in roots), extents, pick(shape, order))
    return pick(ordered, inverse(order))


@dataclass(frozen=True, slots=True)
class MainloopConfig:
    """Configures a matmul's mainloop, which streams the operands' K tiles to the tensor cores."""

    num_stages: int  # the depth of the smem pipeline
    split_k: int = 1  # how many blocks share a tile's K range (serial split-K)
    # If set, this many persistent clusters share out the iterations of the loop on the grid's x.
    persistent: Int | None = None
    pairing: Pairing | None = None  # if the root along N counts pairs of the result's columns


@dataclass(frozen=True, slots=True)
class SkinnyConfig:
    """Configures the mainloop of a skinny matmul, whose warps share a tile's K."""

    rows: int  # the most that it has room for
    columns: int  # of a tile
    unroll: int  # how many vectors of a column a thread loads in one step
    num_stages: int  # the depth of the smem pipeline, in steps
    loads_early: bool  # whether the pipeline fills while the kernel before is still running


@dataclass(frozen=True, slots=True)
class Stage:
    """Computes its targets in one loop nest, from inputs and from earlier stages' on-chip buffers.

    A value that is no stage's target is inlined wherever it is needed. A value that is a target
    again is copied, and later stages read the copy.
    """

    targets: tuple[Target, ...]
    nest: Nest
    memory: Memory
    depth: int = 0  # how many of its outer loops it shares with the next stage (its compute_at)
    prefetch: int = 0  # how many iterations of the shared loop it runs ahead of its readers
    # With (n, gap), `gap` unused elements follow every n, which avoids bank conflicts.
    padding: tuple[int, int] = (1, 0)
    # Matmuls and attention have a mainloop. All but a skinny one run on warps of their own.
    mainloop: MainloopConfig | SkinnyConfig | FlashConfig | None = None
    access: AccessKind | None = None
    label: str = ""  # its name in errors; this is a user's text, and must never reach the code

    def padded(self, position: Int) -> Int:
        every, gap = self.padding
        return position + position // every * gap if gap else position


@dataclass(frozen=True, slots=True)
class Schedule:
    scheduler: str
    stages: tuple[Stage, ...]
    # Horizontal fusion: the stages that share a loop on blockIdx.x have their own range of it. All
    # blocks first run the stages that have no such loop.
    is_horizontal: bool = False
    resident: int = 1  # how many blocks must fit on an SM, which limits registers per thread

    def renamed(self, values: Mapping[Value, Value]) -> Schedule:
        """Returns this schedule for a structurally equal segment, given the map of their values."""
        stages = (
            replace(stage, targets=tuple(replace(t, value=values[t.value]) for t in stage.targets))
            for stage in self.stages
        )
        return replace(self, stages=tuple(stages))

    def __str__(self) -> str:
        return "\n".join(
            f"{stage.memory.value} {', '.join(str(t.value.type) for t in stage.targets)}"
            f" at depth {stage.depth}: {stage.nest}"
            for stage in self.stages
        )
