"""The public `DataType` enum: nvFuser's name for each of the IR's element types.

The recorder turns a member into its `DType`, and printed scripts turn that back.
"""

from enum import Enum

from distfuse.ir.dtypes import DType


class DataType(Enum):
    Double = DType.f64
    Float = DType.f32
    Half = DType.f16
    BFloat16 = DType.bf16
    Float8_e4m3fn = DType.f8e4m3
    Float8_e5m2 = DType.f8e5m2
    ComplexFloat = DType.c64
    ComplexDouble = DType.c128
    Int = DType.i64
    Int32 = DType.i32
    Int16 = DType.i16
    Int8 = DType.i8
    UInt8 = DType.u8
    Bool = DType.b8
    Null = None  # unspecified

    def __repr__(self) -> str:
        return f"DataType.{self._name_}"
