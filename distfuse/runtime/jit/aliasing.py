"""Finds arguments that share memory, which matters once one of them is written to."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch


def overlapping(arguments: Sequence[object], updated: Set[int]) -> frozenset[int]:
    """The positions of tensors whose spans meet, directly or not, that of an updated one."""
    spans = sorted(
        (x.data_ptr(), _span(x), k) for k, x in enumerate(arguments) if isinstance(x, torch.Tensor)
    )
    runs: list[list[int]] = []
    end = 0
    for start, length, position in spans:
        if length and start < end:
            runs[-1].append(position)
        elif length:
            runs.append([position])
        end = max(end, start + length)
    return frozenset(k for run in runs if len(run) > 1 and not updated.isdisjoint(run) for k in run)


def overlaps_itself(x: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride < reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


def _span(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))) * x.itemsize
