"""Where a stage keeps a value on the chip, and how later stages find an element in it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.kernel_ir import Array
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops, is_sequential
from distfuse.codegen.schedule import BLOCK, AccessKind, Loop, Memory, Stage, Target
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, product
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import Index, flatten


@dataclass(frozen=True, slots=True)
class Buffer:
    """It has an entry for each iteration of the `stored` loops.

    The stage's other loops choose the block, thread or iteration that the memory is private to,
    so a reader must stand at the same place in them.
    """

    array: Array
    target: Target
    stage: Stage
    loops: Loops
    stored: tuple[Loop, ...]
    reduced: Collection[Loop] | None
    slots: int  # copies, which the iterations of a prefetching loop use in turn

    @staticmethod
    def allocate(
        context: Context,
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
        slots = stage.prefetch + 1 if loops.enclosing and memory is Memory.SHARED else 1
        stem = "total" if reduced is not None else "tile" if memory is Memory.SHARED else "held"
        array = context.array(
            stem, target.value.dtype, memory, slots * stage.padded(size), alignment
        )
        buffer = Buffer(array, target, stage, loops, stored, reduced, slots)
        bound = {loop.binding for loop in stored}
        if any(
            b in BLOCK and b not in bound and a.extent != 1 for b, a in context.parallel.items()
        ):
            buffer._exchange(context)
        return buffer

    def own_address(self, loops: Loops) -> Int:
        """Of the element at which these loops, of the buffer's own nest, stand."""
        return self._address(dict(zip(self.loops.all, loops.place)), loops)

    def address(self, context: Context, reader: Loops, index: Index) -> Int:
        """Of the element at `index`, which is over the reader's roots."""
        value, roots = self.target.value, self.loops.nest.roots
        shape = value.shape
        if self.reduced is not None:
            assert isinstance(value.node.op, Reduce)
            shape, kept = value.node.args[0].shape, iter(index)
            index = tuple(0 if d in value.node.op.dims else next(kept) for d in range(len(shape)))
        axes = [loop.axis for loop in self.loops.nest.loops]
        # Flat, as the domain compares them: after a reshape, single coordinates may not simplify.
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
        # Along a root of extent 1, every thread has computed the same.
        varying = self.loops.made_from(root for root in roots if root.extent != 1)
        for loop, coordinate in place.items():
            if (
                loop.axis.extent == 1
                or coordinate == loop.axis.index
                or loop in (self.reduced or ())
            ):
                continue
            if loop in self.stored and loop.binding in BLOCK:
                self._exchange(context)
            elif loop not in self.stored and loop in varying:
                raise ScheduleError(self._out_of_reach(loop))
        return self._address(place, self.loops)

    def _exchange(self, context: Context) -> None:
        if self.stage.access is not AccessKind.TMA_TILES:  # for which every thread waits at a gate
            context.exchanged.add(self.array)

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
        slot = (
            0 if self.slots == 1 else loops.place[loops.all.index(loops.enclosing[0])] % self.slots
        )
        return slot * (self.array.size // self.slots) + self.stage.padded(position)
