"""Lowers one stage of a schedule, according to its kind.

`kernel.py` passes in the stage and its `Loops`, and gets a `LoweredStage`. A stage is a matmul,
attention, a TMA load, a reduction or a scatter; or else it stores outputs, or fills on-chip
buffers, possibly by prefetching.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Element, IndirectIndex, Mask
from distfuse.codegen.lowering.attention.stage import lower_attention
from distfuse.codegen.lowering.body import Body, Computed
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.lowered import LoweredStage
from distfuse.codegen.lowering.matmul.skinny import lower_skinny
from distfuse.codegen.lowering.matmul.stage import lower_matmul
from distfuse.codegen.lowering.matmul.tile_reductions import TileReductions
from distfuse.codegen.lowering.peer import SENDERS, member_in, store_to_peers
from distfuse.codegen.lowering.pull import Puller
from distfuse.codegen.lowering.reductions import Accumulation
from distfuse.codegen.lowering.scan_sort import lower_scan_or_sort
from distfuse.codegen.lowering.tma import lower_tma_load
from distfuse.codegen.lowering.values import compute, in_memory
from distfuse.codegen.schedule import (
    BLOCK,
    GRID,
    AccessKind,
    Axis,
    Binding,
    Memory,
    SkinnyConfig,
    Stage,
    Target,
)
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.ops.attention.flash import FlashConfig
from distfuse.ir.ops.copies import PartialUpdate
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.peer import Pull, Send
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.reduce import Partials, Reduce, TileReduce
from distfuse.ir.ops.scan_sort_kernels import ScanOrSortKernel
from distfuse.ir.shapes import Dims, Index, Shape, with_entry

_ALL_PARALLEL = (*GRID, Binding.CLUSTER, *BLOCK)


def lower_stage(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    try:
        return _lowered(context, stage, loops)
    except ScheduleError as error:
        if not stage.label:
            raise
        raise ScheduleError(f"{stage.label}: {error}") from None


def _lowered(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    if isinstance(stage.mainloop, FlashConfig):
        return lower_attention(context)
    if isinstance(stage.mainloop, SkinnyConfig):
        return lower_skinny(context, stage, loops)
    if stage.mainloop:
        return lower_matmul(context, stage, loops)
    if stage.access is AccessKind.TMA_TILES:
        return lower_tma_load(context, stage, loops)
    pending = {type(t.value.node.op) for t in stage.targets if not context.is_materialised(t.value)}
    if Pull in pending:
        return LoweredStage([member_in(SENDERS), *Puller(context).pull()])
    if any(issubclass(op, ScanOrSortKernel) for op in pending):
        return lower_scan_or_sort(context, loops)
    if Reduce in pending:
        return _reduce(context, stage, loops)
    if Scatter in pending:
        return _scatter(context, stage, loops)
    if stage.memory is Memory.GLOBAL:
        return _store_outputs(context, stage, loops)
    return _prefetch(context, stage, loops) if stage.prefetch else _buffer(context, stage, loops)


def _element(stage: Stage, target: Target) -> Element:
    return Element(target.value, target.index(stage.nest.roots, target.value.shape))


def _one_writer(context: Context, loops: Loops, among: tuple[Binding, ...]) -> Mask:
    """Returns a predicate that picks one thread along the dimensions that the stage leaves unbound.

    Without it, all of those threads would store the same value.
    """
    bound = {loop.binding for loop in loops.all} | context.split_k_bindings
    return loops.simplified(
        -a.index for b, a in context.parallel.items() if b in among and b not in bound
    )


def _buffer(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    """Lowers a stage that computes its targets into registers or shared memory."""
    buffers = [Buffer.allocate(context, stage, target, loops, None) for target in stage.targets]
    statements, is_async = _fill(context, stage, loops, buffers)
    waits = [k.Primitive("cp_async_commit"), k.Primitive("cp_async_wait<0>")] * is_async
    declarations = [k.Declare(b.array) for b in buffers if stage.memory is Memory.REGISTERS]
    if any(loop in buffers[0].stored for loop in loops.enclosing):
        return LoweredStage([*statements, *waits], buffers, before=declarations)
    return LoweredStage([*declarations, *statements, *waits], buffers)


def _prefetch(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    """Lowers a stage in which each iteration of the enclosing loop loads for a later one."""
    if len(loops.enclosing) > 1 or (stage.memory is Memory.REGISTERS and stage.prefetch > 1):
        raise ScheduleError("a stage prefetches within one loop, and into registers one step ahead")
    if not loops.enclosing:
        return _buffer(context, stage, loops)
    step = loops.enclosing[0].axis
    buffers = [Buffer.allocate(context, stage, target, loops, None) for target in stage.targets]

    def fill(iteration: Int) -> Sequence[k.Statement]:
        statements, _ = _fill(context, stage, loops.at(step, iteration), buffers)
        return k.when(loops.simplified([step.extent - 1 - iteration]), *statements)

    if stage.memory is Memory.SHARED:
        lead, commit = Axis(context.name("k"), stage.prefetch), k.Primitive("cp_async_commit")
        wait = k.Primitive(f"cp_async_wait<{stage.prefetch}>")
        start = k.unrolled([lead], [*fill(lead.index), commit])
        return LoweredStage(
            [*fill(step.index + stage.prefetch), commit, wait], buffers, before=start
        )

    current = [replace(b, array=replace(b.array, name=context.name("regs"))) for b in buffers]
    moves: list[k.Statement] = []
    for old, new in zip(buffers, current):
        entry = Axis(context.name("k"), old.array.size)
        move = k.Write(new.array, entry.index, k.Read(old.array, entry.index))
        moves += [k.Declare(new.array), *k.unrolled([entry], [move])]
    start = [*(k.Declare(buffer.array, zeroed=True) for buffer in buffers), *fill(0)]
    return LoweredStage([*moves, *fill(step.index + 1)], current, before=start)


def _fill(
    context: Context, stage: Stage, loops: Loops, buffers: Sequence[Buffer]
) -> tuple[list[k.Statement], bool]:
    """Returns the statements that fill the buffers, and whether any of them is a `cp.async`."""
    body = Body(context, loops)
    mask = _one_writer(context, loops, BLOCK) if stage.memory is Memory.SHARED else ()

    def is_copied(buffer: Buffer) -> bool:
        value, element = buffer.target.value, _element(stage, buffer.target)
        if (
            stage.memory is not Memory.SHARED
            or mask
            or value in context.buffers
            or not context.segment.inputs.get(value)
        ):
            return False
        return body.try_cp_async(buffer.array, buffer.own_address(loops), *in_memory(body, element))

    computed = [buffer for buffer in buffers if not is_copied(buffer)]
    if computed and stage.access is AccessKind.ASYNC_COPIES:
        raise ScheduleError("cp_async needs every thread, and aligned vectors of 16 bytes")
    elements = [_element(stage, buffer.target) for buffer in computed]
    sources = [e._replace(value=_before_rounding(context, e.value)) for e in elements]
    for buffer, source, (scalar, _) in zip(computed, sources, compute(body, sources), strict=True):
        body.store(buffer.array, buffer.own_address(loops), mask, scalar, source.value.dtype)
        if source.value.dtype is buffer.array.dtype:
            _check_vectors(stage, body, source.value)
    return body.statements(), len(computed) < len(buffers)


def _check_vectors(stage: Stage, body: Body, value: Value) -> None:
    """Raises if the stage must access `value` in global memory by vectors, and `body` could not."""
    context, lane = body.context, body.loops.lane
    array = context.outputs.get(value) or context.inputs.get(value)
    if stage.access is AccessKind.VECTORS and array in body.narrowed:
        storage = context.segment.outputs.get(value) or context.segment.inputs[value]
        assert storage and lane
        raise ScheduleError(
            f"a vector of {lane.extent} cannot be aligned in memory that has strides "
            f"{list(storage.layout.strides)} and starts at a multiple of {storage.alignment} bytes"
        )


def _store_outputs(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    """Lowers a stage that stores outputs. Partial results accumulate in the same pass."""
    if stray := [t.value for t in stage.targets if t.value not in context.outputs]:
        raise ScheduleError(f"{stray[0]} is no output, so it has no place in global memory")
    partials = [t for t in stage.targets if isinstance(t.value.node.op, Partials | TileReduce)]
    elements = [_element(stage, t) for t in stage.targets if t not in partials]
    sources = [e._replace(value=_before_rounding(context, e.value)) for e in elements]
    accumulation: Accumulation | TileReductions | None = None
    if partials and context.output_tile:
        accumulation = TileReductions(context, loops, partials)
    elif partials:
        accumulation = Accumulation(context, stage, loops, partials)

    body = Body(context, loops)
    indices = [
        Element(index, at)
        for value, at, _ in elements
        if isinstance(value.node.op, PartialUpdate | Send)
        for index in value.node.args[1:]
    ]
    computed = compute(body, indices + sources + (accumulation.operands if accumulation else []))
    positions, computed = dict(zip(indices, computed)), computed[len(indices) :]
    mask = loops.in_range(stage.nest.roots) + _one_writer(context, loops, _ALL_PARALLEL)
    paired = {t.value for t in stage.targets if t.member}
    for (value, index, _), source, (scalar, _) in zip(elements, sources, computed):
        inside: Mask = ()
        if isinstance(op := value.node.op, PartialUpdate):
            own = [Element(x, index) for x in value.node.args[1:]]
            index, inside = _indirect(body, index, op.shape, op.dims, own, positions)
        array, layout = context.outputs[value], context.segment.outputs[value].layout
        address = loops.resolve(layout.address(index))
        if isinstance(op, PartialUpdate) and op.adds:
            body.append(mask + inside, k.Write(array, address, scalar, op.adds))
        elif isinstance(op, Send):
            if skips := [Element(x, index) for x in value.node.args[1:]]:
                _, inside = _indirect(body, (0,), (1,), (0,), skips, positions)
            store_to_peers(body, value, address, mask + inside, scalar, source.value.dtype)
        elif value in paired:
            body.store_member(array, address, mask, scalar, source.value.dtype)
        else:
            body.store(array, address, mask + inside, scalar, source.value.dtype)
        _check_vectors(stage, body, value)
    if context.output_tile:
        body.keep_loads_early()
    if accumulation is None:
        return LoweredStage(body.statements())
    accumulation.add(body, computed[len(sources) :])
    if isinstance(accumulation, TileReductions):
        return LoweredStage([*accumulation.start(), *body.statements(), *accumulation.finish()])
    return _place_accumulation(
        accumulation, body, accumulation.finish() + accumulation.store_partials(), ()
    )


def _reduce(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    reduces = (
        type(t.value.node.op) is Reduce and not context.is_materialised(t.value)
        for t in stage.targets
    )
    if not all(reduces) or stage.memory is not Memory.REGISTERS:
        raise ScheduleError(
            "a stage that reduces does nothing else, and keeps its results in registers"
        )
    accumulation, body = Accumulation(context, stage, loops, stage.targets), Body(context, loops)
    accumulation.add(body, compute(body, accumulation.operands))
    return _place_accumulation(accumulation, body, accumulation.finish(), accumulation.buffers)


def _place_accumulation(
    accumulation: Accumulation, body: Body, finish: list[k.Statement], buffers: Sequence[Buffer]
) -> LoweredStage:
    if accumulation.spans_shared_loop:
        return LoweredStage(body.statements(), buffers, before=accumulation.start(), after=finish)
    return LoweredStage(accumulation.start() + body.statements() + finish, buffers)


def _scatter(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    """Lowers a scatter. The nest runs over the values; the output already holds the base tensor."""
    body, (target,) = Body(context, loops), stage.targets
    result, op = target.value, target.value.node.op
    assert isinstance(op, Scatter)
    at = target.index(stage.nest.roots, result.node.args[-1].shape)
    *indices, values = elements = [Element(x, at) for x in result.node.args[1:]]
    computed = dict(zip(elements, compute(body, elements)))
    place, inside = _indirect(body, at, result.shape, op.dims, indices, computed)
    address = loops.resolve(context.segment.outputs[result].layout.address(place))
    write = k.Write(context.outputs[result], address, computed[values].scalar, op.adds)
    body.append(loops.in_range(stage.nest.roots) + inside, write)
    return LoweredStage(body.statements())


def _indirect(
    body: Body,
    at: Index,
    shape: Shape,
    dims: Dims,
    indices: Sequence[Element],
    computed: Mapping[Element, Computed],
) -> tuple[Index, Mask]:
    """Returns `at` with the indices along `dims`, and the predicate that they lie in `shape`."""
    inside: Mask = ()
    for dim, index in zip(dims, indices, strict=True):
        body.load_index(symbol := IndirectIndex(index, -1, shape[dim]), computed[index])
        at = with_entry(at, dim, symbol.expr)
        inside += (symbol.expr, shape[dim] - 1 - symbol.expr)
    return at, inside


def _before_rounding(context: Context, value: Value) -> Value:
    """Skips a final cast from f32 to a narrower float: a vector store does it, two at a time."""
    node = value.node
    if context.is_materialised(value):
        return value
    if isinstance(node.op, Copy):
        return _before_rounding(context, node.args[0])
    rounds = isinstance(node.op, Cast) and node.args[0].dtype is DType.f32
    return node.args[0] if rounds and value.dtype.arithmetic is DType.f32 else value
