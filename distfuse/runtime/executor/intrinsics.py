"""The helpers that a generated host function calls, to allocate, check and copy tensors.

`host_function` binds them in the function's scope. They run on every call, so they do little.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from distfuse import _torch
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.errors import DistfuseError
from distfuse.ir.expr import Int, Symbol, memoised, substitute

# This takes half the time of `torch.empty_strided`, but allocates only on the current device.
quick_empty = _torch.empty_strided_cuda
# This takes a third of the time of `as_strided`, but autograd does not know the result as a view.
quick_view = _torch.reinterpret_tensor


def empty_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Returns the caller's current stream, and the side stream that overlaps with it."""
    current = torch.cuda.current_stream(device)
    return current, _side_stream(current)


@functools.cache
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """A stream always gets the same one, because the allocator keeps a pool for each stream."""
    return torch.cuda.Stream(main.device)


def evaluator(sizes: Sequence[Symbol], *values: int) -> Callable[[Int], Int]:
    return functools.partial(substitute, values=dict(zip(sizes, values)))


def checked(
    tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, operator: str
) -> torch.Tensor:
    """Returns a fallback op's result, aligned, or raises if its shape or dtype is not as planned.

    Kernels could otherwise read past its end.
    """
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise DistfuseError(
            f"{operator} returned {tensor.dtype}{list(tensor.shape)}, but its fake implementation "
            f"promised {dtype}{list(shape)}."
        )
    return tensor.clone() if tensor.data_ptr() % MAX_ACCESS_BYTES else tensor


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Copies a library's result if its strides are not the planned ones, which is rare."""
    own = tensor.stride()
    if own == strides or all(n == 1 or a == b for n, a, b in zip(tensor.shape, own, strides)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@memoised
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor contiguous and aligned, copying it only if need be.

    Even the strides of axes of size 1 are made canonical, because libraries choose kernels by them.
    """
    tensor, strides = tensor.detach(), contiguous_strides(tensor.shape)
    if tensor.is_contiguous() and tensor.data_ptr() % MAX_ACCESS_BYTES == 0:
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def write_back(tensor: torch.Tensor, updated: torch.Tensor) -> None:
    """Copies `updated`, which `contiguous` returned for `tensor`, back unless it is a view."""
    if updated.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(updated)
