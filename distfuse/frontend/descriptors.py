"""nvFuser's description of a layout: contiguity flags and a stride order."""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.ir.errors import DefinitionError


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """For each axis, whether it follows the next without a gap. None marks a broadcast axis."""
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
    """The contiguity in memory order, slowest axis first, and each axis's rank from the fastest."""
    _check(sizes, strides)
    axes = range(len(sizes))
    by_stride = iter(sorted((d for d in axes if strides[d]), key=lambda d: -strides[d]))
    order = [next(by_stride) if strides[d] else d for d in axes]
    contiguity = compute_contiguity([sizes[d] for d in order], [strides[d] for d in order])
    return contiguity, [len(order) - 1 - order.index(d) for d in axes]


def _check(sizes: Sequence[int], strides: Sequence[int]) -> None:
    if len(sizes) != len(strides):
        raise DefinitionError(
            f"The sizes {list(sizes)} and strides {list(strides)} differ in length."
        )
    if any(stride < 0 for stride in strides):
        raise DefinitionError(f"Strides cannot be negative, as in {list(strides)}.")
