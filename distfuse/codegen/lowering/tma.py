"""Lowers a stage that has the copy engine (TMA) bring boxes of an input to shared memory.

The nest's bulk loops are a box. The others say which boxes a buffer has, and who asks for them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.lowered import Lowered
from distfuse.codegen.schedule import BLOCK, Axis, Binding, Merge, Nest, Stage
from distfuse.codegen.segment import Storage
from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, bounds, known_divisor, product, substitute, symbols
from distfuse.ir.guards import specialise
from distfuse.ir.shapes import flatten, pick

_MAX_AXES, _MAX_SIDE = 5, 256
_MAX_COORDINATE = 2**31 - 1
_BOX_ALIGNMENT = 128  # bytes, in shared memory


@dataclass(frozen=True, slots=True)
class _Side:
    """One axis of the tensor as the copy engine sees it, and of the box."""

    extent: int
    stride: int
    corner: Int
    length: int


def load_boxes(context: Context, stage: Stage, loops: Loops) -> Lowered:
    (target,) = stage.targets
    storage, array = context.segment.inputs[target.value], context.inputs[target.value]
    assert storage and isinstance(array, k.Array)
    if not context.gpu.has_tma:
        raise ScheduleError("TMA needs a GPU of compute capability 9.0 or later")
    strides = _strides(stage.nest, pick(storage.layout.strides, target.order))
    sides, itemsize = _sides(loops, strides), array.dtype.itemsize
    _check(sides, storage, itemsize)
    extents, lengths = zip(*((x.extent, x.length) for x in sides))
    pitches, box = tuple(x.stride for x in sides[1:]), TmaTile(itemsize, lengths)
    mapped = k.TensorMap(context.name("map"), array, storage.layout.offset, extents, pitches, box)
    context.maps.append(mapped)

    size = math.prod(lengths)
    spaced = replace(stage, padding=(size, -size % (_BOX_ALIGNMENT // itemsize)))
    buffer = Buffer.allocate(context, spaced, target, loops, None, _BOX_ALIGNMENT)
    gate = context.gate_array("landed", 1, arrivals=1)
    place = _at_corner(loops, buffer.own_address(loops))
    corner = (x.corner for x in sides)
    loads: Sequence[k.Statement] = [
        k.Primitive("load_box<1>", (buffer.array, place, mapped, gate, 0, *corner))
    ]
    for loop in reversed([x for x in loops.own if x.binding is not Binding.BULK]):
        loads = [k.For(loop.axis, loop.binding is Binding.UNROLL, loads)]

    # Even a box that lies wholly outside the tensor lands, as zeros, so every round is as large.
    asking = [x for x in loops.all if x.binding in BLOCK]
    nbytes = product(x.axis.extent for x in (*asking, *loops.own)) * itemsize
    threads = [x for binding, x in context.parallel.items() if binding in BLOCK]
    idle = [x for x in threads if all(x is not loop.axis for loop in asking)]
    rounds = [x.axis for x in loops.enclosing]
    parity = flatten([x.index for x in rounds], [x.extent for x in rounds]) % 2
    # Every thread must be past the last round's wait, and its reads, before the next round starts.
    reuse: list[k.Statement] = [k.Primitive("fence_boxes"), k.Barrier()] if rounds else []
    expect = k.Primitive("arrive_expecting", (gate, 0, nbytes))
    statements = [
        *reuse,
        *k.when(loops.simplified(-x.index for x in threads), expect),
        *k.when(loops.simplified(-x.index for x in idle), *loads),
        k.Primitive("await_gate", (gate, 0, parity)),
    ]
    return Lowered(statements, [buffer])


def _strides(nest: Nest, of_roots: Sequence[Int]) -> dict[Axis, int]:
    """Of the roots. Merged ones count as one axis if they lie as one."""
    strides = dict(zip(nest.roots, map(specialise, of_roots), strict=True))
    for step in nest.steps:
        if isinstance(step, Merge) and step.outer in strides and step.inner in strides:
            outer, inner, length = strides[step.outer], strides[step.inner], step.inner.extent
            if 1 in (step.outer.extent, length) or outer == inner * length:
                del strides[step.outer], strides[step.inner]
                strides[step.whole] = outer if length == 1 else inner
    return {axis: stride for axis, stride in strides.items() if axis.extent != 1}


def _sides(loops: Loops, strides: dict[Axis, int]) -> list[_Side]:
    """From the box's innermost loop outwards, and then the axes along which it has one element."""
    bulk = [x.axis for x in loops.own if x.binding is Binding.BULK]
    if not bulk:
        raise ScheduleError(
            "TMA needs a tile of several elements: bind the innermost loops of a tensor that has "
            "them to ParallelType.tma"
        )
    stored = [x.axis for x in loops.all if x.axis.extent != 1]
    if stored[-len(bulk) :] != bulk:
        raise ScheduleError("the loops of a TMA tile must be the innermost")
    runs = {axis: [x for x in bulk if x in symbols(loops.values[axis])] for axis in strides}
    order = sorted(strides, key=lambda x: -bulk.index(runs[x][0]) if runs[x] else 1)
    is_box = [*itertools.chain(*map(runs.__getitem__, reversed(order)))] == bulk
    sides = []
    for axis in order:
        corner, lengths = _at_corner(loops, loops.values[axis]), [x.extent for x in runs[axis]]
        is_box &= loops.values[axis] - corner == flatten([x.index for x in runs[axis]], lengths)
        length = specialise(product(lengths))
        sides.append(_Side(specialise(axis.extent), strides[axis], corner, length))
    if not is_box:
        raise ScheduleError(
            "its TMA loops form no tile: each must run over neighbours along one axis, or along "
            "merged axes that are contiguous"
        )
    return sides


def _at_corner(loops: Loops, x: Int) -> Int:
    return substitute(x, {loop.axis: 0 for loop in loops.all if loop.binding is Binding.BULK})


def _check(sides: Sequence[_Side], storage: Storage, itemsize: int) -> None:
    if itemsize > 8:
        raise ScheduleError("TMA copies elements of 8 bytes at most")
    (fastest, *others), vector = sides, MAX_ACCESS_BYTES // itemsize
    strides = list(storage.layout.strides)
    if len(sides) > _MAX_AXES:
        raise ScheduleError(f"TMA takes {_MAX_AXES} axes at most, not {len(sides)}: merge some")
    if fastest.stride != 1:
        raise ScheduleError(
            f"the innermost loop of a TMA tile must have stride 1, but the strides are {strides}"
        )
    if storage.alignment < MAX_ACCESS_BYTES or storage.layout.offset % vector != 0:
        raise ScheduleError("TMA needs an input that starts at a multiple of 16 bytes")
    if any(x.stride <= 0 or x.stride % vector for x in others):
        raise ScheduleError(
            f"TMA needs strides that are positive multiples of 16 bytes, not {strides} elements "
            f"of {itemsize}"
        )
    if (longest := max(x.length for x in sides)) > _MAX_SIDE:
        raise ScheduleError(f"a side of a TMA tile has {_MAX_SIDE} elements at most, not {longest}")
    if fastest.length % vector or known_divisor(fastest.corner) % vector:
        raise ScheduleError(
            f"the rows of a TMA tile must start and end at multiples of 16 bytes, {vector} elements"
        )
    if any(max(x.extent, bounds(x.corner)[1] + x.length) > _MAX_COORDINATE for x in sides):
        raise ScheduleError(f"TMA takes axes of {_MAX_COORDINATE} elements at most")
