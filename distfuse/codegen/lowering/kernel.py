"""The driver of the lowering: a segment and its `Schedule` go in, and a `KernelIR` comes out.

It derives the launch dimensions, opens and closes the loops that stages share, and has `stages.py`
lower each stage inside them. It then adds barriers and warp specialisation, lays out shared memory,
and checks the hardware's limits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import MAX_ACCESS_BYTES, MAX_THREADS
from distfuse.codegen.lowering.barriers import with_barriers
from distfuse.codegen.lowering.block_reduction import with_dsmem_init
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops, is_sequential
from distfuse.codegen.lowering.lowered import LoweredStage
from distfuse.codegen.lowering.peer import entries_for, with_peer_memory
from distfuse.codegen.lowering.stages import lower_stage
from distfuse.codegen.lowering.warp_specialisation import specialise_warps, with_mbarrier_init
from distfuse.codegen.schedule import (
    BLOCK,
    GRID,
    Axis,
    Binding,
    Loop,
    Memory,
    Schedule,
    Stage,
    variable,
)
from distfuse.codegen.segment import Segment, Storage
from distfuse.hardware import GpuSpec
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Expr, Int, product, symbols
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most, less, specialise
from distfuse.ir.ops.attention.flash import Flash
from distfuse.ir.ops.copies import PartialUpdate
from distfuse.ir.ops.leaves import Constant
from distfuse.ir.ops.peer import Pull, Receive, Send
from distfuse.ir.ops.pointwise import Function
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.scan_sort_kernels import ScanOrSortKernel

_MAX_INT32 = 2**31 - 1
_MAX_EXTENTS = dict(zip(GRID + BLOCK, (_MAX_INT32, 65535, 65535, 1024, 1024, 64), strict=True))


@dataclass
class _Scope:
    """The body of a loop that several stages share. The outermost scope has no loop."""

    loop: Loop | None
    body: list[k.Statement] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # whose buffers end with it
    closing: list[k.Statement] = field(default_factory=list)


def lower(segment: Segment, schedule: Schedule, gpu: GpuSpec) -> k.KernelIR:
    context = Context(_parallel_axes(schedule), segment=segment, gpu=gpu)
    aliased = {*segment.overwritten, *segment.overwritten.values(), segment.pulled}
    for value, storage in segment.inputs.items():
        name = context.name("in")
        context.inputs[value] = (
            _array(name, value, storage, value in aliased)
            if storage
            else k.Variable(name, value.dtype)
        )
    for value, storage in segment.outputs.items():
        context.outputs[value] = _array(context.name("out"), value, storage, value in aliased)
        if isinstance(value.node.op, Send):
            context.entries[value] = entries_for(context, value)
    stored = {
        t.value for stage in schedule.stages if stage.memory is Memory.GLOBAL for t in stage.targets
    }
    if missing := [value for value in segment.outputs if value not in {*stored, segment.pulled}]:
        raise ScheduleError(f"no stage stores the output {missing[0]}")

    body = (
        _lower_horizontal(context, schedule)
        if schedule.is_horizontal
        else _lower_stages(context, schedule.stages)
    )
    if Binding.CLUSTER in context.parallel and less(
        gpu.max_cluster, context.parallel[Binding.CLUSTER].extent
    ):
        raise ScheduleError(f"a cluster of this GPU has at most {gpu.max_cluster} blocks")
    offsets, shared_bytes = {}, 0
    for array in context.shared:
        shared_bytes += -shared_bytes % array.alignment
        offsets[array] = shared_bytes
        shared_bytes += specialise(array.size) * array.dtype.itemsize
        shared_bytes += -shared_bytes % MAX_ACCESS_BYTES
    if shared_bytes > gpu.shared_bytes:
        raise ScheduleError(
            f"the schedule needs {shared_bytes} bytes of shared memory; "
            f"the GPU has {gpu.shared_bytes}"
        )
    body = with_peer_memory(context, with_mbarrier_init(context, with_dsmem_init(context, body)))
    return k.KernelIR(
        name=_name(segment, schedule),
        inputs=tuple(x for v, x in context.inputs.items() if v not in segment.symmetric),
        outputs=tuple(x for v, x in context.outputs.items() if v not in segment.symmetric),
        parallel=context.parallel,
        shared=offsets,
        shared_bytes=shared_bytes,
        resident=schedule.resident,
        index_type=_index_type(context, schedule),
        body=body,
        scratch=tuple(context.scratch.items()),
        tensor_maps=tuple(context.tensor_maps),
        headers=tuple(dict.fromkeys(context.headers)),
        needs_wgmma=gpu.has_wgmma and any(stage.mainloop for stage in schedule.stages),
        trades_registers=context.trades_registers,
        keeps_loads_early=context.keeps_loads_early,
        claims_tiles=context.claims_tiles,
        peer_groups=tuple(context.peer_groups),
        before_wait=context.before_wait,
    )


def _lower_stages(context: Context, stages: Sequence[Stage]) -> Sequence[k.Statement]:
    scopes = [_Scope(None)]
    lowered = [_add_stage(context, scopes, stage) for stage in stages]
    body = with_barriers(scopes[0].body, context.exchanged.intersection(context.shared))
    if scheduler := lowered[0].tile_scheduler:
        body, context.parallel[Binding.GRID_X] = scheduler.each_tile(body), scheduler.grid
    body = specialise_warps(context, [role for x in lowered for role in x.roles], body)
    return [*(statement for x in lowered for statement in x.prologue), *body]


def _lower_horizontal(context: Context, schedule: Schedule) -> Sequence[k.Statement]:
    """Lowers a horizontally fused kernel, in which each member runs on its own range of blocks."""
    grid = context.parallel[Binding.GRID_X]
    start: Int = 0
    prologue, members = _members(schedule)
    body = [*_lower_stages(context, prologue)] if prologue else []
    before_wait: list[k.Statement] = []
    for stages in members:
        own = context.parallel[Binding.GRID_X] = Axis(context.name("block"), _blocks(stages[0]))
        enter = k.LetIndex(own, k.Position(grid.index - start, None))
        end = start + own.extent
        is_own = grid.index - start, end - 1 - grid.index
        body += k.when(is_own, enter, *_lower_stages(context, stages))
        before_wait += k.when(is_own, enter, *context.before_wait) if context.before_wait else ()
        context.before_wait, start = [], end
    context.parallel[Binding.GRID_X], context.before_wait = grid, before_wait
    return body


def _members(schedule: Schedule) -> tuple[list[Stage], list[list[Stage]]]:
    """Returns the stages that all blocks of a horizontal fusion run, and those of each member."""
    prologue, members = list[Stage](), list[list[Stage]]()
    for stage in schedule.stages:
        if all(x.binding is not Binding.GRID_X for x in stage.nest.loops):
            prologue.append(stage)
        elif members and members[-1][-1].depth:
            members[-1].append(stage)
        else:
            members.append([stage])
    return prologue, members


def _blocks(stage: Stage) -> Int:
    return next(x.axis.extent for x in stage.nest.loops if x.binding is Binding.GRID_X)


def _add_stage(context: Context, scopes: list[_Scope], stage: Stage) -> LoweredStage:
    """Lowers a stage into the innermost of `scopes`, the loops that the last stage left open.

    It leaves in `scopes` the loops that this stage shares with the next.
    """
    loops, inherited = stage.nest.loops, len(scopes) - 1
    if max(inherited, stage.depth) > len(loops):
        raise ScheduleError(f"a stage cannot share more loops than it has: {stage.nest}")
    variables = []
    for position, loop in enumerate(loops):
        _check_loop(stage, position, shared=position < max(inherited, stage.depth))
        if position < inherited:
            outer = scopes[position + 1].loop
            assert outer
            if (outer.binding, outer.axis.extent) != (loop.binding, loop.axis.extent):
                raise ScheduleError(
                    f"loop {position} of {stage.nest} differs from the one that it shares"
                )
            variables.append(outer.axis)
        elif is_sequential(loop):
            stem = "v" if loop.binding is Binding.VECTOR else "k"
            variables.append(variable(context.name(stem), loop.axis.extent))
        else:
            variables.append(context.parallel[loop.binding])
    for position in range(inherited, stage.depth):
        scope = _Scope(Loop(variables[position], loops[position].binding))
        if is_sequential(loops[position]) and loops[position].axis.extent != 1:
            scopes[-1].body.append(
                k.For(variables[position], loops[position].binding is Binding.UNROLL, scope.body)
            )
        else:
            scope.body = scopes[-1].body
        scopes.append(scope)

    resolved = Loops(stage.nest, variables, len(scopes) - 1)
    lowered = lower_stage(context, stage, resolved)
    if lowered.predicate:
        outside, scopes[-1].body = scopes[-1].body, []
        outside.append(k.If(lowered.predicate, scopes[-1].body))
    scopes[-1].body += lowered.statements
    scopes[-1].closing += lowered.closing
    if before := [*context.ahead_of_loop, *lowered.before]:
        outside = scopes[0 if len(resolved.enclosing) == 1 else stage.depth].body
        outside[-1:] = [*before, outside[-1], *lowered.after]
        context.ahead_of_loop.clear()
    while len(scopes) > stage.depth + 1:
        scope = scopes.pop()
        scope.body += scope.closing
        for value in scope.values:
            context.buffers.pop(value, None)
    for buffer in lowered.buffers:
        context.buffers[buffer.target.value] = buffer
        lasting = (s for s in reversed(scopes) if s.loop is None or is_sequential(s.loop))
        next(lasting).values.append(buffer.target.value)
    return lowered


def _check_loop(stage: Stage, position: int, *, shared: bool) -> None:
    loop = stage.nest.loops[position]
    if loop.binding in (Binding.UNROLL, Binding.VECTOR) and not isinstance(loop.axis.extent, int):
        raise ScheduleError(
            f"cannot unroll {loop.axis}: its extent, {loop.axis.extent}, is not a constant"
        )
    if loop.binding is Binding.VECTOR and (shared or position != len(stage.nest.loops) - 1):
        raise ScheduleError(f"the vector loop {loop.axis} must be innermost, and its stage's own")


def _parallel_axes(schedule: Schedule) -> dict[Binding, Axis]:
    axes: dict[Binding, Axis] = {}
    members = _members(schedule)[1] if schedule.is_horizontal else []
    all_blocks = sum(_blocks(stages[0]) for stages in members) if members else None
    for stage in schedule.stages:
        loops = [loop for loop in stage.nest.loops if not is_sequential(loop)]
        if len({loop.binding for loop in loops}) < len(loops):
            raise ScheduleError(f"two loops have the same binding: {stage.nest}")
        for loop in loops:
            name, extent = loop.binding.name.lower(), loop.axis.extent
            if loop.binding is Binding.GRID_X and all_blocks is not None:
                extent = all_blocks
            if axes.setdefault(loop.binding, variable(loop.binding.value, extent)).extent != extent:
                raise ScheduleError(
                    f"{name} has extent {axes[loop.binding].extent} in one stage "
                    f"and {extent} in another"
                )
            if loop.binding not in GRID and not isinstance(extent, int):
                raise ScheduleError(f"the extent of {name}, {extent}, is not a constant")
            if less(_MAX_EXTENTS.get(loop.binding, extent), extent):
                raise ScheduleError(
                    f"the extent of {name} is {extent}; the limit is {_MAX_EXTENTS[loop.binding]}"
                )
    if less(MAX_THREADS, threads := product(axes[b].extent for b in BLOCK if b in axes)):
        raise ScheduleError(f"a block would have {threads} threads; the limit is {MAX_THREADS}")
    return axes


def _array(name: str, value: Value, storage: Storage, aliased: bool) -> k.Array:
    shape = op.shape if isinstance(op := value.node.op, PartialUpdate) else value.shape
    size = storage.layout.address(tuple(extent - 1 for extent in shape)) + 1
    return k.Array(name, value.dtype, Memory.GLOBAL, size, storage.alignment, aliased=aliased)


def _index_type(context: Context, schedule: Schedule) -> DType:
    """Chooses 32-bit indices unless a size, an address or a loop count could overflow them."""
    arrays = (*context.inputs.values(), *context.outputs.values(), *context.scratch)
    largest: list[Int] = [array.size for array in arrays if isinstance(array, k.Array)]
    largest += (product(x.axis.extent for x in stage.nest.loops) for stage in schedule.stages)
    for node in context.segment.nodes:
        largest += map(product, {value.shape for value in (*node.args, *node.results)})
        if isinstance(node.op, Constant) and isinstance(size := node.op.value, Expr):
            largest += [
                sign * x for x in (size, *(s.expr for s in symbols(size))) for sign in (1, -1)
            ]
    return DType.i32 if all(at_most(x, _MAX_INT32) for x in dict.fromkeys(largest)) else DType.i64


def _name(segment: Segment, schedule: Schedule) -> str:
    """Names the kernel after its scheduler and its ops. A user's text never enters the name."""
    words = [
        node.op.combiner.name if isinstance(node.op, Reduce) else node.op.name
        for node in segment.nodes
        if isinstance(node.op, Reduce | Function)
    ]
    if isinstance(op := segment.nodes[0].op, Flash):
        return f"{schedule.scheduler}_{op.part.value}"
    if isinstance(op, ScanOrSortKernel):
        return op.name
    plain = ["alone" if schedule.stages[0].mainloop else "copy"]
    kinds = {type(node.op) for node in segment.nodes}
    words = [
        *["receive"] * (Receive in kinds),
        *["pull"] * (Pull in kinds and len(kinds) > 1),
        *[*dict.fromkeys(words)][:6],
    ]
    words += ["send"] * (Send in kinds)
    return "_".join([schedule.scheduler, *(words or plain)])
