"""Finds the tensor arguments that share memory, which matters once one of them is written to.

The argument checks and `call_key` use it. It compares address ranges and strides, not elements, so
it may report an overlap between tensors that only interleave, but never misses one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence, Set

import torch

_NBYTES = operator.attrgetter("nbytes")


def overlapping(arguments: Sequence[object], updated: Set[int]) -> frozenset[int]:
    """Returns the positions of the tensors that overlap an `updated` one, and that one's too.

    Overlap is transitive here: a chain of intersecting address ranges counts as a whole.
    """
    if are_apart([x for x in arguments if isinstance(x, torch.Tensor)]):
        return frozenset()
    tensors = ((k, x) for k, x in enumerate(arguments) if isinstance(x, torch.Tensor))
    return _overlapping(((x.data_ptr(), span(x), k) for k, x in tensors), updated)


def are_apart(tensors: Sequence[torch.Tensor]) -> bool:
    """Tells whether no two of their address ranges meet, several times as quickly."""
    spans = map(_NBYTES if all(map(torch.Tensor.is_contiguous, tensors)) else span, tensors)
    return ranges_are_apart([*map(torch.Tensor.data_ptr, tensors)], spans)


def ranges_are_apart(starts: list[int], lengths: Iterable[int]) -> bool:
    ends = sorted(map(operator.add, starts, lengths))
    return all(map(operator.le, ends, sorted(starts)[1:]))


def overlap_guard(arguments: Sequence[object], updated: Set[int]) -> Callable[..., bool]:
    """Returns a function that tells whether tensors of these layouts overlap as these do."""
    spans = {k: span(x) for k, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    expected = overlapping(arguments, updated)

    def overlap_alike(*tensors: torch.Tensor) -> bool:
        starts = [*map(torch.Tensor.data_ptr, tensors)]
        if ranges_are_apart(starts, spans.values()):
            return not expected
        return _overlapping(zip(starts, spans.values(), spans), updated) == expected

    return overlap_alike


def _overlapping(spans: Iterable[tuple[int, int, int]], updated: Set[int]) -> frozenset[int]:
    runs: list[list[int]] = []
    end = 0
    for start, length, position in sorted(spans):
        if length and start < end:
            runs[-1].append(position)
        elif length:
            runs.append([position])
        end = max(end, start + length)
    return frozenset(k for run in runs if len(run) > 1 and not updated.isdisjoint(run) for k in run)


def overlaps_itself(x: torch.Tensor) -> bool:
    """Tells whether two elements may share an address, as those of an expanded tensor do."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride < reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


def span(x: torch.Tensor) -> int:
    """Returns the number of bytes from the start of the first element to the end of the last."""
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))) * x.itemsize
