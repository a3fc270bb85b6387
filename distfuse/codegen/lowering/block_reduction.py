"""All-reduces the threads' partial results across a warp, a block and a cluster.

`reductions.py` passes in each thread's accumulators, and gets the statements that leave the total
in every thread. Warps use shuffles, a block uses shared memory, and a cluster uses distributed
shared memory (DSMEM). The order is fixed, so results repeat bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import WARP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.schedule import BLOCK, Axis, Binding, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, product
from distfuse.ir.op import Combiner
from distfuse.ir.shapes import flatten

Totals: TypeAlias = Sequence[tuple[Combiner, k.Array]]


def accumulate(combiner: Combiner, total: k.Read, value: k.ScalarExpr) -> k.Write:
    dtype = total.array.dtype
    return k.Write(
        total.array, total.index, k.CudaExpr(combiner.function.cuda(dtype, dtype), (total, value))
    )


def across_threads(
    context: Context, totals: Totals, bindings: Collection[Binding], repeats: Sequence[Axis]
) -> list[k.Statement]:
    """Reduces `totals` over the parallel dimensions in `bindings`.

    `repeats` are the enclosing loops. Inside them, the shared buffers are double-buffered: a thread
    can then be one iteration ahead of the slowest, which saves a barrier.
    """
    reduction = _BlockReduction(context, totals, bindings, repeats)
    statements = reduction.in_warps() + reduction.in_block()
    in_cluster = Binding.CLUSTER in bindings and context.parallel[Binding.CLUSTER].extent != 1
    return statements + (reduction.in_cluster() if in_cluster else [])


class _BlockReduction:
    def __init__(
        self,
        context: Context,
        totals: Totals,
        bindings: Collection[Binding],
        repeats: Sequence[Axis],
    ) -> None:
        self._context, self._totals = context, totals
        self._iteration, self._copies = _position(repeats), 2 if repeats else 1
        threads = {b: context.parallel[b] for b in reversed(BLOCK) if b in context.parallel}
        self._threads = list(threads.values())
        self._reduced = [axis for b, axis in threads.items() if b in bindings and axis.extent != 1]
        self._kept = [axis for axis in self._threads if axis not in self._reduced]
        self._stride = self._lanes = 1
        if self._reduced and _count(self._threads) % WARP == 0:
            self._stride = _count(self._threads[self._threads.index(self._reduced[-1]) + 1 :])
            if WARP % self._stride == 0:
                self._lanes = math.gcd(_count(self._reduced[-1:]), WARP // self._stride)
        self._groups = _count(self._reduced) // self._lanes  # of lanes that shuffle together

    def in_warps(self) -> list[k.Statement]:
        statements: list[k.Statement] = []
        for combiner, array in self._totals if self._lanes > 1 else ():
            entry, step = self._loop(array.size), self._loop(self._lanes.bit_length() - 1)
            total, distance = k.Read(array, entry.index), k.Position(step.index, DType.i32)
            neighbour = k.CudaExpr(
                f"shuffle_xor({{0}}, {self._stride} << {{1}})", (total, distance)
            )
            statements += k.unrolled([entry, step], [accumulate(combiner, total, neighbour)])
        return statements

    def in_block(self) -> list[k.Statement]:
        if self._groups == 1:
            return []
        member = _position(self._reduced)
        first_lane: Mask = (-(member % self._lanes),) * (self._lanes > 1)
        writes: list[k.Statement] = []
        reads: list[k.Statement] = []
        for combiner, array in self._totals:
            buffer = _ReductionBuffer(
                self._context, array, self._kept, self._groups, self._iteration, self._copies
            )
            write = k.Write(buffer.array, buffer.address(member // self._lanes), buffer.total)
            writes += k.unrolled([buffer.entry], k.when(first_lane, write))
            reads += buffer.combined(combiner)
        return [*writes, k.Barrier(), *reads]

    def in_cluster(self) -> list[k.Statement]:
        """Thread `i` of each reduction stores its block's total into block `i`'s shared memory.

        An mbarrier in each block counts the bytes that have arrived.
        """
        rank, member = self._context.parallel[Binding.CLUSTER], _position(self._reduced)
        blocks = _count([rank])
        if self._groups == 1 or _count(self._reduced) < blocks:
            raise ScheduleError("a reduction across a cluster needs several warps in each block")
        dsmem_mbarriers = self._context.array(
            "dsmem_mbarriers", DType.i64, Memory.SHARED, self._copies
        )
        self._context.dsmem_mbarriers.append(dsmem_mbarriers)
        copy, nbytes = self._iteration % self._copies, 0
        sends: list[k.Statement] = []
        reads: list[k.Statement] = []
        for combiner, array in self._totals:
            if array.dtype.itemsize not in (4, 8):
                raise ScheduleError(f"a cluster cannot exchange {array.dtype}")
            buffer = _ReductionBuffer(
                self._context, array, self._kept, blocks, self._iteration, self._copies
            )
            send = k.Primitive(
                "dsmem_store",
                (
                    buffer.array,
                    buffer.address(rank.index),
                    buffer.total,
                    dsmem_mbarriers,
                    copy,
                    member,
                ),
            )
            sends += k.unrolled([buffer.entry], k.when((blocks - 1 - member,), send))
            reads += buffer.combined(combiner)
            nbytes += _count([buffer.entry, rank, *self._kept]) * array.dtype.itemsize
        expect = k.when(
            (-_position(self._threads),),
            k.Primitive("mbarrier_arrive_expect_tx", (dsmem_mbarriers, copy, nbytes)),
        )
        arrived = k.Primitive(
            "dsmem_mbarrier_wait", (dsmem_mbarriers, copy, self._iteration // self._copies % 2)
        )
        return [*expect, *sends, arrived, *reads]

    def _loop(self, extent: Int) -> Axis:
        return Axis(self._context.name("k"), extent)


class _ReductionBuffer:
    """A shared-memory buffer with an entry for each result of each writer (a warp or a block)."""

    def __init__(
        self,
        context: Context,
        totals: k.Array,
        kept: Sequence[Axis],
        writers: int,
        iteration: Int,
        copies: int,
    ) -> None:
        self.entry = Axis(context.name("k"), totals.size)
        self._other = Axis(context.name("k"), writers - 1)
        self.total = k.Read(totals, self.entry.index)
        self._results, self._first = [self.entry, *kept], iteration % copies * writers
        self.array = context.array(
            "partials", totals.dtype, Memory.SHARED, copies * writers * _count(self._results)
        )

    def address(self, writer: Int) -> Int:
        return (self._first + writer) * _count(self._results) + _position(self._results)

    def combined(self, combiner: Combiner) -> Sequence[k.Statement]:
        start = k.Write(self.total.array, self.entry.index, k.Read(self.array, self.address(0)))
        rest = accumulate(
            combiner, self.total, k.Read(self.array, self.address(self._other.index + 1))
        )
        return k.unrolled([self.entry], [start, *k.unrolled([self._other], [rest])])


def with_dsmem_init(context: Context, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
    """Adds the initialisation of the mbarriers that cluster reductions use.

    No block may store through DSMEM before all have initialised theirs, which takes a cluster
    barrier. Its wait comes as late as it can, so that the first loads overlap it.
    """
    if not context.dsmem_mbarriers:
        return body
    threads = [context.parallel[b] for b in reversed(BLOCK) if b in context.parallel]
    inits = [
        k.Primitive("dsmem_mbarrier_init", (array, array.size)) for array in context.dsmem_mbarriers
    ]
    first = next(
        n for n, s in enumerate(body) if any(a in context.dsmem_mbarriers for a, _ in k.accesses(s))
    )
    start = [*k.when((-_position(threads),), *inits), k.Primitive("cluster_arrive")]
    return [*start, *body[:first], k.Primitive("cluster_wait"), *body[first:]]


def _position(axes: Sequence[Axis]) -> Int:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _count(axes: Sequence[Axis]) -> int:
    count = product(axis.extent for axis in axes)
    assert isinstance(count, int)
    return count
