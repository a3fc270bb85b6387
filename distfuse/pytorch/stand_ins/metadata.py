"""Makes the plain tensor that Dynamo traces in place of a sharded one: its metadata alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from distfuse import _torch
from distfuse._torch import DisableTorchFunctionSubclass


def without_data(
    x: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """Returns a plain tensor with the metadata and attributes of `x`, but no data."""
    with DisableTorchFunctionSubclass():
        dtype, device = dtype or x.dtype, device or x.device
        layout = {"strides": x.stride(), "storage_offset": x.storage_offset()}
        plain: Tensor = _torch.make_wrapper_subclass(
            _NoData, x.shape, **layout, dtype=dtype, device=device, requires_grad=x.requires_grad
        )
        is_parameter = isinstance(x, nn.Parameter)
        if x.requires_grad and not (is_parameter or x.is_leaf):  # Only a leaf refuses writes.
            with torch.enable_grad():
                plain = _NonLeaf.apply(  # type: ignore[no-untyped-call]
                    torch.empty(0, requires_grad=True), [plain.requires_grad_(False)]
                )
    plain.__class__, plain.__dict__ = nn.Parameter if is_parameter else Tensor, x.__dict__
    return plain


class _NoData(Tensor):
    """PyTorch makes a tensor without memory only for a class that has this method."""

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *call: Any) -> Any:
        return NotImplemented


class _NonLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]
