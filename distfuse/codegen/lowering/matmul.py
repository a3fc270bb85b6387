"""Lowers a stage of matrix products into two roles.

One warp loads the operands' tiles into a ring. Warpgroups multiply them, and leave the rounded
results in shared memory, where the kernel's other stages read them while the next tile is summed.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import WARP, WARPGROUP
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.lowered import Lowered, Role
from distfuse.codegen.lowering.smem_pipeline import Operand, Ring
from distfuse.codegen.matmul_operands import PANEL, find_matmuls
from distfuse.codegen.schedule import Axis, Binding, Memory, Stage
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, ceildiv
from distfuse.ir.guards import specialise

_WARPS = WARPGROUP // WARP
_ROWS = 64  # of one warpgroup


def multiply(context: Context, stage: Stage, loops: Loops) -> Lowered:
    """The nest is over batches, rows and columns, and its two bulk loops are a tile's."""
    return _Multiplication(context, stage, loops).lowered()


class _Multiplication:
    def __init__(self, context: Context, stage: Stage, loops: Loops) -> None:
        matmuls = find_matmuls(context.segment)
        assert matmuls
        assert stage.mainloop
        self._context, self._stage, self._loops, self._matmuls = context, stage, loops, matmuls
        self._parts, self._is_async = stage.mainloop.split_k, context.gpu.has_wgmma
        self._rows, self._columns = (specialise(loop.axis.extent) for loop in loops.own)
        self._warps = Axis(context.name("warp"), self._rows // _ROWS * _WARPS)
        self._steps = ceildiv(matmuls.depth, PANEL * self._parts)
        self._part = Axis(context.name("part"), self._parts)
        self._done = Axis(context.name("done"), loops.all[0].axis.extent)  # tiles, by this block

        corner = loops.at(loops.own[0].axis, 0).at(loops.own[1].axis, 0)
        batch, row, self._column = (corner.resolve(root.index) for root in stage.nest.roots)
        # The blocks of a cluster load for each other, so each works if the first has work.
        first = corner.at(context.parallel[Binding.CLUSTER], 0)
        self._has_work = first.in_range(stage.nest.roots)
        self._ring = Ring(
            context,
            Operand([matmuls.left], self._rows, matmuls.rows, row),
            Operand(matmuls.rights, self._columns, matmuls.columns, self._column),
            matmuls,
            batch,
            stage.mainloop.num_stages,
            readers=specialise(self._warps.extent),
        )
        self._buffers = [Buffer.allocate(context, stage, x, loops, None) for x in stage.targets]
        readers = specialise(context.parallel[Binding.BLOCK_X].extent)
        self._kept = context.gate_array("kept", 1, self._rows // _ROWS * WARPGROUP)
        self._taken = context.gate_array("taken", 1, readers)
        count = len(stage.targets) * self._columns // 2
        self._sums = context.array("sums", DType.f32, Memory.REGISTERS, count)
        self._count = context.array("tiles", DType.i32, Memory.REGISTERS, 1)
        context.headers.append("products.cuh")

    def lowered(self) -> Lowered:
        count = k.Declare(self._count, zeroed=True)
        prologue, relay = self._shared_sum() if self._parts > 1 else ([], [])
        roles = [
            Role(Axis(self._context.name("warp"), 1), 1, self._loader()),
            Role(self._warps, _WARPS, self._each_tile(self._multiplier(relay))),
        ]
        return Lowered(
            [self._recall(), k.Primitive("await_gate", (self._kept, 0, self._done.index % 2))],
            self._buffers,
            prologue=[count, k.LetIndex(self._ring.lane, k.Call("lane()", ())), *prologue],
            roles=roles,
            guard=self._has_work + self._is_last_part,
            closing=[k.Primitive("arrive", (self._taken, 0)), self._advance()],
        )

    @property
    def _is_last_part(self) -> Mask:
        return (self._part.index - (self._parts - 1),) * (self._parts > 1)

    def _recall(self) -> k.Statement:
        return k.LetIndex(self._done, k.Read(self._count, 0))

    def _advance(self) -> k.Statement:
        return k.Write(self._count, 0, k.Position(self._done.index + 1, None))

    def _each_tile(self, statements: Sequence[k.Statement]) -> Sequence[k.Statement]:
        body = k.when(self._has_work, self._recall(), *statements, self._advance())
        for loop in reversed(self._loops.enclosing):
            body = [k.For(loop.axis, False, body)]
        return body

    def _turn(self, step: Int) -> Int:
        """How many slots of the ring were filled before this step's."""
        return self._done.index * self._steps + step

    def _loader(self) -> Sequence[k.Statement]:
        step = Axis(self._context.name("k"), self._steps)
        depth = (self._part.index * self._steps + step.index) * PANEL
        tiles = self._each_tile(
            [k.For(step, False, self._ring.fill(self._turn(step.index), depth))]
        )
        end = Axis(self._context.name("done"), self._done.extent + 1)
        drain = [
            k.LetIndex(end, k.Read(self._count, 0)),
            *self._ring.drain(end.index * self._steps),
        ]
        return self._ring.by_loaders([*tiles, *drain])

    def _multiplier(self, relay: Sequence[k.Statement]) -> list[k.Statement]:
        context, sums, group = self._context, self._sums, self._warps.index // _WARPS
        fetches: list[k.Statement] = []
        finish: list[k.Statement] = [
            k.Primitive("await_gate", (self._taken, 0, (self._done.index + 1) % 2))
        ]
        pitch = self._stage.padded(self._columns)
        is_narrow = self._matmuls.results[0].dtype.itemsize == 2
        keep = "keep_by_matrices" if self._is_async and is_narrow else "keep_by_lanes"
        for n, (buffer, bias) in enumerate(zip(self._buffers, self._matmuls.biases)):
            columns = f"{n * self._columns}, {self._columns}"
            if bias:
                array, size = context.inputs[bias.base], 2 * ceildiv(self._columns, 2 * WARP)
                held = context.array("bias", bias.base.dtype, Memory.REGISTERS, size)
                span = bias.layout.offset + self._column, self._matmuls.columns - self._column
                fetches += [k.Declare(held), k.Primitive("load_bias", (held, array, *span))]
                finish.append(k.Primitive(f"add_bias<{columns}>", (sums, held)))
            place = buffer.array, group * _ROWS * pitch
            finish.append(k.Primitive(f"{keep}<{columns}, {pitch}>", (sums, *place)))
        finish.append(k.Primitive("arrive", (self._kept, 0)))
        return [
            k.Declare(sums, zeroed=not self._is_async),
            *fetches,
            *self._summation(group),
            *relay,
            *k.when(self._is_last_part, *finish),
        ]

    def _summation(self, group: Int) -> Sequence[k.Statement]:
        step, ring, sums = Axis(self._context.name("k"), self._steps), self._ring, self._sums
        turn, matmuls = self._turn(step.index), self._matmuls
        lefts, left, rights, right = ring.places(turn)
        operands = sums, lefts, left + group * _ROWS * PANEL, rights, right
        forms = ", ".join(str(x.transposed).lower() for x in (matmuls.left, matmuls.rights[0]))
        if not self._is_async:
            product = k.Primitive(f"multiply_by_warps<{forms}>", operands)
            return [k.For(step, False, [ring.await_filled(turn), product, *ring.release(turn)])]
        # One step's products run while the next one's are issued.
        body = [
            ring.await_filled(turn),
            k.Primitive(f"start_multiplying<{forms}>", (*operands, step.index)),
            k.Primitive("wait_products<1>", (sums,)),
            *k.when((step.index - 1,), *ring.release(turn - 1)),
        ]
        last = [
            k.Primitive("wait_products<0>", (sums,)),
            *ring.release(self._turn(self._steps - 1)),
        ]
        return [k.For(step, False, body), *last]

    def _shared_sum(self) -> tuple[list[k.Statement], list[k.Statement]]:
        """How a block learns its part, and how it joins its sums to the others'.

        Parts go to blocks as they start, so that none waits for one that has yet to.
        """
        context, warps, tiles = self._context, self._warps, self._context.parallel[Binding.GRID_X]
        assert not self._loops.enclosing, "blocks that share a sum have one tile each"
        context.parallel[Binding.GRID_Y] = Axis(Binding.GRID_Y.value, self._parts)
        context.alike.add(Binding.GRID_Y)
        relays = tiles.extent * warps.extent
        size = relays * WARP * self._sums.size
        partials = context.scratch_array("partials", DType.f32, size, zeroed=False)
        counters = context.scratch_array("counters", DType.i32, relays + tiles.extent, zeroed=True)
        ticket = context.array("ticket", DType.i32, Memory.SHARED, 1)
        draw = k.Primitive("draw_ticket", (ticket, counters, relays + tiles.index))
        own = partials, counters, tiles.index * warps.extent + warps.index, self._part.index
        return (
            [draw, k.Barrier(), k.LetIndex(self._part, k.Read(ticket, 0))],
            [k.Primitive(f"relay_sums<{self._parts}>", (self._sums, *own))],
        )
