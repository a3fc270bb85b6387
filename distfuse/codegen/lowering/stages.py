"""Lowers one stage."""

from __future__ import annotations

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Element, Fetched, Mask
from distfuse.codegen.lowering.body import Body
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops, is_sequential
from distfuse.codegen.lowering.reductions import accumulate, across_threads
from distfuse.codegen.lowering.values import compute
from distfuse.codegen.schedule import BLOCK, GRID, Axis, Binding, Memory, Stage
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import symbols
from distfuse.ir.graph import Value
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import pick


def lower_stage(
    context: Context, stage: Stage, loops: Loops
) -> tuple[list[Buffer], list[k.Statement]]:
    """The buffers that the stage fills, and its statements."""
    reducing = [_is_pending_reduction(context, target.value) for target in stage.targets]
    if any(reducing):
        if not all(reducing) or stage.memory is not Memory.REGISTERS:
            raise ScheduleError(
                "a stage that reduces does nothing else, and keeps its results in registers"
            )
        return _reduce(context, stage, loops)
    if (
        isinstance(stage.targets[0].value.node.op, Scatter)
        and stage.targets[0].value not in context.inputs
    ):
        return [], _scatter(context, stage, loops)
    if stage.memory is Memory.GLOBAL:
        return [], _store_outputs(context, stage, loops)
    return _keep(context, stage, loops)


def _is_pending_reduction(context: Context, value: Value) -> bool:
    return (
        isinstance(value.node.op, Reduce)
        and value not in context.inputs
        and value not in context.buffers
    )


def _elements(stage: Stage) -> list[Element]:
    return [Element(t.value, t.index(stage.nest.roots, t.value.shape)) for t in stage.targets]


def _one_writer(context: Context, loops: Loops, among: tuple[Binding, ...]) -> Mask:
    """In range, and the first of the threads that would all write the same."""
    bound = {loop.binding for loop in loops.all}
    idle = [axis for b, axis in context.parallel.items() if b in among and b not in bound]
    return loops.in_range(loops.nest.roots) + loops.simplified(-axis.index for axis in idle)


def _keep(context: Context, stage: Stage, loops: Loops) -> tuple[list[Buffer], list[k.Statement]]:
    body = Body(context, loops)
    buffers = [Buffer.allocate(context, stage, target, loops, None) for target in stage.targets]
    mask = _one_writer(context, loops, BLOCK) if stage.memory is Memory.SHARED else ()
    for buffer, (scalar, _) in zip(buffers, compute(body, _elements(stage)), strict=True):
        body.store(buffer.array, buffer.own_address, mask, scalar, buffer.array.dtype)
    return buffers, body.statements()


def _store_outputs(context: Context, stage: Stage, loops: Loops) -> list[k.Statement]:
    body, elements = Body(context, loops), _elements(stage)
    sources = [
        element._replace(value=_before_rounding(context, element.value)) for element in elements
    ]
    mask = _one_writer(context, loops, GRID + BLOCK)
    for (value, index, _), source, (scalar, _) in zip(
        elements, sources, compute(body, sources), strict=True
    ):
        if value not in context.outputs:
            raise ScheduleError(f"{value} is no output, so it has no place in global memory")
        address = loops.resolve(context.segment.outputs[value].layout.address(index))
        body.store(context.outputs[value], address, mask, scalar, source.value.dtype)
    return body.statements()


def _scatter(context: Context, stage: Stage, loops: Loops) -> list[k.Statement]:
    """The nest runs over the values, and the output already holds what they leave as it is."""
    body, (target,) = Body(context, loops), stage.targets
    result, op = target.value, target.value.node.op
    assert isinstance(op, Scatter)
    _, index, values = result.node.args
    at, extent = target.index(stage.nest.roots, index.shape), result.shape[op.dim]
    position, value = compute(body, [Element(index, at), Element(values, at)])
    body.fetch(fetched := Fetched(Element(index, at), -1, extent), position)
    address = context.segment.outputs[result].layout.address(
        (*at[: op.dim], fetched.expr, *at[op.dim + 1 :])
    )
    mask = (*_one_writer(context, loops, GRID + BLOCK), fetched.expr, extent - 1 - fetched.expr)
    body.append(
        mask, k.Write(context.outputs[result], loops.resolve(address), value.scalar, op.adds)
    )
    return body.statements()


def _before_rounding(context: Context, value: Value) -> Value:
    """A store rounds f32 itself, two elements at a time."""
    node = value.node
    if value in context.buffers or value in context.inputs:
        return value
    if isinstance(node.op, Copy):
        return _before_rounding(context, node.args[0])
    rounds = isinstance(node.op, Cast) and node.args[0].dtype is DType.f32
    return node.args[0] if rounds and value.dtype in (DType.f16, DType.bf16) else value


def _reduce(context: Context, stage: Stage, loops: Loops) -> tuple[list[Buffer], list[k.Statement]]:
    roots, ops, operands, splits = stage.nest.roots, [], [], set()
    for target in stage.targets:
        op, (operand,) = target.value.node.op, target.value.node.args
        assert isinstance(op, Reduce)
        index = target.index(roots, operand.shape)
        kept = frozenset().union(*map(symbols, pick(index, op.kept(operand.ndim))))
        summed = frozenset().union(*map(symbols, pick(index, op.dims)))
        splits.add((kept.intersection(roots), summed.intersection(roots)))
        ops.append(op)
        operands.append(Element(operand, index))
    (kept, summed), *others = splits
    reduced = loops.made_from(summed)
    if others or not set(reduced).isdisjoint(loops.made_from(kept)):
        raise ScheduleError(
            "each loop of a stage that reduces runs over reduced axes only, or kept ones only"
        )
    for position, loop in enumerate(loops.all):
        shared = is_sequential(loop) and (position < stage.depth or loop not in loops.own)
        if loop in reduced and loop.axis.extent != 1 and (shared or loop.binding in GRID):
            raise ScheduleError(
                f"the reduction over {loop.axis} can be neither on the grid "
                "nor shared with another stage"
            )

    body = Body(context, loops)
    buffers = [Buffer.allocate(context, stage, target, loops, reduced) for target in stage.targets]
    start: list[k.Statement] = []
    for op, buffer, (scalar, _) in zip(ops, buffers, compute(body, operands), strict=True):
        array, entry = buffer.array, Axis(context.name("i"), buffer.array.size)
        identity = k.Literal(op.combiner.identity(array.dtype), array.dtype)
        start += k.unrolled([entry], [k.Write(array, entry.index, identity)])
        body.append(
            loops.in_range(summed),
            accumulate(op.combiner, k.Read(array, buffer.own_address), scalar),
        )
    if any(loop not in loops.own and loop.axis.extent != 1 for loop in buffers[0].stored):
        raise ScheduleError(
            "a stage that reduces must share with the next stage "
            "the loops that it shares with the last"
        )
    totals = [(op.combiner, buffer.array) for op, buffer in zip(ops, buffers, strict=True)]
    finish = across_threads(context, totals, [loop.binding for loop in reduced])
    return buffers, start + body.statements() + finish
