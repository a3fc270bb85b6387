"""The IR's element types, and casts between them that match the generated kernels' casts."""

from __future__ import annotations

from enum import Enum, IntEnum
from typing import TypeAlias

import torch
from torch import Tensor

Number: TypeAlias = bool | int | float | complex


class Category(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DType(Enum):
    """An element type. Each member's name is also the name of its type in generated CUDA."""

    b8 = torch.bool
    u8 = torch.uint8
    i8 = torch.int8
    i16 = torch.int16
    i32 = torch.int32
    i64 = torch.int64
    f8e4m3 = torch.float8_e4m3fn
    f8e5m2 = torch.float8_e5m2
    f16 = torch.float16
    bf16 = torch.bfloat16
    f32 = torch.float32
    f64 = torch.float64
    c64 = torch.complex64
    c128 = torch.complex128

    def __init__(self, dtype: torch.dtype) -> None:
        self.torch = dtype
        self.itemsize = dtype.itemsize
        if dtype.is_complex:
            self.category = Category.COMPLEX
        elif dtype.is_floating_point:
            self.category = Category.FLOAT
        else:
            self.category = Category.BOOL if dtype is torch.bool else Category.INTEGER

    @property
    def arithmetic(self) -> DType:
        """The type that operations on this one compute in, before rounding back."""
        return DType.f32 if self.category is Category.FLOAT and self.itemsize < 4 else self

    @property
    def real(self) -> DType:
        """The type of a number's real part, which for a real type is the type itself."""
        return DType(self.torch.to_real())

    @property
    def as_complex(self) -> DType:
        """The narrowest complex type that can hold this floating-point type."""
        return DType.c128 if self.real is DType.f64 else DType.c64

    @property
    def widest(self) -> DType:
        """The type of a Python number of this category."""
        return widest(self.category)

    def holds_all_of(self, other: DType) -> bool:
        """Whether a cast from `other` only widens."""
        if self.category is other.category:
            return self.itemsize > other.itemsize
        return other is DType.b8

    def cast(self, x: Tensor) -> Tensor:
        """Casts as `cast` in `types.cuh` does, including the cases that PyTorch leaves open."""
        if x.is_complex() and self.category in (Category.INTEGER, Category.FLOAT):
            x = x.real
        if self is DType.f8e4m3:
            limit = torch.finfo(self.torch).max
            x = x.float().clamp(-limit, limit)
        if self.category is Category.INTEGER and x.is_floating_point():
            x = _truncate(x.double(), torch.int32 if self is DType.i32 else torch.int64)
        return x.to(self.torch)

    def convert(self, number: Number) -> Number:
        """Returns `number` as this type would hold it."""
        exact = torch.tensor(number, dtype=widest(category_of(number)).torch, device="cpu")
        converted: Number = self.cast(exact).item()
        return converted

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own hash runs in Python, and is slow.


def category_of(number: Number) -> Category:
    kinds = (bool, int, float, complex)
    return Category(next(k for k, kind in enumerate(kinds) if isinstance(number, kind)))


def widest(category: Category) -> DType:
    return (DType.b8, DType.i64, DType.f64, DType.c128)[category]


def _truncate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts floats to integers, saturating at the type's limits. NaN becomes 0."""
    lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    above = x >= -float(lowest)
    inside = x.masked_fill(above | x.isnan(), 0).clamp(min=lowest)
    return inside.to(dtype).masked_fill(above, highest)
