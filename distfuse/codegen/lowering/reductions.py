"""Combines the threads' partial results in a fixed order. Every thread gets the total."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import WARP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.schedule import BLOCK, Axis, Binding, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import product
from distfuse.ir.ops.reduce import Combiner
from distfuse.ir.shapes import flatten


def accumulate(combiner: Combiner, total: k.Read, value: k.Scalar) -> k.Write:
    dtype = total.array.dtype
    return k.Write(
        total.array, total.index, k.Call(combiner.function.cuda(dtype, dtype), (total, value))
    )


def across_threads(
    context: Context, totals: Sequence[tuple[Combiner, k.Array]], bindings: Collection[Binding]
) -> list[k.Statement]:
    """Shuffles combine what lies in one warp; the rest meets in shared memory."""
    threads = [(b, context.parallel[b]) for b in reversed(BLOCK) if b in context.parallel]
    reduced = [axis for b, axis in threads if b in bindings and axis.extent != 1]
    if not reduced:
        return []
    axes = [axis for _, axis in threads]
    kept = [axis for axis in axes if axis not in reduced]
    stride = _count(axes[axes.index(reduced[-1]) + 1 :])
    whole_warps = _count(axes) % WARP == 0 and WARP % stride == 0
    lanes = math.gcd(_count(reduced[-1:]), WARP // stride) if whole_warps else 1
    member, partials = (
        flatten([a.index for a in reduced], [a.extent for a in reduced]),
        _count(reduced) // lanes,
    )

    shuffles: list[k.Statement] = []
    writes: list[k.Statement] = []
    reads: list[k.Statement] = []
    for combiner, array in totals:
        entry = Axis(context.name("i"), array.size)
        total = k.Read(array, entry.index)
        if lanes > 1:
            step = Axis(context.name("i"), lanes.bit_length() - 1)
            distance = k.Position(step.index, DType.i32)
            neighbour = k.Call(f"shuffle_xor({{0}}, {stride} << {{1}})", (total, distance))
            shuffles += k.unrolled([entry, step], [accumulate(combiner, total, neighbour)])
        if partials > 1:
            group = [entry, *kept]
            first = flatten([a.index for a in group], [a.extent for a in group]) * partials
            scratch = context.array(
                "partials", array.dtype, Memory.SHARED, _count(group) * partials
            )
            publish = k.Write(scratch, first + member // lanes, total)
            writes += k.unrolled([entry], k.when((-(member % lanes),) * (lanes > 1), publish))
            other = Axis(context.name("i"), partials - 1)
            rest = accumulate(combiner, total, k.Read(scratch, first + 1 + other.index))
            start = k.Write(array, entry.index, k.Read(scratch, first))
            reads += k.unrolled([entry], [start, *k.unrolled([other], [rest])])
    return shuffles + writes + reads


def _count(axes: Sequence[Axis]) -> int:
    count = product(axis.extent for axis in axes)
    assert isinstance(count, int)
    return count
