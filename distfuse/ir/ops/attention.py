"""Scaled dot-product attention, by the best of PyTorch's kernels that returns a log-sum-exp."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import terms
from distfuse.ir.graph import TensorType
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.library import Library
from distfuse.ir.shapes import Dims, Layout, Shape

_TOKEN_MAJOR = (0, 2, 1, 3)  # given operands in this order, all of the kernels answer in it
_HEADS = (0, 1, None, None)
_FLASH_WIDTH_STEP, _FLASH_MAX_WIDTH = 8, 256


@dataclass(frozen=True)
class Attention(Library):
    """Query, key and value [batch, heads, length, width] give the output and its log-sum-exp.

    The third result, two integers, lets a backward pass draw the same dropout mask.
    """

    dropout: float
    causal: bool
    scale: float | None

    @property
    def has_effects(self) -> bool:
        return self.dropout > 0

    def factors(self, *shapes: Shape) -> Factors:
        return Factors((_HEADS,) * 3, (_HEADS, _HEADS[:3], (None,)))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        query, _, value = operands
        rows = query.shape[:3]
        output = TensorType(query.dtype, (*rows, value.shape[3]))
        return output, TensorType(query.dtype.arithmetic, rows), TensorType(DType.i64, (2,))

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        batch, head, token, last = layout.strides
        aligned = all(c % 8 == 0 for x in (batch, token, layout.offset) for c in terms(x).values())
        heads_adjacent = last == 1 and head == shape[3]  # as in a slice of a packed projection
        return (heads_adjacent and aligned) or super().accepts(operand, shape, layout)

    def operand_order(self, operand: int, ndim: int) -> Dims:
        return _TOKEN_MAJOR

    def result_order(self, result: int, ndim: int) -> Dims:
        return _TOKEN_MAJOR if result == 0 else tuple(range(ndim))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        q, k, v = args
        aten, (length, width) = torch.ops.aten, q.shape[2:]
        scale = 1 / math.sqrt(max(width, 1)) if self.scale is None else self.scale
        fused = q.numel() > 0 and k.numel() > 0 and v.shape[3] == width
        if fused and self._suits_flash(q, k):
            if padding := -width % _FLASH_WIDTH_STEP:
                q, k, v = (F.pad(t, (0, padding)) for t in args)
            results = aten._scaled_dot_product_flash_attention(
                q, k, v, self.dropout, self.causal, scale=scale
            )
            return results[0][..., :width], results[1], results[6].view(torch.int64)
        unused_state = q.new_empty(2, dtype=torch.int64)
        if fused and not self.dropout and not q.is_cuda:
            flash = aten._scaled_dot_product_flash_attention_for_cpu
            return *flash(q, k, v, 0.0, self.causal, scale=scale), unused_state
        if fused and not self.dropout and q.dtype != torch.float64 and width % 8 == 0:
            output, lse, *_ = aten._scaled_dot_product_efficient_attention(
                q, k, v, None, True, 0.0, self.causal, scale=scale
            )
            return output, lse[..., :length], unused_state
        return self._by_definition(q, k, v, scale)

    def _suits_flash(self, q: torch.Tensor, k: torch.Tensor) -> bool:
        # Flash attention aligns a causal mask with the last key, the others with the first.
        same_mask = not self.causal or q.shape[2] == k.shape[2]
        return q.is_cuda and q.itemsize == 2 and q.shape[3] <= _FLASH_MAX_WIDTH and same_mask

    def _by_definition(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, ...]:
        wide = DType(q.dtype).arithmetic.torch
        scores = q.to(wide) @ k.to(wide).mT * scale
        if self.causal:
            scores = scores.masked_fill(
                torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf
            )
        weights, state = scores.softmax(-1), torch.zeros(2, dtype=torch.int64, device="cpu")
        if self.dropout:
            state[0] = torch.randint(1 << 62, (), device="cpu")
            generator = torch.Generator(q.device).manual_seed(int(state[0]))
            kept = torch.rand(scores.shape, generator=generator, device=q.device) >= self.dropout
            weights = torch.where(kept, weights / (1 - self.dropout), 0)
        return (weights @ v.to(wide)).to(q.dtype), scores.logsumexp(-1), state.to(q.device)
