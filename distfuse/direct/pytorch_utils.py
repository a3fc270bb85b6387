"""`distfuse.pytorch_utils`, with this package's `DataType`."""

from __future__ import annotations

from typing import Any

import torch

from distfuse import pytorch_utils
from distfuse.direct.enums import DataType
from distfuse.ir.dtypes import Number
from distfuse.pytorch_utils import get_device_properties, retry_on_oom_or_skip_test

__all__ = [
    "DEVICE_PROPERTIES",
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

_ADDED: dict[torch.dtype | type, DataType] = {
    torch.uint64: DataType.UInt64,
    torch.float8_e8m0fnu: DataType.Float8_e8m0fnu,
    torch.float4_e2m1fn_x2: DataType.Float4_e2m1fn_x2,
}

DEVICE_PROPERTIES: dict[str, Any] | None  # of the current GPU; None without one


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Also takes the types `bool`, `int`, `float` and `complex`."""
    return _ADDED.get(dtype) or DataType[pytorch_utils.torch_dtype_to_nvfuser_dtype(dtype).name]


def python_scalar_to_nvfuser_dtype(a: Number) -> DataType:
    return DataType[pytorch_utils.python_scalar_to_nvfuser_dtype(a).name]


def __getattr__(name: str) -> Any:
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pytorch_utils.DEVICE_PROPERTIES
