"""PyTorch's fused attention kernels, behind one signature for each pass.

They are called as `F.scaled_dot_product_attention` and its derivative call them. A bias is added to
the scores, has four axes, and may broadcast along all but the last.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.guards import at_most, divides, equal, less
from distfuse.ir.shapes import Dims
from distfuse.ir.tensor_type import TensorType

aten = torch.ops.aten

TOKEN_MAJOR = (0, 2, 1, 3)  # the order in memory that a projection gives, and the next one wants
ALIGNMENT = 8  # of widths and strides, in elements: 16 bytes of the narrowest type
FLASH_MAX_WIDTH = 256
_FLASH_GAP = 192, 224  # Above the first width and up to the second, some GPUs have no backward.
_EFFICIENT_ROW_STEP = 32  # The efficient kernel pads each head's log-sum-exp to a multiple of this.


class Kernel(Enum):
    """Each value is the name of the operator, after `_scaled_dot_product_`."""

    CUDNN = "cudnn_attention"
    FLASH = "flash_attention"
    EFFICIENT = "efficient_attention"
    CPU = "flash_attention_for_cpu"

    def __str__(self) -> str:
        return {"CUDNN": "cuDNN", "CPU": "CPU flash"}.get(self.name, self.name.lower())

    def takes(self, q: TensorType, k: TensorType, v: TensorType) -> bool:
        """Whether it suits these operands. Only PyTorch can tell which widths cuDNN takes."""
        width, value_width = q.shape[3], v.shape[3]
        match self:
            case Kernel.CUDNN:
                return q.dtype.itemsize == 2 and less(1, k.shape[2])
            case Kernel.FLASH:
                is_in_gap = less(_FLASH_GAP[0], width) and at_most(width, _FLASH_GAP[1])
                fits = at_most(width, FLASH_MAX_WIDTH) and not is_in_gap
                return q.dtype.itemsize == 2 and equal(width, value_width) and fits
            case Kernel.EFFICIENT:
                vector = 16 // q.dtype.itemsize
                are_aligned = divides(vector, width) and divides(vector, value_width)
                return q.dtype is not DType.f64 and are_aligned
        return equal(width, value_width)

    def is_causal_at(self, high: Int, queries: Int, keys: Int) -> bool:
        """Whether its causal mask is the offsets up to `high`.

        Flash attention aligns the last query with the last key, so later keys must be cropped. The
        others align the first ones.
        """
        if self is Kernel.FLASH:
            return at_most(0, high) and at_most(queries + high, keys)
        return equal(high, 0)

    def forward(
        self,
        operands: Sequence[Tensor],
        bias: Tensor | None,
        causal: bool,
        scale: float,
        *,
        with_rows: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exp, which may be left unset unless `with_rows`."""
        q, k, v = map(with_aligned_strides, operands)
        match self:
            case Kernel.CUDNN:
                output, rows, *_ = aten._scaled_dot_product_cudnn_attention(
                    q, k, v, _aligned(bias), with_rows, 0.0, causal, scale=scale
                )
            case Kernel.FLASH:
                output, rows, *_ = aten._scaled_dot_product_flash_attention(
                    *map(padded, (q, k, v)), 0.0, causal, scale=scale
                )
                return _cropped(output, q.shape[3]), rows
            case Kernel.EFFICIENT:
                output, rows, *_ = aten._scaled_dot_product_efficient_attention(
                    q, k, v, _expanded(bias, q), with_rows, 0.0, causal, scale=scale
                )
            case Kernel.CPU:
                output, rows = aten._scaled_dot_product_flash_attention_for_cpu(
                    q, k, v, 0.0, causal, attn_mask=bias, scale=scale
                )
                return output, rows
        if not with_rows:
            return output, q.new_empty(q.shape[:3], dtype=torch.float32)
        return output, _cropped(rows.flatten(2), q.shape[2])

    def backward(
        self,
        operands: Sequence[Tensor],
        bias: Tensor | None,
        causal: bool,
        scale: float,
        *,
        of_bias: bool = False,
    ) -> Sequence[Tensor]:
        """Takes q, k, v, the output, its gradient and the log-sum-exp.

        It returns the gradients of the first three. Only the efficient kernel has one `of_bias`,
        with the shape of the scores.
        """
        q, k, v, output, grad, rows = map(with_aligned_strides, operands)
        tensors, lengths = (grad, q, k, v), (None, None, q.shape[2], k.shape[2])
        gradients: Sequence[Tensor]
        # Without dropout no kernel reads its random state, but each still takes tensors for it.
        match self:
            case Kernel.CUDNN:
                state = q.new_empty((), dtype=torch.int64)
                rows = rows.contiguous().view(*rows.shape, *_cudnn_row_suffix())
                saved = output, rows, state, state, _aligned(bias)
                gradients = aten._scaled_dot_product_cudnn_attention_backward(
                    *tensors, *saved, *lengths, 0.0, causal, scale=scale
                )
            case Kernel.FLASH:
                state = q.new_empty(2, dtype=torch.uint64)
                wide = *map(padded, (*tensors, output)), rows.contiguous()
                gradients = aten._scaled_dot_product_flash_attention_backward(
                    *wide, *lengths, 0.0, causal, state, state[1], scale=scale
                )
                gradients = [_cropped(x, q.shape[3]) for x in gradients]
            case Kernel.EFFICIENT:
                state = torch.empty((), dtype=torch.int64, device="cpu")
                rows = padded(rows, _EFFICIENT_ROW_STEP, math.inf).contiguous()
                rest = _expanded(bias, q), output, rows, state, state
                gradients = aten._scaled_dot_product_efficient_attention_backward(
                    *tensors, *rest, 0.0, [True, True, True, of_bias], causal, scale=scale
                )[: 3 + of_bias]
            case Kernel.CPU:
                gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *tensors, output, rows, 0.0, causal, attn_mask=bias, scale=scale
                )
        return gradients


