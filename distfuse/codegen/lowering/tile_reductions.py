"""Lowers the `TileReduce`s of a matmul's epilogue, in the same pass as its stores.

`stages.py` passes in each operand's elements. In the epilogue's nest, a thread keeps one vector of
columns and goes down the tile's rows:

- Along a row, a part lies in 8 neighbouring lanes, which combine their vectors by shuffles.
- Down the columns, each thread accumulates its rows in registers. The threads that share columns
  then combine through shared memory. The next tile cannot overwrite that too early, since it comes
  only after all of them have released this one.

Both orders are fixed, so results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Element, Mask
from distfuse.codegen.lowering.block_reduction import accumulate
from distfuse.codegen.lowering.body import Body, Computed
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.matmul_operands import VECTOR
from distfuse.codegen.schedule import Axis, Binding, Memory, Target
from distfuse.ir.expr import Int, ceildiv
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise
from distfuse.ir.op import Combiner
from distfuse.ir.ops.reduce import MAX, SUM, TileReduce, TileSumExp

_ROWS, _COLUMNS = TileReduce.PART_SIZES
_LANES = _COLUMNS // VECTOR  # that share a part of a row


class TileReductions:
    """`start` goes before the stage's loops, and `finish` after them."""

    def __init__(self, context: Context, loops: Loops, targets: Sequence[Target]) -> None:
        self._context, self._loops = context, loops
        self._values = [target.value for target in targets]
        self._thread = context.parallel[Binding.BLOCK_X]
        self.operands = [
            Element(x, target.index(loops.nest.roots, x.shape))
            for target in targets
            for x in target.value.node.args
        ]
        self._columns = {
            value: context.array("total", value.dtype, Memory.REGISTERS, VECTOR)
            for value in self._values
            if _op(value).dims == (0,)
        }
        self._along_rows: dict[tuple[Value, Combiner], tuple[k.Array, k.Read]] = {}

    def start(self) -> list[k.Statement]:
        statements: list[k.Statement] = []
        for value, totals in self._columns.items():
            entry, identity = self._loop(VECTOR), _identity(_op(value).combiner, value)
            fill = k.unrolled([entry], [k.Write(totals, entry.index, identity)])
            statements += [k.Declare(totals), *fill]
        return statements

    def add(self, body: Body, operands: Sequence[Computed]) -> None:
        loops = self._loops
        _, row, column = loops.nest.roots
        assert loops.lane
        first = loops.at(loops.lane, 0)
        leads = *first.in_range([row, column]), -(self._thread.index % _LANES)
        index = first.resolve(column.index) // _COLUMNS, first.resolve(row.index)
        for value, (scalar, _) in zip(self._values, operands, strict=True):
            op, (x,) = _op(value), value.node.args
            if value in self._columns:
                total = k.Read(self._columns[value], loops.lane.index)
                combined = accumulate(op.combiner, total, scalar).value
                body.update(loops.in_range([row]), total, combined)
            elif isinstance(op, TileSumExp):
                total = self._sum_exp(body, *self._along_row(body, x, MAX, scalar))
                body.after_each_vector(*self._store(value, index, leads, total))
            else:
                _, total = self._along_row(body, x, op.combiner, scalar)
                body.after_each_vector(*self._store(value, index, leads, total))

    def _along_row(
        self, body: Body, x: Value, combiner: Combiner, scalar: k.ScalarExpr
    ) -> tuple[k.Array, k.Read]:
        """Returns the thread's vector of `x`, and the total of its part."""
        if (x, combiner) not in self._along_rows:
            loops = self._loops
            assert loops.lane
            vector = self._context.array("vector", x.dtype, Memory.REGISTERS, VECTOR)
            if inside := loops.in_range(loops.nest.roots[-1:]):
                scalar = k.Select(inside, scalar, _identity(combiner, x))
            body.before_each_vector(k.Declare(vector))
            body.append((), k.Write(vector, loops.lane.index, scalar))
            self._along_rows[x, combiner] = vector, self._across_lanes(body, combiner, vector)
        return self._along_rows[x, combiner]

    def _sum_exp(self, body: Body, vector: k.Array, top: k.Read) -> k.Read:
        terms = self._context.array("terms", vector.dtype, Memory.REGISTERS, VECTOR)
        entry = self._loop(VECTOR)
        operands = k.Read(vector, entry.index), top
        term = k.CudaExpr("fast_exp({0} - (isinf({1}) ? 0.0f : {1}))", operands)
        fill = k.unrolled([entry], [k.Write(terms, entry.index, term)])
        body.after_each_vector(k.Declare(terms), *fill)
        return self._across_lanes(body, SUM, terms)

    def _across_lanes(self, body: Body, combiner: Combiner, vector: k.Array) -> k.Read:
        total = k.Read(self._context.array("total", vector.dtype, Memory.REGISTERS, 1), 0)
        entry, step = self._loop(VECTOR - 1), self._loop(_LANES.bit_length() - 1)
        neighbour = k.CudaExpr("shuffle_xor({0}, 1 << {1})", (total, k.Position(step.index, None)))
        body.after_each_vector(
            k.Declare(total.array),
            k.Write(total.array, 0, k.Read(vector, 0)),
            *k.unrolled([entry], [accumulate(combiner, total, k.Read(vector, entry.index + 1))]),
            *k.unrolled([step], [accumulate(combiner, total, neighbour)]),
        )
        return total

    def finish(self) -> list[k.Statement]:
        """Combines the threads' totals of each column, and stores them."""
        if not self._columns:
            return []
        context, thread, tile = self._context, self._thread, self._context.output_tile
        assert tile
        threads, (_, rows, columns) = specialise(thread.extent), self._loops.nest.roots
        turn = self._loop(ceildiv(tile.width, threads))
        own = turn.index * threads + thread.index  # the column that this thread finishes
        limits = tile.width - 1 - own, columns.extent - 1 - tile.column - own
        inside = self._loops.simplified([*limits, rows.extent - 1 - tile.row])
        writes: list[k.Statement] = []
        reads: list[k.Statement] = []
        for value, totals in self._columns.items():
            shared = context.array("partials", value.dtype, Memory.SHARED, threads * VECTOR)
            place = k.VectorAccess(shared, thread.index * VECTOR, VECTOR, shared.alignment)
            writes.append(k.StorePack(place, totals))
            total, other = k.Read(totals, 0), self._loop(threads * VECTOR // tile.width - 1)
            following = k.Read(shared, (other.index + 1) * tile.width + own)
            reads += [
                k.Write(totals, 0, k.Read(shared, own)),
                *k.unrolled([other], [accumulate(_op(value).combiner, total, following)]),
                *self._store(value, (tile.row // _ROWS, tile.column + own), (), total),
            ]
        written = context.mbarrier_array("partials_full", 1, threads)
        return [
            *writes,
            k.Primitive("mbarrier_arrive", (written, 0)),
            k.Primitive("mbarrier_wait", (written, 0, tile.number % 2)),
            *k.unrolled([turn], k.when(inside, *reads)),
        ]

    def _store(
        self, value: Value, index: tuple[Int, Int], mask: Mask, total: k.Read
    ) -> Sequence[k.Statement]:
        address = self._context.segment.outputs[value].layout.address(index)
        return k.when(mask, k.Write(self._context.outputs[value], address, total))

    def _loop(self, extent: Int) -> Axis:
        return Axis(self._context.name("k"), extent)


def _op(value: Value) -> TileReduce:
    op = value.node.op
    assert isinstance(op, TileReduce)
    return op


def _identity(combiner: Combiner, x: Value) -> k.Literal:
    return k.Literal(combiner.identity(x.dtype), x.dtype)
