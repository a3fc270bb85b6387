"""Scans, sorts and top-k: library calls along one axis, which therefore cannot be sharded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.library import Library
from distfuse.ir.shapes import Shape, with_entry
from distfuse.ir.tensor_type import TensorType

_MAX_COMPARED = 32  # For a larger k, PyTorch's CUDA `topk` may sort by bits (see `_argsort`).


@dataclass(frozen=True)
class _ScanOrSort(Library):
    dim: int

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]), whole=(self.dim,))

    def extent(self, *operands: TensorType) -> Int:
        return operands[0].shape[self.dim]


@dataclass(frozen=True)
class CumSum(_ScanOrSort):
    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0].cumsum(self.dim, dtype=args[0].dtype)


@dataclass(frozen=True)
class ArgSort(_ScanOrSort):
    descending: bool
    stable: bool

    def dtype(self, *operands: TensorType) -> DType:
        return DType.i64

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return _argsort(args[0], self.dim, self.descending, self.stable)


@dataclass(frozen=True)
class TopK(_ScanOrSort):
    """Returns the `k` largest or smallest values, and their indices."""

    k: Int
    largest: bool
    sorted: bool

    def factors(self, *shapes: Shape) -> Factors:
        rule = super().factors(*shapes)
        return Factors(rule.operands, rule.results * 2)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        shape = with_entry(x.shape, self.dim, self.k)
        return TensorType(x.dtype, shape), TensorType(DType.i64, shape)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        (x,), k = args, evaluate(self.k)
        if not (self.sorted and x.is_floating_point() and k > _MAX_COMPARED):
            return x.topk(k, self.dim, self.largest, self.sorted)
        values, indices = x.topk(k, self.dim, self.largest, sorted=False)
        order = _argsort(values, self.dim, self.largest, stable=True)
        return values.gather(self.dim, order), indices.gather(self.dim, order)


def _argsort(x: torch.Tensor, dim: int, descending: bool, stable: bool) -> torch.Tensor:
    """Sorts every NaN as the greatest. CUDA sorts by bits, which makes a negative NaN the least."""
    keys = torch.where(x.isnan(), torch.nan, x) if x.is_floating_point() else x
    return keys.argsort(dim=dim, descending=descending, stable=stable)