@dataclass(frozen=True, slots=True)
class Hints:
    """What tracing has shown of the library. It affects only speed.

    `kernels` are those that may run, best first, or None to choose by the device. `orders` are
    those of the axes of q, k and v in memory, which the kernels' results follow. `stride`
    is the distance between neighbouring queries in the whole sequence, if they are a stripe of it.
    """

    kernels: tuple[Kernel, ...] | None = None
    orders: tuple[Dims, ...] = (TOKEN_MAJOR,) * 3
    stride: int = 1


def with_aligned_strides(x: Tensor) -> Tensor:
    """Aligns the strides of axes of extent 1, which are arbitrary but which the kernels check."""
    if x.ndim != 4 or 1 not in x.shape:
        return x
    aligned = [stride + -stride % ALIGNMENT for stride in x.stride()[:3]] + [1]
    strides = tuple(new if n == 1 else old for n, old, new in zip(x.shape, x.stride(), aligned))
    return x if strides == x.stride() else x.as_strided(x.shape, strides)


def padded(x: Tensor, step: int = ALIGNMENT, fill: float = 0) -> Tensor:
    """Pads the last axis to a multiple of `step`."""
    padding = -x.shape[-1] % step
    return F.pad(x, (0, padding), value=fill) if padding else x


@functools.cache
def _cudnn_row_suffix() -> tuple[int, ...]:
    """Returns the axis of 1 that cuDNN's log-sum-exp ends with, if it does in this PyTorch."""
    x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device="meta")
    return tuple(aten._scaled_dot_product_cudnn_attention(x, x, x, None, True)[1].shape[3:])


def _aligned(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else with_aligned_strides(bias)


def _cropped(x: Tensor, extent: int) -> Tensor:
    return x if x.shape[-1] == extent else x[..., :extent]


def _expanded(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """Gives a bias the scores' shape, and the aligned rows that the efficient kernel needs."""
    if bias is None:
        return None
    *strides, last = (bias := with_aligned_strides(bias)).stride()
    if last != 1 or any(x % ALIGNMENT for x in (*strides, bias.storage_offset())):
        bias = _cropped(padded(bias).clone(memory_format=torch.contiguous_format), bias.shape[3])
    return bias.expand(*q.shape[:3], -1)
