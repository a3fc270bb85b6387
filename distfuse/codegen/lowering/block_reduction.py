"""Combines the threads' partial results in a fixed order. Every thread gets the total."""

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


def accumulate(combiner: Combiner, total: k.Read, value: k.Scalar) -> k.Write:
    dtype = total.array.dtype
    return k.Write(
        total.array, total.index, k.Call(combiner.function.cuda(dtype, dtype), (total, value))
    )


def across_threads(
    context: Context, totals: Totals, bindings: Collection[Binding], repeats: Sequence[Axis]
) -> list[k.Statement]:
    """Within warps, then within the block, then within the cluster.

    Inside the loops of `repeats`, two sets of shared arrays take turns. A thread can then be one
    round ahead of the slowest, which saves a barrier.
    """
    exchange = _Exchange(context, totals, bindings, repeats)
    statements = exchange.in_warps() + exchange.in_block()
    in_cluster = Binding.CLUSTER in bindings and context.parallel[Binding.CLUSTER].extent != 1
    return statements + (exchange.in_cluster() if in_cluster else [])


class _Exchange:
    def __init__(
        self,
        context: Context,
        totals: Totals,
        bindings: Collection[Binding],
        repeats: Sequence[Axis],
    ) -> None:
        self._context, self._totals = context, totals
        self._round, self._turns = _position(repeats), 2 if repeats else 1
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
            neighbour = k.Call(f"shuffle_xor({{0}}, {self._stride} << {{1}})", (total, distance))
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
            meeting = _Meeting(
                self._context, array, self._kept, self._groups, self._round, self._turns
            )
            write = k.Write(meeting.array, meeting.place(member // self._lanes), meeting.total)
            writes += k.unrolled([meeting.entry], k.when(first_lane, write))
            reads += meeting.combined(combiner)
        return [*writes, k.Barrier(), *reads]

    def in_cluster(self) -> list[k.Statement]:
        """The first threads of each block send its total, each to one block of the cluster."""
        rank, member = self._context.parallel[Binding.CLUSTER], _position(self._reduced)
        blocks = _count([rank])
        if self._groups == 1 or _count(self._reduced) < blocks:
            raise ScheduleError("a reduction across a cluster needs several warps in each block")
        mailboxes = self._context.array("mailboxes", DType.i64, Memory.SHARED, self._turns)
        self._context.mailboxes.append(mailboxes)
        turn, nbytes = self._round % self._turns, 0
        sends: list[k.Statement] = []
        reads: list[k.Statement] = []
        for combiner, array in self._totals:
            if array.dtype.itemsize not in (4, 8):
                raise ScheduleError(f"a cluster cannot exchange {array.dtype}")
            meeting = _Meeting(self._context, array, self._kept, blocks, self._round, self._turns)
            send = k.Primitive(
                "send",
                (meeting.array, meeting.place(rank.index), meeting.total, mailboxes, turn, member),
            )
            sends += k.unrolled([meeting.entry], k.when((blocks - 1 - member,), send))
            reads += meeting.combined(combiner)
            nbytes += _count([meeting.entry, rank, *self._kept]) * array.dtype.itemsize
        expect = k.when(
            (-_position(self._threads),), k.Primitive("expect_mail", (mailboxes, turn, nbytes))
        )
        arrived = k.Primitive("await_mail", (mailboxes, turn, self._round // self._turns % 2))
        return [*expect, *sends, arrived, *reads]

    def _loop(self, extent: Int) -> Axis:
        return Axis(self._context.name("k"), extent)


class _Meeting:
    """Shared memory with a place for each party's value of each result."""

    def __init__(
        self,
        context: Context,
        totals: k.Array,
        kept: Sequence[Axis],
        parties: int,
        round_: Int,
        turns: int,
    ) -> None:
        self.entry, self._other = (
            Axis(context.name("k"), totals.size),
            Axis(context.name("k"), parties - 1),
        )
        self.total = k.Read(totals, self.entry.index)
        self._results, self._first = [self.entry, *kept], round_ % turns * parties
        self.array = context.array(
            "partials", totals.dtype, Memory.SHARED, turns * parties * _count(self._results)
        )

    def place(self, party: Int) -> Int:
        return (self._first + party) * _count(self._results) + _position(self._results)

    def combined(self, combiner: Combiner) -> Sequence[k.Statement]:
        start = k.Write(self.total.array, self.entry.index, k.Read(self.array, self.place(0)))
        rest = accumulate(
            combiner, self.total, k.Read(self.array, self.place(self._other.index + 1))
        )
        return k.unrolled([self.entry], [start, *k.unrolled([self._other], [rest])])


def with_open_mailboxes(context: Context, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
    """No block may send before all have opened theirs. Loads go ahead of that wait."""
    if not context.mailboxes:
        return body
    threads = [context.parallel[b] for b in reversed(BLOCK) if b in context.parallel]
    opening = [k.Primitive("open_mailboxes", (array, array.size)) for array in context.mailboxes]
    first = next(
        n for n, s in enumerate(body) if any(a in context.mailboxes for a, _ in k.accesses(s))
    )
    start = [*k.when((-_position(threads),), *opening), k.Primitive("cluster_arrive")]
    return [*start, *body[:first], k.Primitive("cluster_wait"), *body[first:]]


def _position(axes: Sequence[Axis]) -> Int:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _count(axes: Sequence[Axis]) -> int:
    count = product(axis.extent for axis in axes)
    assert isinstance(count, int)
    return count
