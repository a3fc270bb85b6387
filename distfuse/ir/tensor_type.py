"""The type of a value in a graph. Ops compute the types of their results from their operands'."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.shapes import Shape


@dataclass(frozen=True, slots=True)
class TensorType:
    """Scalars are tensors without axes."""

    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> Int:
        return product(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
