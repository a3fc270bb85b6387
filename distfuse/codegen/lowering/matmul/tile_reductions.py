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
from distfuse.ir.ops.reduce import MAX, SUM, TileDeviations, TileReduce, TileSumExp

_ROWS, _COLUMNS = TileReduce.PART_SIZES
_LANES = _COLUMNS // VECTOR  # that share a part of a row


class TileReductions:
    """After `add`, `start` goes before the stage's loops, and `finish` after them."""

    def __init__(self, context: Context, loops: Loops, targets: Sequence[Target]) -> None:
        assert loops.lane
        self._context, self._loops, self._lane = context, loops, loops.lane
        self._values = [target.value for target in targets]
        self._thread = context.parallel[Binding.BLOCK_X]
        self.operands = [
            Element(x, target.index(loops.nest.roots, x.shape))
            for target in targets
            for x in target.value.node.args
        ]
        assert context.output_tile
        self._tile, self._threads = context.output_tile, specialise(self._thread.extent)
        self._sharing = self._threads * VECTOR // self._tile.width  # threads with the same columns
        # Reductions of one operand share these, as a sum of exponentials needs the maximum.
        self._along_rows: dict[tuple[Value, Combiner], tuple[k.Array, k.Read]] = {}
        self._down_columns: dict[tuple[Value, TileReduce], k.Array] = {}

    def start(self) -> list[k.Statement]:
        statements: list[k.Statement] = []
        for (x, op), totals in self._down_columns.items():
            entry, identity = self._loop(VECTOR), _identity(op.combiner, x)
            fill = k.unrolled([entry], [k.Write(totals, entry.index, identity)])
            statements += [k.Declare(totals), *fill]
        return statements

    def add(self, body: Body, operands: Sequence[Computed]) -> None:
        _, row, column = self._loops.nest.roots
        first = self._loops.at(self._lane, 0)
        leads = *first.in_range([row, column]), -(self._thread.index % _LANES)
        index = first.resolve(column.index) // _COLUMNS, first.resolve(row.index)
        for value, (scalar, _) in zip(self._values, operands, strict=True):
            op, (x,) = _op(value), value.node.args
            if op.dims == (0,):
                self._down_column(body, x, op, scalar)
                continue
            if isinstance(op, TileSumExp):
                total = self._sum_exp(body, *self._along_row(body, x, MAX, scalar))
            else:
                _, total = self._along_row(body, x, op.combiner, scalar)
            body.after_each_vector(*self._store(value, index, leads, total))

    def _down_column(self, body: Body, x: Value, op: TileReduce, scalar: k.ScalarExpr) -> k.Read:
        """Returns the thread's total so far."""
        if (x, op) in self._down_columns:
            return k.Read(self._down_columns[x, op], self._lane.index)
        row = self._loops.nest.roots[1]
        totals = self._context.array("total", x.dtype, Memory.REGISTERS, VECTOR)
        total, self._down_columns[x, op] = k.Read(totals, self._lane.index), totals
        if inside := self._loops.in_range([row]):  # A selection costs less than a branch.
            chosen = k.Select(inside, scalar, _identity(op.combiner, x))
            scalar = body.let(x.dtype, chosen, body.innermost).scalar
        combined = accumulate(op.combiner, total, scalar).value
        if isinstance(op, TileDeviations):
            sums = self._down_column(body, x, op.needs, scalar)
            count = (self._loops.resolve(row.index) - self._tile.row) // self._sharing + 1
            n: k.ScalarExpr = k.Position(count, x.dtype)
            n = k.Select(inside, n, k.Literal(1, x.dtype)) if inside else n  # which has no weight
            weight = body.let(
                x.dtype, k.CudaExpr("deviation_weight({0})", (n,)), body.innermost - 1
            )
            operands = total, scalar, sums, n, weight.scalar
            combined = k.CudaExpr("with_deviation({0}, {1}, {2}, {3}, {4})", operands)
        body.append((), k.Write(totals, self._lane.index, combined))
        return total

    def _along_row(
        self, body: Body, x: Value, combiner: Combiner, scalar: k.ScalarExpr
    ) -> tuple[k.Array, k.Read]:
        """Returns the thread's vector of `x`, and the total of its part."""
        if (x, combiner) not in self._along_rows:
            vector = self._context.array("vector", x.dtype, Memory.REGISTERS, VECTOR)
            if inside := self._loops.in_range(self._loops.nest.roots[-1:]):
                scalar = k.Select(inside, scalar, _identity(combiner, x))
            body.before_each_vector(k.Declare(vector))
            body.append((), k.Write(vector, self._lane.index, scalar))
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
        if not self._down_columns:
            return []
        context, thread, tile, threads = self._context, self._thread, self._tile, self._threads
        _, rows, columns = self._loops.nest.roots
        shared = {
            key: context.array("partials", totals.dtype, Memory.SHARED, threads * VECTOR)
            for key, totals in self._down_columns.items()
        }
        writes = (
            k.StorePack(
                k.VectorAccess(array, thread.index * VECTOR, VECTOR, array.alignment), totals
            )
            for array, totals in zip(shared.values(), self._down_columns.values())
        )
        turn = self._loop(ceildiv(tile.width, threads))
        own = turn.index * threads + thread.index  # the column that this thread finishes
        limits = tile.width - 1 - own, columns.extent - 1 - tile.column - own
        inside = self._loops.simplified([*limits, rows.extent - 1 - tile.row])
        reads: list[k.Statement] = []
        for value in (x for x in self._values if _op(x).dims == (0,)):
            op, (x,) = _op(value), value.node.args
            total, partials = k.Read(self._down_columns[x, op], 0), shared[x, op]
            if isinstance(op, TileDeviations):
                height = rows.extent - tile.row
                name = f"combine_deviations<{self._sharing}, {_ROWS}, {tile.width}>"
                reads.append(
                    k.Primitive(name, (total.array, partials, shared[x, op.needs], own, height))
                )
            else:
                other = self._loop(self._sharing - 1)
                following = k.Read(partials, (other.index + 1) * tile.width + own)
                reads.append(k.Write(total.array, 0, k.Read(partials, own)))
                reads += k.unrolled([other], [accumulate(op.combiner, total, following)])
            reads += self._store(value, (tile.row // _ROWS, tile.column + own), (), total)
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
