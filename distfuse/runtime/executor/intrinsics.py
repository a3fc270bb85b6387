"""What the Python function of a host program calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.errors import DistfuseError
from distfuse.ir.expr import Int, Symbol, substitute

_INDUCTOR: Any = torch._C._dynamo.guards

quick_empty = _INDUCTOR._empty_strided_cuda  # half the time, but only on the current device
quick_view = _INDUCTOR._reinterpret_tensor  # a third of the time, but autograd knows nothing of it


def empty_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    current = torch.cuda.current_stream(device)
    return current, _side_stream(current)


@functools.cache
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """Always the same one, since the allocator keeps a pool for each stream."""
    return torch.cuda.Stream(main.device)


def evaluator(sizes: Sequence[Symbol], *values: int) -> Callable[[Int], Int]:
    return functools.partial(substitute, values=dict(zip(sizes, values)))


def checked(
    tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, operator: str
) -> torch.Tensor:
    """Kernels would read past the end of a result that is not as its operator described it."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise DistfuseError(
            f"{operator} returned {tensor.dtype}{list(tensor.shape)}, but its fake implementation "
            f"promised {dtype}{list(shape)}."
        )
    return tensor.clone() if tensor.data_ptr() % MAX_ACCESS_BYTES else tensor


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Libraries promise no layout, though they nearly always give the one that we expect."""
    own = tensor.stride()
    if own == strides or all(n == 1 or a == b for n, a, b in zip(tensor.shape, own, strides)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Aligned too. Libraries choose their kernels even by the strides of axes of size 1."""
    tensor, strides = tensor.detach(), contiguous_strides(tensor.shape)
    if tensor.is_contiguous() and tensor.data_ptr() % MAX_ACCESS_BYTES == 0:
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def write_back(tensor: torch.Tensor, updated: torch.Tensor) -> None:
    """`updated` is what `contiguous` gave for `tensor`."""
    if updated.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(updated)
