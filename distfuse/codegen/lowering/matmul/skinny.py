"""Lowers the mainloop stage of a skinny matmul, around include/skinny.cuh.

The stage runs once for each of a block's tiles, and leaves one element of each result in a thread's
registers. Weights that no kernel of the program writes start to load before the kernel waits for
the one before it.
"""

from __future__ import annotations

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import WARP
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.lowered import LoweredStage
from distfuse.codegen.matmul_operands import Matmuls, matmul_in
from distfuse.codegen.schedule import Binding, Memory, SkinnyConfig, Stage
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise


def lower_skinny(context: Context, stage: Stage, loops: Loops) -> LoweredStage:
    config, stored = stage.mainloop, {**context.segment.inputs, **context.segment.outputs}
    assert isinstance(config, SkinnyConfig)
    matmuls = [x for t in stage.targets if (x := matmul_in(stored, t.value.node))]
    (block, tile), thread = (x.axis for x in loops.all[:2]), context.parallel[Binding.BLOCK_X]
    (_, row, column), warps = stage.nest.roots, specialise(thread.extent) // WARP
    first, last = matmuls[0], matmuls[-1]
    shape = config.rows, config.columns, first.depth, len(matmuls), warps
    sizes = *shape, config.unroll, config.num_stages, block.extent, tile.extent
    kind = f"Skinny<index_t, {', '.join(map(str, sizes))}>"
    context.headers.append("skinny.cuh")

    stage_size = len(matmuls) * config.columns * warps * config.unroll * WARP
    pipeline = _shared(context, "pipeline", first.left.base.dtype, config.num_stages * stage_size)
    a, b = ((_input(context, w.base), w.offset, w.pitch) for w in (*first.rights, *last.rights))
    loading = thread.index, block.index, first.columns, pipeline, *a, *b
    fill = k.Primitive(f"{kind}::fill", loading)
    context.before_wait += [fill] * config.loads_early
    prologue: list[k.Statement] = [] if config.loads_early else [fill]
    prologue += [k.Barrier()] * (first.left.base in context.buffers)

    # With two copies, a warp can start on the next tile while others still read this one's sums.
    size, copies = config.rows * config.columns, 1 if tile.extent == 1 else 2
    partials = _shared(context, "sums", DType.f32, copies * len(matmuls) * warps * size)
    place = tile.index % copies * len(matmuls) * warps * size
    operands = tile.index, partials, place, *_left(context, first), first.rows, *loading
    statements: list[k.Statement] = [k.Primitive(f"{kind}::multiply", operands), k.Barrier()]
    buffers = []
    for n, (target, (bias,)) in enumerate(zip(stage.targets, (x.biases for x in matmuls))):
        total: k.ScalarExpr = k.CudaExpr(
            f"skinny_total<{warps}, {size}>({partials.name}, {{0}})",
            (k.Position(place + n * warps * size + thread.index, None),),
        )
        if bias:
            address = bias.layout.address((loops.resolve(column.index),))
            term = k.Read(_input(context, bias.base), address)
            total = k.CudaExpr("{0} + cast<f32>({1})", (total, term))
        buffers.append(buffer := Buffer.allocate(context, stage, target, loops, None))
        write = k.Write(buffer.array, 0, k.CudaExpr(f"cast<{target.value.dtype}>({{0}})", (total,)))
        statements += [
            k.Declare(buffer.array, zeroed=True),
            *k.when(loops.in_range((row, column)), write),
        ]
    return LoweredStage(statements, buffers, prologue=prologue)


def _shared(context: Context, stem: str, dtype: DType, size: int) -> k.Array:
    """A block runs only one of the kernel's members, so they all use the same memory."""
    alike = (
        x for x in context.shared if x.name.startswith(stem) and (x.dtype, x.size) == (dtype, size)
    )
    return next(alike, None) or context.array(stem, dtype, Memory.SHARED, size)


def _left(context: Context, matmuls: Matmuls) -> tuple[k.Array, Int, Int]:
    """Returns the left operand's array, offset and pitch. A prologue leaves it in shared memory."""
    left = matmuls.left
    if buffer := context.buffers.get(left.base):
        return buffer.array, 0, buffer.array.size // matmuls.rows
    return _input(context, left.base), left.offset, left.pitch


def _input(context: Context, value: Value) -> k.Array:
    array = context.inputs[value]
    assert isinstance(array, k.Array)
    return array
