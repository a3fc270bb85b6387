"""Scaled dot-product attention and its backward pass, as library calls.

Each call runs the best of PyTorch's kernels that suits its operands and returns a log-sum-exp, or
else plain tensor math.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product, terms
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.random import philox
from distfuse.ir.ops.seeds import draw_seed, seeded
from distfuse.ir.shapes import Dims, Layout, Shape
from distfuse.ir.tensor_type import TensorType

aten = torch.ops.aten

_TOKEN_MAJOR = (0, 2, 1, 3)  # Given operands in this order, every kernel returns results in it.
# The factor labels of a 4-D tensor, the log-sum-exp, the RNG state and the heads' positions.
_HEADS, _ROWS, _STATE, _POSITIONS = (0, 1, None, None), (0, 1, None), (None,), (0, 1)
_WIDTH_STEP, _FLASH_MAX_WIDTH = 8, 256
_STRIDE_STEP = 8  # elements: 16 bytes of the narrowest dtype
_EFFICIENT_ROW_STEP = 32  # The efficient kernel pads each head's log-sum-exp to a multiple of this.


class _Kernel(Enum):
    FLASH = auto()
    FLASH_FOR_CPU = auto()
    EFFICIENT = auto()
    DEFINITION = auto()  # plain tensor math, which stores all the scores


@dataclass(frozen=True)
class _Attention(Library):
    """The base of both passes. They start with q, k and v, each [batch, heads, length, width].

    With dropout on a mesh, the last operand is [batch, heads] and holds each head's global
    position.
    """

    dropout: float
    causal: bool
    scale: float | None

    @property
    def has_effects(self) -> bool:
        """Dropout is an effect. This also keeps it out of chunk loops, which would alter masks."""
        return self.dropout > 0

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        if super().accepts(operand, shape, layout):
            return True
        if operand >= 3:
            return False
        batch, head, token, last = layout.strides
        steps = (c for x in (batch, token, layout.offset) for c in terms(x).values())
        aligned = all(c % _STRIDE_STEP == 0 for c in steps)
        return aligned and last == 1 and head == shape[3]  # as in a slice of a packed projection

    def operand_order(self, operand: int, ndim: int) -> Dims:
        return _TOKEN_MAJOR if ndim == 4 else tuple(range(ndim))

    def result_order(self, result: int, ndim: int) -> Dims:
        return self.operand_order(result, ndim)

    def flops(self, *shapes: Shape) -> Int:
        """Counts two matmuls forward and five backward, of which a causal mask saves half."""
        matmuls = 5 if isinstance(self, LibraryAttentionBackward) else 2
        return matmuls * (2 - self.causal) * product(shapes[0]) * shapes[1][2]

    def __str__(self) -> str:
        return super().__str__().removeprefix("Library")

    def _kernel(self, q: Tensor, k: Tensor, v: Tensor) -> _Kernel:
        """Chooses a kernel. Both passes must agree, since each kernel has its own dropout mask."""
        width = q.shape[3]
        if not q.numel() or not k.numel() or v.shape[3] != width:
            return _Kernel.DEFINITION
        # Flash attention aligns a causal mask with the last key, the others with the first.
        same_mask = not self.causal or q.shape[2] == k.shape[2]
        if q.is_cuda and q.itemsize == 2 and width <= _FLASH_MAX_WIDTH and same_mask:
            return _Kernel.FLASH
        if not self.dropout and not q.is_cuda:
            return _Kernel.FLASH_FOR_CPU
        if not self.dropout and q.dtype != torch.float64 and width % _WIDTH_STEP == 0:
            return _Kernel.EFFICIENT
        return _Kernel.DEFINITION

    def _scale(self, q: Tensor) -> float:
        return 1 / math.sqrt(max(q.shape[3], 1)) if self.scale is None else self.scale

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k.mT * self._scale(q)
        if not self.causal:
            return scores
        return scores.masked_fill(q.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)

    def _dropout_factors(self, weights: Tensor, state: Sequence[Tensor]) -> Tensor | int:
        """Returns the scaled dropout mask. `state` is (seed, offset), then any head positions."""
        if not state:
            return 1
        (seed, offset), (batch, heads, queries, keys) = state[0], weights.shape
        groups = torch.arange(-(-queries * keys // 4), device=seed.device)
        positions = state[1] if state[1:] else torch.arange(batch * heads, device=seed.device)
        words = philox(seed, offset + positions.reshape(batch, heads, 1), groups).flatten(2)
        kept = words[..., : queries * keys].view(weights.shape) >= round(self.dropout * 2**32)
        return kept.to(weights.dtype) / (1 - self.dropout)


@dataclass(frozen=True)
class LibraryAttention(_Attention):
    """Returns the output, its log-sum-exp and, with dropout, the seed and offset of the mask.

    With dropout on a mesh, its fourth operand is a seed that the ranks have in common.
    """

    def factors(self, *shapes: Shape) -> Factors:
        operands = (*(_HEADS,) * 3, (), _POSITIONS)[: len(shapes)]
        return Factors(operands, (_HEADS, _ROWS, _STATE)[: 3 if self.dropout else 2])

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        query, _, value = operands[:3]
        rows = query.shape[:3]
        output = TensorType(query.dtype, (*rows, value.shape[3]))
        state = [TensorType(DType.i64, (2,))] if self.dropout else []
        return output, TensorType(query.dtype.arithmetic, rows), *state

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        args, on_mesh = tuple(map(with_aligned_strides, args[:3])), args[3:]
        q, (length, width), scale = args[0], args[0].shape[2:], self._scale(args[0])
        match self._kernel(*args):
            case _Kernel.FLASH:
                # While autograd traces this, there are no values, and the fallback op seeds itself.
                is_seeded = on_mesh and type(on_mesh[0]) is Tensor
                with seeded(torch.add(*on_mesh)) if is_seeded else contextlib.nullcontext():
                    results = aten._scaled_dot_product_flash_attention(
                        *map(_padded, args), self.dropout, self.causal, scale=scale
                    )
                state = [results[6].view(torch.int64)] if self.dropout else []
                return results[0][..., :width], results[1], *state
            case _Kernel.FLASH_FOR_CPU:
                kernel = aten._scaled_dot_product_flash_attention_for_cpu
                output, log_sum_exp = kernel(*args, 0.0, self.causal, scale=scale)
                if (
                    q.itemsize == 2
                ):  # The 16-bit kernel's exp may be too rough for a float32 result.
                    _, log_sum_exp = kernel(*map(_widened, args), 0.0, self.causal, scale=scale)
                return output, log_sum_exp
            case _Kernel.EFFICIENT:
                output, log_sum_exp, *_ = aten._scaled_dot_product_efficient_attention(
                    *args, None, True, 0.0, self.causal, scale=scale
                )
                return output, log_sum_exp[..., :length]
        query, key, value = map(_widened, args)
        state = []
        if self.dropout:
            seed = on_mesh[0].reshape(1) if on_mesh else draw_seed(q.device)
            state = [F.pad(seed, (0, 1))]  # the offset is 0
        scores = self._scores(query, key)
        weights = scores.softmax(-1) * self._dropout_factors(scores, [*state, *on_mesh[1:]])
        return (weights @ value).to(q.dtype), scores.logsumexp(-1), *state


@dataclass(frozen=True)
class LibraryAttentionBackward(_Attention):
    """Returns the gradients of q, k and v.

    After those three it takes the output, its gradient, and the forward pass's other results.
    """

    def factors(self, *shapes: Shape) -> Factors:
        # Flash attention reproduces a dropout mask only on the shard that the forward pass had.
        # The log-sum-exp still has that sharding, so it leads.
        operands = (*(_HEADS,) * 5, _ROWS, _STATE, _POSITIONS)[: len(shapes)]
        return Factors(operands, (_HEADS,) * 3, leader=5 if self.dropout else None)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[:3]

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        q, k, v, output, grad, log_sum_exp, *state = map(with_aligned_strides, args)
        (length, width), scale = q.shape[2:], self._scale(q)
        # The kernels that do not read a seed or an offset still take tensors for them.
        seed = state[0].view(torch.uint64) if state else q.new_empty(2, dtype=torch.uint64)
        match self._kernel(q, k, v):
            case _Kernel.FLASH:
                tensors = (*map(_padded, (grad, q, k, v, output)), log_sum_exp)
                lengths = (None, None, length, k.shape[2])
                gradients = aten._scaled_dot_product_flash_attention_backward(
                    *tensors, *lengths, self.dropout, self.causal, seed, seed[1], scale=scale
                )
                return [gradient[..., :width] for gradient in gradients]
            case _Kernel.FLASH_FOR_CPU:
                return aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    grad, q, k, v, output, log_sum_exp, 0.0, self.causal, scale=scale
                )
            case _Kernel.EFFICIENT:
                rows = F.pad(log_sum_exp, (0, -length % _EFFICIENT_ROW_STEP), value=math.inf)
                wanted = [True, True, True, False]  # all gradients but a bias's
                return aten._scaled_dot_product_efficient_attention_backward(
                    grad, q, k, v, None, output, rows, *seed, 0.0, wanted, self.causal, scale=scale
                )[:3]
        query, key, value, grad = map(_widened, (q, k, v, grad))
        weights = (self._scores(query, key) - log_sum_exp[..., None]).exp()
        dropped = weights * self._dropout_factors(weights, state)
        shares = dropped * (grad @ value.mT)
        grad_scores = (shares - weights * shares.sum(-1, keepdim=True)) * scale
        gradients = (grad_scores @ key, grad_scores.mT @ query, dropped.mT @ grad)
        return [gradient.to(q.dtype) for gradient in gradients]


def with_aligned_strides(x: Tensor) -> Tensor:
    """Aligns the strides of axes of extent 1, which are arbitrary but which the kernels check."""
    if x.ndim != 4 or 1 not in x.shape:
        return x
    aligned = [stride + -stride % _STRIDE_STEP for stride in x.stride()[:3]] + [1]
    strides = tuple(new if n == 1 else old for n, old, new in zip(x.shape, x.stride(), aligned))
    return x if strides == x.stride() else x.as_strided(x.shape, strides)


def _padded(x: Tensor) -> Tensor:
    """Pads the head width to a multiple that flash attention accepts."""
    padding = -x.shape[3] % _WIDTH_STEP
    return F.pad(x, (0, padding)) if padding else x


def _widened(x: Tensor) -> Tensor:
    return x.to(DType(x.dtype).arithmetic.torch)
