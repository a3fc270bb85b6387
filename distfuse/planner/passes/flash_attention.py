"""Replaces attention by `Flash` ops, each of which becomes a generated kernel.

It leaves to the library what the kernels do not take, and by default what cuDNN does faster. What
surrounds the kernels is made of ordinary nodes, which fuse with their neighbours: the block lists,
the backward pass's row statistics, the sum over the keys' splits, and the captures' gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum

from distfuse.codegen.matmul_operands import VECTOR
from distfuse.codegen.schedulers import attention as scheduler
from distfuse.hardware import GpuSpec
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.compose import apply
from distfuse.ir.dtypes import DType
from distfuse.ir.environment import mode_from
from distfuse.ir.expand_formula import sum_to_capture
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, roughly_at_most, specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.flash import Flash, Part
from distfuse.ir.ops.attention.kernels import Kernel
from distfuse.ir.ops.attention.masks import (
    ALL,
    CAUSAL,
    Band,
    all_of,
    band_of,
    conditions_of,
    first_position,
)
from distfuse.ir.ops.attention.op import (
    FIRST_CAPTURE,
    AttentionBackward,
    AttentionPass,
    local_band,
)
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.reduce import MAX, SUM
from distfuse.ir.ops.views import Broadcast, Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.simplify import is_empty
from distfuse.planner.passes.block_lists import block_list, dense_mask, padded

SHORT_LENGTH = 64  # of the queries and the keys, up to which a bias is left to the library
_MAX_INDEX = 2**29  # of a length or a band's limit, so that a sum of a few has 32 bits
_STATISTICS_VECTOR = 4
_CUDNN_WIDTH, _CUDNN_LENGTH = 128, 8192


class AttentionMode(Enum):
    AUTO = "auto"
    FUSED = "fused"
    LIBRARY = "library"

    @staticmethod
    def from_environment() -> AttentionMode:
        return AttentionMode(mode_from("DISTFUSE_ATTENTION", "fused", "library"))

    def generates_for(self, gpu: GpuSpec, *, on_gpu: bool) -> bool:
        """A CPU can only emulate the kernels, so there they must be asked for."""
        is_wanted = self is AttentionMode.FUSED or (self is AttentionMode.AUTO and on_gpu)
        return gpu.has_wgmma and is_wanted


def flash_attention(graph: Graph, gpu: GpuSpec, mode: AttentionMode, *, on_gpu: bool) -> Graph:
    if not mode.generates_for(gpu, on_gpu=on_gpu):
        return graph
    chosen = {
        node
        for node in graph.nodes
        if _suits_kernels(node) and (mode is AttentionMode.FUSED or not _suits_cudnn(node))
    }
    if not chosen:
        return graph
    return rewrite(graph, lambda b, node: _replace(b, node, gpu) if node in chosen else None)


def kernels_take(dtype: DType, widths: Sequence[int]) -> bool:
    """`widths` are those of the queries and of the values."""
    fit = all(width % VECTOR == 0 and width <= scheduler.MAX_WIDTH for width in widths)
    return fit and dtype in (DType.f16, DType.bf16)


def is_short_and_biased(node: Node) -> bool:
    """Whether the library is faster, as on a vision model's windows.

    Our tiles would be mostly empty, and have no later blocks to hide the loads of the bias behind.
    The library's kernel gives zeros where a row's bias is all `finfo.min`, so it takes only calls
    that eager may give it too.
    """
    op = node.op
    if not isinstance(op, AttentionPass) or not op.score or op.hints.kernels is None:
        return False
    lengths = (x.shape[2] for x in node.args[:2])
    return op.loads_for_each_score and all(roughly_at_most(n, SHORT_LENGTH) for n in lengths)


def _suits_cudnn(node: Node) -> bool:
    """Its backward pass has two matmuls fewer, which outweighs its overheads on long sequences.

    It is slow with a bias and at other widths, and each new shape costs it a new plan.
    """
    op, (q, keys) = node.op, node.args[:2]
    if not isinstance(op, AttentionBackward) or op.score or op.dropout:
        return False
    is_static = all(isinstance(n, int) for n in (*q.shape, *keys.shape))
    if not is_static or (op.hints.kernels or ())[:1] != (Kernel.CUDNN,):
        return False
    is_long = at_most(_CUDNN_LENGTH, q.shape[2]) and at_most(_CUDNN_LENGTH, keys.shape[2])
    return is_long and q.shape[3] == _CUDNN_WIDTH and local_band(node) in (ALL, CAUSAL)


def _suits_kernels(node: Node) -> bool:
    if not isinstance(op := node.op, AttentionPass) or any(map(is_empty, node.args)):
        return False
    q, keys, values = node.args[:3]
    if q.dtype.itemsize != 2 or not 0 < op.scale < math.inf:
        return False
    if not kernels_take(q.dtype, [specialise(x.shape[3]) for x in (q, values)]):
        return False
    band = local_band(node) or Band()
    indices = (q.shape[2], keys.shape[2], *(x for x in (band.low, band.high) if x is not None))
    return all(at_most(x, _MAX_INDEX) and at_most(-x, _MAX_INDEX) for x in indices)


def _replace(b: Rewriter, node: Node, gpu: GpuSpec) -> Sequence[Value]:
    op, args = node.op, [b.new[x] for x in node.args]
    assert isinstance(op, AttentionPass)
    for n in op.unread if isinstance(op, AttentionBackward) else ():  # They need no memory.
        x = args[FIRST_CAPTURE + n]
        args[FIRST_CAPTURE + n] = compose.full(b, (1,) * x.ndim, 0, x.dtype)
    starts = tuple(x for x in map(first_position, node.args[3:FIRST_CAPTURE]) if x is not None)
    if band := local_band(node):
        others = args[FIRST_CAPTURE:]
        residual = all_of(x for x in conditions_of(op.mask) if not band_of(x).exact)
    else:
        others, starts, band, residual = args[3:], (), Band(), op.mask

    def launch(part: Part, inputs: Sequence[Value], *statistics: Value) -> Sequence[Value]:
        config = scheduler.choose(_problem(op, inputs), part, gpu)
        listed = block_list(b, op, [*inputs, *args[3:]], part, config) if residual else ()
        kernel = Flash(op, part, config, starts, band, residual)
        return b.add_all(kernel, *inputs, *others, *statistics, *listed)

    q, k, v = inputs = args[:3]
    if not isinstance(op, AttentionBackward):
        output, log_sum_exp = results = launch(Part.FORWARD, inputs)
        return results if output.ndim == 4 else _combined(b, output, log_sum_exp, q.dtype)
    statistics, problem = _statistics(b, op, *args[-3:]), _problem(op, inputs)
    of_queries, *of_keys = scheduler.backward_parts(problem)
    dq, *terms = launch(of_queries, inputs, *statistics)
    if (copies := scheduler.key_copies(problem, of_keys[0], gpu)) > 1:
        inputs = [q, *(compose.repeat_heads(b, x, copies * k.shape[1]) for x in (k, v))]
    dk_dv = [x for part in of_keys for x in launch(part, inputs, *statistics)]
    if copies > 1:
        wide = (compose.cast(b, x, DType.f32) for x in dk_dv)
        dk_dv = [compose.cast(b, compose.sum_of_repeats(b, x, k.shape[1]), k.dtype) for x in wide]
    captures = (_capture_gradient(b, op, args, *x) for x in zip(terms, op.differentiated))
    return [dq, *dk_dv, *captures]


def _problem(op: AttentionPass, inputs: Sequence[Value]) -> scheduler.Problem:
    return scheduler.Problem(op, tuple(x.shape for x in inputs))


def _statistics(
    b: Builder, op: AttentionPass, output: Value, gradient: Value, log_sum_exp: Value
) -> list[Value]:
    """Returns the shifts and corrections that `flash.Operands` describes."""
    shifts = log_sum_exp if op.score else apply(b, fn.MUL, log_sum_exp, math.log2(math.e))
    shifts = apply(b, Where(), apply(b, fn.EQ, log_sum_exp, -math.inf), math.inf, shifts)
    products = b.add(fn.MUL, *(compose.cast(b, x, DType.f32) for x in (output, gradient)))
    corrections = compose.reduce(b, SUM, products, (3,))
    return [padded(b, x, 2, _STATISTICS_VECTOR) for x in (shifts, corrections)]


def _combined(b: Builder, outputs: Value, log_sum_exps: Value, dtype: DType) -> list[Value]:
    """Joins the splits' results. All values have the outputs' shape, so that one kernel does it."""
    logs = b.add(Broadcast(outputs.shape, (0, 1, 2, 3)), log_sum_exps)
    top = compose.reduce(b, MAX, logs, (0,))
    top = apply(b, Where(), apply(b, fn.EQ, top, -math.inf), 0, top)
    weights = b.add(fn.EXP, apply(b, fn.SUB, logs, top))
    total, weighted = (
        compose.reduce(b, SUM, x, (0,)) for x in (weights, b.add(fn.MUL, weights, outputs))
    )
    output = apply(b, Where(), apply(b, fn.EQ, total, 0), 0, b.add(fn.DIV, weighted, total))
    log_sum_exp = b.add(Slice(3, 0, 1), b.add(fn.ADD, top, b.add(fn.LOG, total)))
    return [compose.cast(b, output, dtype), b.add(Reshape(total.shape[:3]), log_sum_exp)]


def _capture_gradient(
    b: Builder, op: AttentionPass, args: Sequence[Value], terms: Value, capture: int
) -> Value:
    """Sums the scores' terms. The kernel has not written those of the blocks that it skips."""
    if op.mask:
        terms = apply(b, Where(), dense_mask(b, op, args), terms, 0)
    return sum_to_capture(b, terms, op.captures[capture])
