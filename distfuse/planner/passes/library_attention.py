"""Turns a rank's attention ops into calls of PyTorch's kernels, where one of those can run them.

A mask that is causal or all true on this rank's shard is a flag of the kernel. Any other becomes a
bias, together with whatever the score adds. On a GPU, ordinary nodes compute that bias once for all
layers. If it would be large, and always on a CPU, each call makes it for a block of queries at a
time. An op that no kernel can run stays as it is, and runs its plain reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from distfuse.ir import compose
from distfuse.ir.calling_convention import CallingConvention, Residual
from distfuse.ir.dtypes import DType
from distfuse.ir.expand_formula import expand, sum_to_capture
from distfuse.ir.expr import Int, known_divisor, product
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current, less, roughly_at_most
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import (
    KEY_POSITION,
    QUERY_POSITION,
    Axis,
    Formula,
    Read,
    Variable,
    apply,
    constant,
    read,
)
from distfuse.ir.ops.attention.kernels import ALIGNMENT, Kernel
from distfuse.ir.ops.attention.library import (
    FINITE_FILL,
    LibraryAttention,
    LibraryAttentionBackward,
)
from distfuse.ir.ops.attention.masks import Band, all_of, band_of, conditions_of
from distfuse.ir.ops.attention.op import (
    FIRST_CAPTURE,
    AttentionBackward,
    AttentionPass,
    local_band,
)
from distfuse.ir.ops.pointwise import Cast, Copy, Where
from distfuse.ir.ops.views import Reshape, Slice
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.simplify import is_empty

_MAX_SHARED_BYTES = 1 << 30  # of a bias that all layers share
_LEAST_BLOCK, _CPU_BLOCK, _GPU_BLOCK = 32, 256, 1024  # queries
_GPU_ROWS = 1 << 14  # A block needs this many rows, over all samples and heads, to fill a GPU.


def library_attention(
    graph: Graph,
    convention: CallingConvention,
    *,
    on_gpu: bool,
    only: Callable[[Node], bool] = lambda _: True,
) -> Graph:
    if not any(isinstance(node.op, AttentionPass) and only(node) for node in graph.nodes):
        return graph
    defaults = (Kernel.FLASH, Kernel.EFFICIENT) if on_gpu else (Kernel.CPU,)
    readers = (node for node in graph.nodes if not isinstance(node.op, AttentionBackward))
    seen = {x for node in readers for x in node.args}
    outputs = enumerate(graph.outputs)
    seen.update(x for k, x in outputs if not isinstance(convention.output_layout(k), Residual))
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.args)}
    biases: dict[Value, Value] = {}

    def rule(b: Rewriter, node: Node) -> Sequence[Value] | None:
        if not isinstance(op := node.op, AttentionPass) or op.dropout or not only(node):
            return None
        kernels = defaults if op.hints.kernels is None else op.hints.kernels
        rows = node.results[1]
        lowering = _Lowering(b, node, op, biases, is_read=rows in used, is_seen=rows in seen)
        return lowering.results(kernels)

    return rewrite(graph, rule)


class _Lowering:
    """Lowers one node. A log-sum-exp `is_seen` if more than the backward pass reads it."""

    def __init__(
        self,
        b: Rewriter,
        node: Node,
        op: AttentionPass,
        biases: dict[Value, Value],
        *,
        is_read: bool,
        is_seen: bool,
    ) -> None:
        self._b, self._op, self._biases = b, op, biases
        self._args = [b.new[x] for x in node.args]
        self._is_backward = isinstance(op, AttentionBackward)
        self._is_read = is_read
        self._is_seen = is_seen and not self._is_backward
        self._of_captures = op.capture_gradients if isinstance(op, AttentionBackward) else ()
        q, k = self._args[:2]
        self._dtype, self._shape = q.dtype, (*q.shape[:3], k.shape[2])
        self._captures = [*zip(self._args[FIRST_CAPTURE:], op.captures)]
        self._band = local_band(node) or Band(exact=op.mask is None)
        self._added = added = _added_to_score(op.score) if op.score else None
        if added and isinstance(added.op, Cast) and added.args[0].dtype is q.dtype:
            (self._added,) = added.args

    def results(self, kernels: Sequence[Kernel]) -> Sequence[Value] | None:
        if any(map(is_empty, self._args[:3])) or (self._op.score and not self._added):
            return None
        kernels = [x for x in kernels if x.takes(*(x.type for x in self._args[:3]))]
        band, (queries, keys) = self._band, self._shape[2:]
        if self._added and self._added.dtype is not self._dtype:  # It would have to be rounded.
            kernels = [x for x in kernels if x is not Kernel.EFFICIENT]
        if self._of_captures:
            is_plain = all(_is_whole_gradient(x) for _, x in self._of_captures)
            kernels = [x for x in kernels if x is Kernel.EFFICIENT and is_plain]
        elif band.exact and band.low is None and not self._added:
            for kernel in kernels:
                if band.high is None or kernel.is_causal_at(band.high, queries, keys):
                    call = replace(self._op_for(kernel), causal=band.high is not None)
                    return self._call(
                        replace(call, high=band.high) if kernel is Kernel.FLASH else call
                    )
        biased = next((x for x in kernels if x is not Kernel.FLASH), None)
        return biased and self._with_bias(biased)

    def _op_for(self, kernel: Kernel) -> LibraryAttention | LibraryAttentionBackward:
        if self._is_backward:
            return LibraryAttentionBackward(self._op, kernel, of_bias=bool(self._of_captures))
        return LibraryAttention(self._op, kernel, is_read=self._is_read)

    def _with_bias(self, kernel: Kernel) -> Sequence[Value]:
        call, band = self._op_for(kernel), self._band
        mask = None if band == Band() else self._op.mask
        if kernel is Kernel.CPU and (band.low, band.high) == (None, 0) and not self._is_seen:
            # This kernel takes both at once, which spares a padded batch the queries' axis.
            rest = all_of(
                x for x in conditions_of(mask) if band_of(x) != Band(high=self._op.band.high)
            )
            if rest is not mask and Axis.QUERY not in self._axes(rest, self._added):
                call, mask = replace(call, causal=True), rest
        fill = FINITE_FILL if kernel is Kernel.CUDNN and not self._added else -math.inf
        bias = self._added or constant(0, self._dtype)
        bias = apply(Where(), mask, bias, fill) if mask else bias
        if self._added or not (band.exact and band.meets_every_row(*self._shape[2:])):
            needs_mending = self._is_seen or self._is_backward or fill == FINITE_FILL
            call = replace(call, empty_rows=fill if needs_mending else None)
        axes = self._axes(bias)
        shape = tuple(n if d in axes or d == Axis.KEY else 1 for d, n in enumerate(self._shape))
        is_small = Axis.QUERY not in axes or bool(self._of_captures) or isinstance(bias.op, Read)
        # cuDNN builds a plan for each new shape, and blocks have several.
        may_split = kernel is not Kernel.CUDNN or all(isinstance(n, int) for n in self._shape)
        is_shared = is_small or not may_split
        if not is_shared and kernel is not Kernel.CPU:
            is_shared = roughly_at_most(product(shape) * bias.dtype.itemsize, _MAX_SHARED_BYTES)
        may_split = may_split and not (call.causal or self._of_captures)
        if may_split and (block := self._block(kernel, needed=not is_shared)):
            call = replace(call, block=block, low=band.low, high=band.high)
        if is_shared:
            dense = self._dense(kernel, bias, shape)
            axes_of_dense = tuple(axis for axis in Axis if axis in axes or axis is Axis.KEY)
            dense = self._b.add(Reshape(tuple(shape[d] for d in axes_of_dense)), dense)
            return self._call(
                replace(call, bias=read(0, bias.dtype), captures=(axes_of_dense,)), dense
            )
        count = len(self._captures)
        positions = {
            QUERY_POSITION: read(count, DType.i64),
            KEY_POSITION: read(count + 1, DType.i64),
        }
        captures = (*self._op.captures, (Axis.QUERY,), (Axis.KEY,))
        call = replace(call, bias=bias.substitute(positions), captures=captures)
        return self._call(call, *(x for x, _ in self._captures), *self._args[3:FIRST_CAPTURE])

    def _axes(self, *formulas: Formula | None) -> set[Axis]:
        """Returns the axes along which the formulas vary."""
        axes: list[Axis] = []
        for x in (x for formula in formulas if formula for x in formula.steps()):
            if isinstance(x.op, Read):
                axes += self._op.captures[x.op.capture]
            elif isinstance(x.op, Variable):
                axes.append(Axis[x.op.name])
        return {*axes}

    def _block(self, kernel: Kernel, *, needed: bool) -> int:
        """Returns how many queries to take at a time. Unless `needed`, that must halve the work."""
        band, keys = self._band, self._shape[3]
        if kernel is Kernel.CPU:
            # A stripe's band is narrower, so only a smaller block skips as much.
            block = max(_CPU_BLOCK // self._op.hints.stride, _LEAST_BLOCK)
        else:
            block = _GPU_BLOCK * -(-_GPU_ROWS // (_GPU_BLOCK * current(product(self._shape[:2]))))
        if needed:
            return block
        if band.low is None or band.high is None:
            return 0
        return block if roughly_at_most(2 * (block + band.high - band.low), keys) else 0

    def _dense(self, kernel: Kernel, bias: Formula, shape: tuple[Int, ...]) -> Value:
        b, keys = self._b, shape[3]
        positions = dict(zip((Variable.QUERY, Variable.KEY), self._args[3:]))
        dense = expand(b, bias, shape, positions, self._captures)
        if kernel is not Kernel.EFFICIENT or known_divisor(keys) % ALIGNMENT == 0:
            return dense
        if dense not in self._biases:  # The padding is never empty, so one plan serves all lengths.
            padding = (keys // ALIGNMENT + 1) * ALIGNMENT - keys
            wide = compose.pad(b, dense, 3, 0, padding, b.constant(0, dense.dtype))
            self._biases[dense] = b.add(Slice(3, 0, keys), b.add(Copy((0, 1, 2, 3)), wide))
        return self._biases[dense]

    def _call(
        self, call: LibraryAttention | LibraryAttentionBackward, *captures: Value
    ) -> Sequence[Value]:
        b, (q, k, v) = self._b, self._args[:3]
        if call.kernel is Kernel.EFFICIENT and less(k.shape[1], q.shape[1]):
            k, v = (compose.repeat_heads(b, x, q.shape[1]) for x in (k, v))
        if isinstance(call, LibraryAttention):
            if self._is_seen and call.kernel is Kernel.CPU and not call.bias:
                # The 16-bit kernel's exp is too rough for a float32 result.
                q, k, v = (compose.cast(b, x, x.dtype.arithmetic) for x in (q, k, v))
            output, log_sum_exp = b.add_all(call, q, k, v, *captures)
            return compose.cast(b, output, self._dtype), log_sum_exp
        grad_q, *results = b.add_all(call, q, k, v, *captures, *self._args[-3:])
        summed = (compose.sum_of_repeats(b, x, self._args[1].shape[1]) for x in results[:2])
        of_captures = (self._of_capture(results[2], x) for x, _ in self._of_captures)
        return grad_q, *summed, *of_captures

    def _of_capture(self, of_scores: Value, element: Formula) -> Value:
        assert isinstance(element.op, Read)
        wide = compose.cast(self._b, of_scores, self._dtype.arithmetic)
        return sum_to_capture(self._b, wide, self._op.captures[element.op.capture])


def _added_to_score(score: Formula) -> Formula | None:
    """Returns x if the formula is the score plus an x that does not depend on it."""
    if score.op != fn.ADD:
        return None
    first, added = score.args
    if any(x.op is Variable.SCORE for x in added.steps()):
        return None
    if first.op is Variable.SCORE:
        return added
    earlier = _added_to_score(first)
    return earlier and apply(fn.ADD, earlier, added)


def _is_whole_gradient(gradient: Formula) -> bool:
    """Whether a capture gets the gradient of the scores as it is."""
    while isinstance(gradient.op, Cast):
        (gradient,) = gradient.args
    return gradient.op is Variable.GRADIENT
