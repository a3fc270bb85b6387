"""The grouped matmul of a mixture of experts, which is PyTorch's `_grouped_mm`.

Offsets on the device cut one axis into G groups, and each group has a matmul of its own:

    cuts="m":  [M, K] x [G, K, N] -> [M, N]       a layer of experts, and its input's gradient
    cuts="k":  [M, K] x [K, N]    -> [G, M, N]    the gradient of the experts' weights

`compose.grouped_matmul` also takes PyTorch's third form, which is the first one transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import torch

from distfuse import _torch
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.library import Library, is_matrix
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.shapes import Layout, Shape, with_entry
from distfuse.ir.tensor_type import TensorType


@dataclass(frozen=True)
class GroupedMatmul(Library):
    """Takes two matrices and int32 offsets [G], each the end of its group. Groups may be empty.

    What lies past the last offset is in no group. It is never used, so it may hold anything, and
    such rows of the result are zero. So is the matrix of an empty group of K. An offset that is too
    large counts as the axis's extent, and one below an earlier offset as that offset.

    Float8 matrices are followed by two float32 scales, for the result's rows and for its columns:
    [M] and [G, N] if M is cut, or else [G, M] and [G, N]. `fast_accum` is as in `ScaledMatmul`.
    """

    cuts: Literal["m", "k"]
    to: DType
    fast_accum: bool = False
    # The groups typically cover 1 / this of the axis.
    padding: int = field(default=1, kw_only=True)

    def factors(self, *shapes: Shape) -> Factors:
        """The offsets count from the start of the whole axis, so neither it nor G is a factor."""
        m, k, n = range(3)
        if self.cuts == "m":
            operands = ((None, k), (None, k, n), (None,), (None,), (None, n))
            whole = tuple(range(2, len(shapes)))
            return Factors(operands[: len(shapes)], ((None, n),), SUM, scales=whole)
        operands_of_k = ((m, None), (None, n), (None,), (None, m), (None, n))
        return Factors(operands_of_k[: len(shapes)], ((None, m, n),))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        left, right, offsets = (x.shape for x in operands[:3])
        groups = offsets if self.cuts == "k" else ()
        return (TensorType(self.to, (*groups, left[0], right[-1])),)

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return layout.is_dense(shape) or (operand < 2 and is_matrix(shape, layout))

    def gathered_axis(self, operand: int) -> int | None:
        """Returns the axis along which a matrix is read through indices, if it is."""
        return None

    def flops(self, *shapes: Shape) -> Int:
        return 2 * product(shapes[0]) * shapes[1][-1] // self.padding

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        left, right, offsets, *scales = args
        ends = offsets.clamp(0, left.shape[self.cuts == "k"]).cummax(0).values
        if self.to is DType.bf16 and 0 < len(ends) < 1024 and _has_kernel(left, right, self.cuts):
            result = _torch.grouped_mm(left, right, ends)
            if self.cuts == "m":
                is_past = torch.arange(len(left), device=left.device) >= ends[-1]
                result.masked_fill_(is_past[:, None], 0)
            return result
        return self._one_by_one(left, right, ends.tolist(), scales)

    def _one_by_one(
        self, left: torch.Tensor, right: torch.Tensor, ends: list[int], scales: list[torch.Tensor]
    ) -> torch.Tensor:
        groups = [len(ends)] if self.cuts == "k" else []
        result = left.new_zeros([*groups, len(left), right.shape[-1]], dtype=self.to.torch)
        wide = left.dtype if left.dtype is result.dtype else torch.float32
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            if start == end:
                continue
            part = slice(start, end)
            place = part if self.cuts == "m" else group
            x, y = (left[part], right[group]) if self.cuts == "m" else (left[:, part], right[part])
            z = x.to(wide) @ y.to(wide)
            result[place] = z * (scales[0][place][:, None] * scales[1][group]) if scales else z
        return result


@dataclass(frozen=True)
class GatheringMatmul(GroupedMatmul):
    """Reads the cut axis of one matrix through int32 indices, which are its last operand.

    The planner makes it from a `Gather`, so an index out of range reads zeros.
    """

    operand: int = 0

    def gathered_axis(self, operand: int) -> int | None:
        return int((self.cuts, operand) == ("k", 0)) if operand == self.operand else None

    def factors(self, *shapes: Shape) -> Factors:
        rule = super().factors(*shapes[:-1])
        return replace(rule, operands=(*rule.operands, (None,)))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shapes = self._gathered(*(x.shape for x in operands))
        return super().types(*(TensorType(x.dtype, shape) for x, shape in zip(operands, shapes)))

    def flops(self, *shapes: Shape) -> Int:
        return super().flops(*self._gathered(*shapes))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        *operands, index = args
        is_transposed = self.gathered_axis(self.operand) == 1
        table = operands[self.operand].T if is_transposed else operands[self.operand]
        rows = Gather(0).reference(evaluate, table, index[:, None].expand(-1, table.shape[1]))
        operands[self.operand] = rows.T if is_transposed else rows
        return super().reference(evaluate, *operands)

    def _gathered(self, *shapes: Shape) -> list[Shape]:
        return [
            shape
            if (axis := self.gathered_axis(k)) is None
            else with_entry(shape, axis, *shapes[-1])
            for k, shape in enumerate(shapes[:-1])
        ]


def _has_kernel(left: torch.Tensor, right: torch.Tensor, cuts: str) -> bool:
    """Whether PyTorch has a kernel for these operands. Without one, the host reads the offsets."""
    if not (left.is_cuda and left.dtype is torch.bfloat16 and left.numel() and right.numel()):
        return False
    # Along a contiguous axis, its groups would have to start on 16 bytes.
    is_cut_freely = left.stride(1) == 1 if cuts == "m" else left.stride(0) == right.stride(1) == 1
    return (
        torch.cuda.get_device_capability(left.device)[0] in (9, 10)
        and is_cut_freely
        and right.shape[-1] % 8 == 0
        and all(x.data_ptr() % 16 == 0 and _are_aligned(x.stride()) for x in (left, right))
    )


def _are_aligned(strides: Sequence[int]) -> bool:
    return sorted(n % 8 for n in strides) == [*[0] * (len(strides) - 1), 1] and 1 in strides[-2:]
