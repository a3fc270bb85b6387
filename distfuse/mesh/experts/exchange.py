"""Moves one rank's rows to the ranks of their experts and back, under expert parallelism.

A rank's sorted rows are already grouped by the member that gets them. They arrive member by member,
and a gather then groups them by expert. For members a and b, on the rank with experts 2 and 3:

    arrive as    a2 a2 a3 b2 b3 b3
    regrouped    a2 a2 b2 a3 b3 b3

Both orders consist of the same *runs*, one for each member and expert. The members have gathered
each other's bounds, so each finds where the runs start without further communication.

The number of rows depends on the data. Either the host reads it, and the buffers fit. Or they are
*padded* to the worst case, in which all rows go to one rank, and the host never waits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.compose import take
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Input, Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.ragged import PaddedAllToAll, RaggedAllToAll, ReadSplits
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.scan_sort import Cumulative
from distfuse.ir.ops.views import Broadcast, Reshape, Slice
from distfuse.ir.placement import Mesh


@dataclass
class Exchange:
    """One layer's exchange among the ranks along `axis`, as the member at `position` sees it."""

    b: Builder
    mesh: Mesh
    axis: int
    position: Int
    experts: int
    bounds: Value  # for each member, where its rows of each expert start, and then those of none
    rows: Int  # the extent of the dispatched rows
    is_padded: bool

    @functools.cached_property
    def splits(self) -> Value:
        firsts = range(0, self._share * (self.members + 1), self._share)
        columns = tuple(x if x < self.experts else self.experts + 1 for x in firsts)
        is_saved = isinstance(self.bounds.node.op, Input)
        return self.b.add(ReadSplits(columns, self.position, is_saved), self.bounds)

    def dispatch(self, x: Value, index: Value) -> Value:
        """Sends row `index[i]` of `x` as this rank's i-th sorted row."""
        if self.is_padded:
            own, padded, lengths = self._blocks
            index = take(self.b, index, self._moved(self.rows, padded, own, lengths))
        arrived = self._all_to_all(take(self.b, x, index), self.rows, returns=False)
        by_member, by_expert, lengths = self._runs
        return take(self.b, arrived, self._moved(self.rows, by_expert, by_member, lengths))

    def combine(self, rows: Value, inverse: Value) -> Value:
        """Gives row i the result of this rank's sorted row `inverse[i]`."""
        (count,), (by_member, by_expert, lengths) = inverse.shape, self._runs
        sent = take(self.b, rows, self._moved(self.rows, by_member, by_expert, lengths))
        if self.is_padded:
            inverse = take(self.b, self._moved(count, *self._blocks), inverse)
        return take(self.b, self._all_to_all(sent, count, returns=True), inverse)

    def ends(self, count: Int) -> Value:
        """Where the dispatched rows of each of this rank's `count` experts end."""
        return self.b.add(Slice(0, 1, count), self._totals)

    @property
    def received(self) -> Value:
        """The number of dispatched rows, in a vector of one element."""
        return self.b.add(Slice(0, self._share + 1, 1), self._totals)

    @property
    def _totals(self) -> Value:
        return compose.reduce(self.b, SUM, self._own_bounds, (0,))

    @property
    def members(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def _share(self) -> int:
        return -(-self.experts // self.members)

    def _all_to_all(self, x: Value, rows: Int, *, returns: bool) -> Value:
        b, group = self.b, (self.mesh, self.axis)
        if not self.is_padded:
            return b.add(RaggedAllToAll(*group, rows, returns), x, self.splits)
        blocks = b.add(Reshape((self.members, self.rows // self.members, *x.shape[1:])), x)
        received = b.add(
            Reshape((self.members,)), b.add(Slice(1, self._share + 1, 1), self._own_bounds)
        )
        counts = (received, self._blocks[2]) if returns else (self._blocks[2], received)
        return b.add(Reshape(x.shape), b.add(PaddedAllToAll(*group), blocks, *counts))

    def _first_column(self, member: Value) -> Value:
        """The column of the bounds at which a member's rows start.

        The rows of no expert go with those of the last one.
        """
        first = compose.apply(self.b, fn.MUL, member, self._share)
        has_experts = compose.apply(self.b, fn.LT, first, self.experts)
        return compose.apply(self.b, Where(), has_experts, first, self.experts + 1)

    @functools.cached_property
    def _table(self) -> Value:
        return self.b.add(Reshape((self.members, self.experts + 2)), self.bounds)

    @functools.cached_property
    def _own_bounds(self) -> Value:
        """For each member, where the runs that it sends here start, counted from its first."""
        b, shape = self.b, (self.members, self._share + 2)
        first, end = (self._first_column(b.constant(self.position + k, DType.i64)) for k in (0, 1))
        columns = compose.apply(b, fn.ADD, b.add(Iota(shape[1])), first)
        columns = compose.broadcast_to(b, compose.apply(b, fn.MINIMUM, columns, end), shape)
        starts = compose.gather(b, self._table, columns, 1)
        return compose.apply(b, fn.SUB, starts, b.add(Slice(1, 0, 1), starts))

    @functools.cached_property
    def _runs(self) -> Sequence[Value]:
        """Where each run starts as it arrives and once it is regrouped, and its length."""
        b, own, count = self.b, self._own_bounds, self._share + 1
        starts = b.add(Slice(1, 0, count), own)
        lengths = b.add(fn.SUB, b.add(Slice(1, 1, count), own), starts)
        if self.is_padded:
            blocks = b.add(Reshape((self.members, 1)), self._padded_starts)
        else:
            blocks = self._sum_before(b.add(Slice(1, count, 1), own))
        by_expert = b.add(Slice(0, 0, count), self._totals)
        by_expert = compose.apply(b, fn.ADD, by_expert, self._sum_before(lengths))
        runs = compose.apply(b, fn.ADD, blocks, starts), by_expert, lengths
        return [b.add(Reshape((self.members * count,)), x) for x in runs]

    @functools.cached_property
    def _blocks(self) -> Sequence[Value]:
        """Where this rank's rows for each member start, unpadded and padded, and their number."""
        b, members = self.b, self.members
        own = b.add(Reshape((self.experts + 2,)), b.add(Slice(0, self.position, 1), self._table))
        limits = take(b, own, self._first_column(b.add(Iota(members + 1))))
        starts, ends = (b.add(Slice(0, k, members), limits) for k in (0, 1))
        return starts, self._padded_starts, b.add(fn.SUB, ends, starts)

    @property
    def _padded_starts(self) -> Value:
        members = compose.cast(self.b, self.b.add(Iota(self.members)), DType.i32)
        return compose.apply(self.b, fn.MUL, members, self.rows // self.members)

    def _sum_before(self, x: Value) -> Value:
        return self.b.add(fn.SUB, self.b.add(Cumulative(0, SUM), x), x)

    def _moved(self, count: Int, starts: Value, others: Value, lengths: Value) -> Value:
        """For each of `count` rows in runs at `starts`, its place if they were at the `others`.

        A row that is in no run gets -1, at which a gather reads zeros.
        """
        b, shape = self.b, (count, *starts.shape)
        rows = b.add(Broadcast(shape, (0,)), compose.cast(b, b.add(Iota(count)), DType.i32))
        within = compose.apply(b, fn.SUB, rows, starts)
        tests = compose.apply(b, fn.GE, within, 0), compose.apply(b, fn.LT, within, lengths)
        place = compose.apply(b, fn.ADD, within, compose.apply(b, fn.ADD, others, 1))
        found = compose.apply(b, Where(), b.add(fn.BITWISE_AND, *tests), place, 0)
        return compose.apply(b, fn.SUB, compose.reduce(b, SUM, found, (1,)), 1)
