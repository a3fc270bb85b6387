"""The two ways to bring queries and keys together when each rank holds a block of both.

A scheme cuts the keys into *parts*. A rank fetches one part at a time, and returns its gradient.
The scheme is chosen from global shapes alone, and the rank's coordinate is only ever a term in an
index, so all ranks communicate alike and can share one plan.

**Stripes.** Of n ranks, rank r takes the queries at the positions r, r + n, r + 2n and so on, by an
all-to-all. Part t is the keys at t, t + n, ..., which are all-gathered. Each pair of stripes is a
copy of the whole mask at 1/n of its scale, so every rank has the same work in every step, under a
causal mask or a window of any width:

    position           0 1 2 3 4 5 6 7
    held by rank       0 0 0 0 1 1 1 1
    stripe             0 1 0 1 0 1 0 1

Under a mask that is the same for all queries, they stay in their blocks and only the keys travel.

**Halos.** Under a narrow window the blocks have about equal work as they are. So the queries stay,
and each rank fetches only those keys of its neighbours that the window reaches.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.compose import take
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, ceildiv, maximum, minimum, total
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, equal, less
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import QUERY_POSITION, Axis, Read
from distfuse.ir.ops.attention.masks import Band
from distfuse.ir.ops.attention.op import AttentionPass
from distfuse.ir.ops.collectives import (
    AllGather,
    AllToAll,
    Coalesced,
    Collective,
    ReduceScatter,
    Shift,
)
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Broadcast, Cat, Reshape
from distfuse.ir.placement import Mesh
from distfuse.mesh.shards import block

# Halos serve windows of up to a fifth of the sequence. The first queries see fewer keys than the
# others, which then leaves the busiest rank with 1 / (1 - 1/10) of an equal share.
_NARROW = 5


class Run(NamedTuple):
    """The positions start, start + step, ..., of which there are `length`."""

    start: Int
    length: Int
    step: int = 1

    def positions(self, b: Builder) -> Value:
        scaled = compose.apply(b, fn.MUL, b.add(Iota(self.length)), self.step)
        return compose.apply(b, fn.ADD, scaled, self.start)


class Part(NamedTuple):
    keys: Run
    rows: Run  # of the rank's queries, those that may attend to these keys
    band: Band  # of the mask, in indices into these rows and keys
    overhangs: bool = False  # whether some of the keys may lie outside the sequence


@dataclass(frozen=True)
class Scheme(ABC):
    """The ranks lie along `axis` of `mesh`. All tensors here have the sequence as their axis 0."""

    mesh: Mesh
    axis: int
    queries: Int
    keys: Int
    band: Band
    moves_queries: bool

    @staticmethod
    def choose(mesh: Mesh, axis: int, queries: Int, keys: Int, op: AttentionPass) -> Scheme:
        band = op.band.within(queries, keys)
        if band.low is not None and band.high is not None and equal(queries, keys):
            reach = maximum(-band.low, 0) + maximum(band.high, 0)
            if at_most(_NARROW * reach, keys):
                return Halos(mesh, axis, queries, keys, band, moves_queries=False)
        return Stripes(mesh, axis, queries, keys, band, moves_queries=masks_by_query(op))

    @property
    def ranks(self) -> int:
        return self.mesh.shape[self.axis]

    def own_queries(self, rank: Int) -> Run:
        """The queries for which a rank computes."""
        return Run(*block(self.queries, self.ranks, rank))

    def spread_queries(self, b: Builder, rank: Int, xs: Sequence[Value]) -> Sequence[Value]:
        """Takes the rank's blocks of some tensors, and gives their rows for its `own_queries`."""
        return xs

    def collect_queries(self, b: Builder, rank: Int, xs: Sequence[Value]) -> Sequence[Value]:
        """The inverse of `spread_queries`."""
        return xs

    @abstractmethod
    def received_keys(self) -> Int:
        """How many keys a rank receives, times the number of ranks."""

    @abstractmethod
    def parts(self, rank: Int) -> list[Part]: ...

    @abstractmethod
    def fetch(self, b: Builder, rank: Int, part: int, xs: Sequence[Value]) -> Sequence[Value]:
        """Takes the rank's blocks of K and V, and gives a part of each as it arrives."""

    def unpack(self, b: Builder, part: int, x: Value) -> Value:
        """Puts what `fetch` gave in the order of its positions."""
        return x

    @abstractmethod
    def send_back(self, b: Builder, part: int, xs: Sequence[Value]) -> Sequence[Value]:
        """Takes the rank's gradients of a part, and gives pieces of those of its own blocks."""

    @abstractmethod
    def join(self, b: Builder, rank: Int, pieces: Sequence[Value]) -> Value:
        """Makes a block's gradient from what `send_back` gave for each part."""


