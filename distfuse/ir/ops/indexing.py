"""Gather and scatter, whose indices come from tensors.

An index out of range is defined to touch no memory. Sharding the indexed axis relies on that, since
each rank then sees indices that belong to the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.guards import equal
from distfuse.ir.op import Evaluate, Factors, Op, Opaque
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.shapes import Dims, Layout, Shape
from distfuse.ir.tensor_type import TensorType


@dataclass(frozen=True)
class Gather(Op):
    """Takes a table, and indices that match it on the other axes. An index out of range reads 0."""

    dim: int

    def factors(self, *shapes: Shape) -> Factors:
        axes = tuple(range(len(shapes[0])))
        table = tuple(len(axes) if d == self.dim else d for d in axes)
        return Factors((table, axes), (axes,), SUM, indexed=(self.dim,))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        table, index = args[0], args[1].long()
        inside = index.clamp(0, table.shape[self.dim] - 1)
        rows = _movable(table).gather(self.dim, inside).masked_fill(inside != index, 0)
        return _seen_as(rows, table.dtype)


@dataclass(frozen=True)
class Scatter(Opaque):
    """Takes a base tensor, indices for each of `dims`, and values of the indices' shape.

    Along the other axes a value keeps its own position. An index out of range writes nothing. A
    scatter that is `in_place` writes to an argument, so it follows that argument's sharding, and
    happens exactly once.
    """

    dims: Dims
    adds: bool
    in_place: bool = False

    @property
    def has_effects(self) -> bool:
        return self.in_place

    def overwrites(self, k: int) -> bool:
        return k == 0

    def factors(self, *shapes: Shape) -> Factors:
        pairs = enumerate(zip(shapes[0], shapes[1]))
        base = tuple(d if d in self.dims or equal(n, m) else None for d, (n, m) in pairs)
        summed = {d: len(base) + d if self.adds else None for d in self.dims}
        values = tuple(summed.get(d, label) for d, label in enumerate(base))
        operands, leader = (base, *[values] * (len(shapes) - 1)), 0 if self.in_place else None
        return Factors(operands, (base,), SUM, indexed=self.dims, leader=leader)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[:1]

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return operand > 0 or super().accepts(operand, shape, layout)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        if len(self.dims) > 1:
            scatter_into(result := args[0].clone(), self.dims, args[1:-1], args[-1], self.adds)
            return result
        # Unlike `scatter_into`, this form can be traced, since no shape depends on the data.
        (dim,) = self.dims
        base = _movable(args[0])
        index = args[1].long()
        values = _movable(args[2])
        extent = base.shape[dim]
        spare = torch.cat([base, base.narrow(dim, 0, 1)], dim)  # for stray writes
        index = index.masked_fill((index < 0) | (index >= extent), extent)
        write = spare.scatter_add if self.adds else spare.scatter
        return _seen_as(write(dim, index, values).narrow(dim, 0, extent), args[0].dtype)


def scatter_into(
    base: torch.Tensor,
    dims: Dims,
    indices: Sequence[torch.Tensor],
    values: torch.Tensor,
    adds: bool,
) -> None:
    """Does what `Scatter` does, in place."""
    if not dims:
        (base.add_ if adds else base.copy_)(values)
        return
    ranges = (torch.arange(n, device=base.device) for n in values.shape)
    at = list(torch.meshgrid(*ranges, indexing="ij"))
    inside = torch.ones_like(at[0], dtype=torch.bool)
    for dim, index in zip(dims, indices, strict=True):
        at[dim] = index.long()
        inside &= (at[dim] >= 0) & (at[dim] < base.shape[dim])
    _movable(base).index_put_(tuple(x[inside] for x in at), _movable(values)[inside], adds)


def _seen_as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype is dtype else x.view(dtype)  # A dtype view would drop the gradient.


def _movable(x: torch.Tensor) -> torch.Tensor:
    """Views float8 as bytes, since PyTorch cannot index it otherwise."""
    return x.view(torch.uint8) if DType(x.dtype) in (DType.f8e4m3, DType.f8e5m2) else x
