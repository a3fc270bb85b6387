"""Shapes, the indices into them, and their layouts in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from distfuse.ir.expr import Int, memoised, product, total
from distfuse.ir.guards import current, equal, less

Shape: TypeAlias = tuple[Int, ...]
Index: TypeAlias = tuple[Int, ...]
Dims: TypeAlias = tuple[int, ...]


def flatten(index: Sequence[Int], shape: Sequence[Int]) -> Int:
    """The position of an element in row-major order."""
    parts = [i * product(shape[d + 1 :]) for d, i in enumerate(index) if i != 0]
    return parts[0] if len(parts) == 1 else total(parts)


def unflatten(position: Int, shape: Sequence[Int]) -> Index:
    """The inverse of `flatten`, for a position that is in range."""
    if 0 in shape:
        return (0,) * len(shape)
    index: list[Int] = []
    for d, extent in enumerate(shape):
        digit = position // product(shape[d + 1 :])
        leading = product(shape[:d]) == 1
        index.append(0 if extent == 1 else digit if leading else digit % extent)
    return tuple(index)


@memoised
def reshape_groups(source: Shape, target: Shape) -> tuple[tuple[Dims, Dims], ...]:
    """The shortest runs of axes that hold the same elements in both shapes. Ones are left out."""
    left, right = ([d for d, n in enumerate(shape) if n != 1] for shape in (source, target))
    groups: list[tuple[Dims, Dims]] = []
    if not equal(product(source), 0):
        i = j = 1
        while i <= len(left) and j <= len(right):
            a, b = product(source[d] for d in left[:i]), product(target[d] for d in right[:j])
            if equal(a, b):
                groups.append((tuple(left[:i]), tuple(right[:j])))
                left, right, i, j = left[i:], right[j:], 1, 1
            elif less(a, b):
                i += 1
            else:
                j += 1
    return (*groups, (tuple(left), tuple(right))) if left or right else tuple(groups)


@memoised
def reindex(index: Index, shape: Shape, other: Shape) -> Index:
    """The index in `other` of the element that has the same row-major position."""
    result: list[Int] = [0] * len(other)
    for dims, other_dims in reshape_groups(shape, other):
        if len(dims) == len(other_dims) == 1:
            result[other_dims[0]] = index[dims[0]]
            continue
        position = flatten(pick(index, dims), pick(shape, dims))
        for d, i in zip(other_dims, unflatten(position, pick(other, other_dims)), strict=True):
            result[d] = i
    return tuple(result)


def pick(entries: Sequence[Int], dims: Dims) -> tuple[Int, ...]:
    return tuple([entries[d] for d in dims])


def with_entry(entries: Sequence[Int], dim: int, *new: Int) -> tuple[Int, ...]:
    """A shape or an index, with `new` in place of its entry at `dim`."""
    return (*entries[:dim], *new, *entries[dim + 1 :])


def inverse(permutation: Dims) -> Dims:
    return tuple(map(permutation.index, range(len(permutation))))


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a tensor's elements lie, counted in elements from the start of a buffer."""

    strides: tuple[Int, ...]
    offset: Int = 0

    @staticmethod
    def dense(shape: Shape, order: Dims | None = None) -> Layout:
        """Without gaps. `order` lists the axes from slowest to fastest; None is row-major."""
        order = tuple(range(len(shape))) if order is None else order
        strides = {d: product(shape[e] for e in order[k + 1 :]) for k, d in enumerate(order)}
        return Layout(tuple(strides[d] for d in range(len(shape))))

    def is_dense(self, shape: Shape, order: Dims | None = None) -> bool:
        wanted = Layout.dense(shape, order).strides
        return all(n == 1 or a == b for n, a, b in zip(shape, self.strides, wanted, strict=True))

    def order(self) -> Dims:
        """The axes from slowest to fastest, in this call."""
        return tuple(sorted(range(len(self.strides)), key=lambda d: -current(self.strides[d])))

    def address(self, index: Index) -> Int:
        return _address(index, self.strides, self.offset)


@memoised
def _address(index: Index, strides: tuple[Int, ...], offset: Int) -> Int:
    return total([offset, *(i * s for i, s in zip(index, strides, strict=True))])
