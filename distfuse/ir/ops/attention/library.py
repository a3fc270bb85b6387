"""Attention as calls of one of PyTorch's kernels. `planner/passes/library_attention.py` makes them.

A kernel takes a causal flag and a dense bias. So that the bias stays small, and keys outside the
band are skipped, a call may go through the queries in blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, known_divisor
from distfuse.ir.guards import at_most, less
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.attention.formulas import Axes, Formula, Tile, Variable, part_of
from distfuse.ir.ops.attention.kernels import ALIGNMENT, TOKEN_MAJOR, Kernel
from distfuse.ir.ops.attention.op import AttentionPass
from distfuse.ir.ops.library import Library
from distfuse.ir.shapes import Dims, Layout, Shape
from distfuse.ir.tensor_type import TensorType

# What PyTorch adds to a masked score for cuDNN, some versions of which turn -inf into NaN.
FINITE_FILL = -65504.0
_ALL = slice(None)


@dataclass(frozen=True)
class _Call(Library):
    """Its operands are q, k, v and the `captures`, which are all that the `bias` reads."""

    of: AttentionPass  # what it computes
    kernel: Kernel
    causal: bool = False
    bias: Formula | None = None
    captures: tuple[Axes, ...] = ()
    low: Int | None = None  # Only the keys between these offsets from some query are read.
    high: Int | None = None
    block: int = 0  # queries in each call of the kernel; 0 for all
    # What the bias is throughout a row without a key, if that needs the results to be mended.
    empty_rows: float | None = None

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.local(shapes)

    def flops(self, *shapes: Shape) -> Int:
        return self.of.flops(*shapes)

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        if 0 <= operand - 3 < len(self.captures):
            return not shape or layout.strides[-1] == 1 or shape[-1] == 1
        if (is_dense := super().accepts(operand, shape, layout)) or operand >= 3:
            return is_dense
        # A slice of a packed projection, or of a KV cache, is read in place.
        strides = [stride for n, stride in zip(shape[:3], layout.strides) if n != 1]
        step = 1 if self.kernel is Kernel.CPU else ALIGNMENT
        if layout.strides[3] != 1 or any(
            known_divisor(x) % step for x in (*strides, layout.offset)
        ):
            return False
        orders = self.operand_order(operand, 4), layout.order()
        wanted, own = ([d for d in order if shape[d] != 1] for order in orders)
        is_ordered = own == wanted or not self._shapes_a_result(operand)
        return is_ordered and all(at_most(shape[3], x) and less(0, x) for x in strides)

    def _shapes_a_result(self, operand: int) -> bool:
        """Whether a result lies in memory like this operand, and would have to be copied."""
        return operand == 0 and self.kernel is not Kernel.EFFICIENT

    def operand_order(self, operand: int, ndim: int) -> Dims:
        if operand < 3:
            return self.of.hints.orders[operand]
        is_capture = operand - 3 < len(self.captures)
        return self._output_order if ndim == 4 and not is_capture else tuple(range(ndim))

    @property
    def _output_order(self) -> Dims:
        return TOKEN_MAJOR if self.kernel is Kernel.EFFICIENT else self.of.hints.orders[0]

    def _blocks(self, evaluate: Evaluate, queries: int, keys: int) -> list[tuple[slice, slice]]:
        """Returns the queries and the keys of each call of the kernel."""
        blocks, step = [], self.block or queries
        for start in range(0, queries, step):
            end = min(start + step, queries)
            first = 0 if self.low is None else max(start + evaluate(self.low), 0)
            last = keys if self.high is None else min(end + evaluate(self.high), keys)
            if first < last and self.bias:  # The bias hides what this adds.
                first, last = max(min(first, last - 2), 0), min(max(last, 2), keys)
                first -= first % ALIGNMENT
            rows = _ALL if (start, end) == (0, queries) else slice(start, end)
            if first < last:
                blocks.append((rows, _ALL if (first, last) == (0, keys) else slice(first, last)))
        return blocks

    def _calls(
        self, evaluate: Evaluate, args: Sequence[Tensor], blocks: Sequence[tuple[slice, slice]]
    ) -> Iterator[tuple[list[Tensor], Tensor | None]]:
        """Yields each block's q, k and v, and its bias."""
        for rows, keys in blocks:
            q, k, v = _part(args[0], rows), _part(args[1], keys), _part(args[2], keys)
            bias = None
            if self.bias:
                parts = [part_of(*x, rows, keys) for x in zip(args[3:], self.captures)]
                bias = Tile(evaluate, {Variable.SCORE: q}, parts, self.captures)(self.bias)
                if bias.shape[3] != k.shape[2] or bias.stride(3) != 1:
                    bias = bias.expand(-1, -1, -1, k.shape[2]).contiguous()
            yield [q, k, v], bias

    def __str__(self) -> str:
        parts = {
            str(self.kernel): True,
            "causal": self.causal,
            "bias": self.bias,
            f"blocks of {self.block}": self.block,
        }
        return f"{type(self.of).__name__}[{', '.join(x for x, holds in parts.items() if holds)}]"


