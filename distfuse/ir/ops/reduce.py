"""The reduction primitives, and the four combiners that they and the collectives use."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import ceildiv
from distfuse.ir.op import Combiner, Evaluate, Factors, Op
from distfuse.ir.ops.pointwise import ADD, MAXIMUM, MINIMUM, MUL
from distfuse.ir.shapes import Dims, Shape, pick
from distfuse.ir.tensor_type import TensorType

SUM = Combiner("sum", ADD, 0, torch.sum)
PROD = Combiner("prod", MUL, 1, torch.prod)
MAX = Combiner("max", MAXIMUM, -math.inf, torch.amax)
MIN = Combiner("min", MINIMUM, math.inf, torch.amin)


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces and drops the axes `dims`, which are sorted.

    The operand must already have an arithmetic type, so 16-bit floats are cast to f32 first.
    """

    combiner: Combiner
    dims: Dims

    def kept(self, ndim: int) -> Dims:
        return tuple(d for d in range(ndim) if d not in self.dims)

    def factors(self, *shapes: Shape) -> Factors:
        ndim = len(shapes[0])
        return Factors((tuple(range(ndim)),), (self.kept(ndim),), self.combiner)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        (x,) = args
        kept = self.kept(x.ndim)
        rows = x.permute(*kept, *self.dims).flatten(len(kept))
        if rows.shape[-1] == 0:
            return x.new_full(rows.shape[:-1], self.combiner.identity(DType(x.dtype)))
        return self.combiner.torch_form(rows, -1).to(x.dtype)

    def commutes_with(self, combiner: Combiner) -> bool:
        return combiner == self.combiner


@dataclass(frozen=True)
class Partials(Reduce):
    """The first step of a split reduction, which stacks `parts` partial results on a new axis 0.

    The schedule chooses which elements go into which part, so only the parts' combination is
    defined. The `split_reductions` pass introduces it.
    """

    parts: int

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return (TensorType(x.dtype, (self.parts, *pick(x.shape, self.kept(len(x.shape))))),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        total = super().reference(evaluate, *args)
        parts = total.new_full(
            (self.parts, *total.shape), self.combiner.identity(DType(total.dtype))
        )
        parts[0] = total
        return parts


@dataclass(frozen=True)
class TileReduce(Reduce):
    """The first step of a reduction that runs in a matmul's epilogue, on a matrix like its result.

    It cuts the one axis in `dims` into parts of `PART_SIZES`, of which a tile holds whole ones, and
    stacks their results on axis 0. The `epilogue_reductions` pass introduces it.
    """

    PART_SIZES: ClassVar[tuple[int, int]] = 128, 64  # rows, and columns

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,), (dim,) = operands, self.dims
        parts = ceildiv(x.shape[dim], self.PART_SIZES[dim])
        return (TensorType(x.dtype, (parts, x.shape[1 - dim])),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        (x,), (dim,) = args, self.dims
        parts = x.split(self.PART_SIZES[dim], dim)
        return torch.stack([self._of_part(part, dim).to(x.dtype) for part in parts])

    def _of_part(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        return self.combiner.torch_form(part, dim)

    def commutes_with(self, combiner: Combiner) -> bool:
        return False


@dataclass(frozen=True)
class TileSumExp(TileReduce):
    """Each part's sum of exp(x - the part's maximum), as in an online softmax.

    An infinite maximum is not subtracted, since that would give NaN.
    """

    def _of_part(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        top = part.amax(dim, keepdim=True)
        return (part - top.masked_fill(top.isinf(), 0)).exp().sum(dim)


@dataclass(frozen=True)
class TileDeviations(TileReduce):
    """Each part's sum of squared deviations from its own mean, as in a parallel variance."""

    @property
    def needs(self) -> TileReduce:
        return TileReduce(SUM, self.dims)

    def _of_part(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        return (part - part.mean(dim, keepdim=True)).square().sum(dim)
