"""The statements inside one stage's own loops. Each goes in the outermost loop that it can."""

from __future__ import annotations

import math
from typing import NamedTuple

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Fetched, Mask
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.schedule import Binding, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product, symbols, terms
from distfuse.ir.shapes import flatten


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

    def statements(self) -> list[k.Statement]:
        inner: list[k.Statement] = []
        for level in reversed(range(self.innermost + 1)):
            inner = [*self._before[level], *inner, *self._after[level]]
            if level:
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

    def load(self, array: k.Array, address: Int, mask: Mask) -> Computed:
        """Zero where `mask` does not hold."""
        level, read = self.loops.level(address, *mask), k.Read(array, address)
        if array.memory is Memory.REGISTERS and not mask:
            return Computed(read, level)
        earliest = max(self._unrolled_from, self.loops.fetch_level(address, *mask))
        if array.memory is Memory.REGISTERS or level <= earliest:
            zero = k.Literal(0, array.dtype)
            return self.let(array.dtype, k.Select(mask, read, zero) if mask else read, level)

        # All loads of the unrolled loops go ahead of them, so that they are in flight together.
        used = frozenset().union(*map(symbols, (address, *mask)))
        axes = [x.axis for x in self.loops.own[earliest:] if x.axis in used]
        span, mask = self._span(array, address, mask) or (None, mask)
        axes = axes[:-1] if span else axes
        extents = [axis.extent for axis in axes]
        slot = flatten([axis.index for axis in axes], extents)
        fetched = self.context.array(
            f"{array.name}_r",
            array.dtype,
            Memory.REGISTERS,
            product(extents),
            span.lanes if span else None,
        )
        fetch = k.LoadPack(fetched, slot, span) if span else k.Write(fetched, slot, read)
        self._before[earliest].append(
            k.Declare(fetched, zeroed=bool(mask or (span and span.valid is not None)))
        )
        self._before[earliest] += k.unrolled(axes, k.when(mask, fetch))
        lane = self.loops.lane.index if span and self.loops.lane else None
        return Computed(k.Read(fetched, slot, lane), level)

    def store(
        self, array: k.Array, address: Int, mask: Mask, value: k.Scalar, dtype: DType
    ) -> None:
        """Stores `value`, of type `dtype`, as the array's type."""
        vector = self._span(array, address, mask) if array.memory is not Memory.REGISTERS else None
        if vector is None:
            converted = (
                value if dtype is array.dtype else k.Call(f"cast<{array.dtype}>({{0}})", (value,))
            )
            self.append(mask, k.Write(array, address, converted))
            return
        span, mask = vector
        assert self.loops.lane
        elements = self.context.array(f"{array.name}_w", dtype, Memory.REGISTERS, span.lanes)
        self._before[self.innermost - 1].append(k.Declare(elements))
        self.append((), k.Write(elements, self.loops.lane.index, value))
        self._after[self.innermost - 1] += k.when(mask, k.StorePack(span, elements))

    def _span(self, array: k.Array, address: Int, mask: Mask) -> tuple[k.Span, Mask] | None:
        """The wide access that serves all lanes, and the mask under which to make it."""
        lane = self.loops.lane
        if lane is None or lane in symbols(first := address - lane.index):
            return None
        assert isinstance(lane.extent, int)
        ragged = [condition + lane.index + 1 for condition in mask if lane in symbols(condition)]
        if len(ragged) > 1 or any(lane in symbols(count) for count in ragged):
            return None
        size = array.dtype.itemsize
        aligned = math.gcd(lane.extent, *terms(first).values()) * size
        access = math.gcd(aligned, array.alignment, MAX_ACCESS_BYTES)
        span = k.Span(array, first, lane.extent, access, next(iter(ragged), None))
        return span, tuple(condition for condition in mask if lane not in symbols(condition))
