"""Where a stage keeps a value on the chip, and how later stages find an element in it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from distfuse.codegen.kernel_ir import Array
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops, is_sequential
from distfuse.codegen.schedule import BLOCK, Loop, Memory, Stage, Target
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
    loops: Loops
    stored: tuple[Loop, ...]
    reduced: Collection[Loop]
    reduces: bool

    @staticmethod
    def allocate(
        context: Context,
        stage: Stage,
        target: Target,
        loops: Loops,
        reduced: Collection[Loop] | None,
    ) -> Buffer:
        stored = tuple(
            loop
            for position, loop in enumerate(loops.all)
            if loop not in (reduced or ())
            and (
                position >= stage.depth
                if is_sequential(loop)
                else loop.binding in BLOCK and stage.memory is Memory.SHARED
            )
        )
        size = product(loop.axis.extent for loop in stored)
        if not isinstance(size, int):
            raise ScheduleError(
                f"{target.value} needs {size} elements of {stage.memory.value} memory, "
                "which is not a constant"
            )
        stem = (
            "total" if reduced is not None else "tile" if stage.memory is Memory.SHARED else "held"
        )
        array = context.array(stem, target.value.dtype, stage.memory, size)
        return Buffer(array, target, loops, stored, reduced or (), reduced is not None)

    @property
    def own_address(self) -> Int:
        """Of the element that the stage's own loops stand at."""
        return flatten([x.axis.index for x in self.stored], [x.axis.extent for x in self.stored])

    def address(self, reader: Loops, index: Index) -> Int:
        """Of the element at `index`, which is over the reader's roots."""
        value = self.target.value
        shape = value.shape
        if self.reduces:
            assert isinstance(value.node.op, Reduce)
            shape, kept = value.node.args[0].shape, iter(index)
            index = tuple(0 if d in value.node.op.dims else next(kept) for d in range(len(shape)))
        roots = self.target.locate(self.loops.nest.roots, shape, index)
        coordinates = self.loops.coordinates(tuple(map(reader.resolve, roots)))
        place = dict(zip(self.loops.all, coordinates, strict=True))
        # Along a root of extent 1, every thread has computed the same.
        varying = self.loops.made_from(root for root in self.loops.nest.roots if root.extent != 1)
        for loop, coordinate in place.items():
            private = loop in varying and loop not in self.stored and loop not in self.reduced
            if private and loop.axis.extent != 1 and coordinate != loop.axis.index:
                raise ScheduleError(
                    f"{value} is kept in {self.array.memory.value} memory for one {loop.axis} "
                    f"({loop.binding.name.lower()}), but a reader needs that of {coordinate}"
                )
        return flatten([place[x] for x in self.stored], [x.axis.extent for x in self.stored])