@dataclass(frozen=True)
class LibraryAttention(_Call):
    """Returns the output and the log-sum-exp, which holds nothing unless it `is_read`."""

    is_read: bool = True

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.of.types(*operands)

    def result_order(self, result: int, ndim: int) -> Dims:
        return tuple(range(ndim)) if result else self._output_order

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        q, k, v = args[:3]
        blocks = self._blocks(evaluate, q.shape[2], k.shape[2])
        results = (self._forward(*call) for call in self._calls(evaluate, args, blocks))
        if blocks and blocks[0][0] is _ALL:
            return next(results)
        output = _zeros(q, (*q.shape[:3], v.shape[3]), self._output_order, q.dtype)
        log_sum_exp = q.new_full(q.shape[:3], -math.inf, dtype=DType(q.dtype).arithmetic.torch)
        for (rows, _), parts in zip(blocks, results):
            output[:, :, rows], log_sum_exp[:, :, rows] = parts
        return output, log_sum_exp

    def _forward(self, qkv: list[Tensor], bias: Tensor | None) -> tuple[Tensor, Tensor]:
        with_rows = self.is_read or self.empty_rows is not None
        output, log_sum_exp = self.kernel.forward(
            qkv, bias, self.causal, self.of.scale, with_rows=with_rows
        )
        if self.empty_rows == FINITE_FILL:
            is_empty = log_sum_exp < FINITE_FILL / 2
            output.masked_fill_(is_empty[..., None], 0)
            log_sum_exp.masked_fill_(is_empty, -math.inf)
        elif self.empty_rows and bias is not None:  # The kernels give such a row 0.
            log_sum_exp.masked_fill_(bias.amax(3) == -math.inf, -math.inf)
        return output, log_sum_exp


@dataclass(frozen=True)
class LibraryAttentionBackward(_Call):
    """Takes the output, its gradient and the log-sum-exp last, and returns those of q, k and v.

    With `of_bias`, which excludes blocks, it also returns the gradient of each score's bias.
    """

    of_bias: bool = False

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        q, k = operands[:2]
        return *operands[:3], *[TensorType(q.dtype, (*q.shape[:3], k.shape[2]))] * self.of_bias

    def _shapes_a_result(self, operand: int) -> bool:
        return self.kernel in (Kernel.CUDNN, Kernel.FLASH)

    def result_order(self, result: int, ndim: int) -> Dims:
        if result == 3:
            return tuple(range(ndim))
        return self.of.hints.orders[result] if self._shapes_a_result(result) else TOKEN_MAJOR

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        (q, k, v), saved = args[:3], [*args[-3:]]
        if self.empty_rows:  # -inf would make their weights NaN
            saved[2] = saved[2].nan_to_num(math.nan, math.inf, 0)
        blocks = self._blocks(evaluate, q.shape[2], k.shape[2])
        results = (
            self.kernel.backward(
                [*qkv, *(x if rows is _ALL else x[:, :, rows].clone() for x in saved)],
                bias,
                self.causal,
                self.of.scale,
                of_bias=self.of_bias,
            )
            for (rows, _), (qkv, bias) in zip(blocks, self._calls(evaluate, args, blocks))
        )
        if blocks == [(_ALL, _ALL)]:
            return next(results)
        wide = DType(q.dtype).arithmetic.torch if blocks[1:] else q.dtype
        grad_q, grad_k, grad_v = (
            _zeros(x, x.shape, self.result_order(n, 4), wide if n else q.dtype)
            for n, x in enumerate((q, k, v))
        )
        for (rows, keys), parts in zip(blocks, results):
            grad_q[:, :, rows] = parts[0]
            grad_k[:, :, keys].add_(parts[1])
            grad_v[:, :, keys].add_(parts[2])
        return grad_q, grad_k.to(q.dtype), grad_v.to(q.dtype)


def _part(x: Tensor, tokens: slice) -> Tensor:
    return x if tokens is _ALL else x[:, :, tokens]


def _zeros(like: Tensor, shape: Sequence[int], order: Dims, dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device).zero_()
