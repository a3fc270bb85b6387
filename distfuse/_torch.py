"""The private PyTorch names that distfuse uses, so that a new release is checked in one place.

Other modules import them from here. A name is resolved when it is first used, because some take
seconds to import (Dynamo, AOTAutograd) and others exist only in CUDA builds.
"""

from __future__ import annotations

import pkgutil
from typing import Any

import torch
import torch.distributed as dist

# By our name: the module, and the attribute in it.
_NAMES = {
    # Quicker than their public forms, on the path of every call.
    "current_cuda_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "is_stream_capturing": "torch._C:_cuda_isCurrentStreamCapturing",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "reinterpret_tensor": "torch._C:_dynamo.guards._reinterpret_tensor",
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "assert_async": "torch:_assert_async",
    "disable_dynamo": "torch._compile:_disable_dynamo",  # which imports nothing until it is called
    # torch.distributed.
    "c10d": "torch._C:_distributed_c10d",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "AsyncCollectiveTensor": "torch.distributed._functional_collectives:AsyncCollectiveTensor",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, pkgutil.resolve_name(_NAMES[name]))


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def process_groups() -> set[dist.ProcessGroup]:
    """All that `torch.distributed` has registered."""
    return set(dist.distributed_c10d._world.pg_map)
