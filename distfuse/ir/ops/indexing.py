"""Gather and scatter, whose indices along one axis come from a tensor.

An index out of range is defined to touch no memory. Sharding the indexed axis relies on that, since
each rank then sees indices that belong to the others.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.guards import equal
from distfuse.ir.op import Evaluate, Factors, Op, Opaque
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.tensor_type import TensorType


@dataclass(frozen=True)
class Gather(Op):
    """Takes a table, and indices that match it on the other axes. An index out of range reads 0."""

    dim: int

    def factors(self, *shapes: Shape) -> Factors:
        axes = tuple(range(len(shapes[0])))
        table = tuple(len(axes) if d == self.dim else d for d in axes)
        return Factors((table, axes), (axes,), SUM, indexed=self.dim)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        table, index = args[0], args[1].long()
        inside = index.clamp(0, table.shape[self.dim] - 1)
        rows = _movable(table).gather(self.dim, inside).masked_fill(inside != index, 0)
        return _seen_as(rows, table.dtype)


@dataclass(frozen=True)
class Scatter(Opaque):
    """Takes a base tensor, and indices and values of one shape. It ignores indices out of range."""

    dim: int
    adds: bool

    def overwrites(self, k: int) -> bool:
        return k == 0

    def factors(self, *shapes: Shape) -> Factors:
        pairs = enumerate(zip(shapes[0], shapes[1]))
        base = tuple(d if d == self.dim or equal(n, m) else None for d, (n, m) in pairs)
        values = (*base[: self.dim], len(base) if self.adds else None, *base[self.dim + 1 :])
        return Factors((base, values, values), (base,), SUM, indexed=self.dim)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[:1]

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return operand > 0 or super().accepts(operand, shape, layout)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        base, index, values = _movable(args[0]), args[1].long(), _movable(args[2])
        extent = base.shape[self.dim]
        spare = torch.cat([base, base.narrow(self.dim, 0, 1)], self.dim)  # for stray writes
        index = index.masked_fill((index < 0) | (index >= extent), extent)
        write = spare.scatter_add if self.adds else spare.scatter
        return _seen_as(write(self.dim, index, values).narrow(self.dim, 0, extent), args[0].dtype)


def _seen_as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype is dtype else x.view(dtype)  # A dtype view would drop the gradient.


def _movable(x: torch.Tensor) -> torch.Tensor:
    """Views float8 as bytes, since PyTorch cannot index it otherwise."""
    return x.view(torch.uint8) if DType(x.dtype) in (DType.f8e4m3, DType.f8e5m2) else x
