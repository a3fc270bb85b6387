"""Conveniences for programs that mix PyTorch and distfuse, under nvFuser's names."""

from __future__ import annotations

import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from distfuse.codegen.gpu import MAX_THREADS
from distfuse.frontend.data_type import DataType
from distfuse.frontend.devices import peak_bandwidth_gbs
from distfuse.ir.dtypes import Number

__all__ = [
    "DEVICE_PROPERTIES",
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PYTHON_TYPES: dict[type, DataType] = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}
_TORCH_TYPES = {member.value.torch: member for member in DataType if member.value}

DEVICE_PROPERTIES: dict[str, Any] | None  # of the current GPU; None without one


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Also takes the types `bool`, `int`, `float` and `complex`."""
    found = _TORCH_TYPES.get(dtype) if isinstance(dtype, torch.dtype) else _PYTHON_TYPES.get(dtype)
    if found is None:
        raise TypeError(f"distfuse has no DataType for {dtype}.")
    return found


def python_scalar_to_nvfuser_dtype(a: Number) -> DataType:
    return torch_dtype_to_nvfuser_dtype(
        next((kind for kind in _PYTHON_TYPES if isinstance(a, kind)), type(a))
    )


def retry_on_oom_or_skip_test(test: Callable[_P, _R]) -> Callable[_P, _R]:
    """A test that runs out of GPU memory runs again with caches emptied, and then is skipped."""

    @functools.wraps(test)
    def patient(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for _ in range(2):
            try:
                return test(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            # Outside the handler, whose traceback would keep the test's tensors alive.
            gc.collect()
            torch.cuda.empty_cache()
        raise unittest.SkipTest(f"Out of GPU memory twice: {reason}")

    return patient


def get_device_properties() -> dict[str, Any]:
    """Of the current GPU."""
    device = torch.device("cuda", torch.cuda.current_device())
    gpu: Any = torch.cuda.get_device_properties(device)
    return {
        "gpu_name": gpu.name,
        "gpu_compute_capability_major": gpu.major,
        "gpu_compute_capability_minor": gpu.minor,
        "gpu_gmem_bytes": gpu.total_memory,
        "gpu_sm_count": gpu.multi_processor_count,
        "gpu_max_threads_per_block": MAX_THREADS,
        "gpu_smem_bytes_per_block": gpu.shared_memory_per_block,
        "gpu_regs_per_block": gpu.regs_per_multiprocessor,  # one block may have them all
        "gpu_clock_rate_khz": gpu.clock_rate,
        "gpu_l2_bytes": gpu.L2_cache_size,
        "gpu_mem_clock_khz": gpu.memory_clock_rate,
        "gpu_mem_bus_width": gpu.memory_bus_width,
        "gpu_max_threads_per_sm": gpu.max_threads_per_multi_processor,
        "gpu_peak_bandwidth_gbps": peak_bandwidth_gbs(device),
    }


def __getattr__(name: str) -> Any:
    """Importing this module must not start CUDA: a rank may not have chosen its GPU yet."""
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_device_properties() if torch.cuda.is_available() else None
