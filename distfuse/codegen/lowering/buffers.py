"""On-chip buffers: where a stage stores a value, and how later stages address it.

`Buffer.allocate` sizes an array in registers or shared memory from the producing stage's loops.
`Buffer.address` maps a consumer's index into it, and raises a `ScheduleError` if the element
belongs to another thread, block or iteration.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.kernel_ir import Array
from distfuse.codegen.lowering.loops import Loops, is_sequential
from distfuse.codegen.lowering.resources import Resources
from distfuse.codegen.schedule import BLOCK, AccessKind, Loop, MainloopConfig, Memory, Stage, Target
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, product
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import Index, flatten


@dataclass(frozen=True, slots=True)
class Buffer:
    """An array with an entry for each iteration of the `stored` loops.

    The stage's other loops select the block, thread or iteration to which the memory is private. A
    consumer must therefore be at the same position as the producer in those loops.
    """

    array: Array
    target: Target
    stage: Stage
    loops: Loops
    stored: tuple[Loop, ...]
    reduced: Collection[Loop] | None
    copies: int  # more than 1 if it is a circular buffer for prefetching

    @staticmethod
    def allocate(
        resources: Resources,
        stage: Stage,
        target: Target,
        loops: Loops,
        reduced: Collection[Loop] | None,
        alignment: int = MAX_ACCESS_BYTES,
    ) -> Buffer:
        memory = stage.memory if reduced is None else Memory.REGISTERS
        stored = tuple(
            loop
            for position, loop in enumerate(loops.all)
            if loop not in (reduced or ())
            and (
                position >= stage.depth
                if is_sequential(loop)
                else loop.binding in BLOCK and memory is Memory.SHARED
            )
        )
        size = product(loop.axis.extent for loop in stored)
        if not isinstance(size, int):
            raise ScheduleError(
                f"{target.value} needs {size} elements of {memory.value} memory, "
                "which is not a constant"
            )
        copies = stage.prefetch + 1 if loops.enclosing and memory is Memory.SHARED else 1
        stem = "total" if reduced is not None else "tile" if memory is Memory.SHARED else "regs"
        array = resources.array(
            stem, target.value.dtype, memory, copies * stage.padded(size), alignment
        )
        buffer = Buffer(array, target, stage, loops, stored, reduced, copies)
        bound = {loop.binding for loop in stored}
        if any(
            b in BLOCK and b not in bound and a.extent != 1 for b, a in resources.parallel.items()
        ):
            buffer._mark_exchanged(resources)
        return buffer

    def own_address(self, loops: Loops) -> Int:
        """Returns the address of the element that the producing stage's `loops` are at."""
        return self._address(dict(zip(self.loops.all, loops.place)), loops)

    def address(self, resources: Resources, reader: Loops, index: Index) -> Int:
        """Returns the address of the element at `index`, an expression in the reader's roots."""
        value, roots = self.target.value, self.loops.nest.roots
        shape = value.shape
        if self.reduced is not None:
            assert isinstance(value.node.op, Reduce)
            shape, kept = value.node.args[0].shape, iter(index)
            index = tuple(0 if d in value.node.op.dims else next(kept) for d in range(len(shape)))
        axes = [loop.axis for loop in self.loops.nest.loops]
        # Compare flat indices, as the domain does: after a reshape, single coordinates may not
        # simplify.
        is_at_roots = reader.nest.roots == roots and (
            flatten(index, shape) == flatten(self.target.index(roots, shape), shape)
        )
        if is_at_roots and all(axis in reader.values for axis in axes):
            coordinates = tuple(reader.values[axis] for axis in axes)
        else:
            located = (
                tuple(root.index for root in roots)
                if is_at_roots
                else self.target.locate(roots, shape, index)
            )
            coordinates = self.loops.coordinates(tuple(map(reader.resolve, located)), reader)
        place = dict(zip(self.loops.all, coordinates, strict=True))
        # Along a root of extent 1, every thread has computed the same value.
        varying = self.loops.made_from(root for root in roots if root.extent != 1)
        for loop, coordinate in place.items():
            if (
                loop.axis.extent == 1
                or coordinate == loop.axis.index
                or loop in (self.reduced or ())
            ):
                continue
            if loop in self.stored and loop.binding in BLOCK:
                self._mark_exchanged(resources)
            elif loop not in self.stored and loop in varying:
                raise ScheduleError(self._out_of_reach(loop))
        return self._address(place, self.loops)

    def _mark_exchanged(self, resources: Resources) -> None:
        # A buffer that TMA fills needs no barrier, since every thread waits on its mbarrier.
        if self.stage.access is not AccessKind.TMA_TILES:
            resources.exchanged.add(self.array)

    def _out_of_reach(self, loop: Loop) -> str:
        name, binding = self.stage.label or self.target.value, loop.binding.name.lower()
        if is_sequential(loop):
            owner, remedy = "iteration", "Inline it less deeply"
        elif loop.binding in BLOCK:
            owner, remedy = "thread", "Bind the two alike, or use shared memory"
        else:
            owner, remedy = "block", "Bind the two alike"
        memory = "shared memory" if self.array.memory is Memory.SHARED else "registers"
        return (
            f"it reads {name} across {binding}, but that is kept in {memory}, a part for each "
            f"{owner}. {remedy}"
        )

    def _address(self, place: Mapping[Loop, Int], loops: Loops) -> Int:
        position = flatten([place[x] for x in self.stored], [x.axis.extent for x in self.stored])
        copy: Int = 0
        if self.copies > 1:
            copy = loops.place[loops.all.index(loops.enclosing[0])] % self.copies
        return copy * (self.array.size // self.copies) + self.stage.padded(position)


@dataclass(frozen=True, slots=True)
class PairedTile(Buffer):
    """A matmul's output tile, whose loops count pairs of columns. They lie as in the result."""

    @staticmethod
    def of(resources: Resources, stage: Stage, target: Target, loops: Loops) -> PairedTile:
        size = stage.padded(2 * product(loop.axis.extent for loop in loops.own))
        array = resources.array("tile", target.value.dtype, Memory.SHARED, size)
        return PairedTile(array, target, stage, loops, tuple(loops.own), None, 1)

    def address(self, resources: Resources, reader: Loops, index: Index) -> Int:
        """The domain has checked that the index is one of the two at the reader's roots."""
        config, shape, nest = self.stage.mainloop, self.target.value.shape, self.loops.nest
        assert isinstance(config, MainloopConfig) and config.pairing
        members = (replace(self.target, member=(config.pairing, n)) for n in range(2))
        positions = [flatten(x.index(nest.roots, shape), shape) for x in members]
        row, pair = (loop.axis for loop in nest.loops[-2:])
        member = positions.index(flatten(index, shape))
        column = config.pairing.position(reader.values[pair], member, pair.extent)
        return reader.values[row] * self.stage.padded(2 * pair.extent) + column