class Stripes(Scheme):
    """A rank sends each stripe of its block in equally many *slots*, of which some may be unused.

    Any n tokens in a row belong to n different stripes, so token i of a block takes slot i // n.
    """

    def own_queries(self, rank: Int) -> Run:
        return self._stripe(self.queries, rank) if self.moves_queries else super().own_queries(rank)

    def spread_queries(self, b: Builder, rank: Int, xs: Sequence[Value]) -> Sequence[Value]:
        if not self.moves_queries:
            return xs
        index = self._in_block(b, self.queries, rank, self._each_rank(b, self.queries))
        received = communicate(b, AllToAll(self.mesh, self.axis), [take(b, x, index) for x in xs])
        return [self._stripe_from(b, self.queries, rank, x) for x in received]

    def collect_queries(self, b: Builder, rank: Int, xs: Sequence[Value]) -> Sequence[Value]:
        if not self.moves_queries:
            return xs
        sent = [self._by_block(b, self.queries, rank, x) for x in xs]
        received = communicate(b, AllToAll(self.mesh, self.axis), sent)
        return [self._block_from(b, self.queries, rank, _merged(b, x)) for x in received]

    def received_keys(self) -> Int:
        return self.keys * (self.ranks - 1)

    def parts(self, rank: Int) -> list[Part]:
        return [self._part(rank, t) for t in range(self.ranks) if less(t, self.keys)]

    def _part(self, rank: Int, stripe: int) -> Part:
        n = self.ranks
        band = self.band.shifted(rank - stripe)
        length = self.own_queries(rank).length
        low = None if band.low is None else ceildiv(band.low, n)
        high = None if band.high is None else band.high // n
        skipped: Int = 0
        if high is not None and self.band.high == 0:
            # The first query of an earlier stripe sees no key of this one. Without it, the mask is
            # causal on all ranks alike, and so suits the fastest kernels.
            skipped, low, high = minimum(-high, length), None if low is None else low - high, 0
        return Part(
            self._stripe(self.keys, stripe), Run(skipped, length - skipped), Band(low, high)
        )

    def fetch(self, b: Builder, rank: Int, part: int, xs: Sequence[Value]) -> Sequence[Value]:
        index = self._in_block(b, self.keys, rank, part)
        return communicate(b, AllGather(self.mesh, self.axis), [take(b, x, index) for x in xs])

    def unpack(self, b: Builder, part: int, x: Value) -> Value:
        return self._stripe_from(b, self.keys, part, x)

    def send_back(self, b: Builder, part: int, xs: Sequence[Value]) -> Sequence[Value]:
        # As elsewhere, the terms of a float16 sum travel in float32.
        wide = (compose.cast(b, x, DType.f32) if x.dtype is DType.f16 else x for x in xs)
        sent = [self._by_block(b, self.keys, part, x) for x in wide]
        return communicate(b, ReduceScatter(self.mesh, self.axis, SUM), sent)

    def join(self, b: Builder, rank: Int, pieces: Sequence[Value]) -> Value:
        return self._block_from(b, self.keys, rank, b.add(Cat(0), *pieces))

    def _stripe(self, length: Int, stripe: Int) -> Run:
        return Run(stripe, ceildiv(length - stripe, self.ranks), self.ranks)

    def _sizes(self, length: Int) -> tuple[Int, Int]:
        """The length of a full block, and the number of its slots for each stripe."""
        full = ceildiv(length, self.ranks)
        return full, ceildiv(full, self.ranks)

    def _each_rank(self, b: Builder, length: Int) -> Value:
        return b.add(Broadcast((self.ranks, self._sizes(length)[1]), (0,)), b.add(Iota(self.ranks)))

    def _in_block(self, b: Builder, length: Int, rank: Int, stripe: Int | Value) -> Value:
        """For each slot, the index in the rank's block of the token that it holds."""
        n, (full, slots) = self.ranks, self._sizes(length)
        lag = (n - 1) * full * rank % n  # from the block's start to its first token of stripe 0
        first = (
            compose.apply(b, fn.MOD, compose.apply(b, fn.ADD, stripe, lag), n)
            if isinstance(stripe, Value)
            else (stripe + lag) % n
        )
        return compose.apply(b, fn.ADD, Run(0, slots, n).positions(b), first)

    def _stripe_from(self, b: Builder, length: Int, stripe: Int, x: Value) -> Value:
        """Takes each block's slots of one stripe, and gives the stripe."""
        full, slots = self._sizes(length)
        positions = self._stripe(length, stripe).positions(b)
        owner, within = (compose.apply(b, op, positions, full) for op in (fn.DIV, fn.MOD))
        return take(b, _merged(b, x), self._slot(b, owner, within, slots))

    def _by_block(self, b: Builder, length: Int, stripe: Int, x: Value) -> Value:
        """The inverse of `_stripe_from`."""
        n, (full, slots) = self.ranks, self._sizes(length)
        starts = compose.apply(b, fn.MUL, self._each_rank(b, length), full)
        earlier = compose.apply(b, fn.DIV, compose.apply(b, fn.ADD, starts, n - 1 - stripe), n)
        return take(b, x, compose.apply(b, fn.ADD, earlier, b.add(Iota(slots))))

    def _block_from(self, b: Builder, length: Int, rank: Int, x: Value) -> Value:
        """Takes the slots of the rank's block, stripe after stripe, and gives the block."""
        own = Run(*block(length, self.ranks, rank))
        stripe = compose.apply(b, fn.MOD, own.positions(b), self.ranks)
        return take(b, x, self._slot(b, stripe, b.add(Iota(own.length)), self._sizes(length)[1]))

    def _slot(self, b: Builder, group: Value, within: Value, slots: Int) -> Value:
        start = compose.apply(b, fn.MUL, group, slots)
        return b.add(fn.ADD, start, compose.apply(b, fn.DIV, within, self.ranks))

    def __str__(self) -> str:
        return f"stripes over {self.mesh.names[self.axis]}"


