"""Scans, sorts, top-k and histograms: ops that work along one axis, and route tokens to experts.

That axis cannot be sharded, except a histogram's. The other axes keep their shardings.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.op import Combiner, Evaluate, Factors
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.reduce import MAX, PROD, SUM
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
class Cumulative(_ScanOrSort):
    """An inclusive scan, such as `cumsum`. The operand must already have an arithmetic type."""

    combiner: Combiner

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        (x,) = args
        if self.combiner in (SUM, PROD):
            return (x.cumsum if self.combiner == SUM else x.cumprod)(self.dim, dtype=x.dtype)
        return (x.cummax if self.combiner == MAX else x.cummin)(self.dim).values


@dataclass(frozen=True)
class ArgSort(_ScanOrSort):
    descending: bool
    stable: bool

    def dtype(self, *operands: TensorType) -> DType:
        return DType.i64

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return _argsort(args[0], self.dim, self.descending, self.stable)


@dataclass(frozen=True)
class InvertPermutation(_ScanOrSort):
    """Returns the position of each of 0, 1, ... along `dim`. Each must occur exactly once."""

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        order = args[0].movedim(self.dim, -1)
        positions = torch.arange(order.shape[-1], device=order.device).expand_as(order)
        return torch.empty_like(order).scatter(-1, order, positions).movedim(-1, self.dim)


@dataclass(frozen=True)
class Histogram(Library):
    """Counts each of the integers 0 to `bins - 1` along the last axis, and ignores all others."""

    bins: Int

    def factors(self, *shapes: Shape) -> Factors:
        axes = tuple(range(len(shapes[0])))
        return Factors((axes,), ((*axes[:-1], None),), SUM)

    def extent(self, *operands: TensorType) -> Int:
        return self.bins

    def dtype(self, *operands: TensorType) -> DType:
        return DType.i64

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        # Unlike this, `bincount` waits for the GPU to learn the size of its result.
        keys, bins = args[0].long(), evaluate(self.bins)
        inside = keys.clamp(0, bins - 1)
        counts = keys.new_zeros((*keys.shape[:-1], bins))
        return counts.scatter_add(-1, inside, (inside == keys).long())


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
