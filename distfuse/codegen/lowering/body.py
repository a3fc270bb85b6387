"""The statements inside one stage's own loops. Each goes in the outermost loop that it can."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Fetched, Mask
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.spans import find_span, lanes_of
from distfuse.codegen.schedule import Binding, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol, product, substitute, symbols
from distfuse.ir.guards import current
from distfuse.ir.shapes import flatten

_CACHED_ELEMENTS = 1 << 18


class Computed(NamedTuple):
    scalar: k.Scalar
    level: int  # how many of the stage's own loops it depends on


class Body:
    def __init__(self, context: Context, loops: Loops) -> None:
        self.context, self.loops = context, loops
        self.innermost = len(loops.own)
        self._before: list[list[k.Statement]] = [[] for _ in range(self.innermost + 1)]
        self._after: list[list[k.Statement]] = [[] for _ in range(self.innermost + 1)]
        serial = [n + 1 for n, loop in enumerate(loops.own) if loop.binding is Binding.SERIAL]
        self._unrolled_from = max(serial, default=0)
        self.narrowed: set[k.Array] = set()  # those that take more accesses than a vector needs

    def statements(self) -> list[k.Statement]:
        inner: list[k.Statement] = []
        for level in reversed(range(self.innermost + 1)):
            inner = [*self._before[level], *inner, *self._after[level]]
            if level and inner:
                loop = self.loops.own[level - 1]
                inner = [k.For(loop.axis, loop.binding is not Binding.SERIAL, inner)]
        return inner

    def let(self, dtype: DType, value: k.Scalar, level: int) -> Computed:
        variable = k.Variable(self.context.name("t"), dtype)
        self._before[level].append(k.Let(variable, value))
        return Computed(variable, level)

    def fetch(self, symbol: Fetched, position: Computed) -> None:
        assert symbol.high is not None
        limits = (k.Position(x, DType.i64) for x in (int(symbol.bounds[0]), symbol.high))
        clamped = k.Call("minimum(maximum(i64({0}), {1}), {2})", (position.scalar, *limits))
        self._before[position.level].append(k.LetIndex(symbol, clamped))
        self.loops.fetched[symbol] = position.level

    def append(self, mask: Mask, statement: k.Statement) -> None:
        self._before[self.innermost] += k.when(mask, statement)

    def update(self, mask: Mask, old: k.Read, new: k.Scalar) -> None:
        """Of a register. Lanes test a bit each, which costs less than two comparisons."""
        lane = self.loops.lane
        lanes = lanes_of(mask, lane) if lane else None
        if lane and lanes and lanes.wanted:
            limits = tuple(k.Position(x, None) for x in lanes.wanted)
            bits = self.let(
                DType.i32,
                k.Call(f"lanes_between<{lane.extent}>({{0}}, {{1}})", limits),
                self.innermost - 1,
            )
            new = k.Call(
                "{0} >> {1} & 1 ? {2} : {3}", (bits.scalar, k.Position(lane.index, None), new, old)
            )
            mask = lanes.whole
        self.append(mask, k.Write(old.array, old.index, new))

    def load(self, array: k.Array, address: Int, mask: Mask) -> Computed:
        """Any value will do where `mask` does not hold."""
        mask = self._for_all_lanes(address, mask)
        level, read = self.loops.level(address, *mask), k.Read(array, address)
        if array.memory is Memory.REGISTERS and not mask:
            return Computed(read, level)
        # Loads from global memory go ahead of the unrolled loops, to be in flight together.
        earliest = max(self._unrolled_from, self.loops.fetch_level(address, *mask))
        span, any_lane = find_span(array, address, mask, self.loops.lane) or (None, mask)
        self._note_width(array, span)
        if span and not span.inside and array.memory is Memory.SHARED:
            span, any_lane = None, mask  # only a pack from global memory is checked at the ends
        if array.memory is Memory.SHARED or (span and self._is_cheaper_late(span)):
            earliest = max(earliest, self.innermost - bool(span))
        if array.memory is Memory.REGISTERS or level <= earliest:
            zero = k.Literal(0, array.dtype)
            return self.let(array.dtype, k.Select(mask, read, zero) if mask else read, level)

        used = frozenset().union(*map(symbols, (address, *mask)))
        axes = [
            x.axis for x in self.loops.own[earliest : self.innermost - bool(span)] if x.axis in used
        ]
        extents = [axis.extent for axis in axes]
        slot = flatten([axis.index for axis in axes], extents)
        lane = self.loops.lane.index if span and self.loops.lane else None
        statements, invariant = self._before[earliest], None
        if earliest == 0 and (invariant := self._as_invariant(array, address, mask)):
            if invariant in self.context.hoisted:
                return Computed(k.Read(self.context.hoisted[invariant], slot, lane), level)
            statements = self.context.ahead_of_loop
        fetched = k.Array(
            self.context.name(f"{array.name}_r"), array.dtype, Memory.REGISTERS, product(extents)
        )
        if span:
            fetched = replace(fetched, pack=span.lanes, skewed=_is_worth_realigning(span))
        fetch = (
            [k.LoadPack(fetched, slot, span, any_lane)]
            if span
            else k.when(mask, k.Write(fetched, slot, read))
        )
        is_partial = bool(mask) or fetched.skewed
        statements += [k.Declare(fetched, zeroed=is_partial), *k.unrolled(axes, fetch)]
        if invariant:
            self.context.hoisted[invariant] = fetched
        return Computed(k.Read(fetched, slot, lane), level)

    def _note_width(self, array: k.Array, span: k.Span | None) -> None:
        if not span:
            is_narrow = self.loops.lane is not None
        else:
            is_narrow = span.access_bytes < min(span.lanes * array.dtype.itemsize, MAX_ACCESS_BYTES)
        if is_narrow:
            self.narrowed.add(array)

    def _for_all_lanes(self, address: Int, mask: Mask) -> Mask:
        """Lanes that share an address share a load, even if only some of them want it."""
        lane = self.loops.lane
        is_shared = lane and self.loops.level(address) < self.innermost
        lanes = lanes_of(mask, lane) if lane and is_shared else None
        if not lanes or not lanes.wanted:
            return mask
        start, end = lanes.wanted
        return self.loops.simplified([*lanes.some, end - start - 1])

    def _is_cheaper_late(self, span: k.Span) -> bool:
        """Skewed packs take twice the registers, and a small tensor is in the cache anyway."""
        is_reused = any(
            x.axis not in symbols(span.index) for x in self.loops.enclosing + self.loops.own[:-1]
        )
        return (
            _is_worth_realigning(span)
            and not is_reused
            and current(span.array.size) <= _CACHED_ELEMENTS
        )

    def _as_invariant(self, array: k.Array, address: Int, mask: Mask) -> Hashable | None:
        """If the one enclosing loop repeats this load: a key that is the same in every stage."""
        loops, used = self.loops, frozenset().union(*map(symbols, (address, *mask)))
        if array.memory is not Memory.GLOBAL or array.aliased or len(loops.enclosing) != 1:
            return None
        iteration = loops.place[loops.all.index(loops.enclosing[0])]  # a prefetch is at another
        if (
            iteration != loops.enclosing[0].axis.index
            or loops.enclosing[0].axis in used
            or not used.isdisjoint(loops.fetched)
        ):
            return None
        own: dict[Symbol, Int] = {x.axis: y.axis.index for x, y in zip(loops.all, loops.nest.loops)}
        return array, tuple(substitute(x, own) for x in (address, *mask))

    def store(
        self, array: k.Array, address: Int, mask: Mask, value: k.Scalar, dtype: DType
    ) -> None:
        """Stores `value`, of type `dtype`, as the array's type."""
        vector = find_span(array, address, mask, self.loops.lane)
        self._note_width(array, vector[0] if vector else None)
        if vector is None or array.memory is Memory.REGISTERS:
            cast = k.Call(f"cast<{array.dtype}>({{0}})", (value,))
            self.append(mask, k.Write(array, address, value if dtype is array.dtype else cast))
            return
        span, mask = vector
        assert self.loops.lane
        elements = self.context.array(f"{array.name}_w", dtype, Memory.REGISTERS, span.lanes)
        self._before[self.innermost - 1].append(k.Declare(elements))
        self.append((), k.Write(elements, self.loops.lane.index, value))
        self._after[self.innermost - 1] += k.when(mask, k.StorePack(span, elements))

    def copy_async(
        self, target: k.Array, place: Int, source: k.Array, address: Int, mask: Mask
    ) -> bool:
        """From global to shared memory, past the registers. Only whole, aligned vectors can."""
        to = find_span(target, place, (), self.loops.lane)
        vector = find_span(source, address, mask, self.loops.lane)
        if (
            not to
            or not vector
            or {to[0].access_bytes, vector[0].access_bytes} != {MAX_ACCESS_BYTES}
        ):
            return False
        self._before[self.innermost - 1].append(k.CopyAsync(to[0], *vector))
        return True


def _is_worth_realigning(span: k.Span) -> bool:
    """One more wide load and some shifts cost less than four or eight narrow loads."""
    whole_vectors = span.lanes * span.array.dtype.itemsize % MAX_ACCESS_BYTES == 0
    return (
        span.array.memory is Memory.GLOBAL
        and whole_vectors
        and span.access_bytes <= 4
        and span.array.dtype.itemsize <= 4
    )
