"""Chooses the backend that runs a call, and describes the GPU that its kernels are planned for.

`runtime/jit` asks both questions of a call's device, before it plans and before it compiles.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum
from typing import Any

import torch

from distfuse.hardware import A100, H100, GpuSpec
from distfuse.ir.errors import DistfuseError

_PLANNED_GPU = ContextVar[GpuSpec | None]("planned_gpu", default=None)


class Backend(Enum):
    CUDA = "cuda"
    TORCH = "torch"
    EMULATOR = "emulator"


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        return Backend.CUDA
    name = os.environ.get("DISTFUSE_BACKEND") or "torch"
    if name not in ("torch", "emulator"):
        raise DistfuseError(
            f"DISTFUSE_BACKEND is {name!r}. It chooses how CPU tensors run: torch or emulator."
        )
    return Backend(name)


@contextlib.contextmanager
def planning_for(gpu: GpuSpec) -> Iterator[None]:
    """Makes CPU and meta tensors pass for this GPU's, which need not exist.

    A PyTorch without CUDA cannot trace gradients of CUDA tensors, even of fake ones.
    """
    token = _PLANNED_GPU.set(gpu)
    try:
        yield
    finally:
        _PLANNED_GPU.reset(token)


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu" or _PLANNED_GPU.get() is not None


def gpu_for(device: torch.device) -> GpuSpec:
    """The device's own limits, with the nominal rates of its generation.

    Without a GPU, kernels are those that an H100 would get.
    """
    if device.type != "cuda":
        gpu = _PLANNED_GPU.get() or H100
        return _with_limits(gpu.has_tma, gpu.multiprocessors, gpu.shared_bytes, gpu.has_wgmma)
    properties: Any = torch.cuda.get_device_properties(device)
    limits = properties.multi_processor_count, properties.shared_memory_per_block_optin
    return _with_limits(properties.major >= 9, *limits, properties.major == 9)


def _with_limits(is_recent: bool, multiprocessors: int, shared: int, has_wgmma: bool) -> GpuSpec:
    return replace(
        H100 if is_recent else A100,
        multiprocessors=multiprocessors,
        shared_bytes=shared,
        has_wgmma=has_wgmma,
    )
