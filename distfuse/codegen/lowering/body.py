"""Builds the statements inside one stage's own loops, with invariant code hoisted.

`values.py` and `stages.py` add loads, computations and stores to a `Body`, which puts each in the
outermost loop that it can, and vectorises accesses. `Body.statements` returns the finished nest. A
statement's *level* is the number of the stage's own loops that enclose it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import IndirectIndex, Mask
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.vectorise import (
    find_interleaved_access,
    find_vector_access,
    lanes_of,
)
from distfuse.codegen.schedule import Binding, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol, product, substitute, symbols
from distfuse.ir.guards import current
from distfuse.ir.shapes import flatten

_CACHED_ELEMENTS = 1 << 18


class Computed(NamedTuple):
    """A scalar, and the level from which it is available."""

    scalar: k.ScalarExpr
    level: int


class Body:
    """The statements of one stage, collected by loop level."""

    def __init__(self, context: Context, loops: Loops) -> None:
        self.context, self.loops = context, loops
        self.innermost = len(loops.own)
        self._before: list[list[k.Statement]] = [[] for _ in range(self.innermost + 1)]
        self._after: list[list[k.Statement]] = [[] for _ in range(self.innermost + 1)]
        serial = [n + 1 for n, loop in enumerate(loops.own) if loop.binding is Binding.SERIAL]
        self._unrolled_from = max(serial, default=0)
        self._loads_ahead = False  # whether global loads come before an unrolled loop
        self.narrowed: set[k.Array] = set()  # arrays whose accesses could not be fully vectorised
        # The registers of interleaved pairs, which the accesses to both members share.
        self._pairs: dict[tuple[k.VectorAccess, Mask], k.Array] = {}

    def statements(self) -> list[k.Statement]:
        inner: list[k.Statement] = []
        for level in reversed(range(self.innermost + 1)):
            inner = [*self._before[level], *inner, *self._after[level]]
            if level and inner:
                loop = self.loops.own[level - 1]
                inner = [k.For(loop.axis, loop.binding is not Binding.SERIAL, inner)]
        return inner

    def keep_loads_early(self) -> None:
        """Stops ptxas from sinking the loads to their uses, which it does to save registers.

        A few warps, as in a matmul's epilogue, would then wait for each load in turn.
        """
        if self._loads_ahead:
            self._before[self._unrolled_from].append(k.Primitive("scheduling_fence"))
            self.context.keeps_loads_early = True

    def let(self, dtype: DType, value: k.ScalarExpr, level: int) -> Computed:
        variable = k.Variable(self.context.name("t"), dtype)
        self._before[level].append(k.Let(variable, value))
        return Computed(variable, level)

    def load_index(self, symbol: IndirectIndex, position: Computed) -> None:
        """Binds an indirect index to a loaded value, clamped to the symbol's range."""
        assert symbol.high is not None
        limits = (k.Position(x, DType.i64) for x in (int(symbol.bounds[0]), symbol.high))
        clamped = k.CudaExpr("minimum(maximum(i64({0}), {1}), {2})", (position.scalar, *limits))
        self._before[position.level].append(k.LetIndex(symbol, clamped))
        self.loops.indirect[symbol] = position.level

    def append(self, mask: Mask, statement: k.Statement) -> None:
        self._before[self.innermost] += k.when(mask, statement)

    def before_each_vector(self, statement: k.Statement) -> None:
        self._before[self.innermost - bool(self.loops.lane)].append(statement)

    def after_each_vector(self, *statements: k.Statement) -> None:
        self._after[self.innermost - bool(self.loops.lane)] += statements

    def update(self, mask: Mask, old: k.Read, new: k.ScalarExpr) -> None:
        """Writes `new` to the register `old` where `mask` holds.

        Each vector lane tests one bit of a bit mask, which costs less than two comparisons.
        """
        lane = self.loops.lane
        lanes = lanes_of(mask, lane) if lane else None
        if lane and lanes and lanes.wanted:
            unrolled = [x.axis for x in self.loops.own if x.binding is Binding.UNROLL]
            limits = k.lane_limits(lanes.wanted, lane.extent, unrolled)
            bits = self.let(
                DType.i32,
                k.CudaExpr(f"lanes_between<{lane.extent}>({{0}}, {{1}})", limits),
                self.innermost - 1,
            )
            new = k.CudaExpr(
                "{0} >> {1} & 1 ? {2} : {3}", (bits.scalar, k.Position(lane.index, None), new, old)
            )
            mask = lanes.whole
        self.append(mask, k.Write(old.array, old.index, new))

    def load(self, array: k.Array, address: Int, mask: Mask) -> Computed:
        """Loads an element. Where `mask` does not hold, the result is unspecified."""
        mask = self._for_all_lanes(address, mask)
        level, read = self.loops.level(address, *mask), k.Read(array, address)
        if array.memory is Memory.REGISTERS and not mask:
            return Computed(read, level)
        # Global loads are issued ahead of the unrolled loops, so that they are in flight together.
        earliest = max(self._unrolled_from, self.loops.indirect_level(address, *mask))
        span, any_lane = find_vector_access(array, address, mask, self.loops.lane) or (None, mask)
        if span and span.wanted and any(self.loops.indirect.keys() & symbols(x) for x in mask):
            span, any_lane = None, mask  # Its other lanes may lie in a row that a peer skipped.
        lane = self.loops.lane.index if span and self.loops.lane else None
        if pairs := self._interleaved(array, address, mask):
            span, lane = pairs
        self._note_width(array, span)
        if span and not span.inside and array.memory is Memory.SHARED:
            span, any_lane = None, mask  # only global vector loads are bounds-checked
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
        entry = flatten([axis.index for axis in axes], extents)
        if pairs and (pairs[0], mask) in self._pairs:
            return Computed(k.Read(self._pairs[pairs[0], mask], entry, lane), level)
        statements, invariant = self._before[earliest], None
        if earliest == 0 and (invariant := self._as_invariant(array, address, mask)):
            if invariant in self.context.hoisted:
                return Computed(k.Read(self.context.hoisted[invariant], entry, lane), level)
            statements = self.context.ahead_of_loop
        registers = k.Array(
            self.context.name(f"{array.name}_r"), array.dtype, Memory.REGISTERS, product(extents)
        )
        realigns = bool(span and _is_worth_realigning(span))
        if span:  # What every iteration reads is shifted into place once, as it is loaded.
            registers = replace(registers, pack=span.lanes, realigned=realigns and not invariant)
        loads = (
            [k.LoadPack(registers, entry, span, any_lane, realigns)]
            if span
            else k.when(mask, k.Write(registers, entry, read))
        )
        self._loads_ahead |= bool(axes) and array.memory is Memory.GLOBAL
        is_partial = bool(mask) or registers.realigned
        statements += [k.Declare(registers, zeroed=is_partial), *k.unrolled(axes, loads)]
        if invariant:
            self.context.hoisted[invariant] = registers
        if pairs:
            self._pairs[pairs[0], mask] = registers
        return Computed(k.Read(registers, entry, lane), level)

    def _interleaved(
        self, array: k.Array, address: Int, mask: Mask
    ) -> tuple[k.VectorAccess, Int] | None:
        """Returns the access to interleaved pairs, and each lane's place in it.

        Only a matmul's epilogue does this, since it takes both members in one thread.
        """
        lane = self.loops.lane
        if not (self.context.output_tile and lane) or array.memory is Memory.REGISTERS:
            return None
        if self.loops.indirect_level(address) == self.innermost:  # Each lane has its own index.
            return None
        found = find_interleaved_access(array, address, mask, lane)
        return (found[0], 2 * lane.index + found[1]) if found else None

    def _note_width(self, array: k.Array, span: k.VectorAccess | None) -> None:
        if not span:
            is_narrow = self.loops.lane is not None
        else:
            is_narrow = span.access_bytes < min(span.lanes * array.dtype.itemsize, MAX_ACCESS_BYTES)
        if is_narrow:
            self.narrowed.add(array)

    def _for_all_lanes(self, address: Int, mask: Mask) -> Mask:
        """Widens the mask of a load that all lanes share, to hold if any lane needs the load."""
        lane = self.loops.lane
        is_shared = lane and self.loops.level(address) < self.innermost
        lanes = lanes_of(mask, lane) if lane and is_shared else None
        if not lanes or not lanes.wanted:
            return mask
        start, end = lanes.wanted
        return self.loops.simplified([*lanes.some, end - start - 1])

    def _is_cheaper_late(self, span: k.VectorAccess) -> bool:
        """Whether a misaligned load should stay in its loop instead of being issued early.

        Realigned packs take twice the registers, and a small tensor is in the cache anyway.
        """
        is_reused = any(
            x.axis not in symbols(span.index) for x in self.loops.enclosing + self.loops.own[:-1]
        )
        return (
            _is_worth_realigning(span)
            and not is_reused
            and current(span.array.size) <= _CACHED_ELEMENTS
        )

    def _as_invariant(self, array: k.Array, address: Int, mask: Mask) -> Hashable | None:
        """Returns a key for a load that is invariant in the one enclosing loop, or else None.

        The key is the same in every stage, so that the stages share the hoisted load.
        """
        loops, used = self.loops, frozenset().union(*map(symbols, (address, *mask)))
        if array.memory is not Memory.GLOBAL or array.aliased or len(loops.enclosing) != 1:
            return None
        iteration = loops.place[loops.all.index(loops.enclosing[0])]  # a prefetch runs ahead
        if (
            iteration != loops.enclosing[0].axis.index
            or loops.enclosing[0].axis in used
            or not used.isdisjoint(loops.indirect)
        ):
            return None
        own: dict[Symbol, Int] = {x.axis: y.axis.index for x, y in zip(loops.all, loops.nest.loops)}
        return array, tuple(substitute(x, own) for x in (address, *mask))

    def store(
        self, array: k.Array, address: Int, mask: Mask, value: k.ScalarExpr, dtype: DType
    ) -> None:
        """Stores `value`, of type `dtype`, as the array's type."""
        # If each lane has loaded an index of its own, they share neither a vector nor a predicate.
        lane = (
            self.loops.lane if self.loops.indirect_level(address, *mask) < self.innermost else None
        )
        vector = find_vector_access(array, address, mask, lane)
        self._note_width(array, vector[0] if vector else None)
        if vector is None or array.memory is Memory.REGISTERS:
            cast = k.CudaExpr(f"cast<{array.dtype}>({{0}})", (value,))
            self.append(mask, k.Write(array, address, value if dtype is array.dtype else cast))
            return
        span, mask = vector
        assert self.loops.lane
        elements = self.context.array(f"{array.name}_w", dtype, Memory.REGISTERS, span.lanes)
        self._before[self.innermost - 1].append(k.Declare(elements))
        self.append((), k.Write(elements, self.loops.lane.index, value))
        self._after[self.innermost - 1] += k.when(mask, k.StorePack(span, elements))

    def store_member(
        self, array: k.Array, address: Int, mask: Mask, value: k.ScalarExpr, dtype: DType
    ) -> None:
        """Like `store`, for one member of a pair. The stage must store the other one too."""
        if not (pairs := self._interleaved(array, address, mask)):
            self.store(array, address, mask, value, dtype)
            return
        span, place = pairs
        if (span, mask) not in self._pairs:
            elements = self.context.array(f"{array.name}_w", dtype, Memory.REGISTERS, span.lanes)
            self._before[self.innermost - 1].append(k.Declare(elements))
            self._after[self.innermost - 1] += k.when(mask, k.StorePack(span, elements))
            self._pairs[span, mask] = elements
        self.append((), k.Write(self._pairs[span, mask], place, value))

    def try_cp_async(
        self, target: k.Array, place: Int, source: k.Array, address: Int, mask: Mask
    ) -> bool:
        """Copies from global to shared memory with `cp.async`, and returns whether it could.

        The instruction takes only whole, aligned vectors of 16 bytes.
        """
        to = find_vector_access(target, place, (), self.loops.lane)
        vector = find_vector_access(source, address, mask, self.loops.lane)
        if (
            not to
            or not vector
            or {to[0].access_bytes, vector[0].access_bytes} != {MAX_ACCESS_BYTES}
        ):
            return False
        self._before[self.innermost - 1].append(k.CopyAsync(to[0], *vector))
        return True


def _is_worth_realigning(span: k.VectorAccess) -> bool:
    """Whether to load a misaligned vector as the aligned ones around it, and shift in registers.

    One more wide load and some shifts cost less than four or eight narrow loads.
    """
    whole_vectors = span.lanes * span.array.dtype.itemsize % MAX_ACCESS_BYTES == 0
    return (
        span.array.memory is Memory.GLOBAL
        and whole_vectors
        and span.access_bytes <= 4
        and span.array.dtype.itemsize <= 4
    )
