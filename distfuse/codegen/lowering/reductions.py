"""Lowers the reductions of one stage: each thread accumulates, and then the threads combine.

`stages.py` wraps a stage's loops in an `Accumulation`: `start` goes before them, `add` inside and
`finish` after. The step across threads is in `block_reduction.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Element
from distfuse.codegen.lowering.block_reduction import accumulate, across_threads
from distfuse.codegen.lowering.body import Body, Computed
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops, is_sequential
from distfuse.codegen.schedule import GRID, Axis, Stage, Target
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import symbols
from distfuse.ir.ops.reduce import Partials, Reduce
from distfuse.ir.shapes import pick


class Accumulation:
    """The reductions of one stage, which all run over the same loops."""

    def __init__(
        self, context: Context, stage: Stage, loops: Loops, targets: Sequence[Target]
    ) -> None:
        self._context, self._loops = context, loops
        self._ops: list[Reduce] = []
        self.operands: list[Element] = []
        roots, splits = stage.nest.roots, set()
        for target in targets:
            op, (operand,) = target.value.node.op, target.value.node.args
            assert isinstance(op, Reduce)
            index = target.index(roots, operand.shape)
            sides = (pick(index, dims) for dims in (op.kept(operand.ndim), op.dims))
            splits.add(
                tuple(
                    frozenset(s for i in side for s in symbols(i) if s in roots) for side in sides
                )
            )
            self._ops.append(op)
            self.operands.append(Element(operand, index))
        (self._kept, self._summed), *others = splits
        self._reduced = loops.made_from(self._summed)
        moving = {s for root in self._kept for s in symbols(loops.resolve(root.expr))}
        if others or any(x.axis in moving and x.binding not in GRID for x in self._reduced):
            raise ScheduleError(
                "each loop of a stage that reduces runs over reduced axes only, or kept ones only"
            )
        self.buffers = [Buffer.allocate(context, stage, t, loops, self._reduced) for t in targets]
        self._check(stage)

    @property
    def spans_shared_loop(self) -> bool:
        """Whether it reduces over a loop shared with earlier stages, and so starts outside that."""
        return any(x in self._reduced for x in self._loops.enclosing)

    def start(self) -> list[k.Statement]:
        statements: list[k.Statement] = []
        for op, buffer in zip(self._ops, self.buffers):
            array, entry = buffer.array, Axis(self._context.name("k"), buffer.array.size)
            identity = k.Literal(op.combiner.identity(array.dtype), array.dtype)
            statements += [
                k.Declare(array),
                *k.unrolled([entry], [k.Write(array, entry.index, identity)]),
            ]
        return statements

    def add(self, body: Body, operands: Sequence[Computed]) -> None:
        for op, buffer, (scalar, _) in zip(self._ops, self.buffers, operands, strict=True):
            total = k.Read(buffer.array, buffer.own_address(self._loops))
            combined = accumulate(op.combiner, total, scalar).value
            body.update(self._loops.in_range(self._summed), total, combined)

    def finish(self) -> list[k.Statement]:
        totals = [(op.combiner, buffer.array) for op, buffer in zip(self._ops, self.buffers)]
        repeats = [x.axis for x in self._loops.enclosing if x not in self._reduced]
        return across_threads(self._context, totals, [x.binding for x in self._reduced], repeats)

    def store_partials(self) -> list[k.Statement]:
        """Stores a block's partial results, from the first of the threads that reduced each."""
        context, loops = self._context, self._loops.without(self._reduced)
        threads = (x.axis for x in self._reduced if not is_sequential(x) and x.binding not in GRID)
        mask = loops.in_range(self._kept) + loops.simplified(-axis.index for axis in threads)
        (part,) = (x.axis.index for x in self._reduced if x.binding in GRID)
        body = Body(context, loops)
        for op, buffer, operand in zip(self._ops, self.buffers, self.operands):
            value, index = buffer.target.value, pick(operand.at, op.kept(len(operand.at)))
            address = loops.resolve(context.segment.outputs[value].layout.address((part, *index)))
            total = k.Read(buffer.array, buffer.own_address(loops))
            body.store(context.outputs[value], address, mask, total, value.dtype)
        return body.statements()

    def _check(self, stage: Stage) -> None:
        on_grid = [x.axis.extent for x in self._reduced if x.binding in GRID]
        for op in self._ops:
            if isinstance(op, Partials) and on_grid != [op.parts]:
                raise ScheduleError(
                    f"{op.parts} partial results need one loop of that extent on the grid"
                )
            if not isinstance(op, Partials) and any(extent != 1 for extent in on_grid):
                raise ScheduleError("a reduction across the grid needs partial results")
        left_open = self._loops.all[: stage.depth]
        if any(x in self._reduced and x in left_open for x in self._loops.enclosing):
            raise ScheduleError("the next stage cannot share a loop that this one reduces over")
        if any(x in self.buffers[0].stored for x in self._loops.enclosing):
            raise ScheduleError(
                "a stage that reduces must share with the next stage "
                "the kept loops that it shares with the last"
            )
