"""Converts sizes and strides to nvFuser's form of a layout: contiguity flags and a stride order.

The two `compute_` functions are public. Both frontends' `define_tensor` go through
`declaration`, since they may be given an example's strides.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from distfuse.frontend.data_type import DataType
from distfuse.ir.errors import DefinitionError
from distfuse.ir.placement import Sharding


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """Says for each axis whether its stride is dense, given the axes after it.

    A broadcast axis, which has size 1 or stride 0, gets None.
    """
    _check(sizes, strides)
    flags: list[bool | None] = []
    dense = 1
    for size, stride in zip(reversed(sizes), reversed(strides)):
        broadcast = size == 1 or stride == 0
        flags.append(None if broadcast else stride == dense)
        dense = dense if broadcast else stride * size
    return flags[::-1]


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """Returns the contiguity flags and the stride order.

    The flags are in memory order, with the slowest axis first. The stride order gives each axis its
    place in memory, where 0 is the fastest.
    """
    _check(sizes, strides)
    axes = range(len(sizes))
    by_stride = iter(sorted((d for d in axes if strides[d]), key=lambda d: -strides[d]))
    order = [next(by_stride) if strides[d] else d for d in axes]
    contiguity = compute_contiguity([sizes[d] for d in order], [strides[d] for d in order])
    return contiguity, [len(order) - 1 - order.index(d) for d in axes]


def declaration(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Returns the arguments to record for `define_tensor`, whose second may be strides."""
    second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
    if "strides" in kwargs or any(type(entry) is int for entry in second):
        return like_example(*args, **kwargs), {}
    return args, kwargs


def like_example(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: object = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
    sharding: Sharding | None = None,
) -> Sequence[Any]:
    """Returns `define_tensor`'s arguments in the form that has contiguity flags."""
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = [size if static_sizes or size == 1 else -1 for size in sizes]
    return shape, contiguity, dtype, is_cpu, stride_order, sharding


def _check(sizes: Sequence[int], strides: Sequence[int]) -> None:
    if len(sizes) != len(strides):
        raise DefinitionError(
            f"The sizes {list(sizes)} and strides {list(strides)} differ in length."
        )
    if any(stride < 0 for stride in strides):
        raise DefinitionError(f"Strides cannot be negative, as in {list(strides)}.")
