"""Lowers a stage that loads tiles of an input into shared memory by TMA.

A user's schedule asks for such a stage; matmul operands go through `matmul/` instead. The
nest's bulk loops span one TMA tile. Its other loops say which tiles the buffer holds, and which
threads issue the loads. A tensor map is added to the kernel, and a schedule that breaks one of
TMA's rules raises a `ScheduleError`.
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
from distfuse.codegen.lowering.lowered import LoweredStage
from distfuse.codegen.schedule import BLOCK, Axis, Binding, Merge, Nest, Stage
from distfuse.codegen.segment import Storage
from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, bounds, known_divisor, product, substitute, symbols
from distfuse.ir.guards import specialise
from distfuse.ir.shapes import flatten, pick

_MAX_AXES, _MAX_SIDE = 5, 256
_MAX_COORDINATE = 2**31 - 1
_TILE_ALIGNMENT = 128  # bytes, in shared memory


@dataclass(frozen=True, slots=True)
class _TmaAxis:
    """An axis of a tensor map: its extent and stride, and the tile's corner and length."""

    extent: int
    stride: int
    corner: Int
    length: int


def lower_tma_load(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    (target,) = stage.targets
    storage, array = context.segment.inputs[target.value], context.inputs[target.value]
    assert storage and isinstance(array, k.Array)
    if not context.gpu.has_tma:
        raise ScheduleError("TMA needs a GPU of compute capability 9.0 or later")
    strides = _strides(stage.nest, pick(storage.layout.strides, target.order))
    axes, itemsize = _tma_axes(loops, strides), array.dtype.itemsize
    _check(axes, storage, itemsize)
    extents, lengths = zip(*((x.extent, x.length) for x in axes))
    pitches, tile = tuple(x.stride for x in axes[1:]), TmaTile(itemsize, lengths)
    tensor_map = k.TensorMap(
        context.name("tensor_map"), array, storage.layout.offset, extents, pitches, tile
    )
    context.tensor_maps.append(tensor_map)

    size = math.prod(lengths)
    spaced = replace(stage, padding=(size, -size % (_TILE_ALIGNMENT // itemsize)))
    buffer = Buffer.allocate(context, spaced, target, loops, None, _TILE_ALIGNMENT)
    mbarrier = context.mbarrier_array("tma_full", 1, arrivals=1)
    place = _at_corner(loops, buffer.own_address(loops))
    corner = (x.corner for x in axes)
    loads: Sequence[k.Statement] = [
        k.Primitive("tma_load<1>", (buffer.array, place, tensor_map, mbarrier, 0, *corner))
    ]
    for loop in reversed([x for x in loops.own if x.binding is not Binding.BULK]):
        loads = [k.For(loop.axis, loop.binding is Binding.UNROLL, loads)]

    # TMA fills even a tile wholly outside the tensor, with zeros, so every phase has these bytes.
    issuing = [x for x in loops.all if x.binding in BLOCK]
    nbytes = product(x.axis.extent for x in (*issuing, *loops.own)) * itemsize
    threads = [x for binding, x in context.parallel.items() if binding in BLOCK]
    idle = [x for x in threads if all(x is not loop.axis for loop in issuing)]
    iterations = [x.axis for x in loops.enclosing]
    parity = flatten([x.index for x in iterations], [x.extent for x in iterations]) % 2
    # Every thread must be past the last phase's wait, and its reads, before the buffer is refilled.
    reuse: list[k.Statement] = [k.Primitive("fence_proxy_async"), k.Barrier()] if iterations else []
    expect = k.Primitive("mbarrier_arrive_expect_tx", (mbarrier, 0, nbytes))
    statements = [
        *reuse,
        *k.when(loops.simplified(-x.index for x in threads), expect),
        *k.when(loops.simplified(-x.index for x in idle), *loads),
        k.Primitive("mbarrier_wait", (mbarrier, 0, parity)),
    ]
    return LoweredStage(statements, [buffer])


def _strides(nest: Nest, of_roots: Sequence[Int]) -> dict[Axis, int]:
    """Returns the stride of each root. Merged roots count as one axis if they are contiguous."""
    strides = dict(zip(nest.roots, map(specialise, of_roots), strict=True))
    for step in nest.steps:
        if isinstance(step, Merge) and step.outer in strides and step.inner in strides:
            outer, inner, length = strides[step.outer], strides[step.inner], step.inner.extent
            if 1 in (step.outer.extent, length) or outer == inner * length:
                del strides[step.outer], strides[step.inner]
                strides[step.whole] = outer if length == 1 else inner
    return {axis: stride for axis, stride in strides.items() if axis.extent != 1}


def _tma_axes(loops: Loops, strides: dict[Axis, int]) -> list[_TmaAxis]:
    """Lists the tensor map's axes: the tile's, innermost first, and then the others."""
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
    is_tile = [*itertools.chain(*map(runs.__getitem__, reversed(order)))] == bulk
    axes = []
    for axis in order:
        corner, lengths = _at_corner(loops, loops.values[axis]), [x.extent for x in runs[axis]]
        is_tile &= loops.values[axis] - corner == flatten([x.index for x in runs[axis]], lengths)
        length = specialise(product(lengths))
        axes.append(_TmaAxis(specialise(axis.extent), strides[axis], corner, length))
    if not is_tile:
        raise ScheduleError(
            "its TMA loops form no tile: each must run over neighbours along one axis, or along "
            "merged axes that are contiguous"
        )
    return axes


def _at_corner(loops: Loops, x: Int) -> Int:
    return substitute(x, {loop.axis: 0 for loop in loops.all if loop.binding is Binding.BULK})


def _check(axes: Sequence[_TmaAxis], storage: Storage, itemsize: int) -> None:
    if itemsize > 8:
        raise ScheduleError("TMA copies elements of 8 bytes at most")
    (fastest, *others), vector = axes, MAX_ACCESS_BYTES // itemsize
    strides = list(storage.layout.strides)
    if len(axes) > _MAX_AXES:
        raise ScheduleError(f"TMA takes {_MAX_AXES} axes at most, not {len(axes)}: merge some")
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
    if (longest := max(x.length for x in axes)) > _MAX_SIDE:
        raise ScheduleError(f"a side of a TMA tile has {_MAX_SIDE} elements at most, not {longest}")
    if fastest.length % vector or known_divisor(fastest.corner) % vector:
        raise ScheduleError(
            f"the rows of a TMA tile must start and end at multiples of 16 bytes, {vector} elements"
        )
    if any(max(x.extent, bounds(x.corner)[1] + x.length) > _MAX_COORDINATE for x in axes):
        raise ScheduleError(f"TMA takes axes of {_MAX_COORDINATE} elements at most")
