"""Library calls, which PyTorch runs for us, and the matmuls among them.

Each becomes a `LibraryCall` in the host IR, unless the segmenter fuses a matmul into a kernel.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.op import Evaluate, Factors, Opaque
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.tensor_type import TensorType


@dataclass(frozen=True)
class Library(Opaque):
    """An op whose `reference` is also its implementation, on every backend."""

    def flops(self, *shapes: Shape) -> Int:
        """Counts the floating-point operations of its matmuls, for the cost model."""
        return 0


@dataclass(frozen=True)
class Gemm(Library):
    """The base of the matrix multiplications, which run in cuBLAS or in a generated kernel."""

    @abstractmethod
    def into(self, out: torch.Tensor, *args: torch.Tensor) -> None:
        """Writes the result into a contiguous buffer."""

    @property
    @abstractmethod
    def of_matrices(self) -> Callable[..., torch.Tensor]:
        """The function with the least overhead for 2-D operands. Its result is contiguous."""


def is_matrix(shape: Shape, layout: Layout) -> bool:
    """Whether BLAS can read the last two axes in place, and the others as one batch axis."""
    *batch, rows, columns = zip(shape, layout.strides, strict=True)
    batch = [(n, stride) for n, stride in batch if n != 1]
    folds = all(outer == n * inner for (_, outer), (n, inner) in pairwise(batch))
    return folds and any(a[1] == 1 and b[1] != 0 for a, b in ((rows, columns), (columns, rows)))


@dataclass(frozen=True)
class Linear(Gemm):
    """Multiplies [..., K] by the transpose of a weight [N, K], and adds an optional bias [N]."""

    def factors(self, *shapes: Shape) -> Factors:
        *batch, k = range(len(shapes[0]))
        operands = ((*batch, k), (k + 1, k), (k + 1,))
        return Factors(operands[: len(shapes)], ((*batch, k + 1),), SUM)

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return layout.is_dense(shape) or (len(shape) == 2 and is_matrix(shape, layout))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return F.linear(*args)

    @property
    def of_matrices(self) -> Callable[..., torch.Tensor]:
        return F.linear

    def into(self, out: torch.Tensor, *args: torch.Tensor) -> None:
        (x, weight, *bias), count = args, math.prod(out.shape[:-1])
        rows, out = x.reshape(count, x.shape[-1]), out.view(count, out.shape[-1])
        if bias:
            torch.addmm(bias[0], rows, weight.T, out=out)
        else:
            torch.mm(rows, weight.T, out=out)

    def flops(self, *shapes: Shape) -> Int:
        return 2 * product(shapes[0]) * shapes[1][0]


@dataclass(frozen=True)
class Matmul(Gemm):
    """Multiplies [..., M, K] by [..., K, N]. The second has the same batch axes, or none."""

    def factors(self, *shapes: Shape) -> Factors:
        *batch, m, k = range(len(shapes[0]))
        right = (*batch, k, k + 1)[-len(shapes[1]) :]
        return Factors(((*batch, m, k), right), ((*batch, m, k + 1),), SUM)

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return layout.is_dense(shape) or is_matrix(shape, layout)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return torch.matmul(*args)

    @property
    def of_matrices(self) -> Callable[..., torch.Tensor]:
        return torch.mm

    def into(self, out: torch.Tensor, *args: torch.Tensor) -> None:
        torch.matmul(*args, out=out)

    def flops(self, *shapes: Shape) -> Int:
        return 2 * product(shapes[0]) * shapes[1][-1]


@dataclass(frozen=True)
class WideMatmul(Matmul):
    """A matmul of 16-bit operands whose result is its float32 accumulator, not rounded."""

    def dtype(self, *operands: TensorType) -> DType:
        return DType.f32

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return self.of_matrices(*args)

    @property
    def of_matrices(self) -> Callable[..., torch.Tensor]:
        return self._allocating

    def _allocating(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = x.new_empty((*x.shape[:-1], y.shape[-1]), dtype=torch.float32)
        self.into(out, x, y)
        return out

    def into(self, out: torch.Tensor, *args: torch.Tensor) -> None:
        x, y = args
        if not (x.is_cuda and x.numel() and y.numel()):  # Only cuBLAS takes an `out_dtype`.
            torch.matmul(x.float(), y.float(), out=out)
        elif y.ndim == 2:
            torch.mm(x.flatten(0, -2), y, out_dtype=out.dtype, out=out.flatten(0, -2))
        else:
            x, y, out = (z.flatten(0, -3) for z in (x, y, out))
            torch.bmm(x, y, out_dtype=out.dtype, out=out)


@dataclass(frozen=True)
class AddMatmul(Library):
    """Adds [M, K] times [K, N] to its first operand, in place. The sum is rounded once."""

    def factors(self, *shapes: Shape) -> Factors:
        return Factors(((0, 2), (0, 1), (1, 2)), ((0, 2),), SUM)

    def overwrites(self, k: int) -> bool:
        return k == 0

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return layout.is_dense(shape) or (operand > 0 and is_matrix(shape, layout))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return torch.addmm(*args)

    def into(self, out: torch.Tensor, *args: torch.Tensor) -> None:
        """`out` is the first operand's buffer."""
        out.addmm_(*args[1:])

    def flops(self, *shapes: Shape) -> Int:
        return 2 * product(shapes[1]) * shapes[2][1]