class _Halo(NamedTuple):
    """The keys that each rank sends to the one `by` places on, as a slice of a full block."""

    by: int
    start: Int
    length: Int


class Halos(Scheme):
    """Part 0 is the rank's own block, on which it computes while the first halo arrives."""

    def received_keys(self) -> Int:
        return self.ranks * total(halo.length for halo in self._halos()[1:])

    def parts(self, rank: Int) -> list[Part]:
        full, own = ceildiv(self.keys, self.ranks), self.own_queries(rank)
        parts = [Part(own, Run(0, own.length), self.band)]
        for by, start, length in self._halos()[1:]:
            # A rank at the edge has no such neighbour. The zeros that it gets are given positions
            # far outside the band, so they are skipped, and the rank needs no plan of its own.
            sender = rank - by
            outside = minimum(sender, 0) if by > 0 else maximum(sender - self.ranks + 1, 0)
            keys = Run(sender * full + start + outside * self.keys, length)
            first = 0 if by > 0 else full - length
            rows = Run(minimum(first, own.length), maximum(minimum(length, own.length - first), 0))
            band = self.band.shifted(rank * full + first - keys.start)
            parts.append(Part(keys, rows, band, overhangs=True))
        return parts

    def fetch(self, b: Builder, rank: Int, part: int, xs: Sequence[Value]) -> Sequence[Value]:
        if part == 0:
            return xs
        by, start, length = self._halos()[part]
        index = Run(start, length).positions(b)
        return communicate(b, Shift(self.mesh, self.axis, by), [take(b, x, index) for x in xs])

    def send_back(self, b: Builder, part: int, xs: Sequence[Value]) -> Sequence[Value]:
        by = self._halos()[part].by
        return communicate(b, Shift(self.mesh, self.axis, -by), xs) if part else xs

    def join(self, b: Builder, rank: Int, pieces: Sequence[Value]) -> Value:
        result = compose.cast(b, pieces[0], pieces[0].dtype.arithmetic)
        for halo, piece in zip(self._halos()[1:], pieces[1:], strict=True):
            placed = take(b, piece, Run(-halo.start, result.shape[0]).positions(b))
            result = b.add(fn.ADD, result, compose.cast(b, placed, result.dtype))
        return result

    def _halos(self) -> list[_Halo]:
        assert self.band.low is not None and self.band.high is not None
        full = ceildiv(self.keys, self.ranks)
        halos = [_Halo(0, 0, full)]
        for sign, reach in ((1, -self.band.low), (-1, self.band.high)):
            for hops in range(1, self.ranks):
                if not less(0, rest := reach - (hops - 1) * full):
                    break
                length = rest if at_most(rest, full) else full
                halos.append(_Halo(sign * hops, full - length if sign > 0 else 0, length))
        return halos

    def __str__(self) -> str:
        return f"halos {[halo.by for halo in self._halos()[1:]]} over {self.mesh.names[self.axis]}"


def masks_by_query(op: AttentionPass) -> bool:
    """Whether the mask may give some queries more keys than others, and so more work."""
    return any(
        x is QUERY_POSITION or (isinstance(x.op, Read) and Axis.QUERY in op.captures[x.op.capture])
        for x in (op.mask.steps() if op.mask else ())
    )


def communicate(b: Builder, op: Collective, xs: Sequence[Value]) -> Sequence[Value]:
    """Runs a collective on each of the tensors, in one launch."""
    count = len(xs)
    return b.add_all(Coalesced((op,) * count, (b.origin,) * count) if count > 1 else op, *xs)


def _merged(b: Builder, x: Value) -> Value:
    return b.add(Reshape((x.shape[0] * x.shape[1], *x.shape[2:])), x)
