"""Gives the CPU tensors of a capture the types that autocast would give them on a GPU.

The CPU's autocast narrows the same matmuls, convolutions and attention. But it leaves most
operators in 16 bits that CUDA's runs in float32, so those get a rule for the length of the capture.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import aten

# From "CUDA Ops that can autocast to float32" in PyTorch's documentation.
_IN_FLOAT32 = """
    acos asin cosh cosine_similarity cumprod cumsum erfinv exp expm1 group_norm layer_norm
    log log10 log1p log2 log_softmax.int logsumexp pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    reciprocal renorm rsqrt sinh softmax.int softplus sum sum.dim_IntList tan
"""


@contextlib.contextmanager
def emulated(dtype: torch.dtype | None) -> Iterator[None]:
    """Without a `dtype`, it takes that of the caller's own autocast, if there is any."""
    ambient = (torch.get_autocast_dtype(x) for x in ("cuda", "cpu") if torch.is_autocast_enabled(x))
    if (dtype := dtype or next(ambient, None)) is None:
        yield
        return
    with _torch.scoped_library("aten", "IMPL") as library, torch.autocast("cpu", dtype):
        for name in _IN_FLOAT32.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if not op.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCPU):
                library.impl(op, functools.partial(_in_float32, op), "AutocastCPU")
        yield


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(x: Tensor) -> Tensor:
        return x.float() if x.is_floating_point() and x.itemsize < 4 else x

    with _torch.DisableAutocast():
        return op(*pytree.tree_map_only(Tensor, widened, args), **kwargs)
