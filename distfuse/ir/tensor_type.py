"""The type of a value in a graph. Ops compute the types of their results from their operands'."""

from __future__ import annotations

from typing import NamedTuple

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, memoised, product
from distfuse.ir.shapes import Shape


class TensorType(NamedTuple):
    """Scalars are tensors without axes. It is a tuple so that it is quick to hash."""

    dtype: DType
    shape: Shape

    @property
    @memoised
    def nbytes(self) -> Int:
        return product(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
