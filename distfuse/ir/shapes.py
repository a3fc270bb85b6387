"""Index arithmetic on symbolic shapes, and strided layouts in memory.

View ops use it to map indices, the planner to find strided views, and code generation to compute
addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from distfuse.ir.expr import Int, memoised, product, total
from distfuse.ir.guards import current, equal, less

Shape: TypeAlias = tuple[Int, ...]
Index: TypeAlias = tuple[Int, ...]
Dims: TypeAlias = tuple[int, ...]


def flatten(index: Sequence[Int], shape: Sequence[Int]) -> Int:
    """Returns the position of an element in row-major order."""
    parts = [i * product(shape[d + 1 :]) for d, i in enumerate(index) if i != 0]
    return parts[0] if len(parts) == 1 else total(parts)


def unflatten(position: Int, shape: Sequence[Int]) -> Index:
    """Inverts `flatten`, for a position that is in range."""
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
    """Pairs up the shortest runs of axes that hold the same elements in both shapes.

    For [6, 4, 5] and [2, 3, 20] it returns ((0,), (0, 1)) and ((1, 2), (2,)). Axes of extent 1 are
    left out.
    """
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
    """Maps an index in `shape` to the index in `other` that has the same row-major position."""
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
    """Returns a shape or an index with `new` in place of its entry at `dim`."""
    return (*entries[:dim], *new, *entries[dim + 1 :])


def inverse(permutation: Dims) -> Dims:
    return tuple(map(permutation.index, range(len(permutation))))


class Layout(NamedTuple):
    """The strides and the offset of a tensor within a buffer, counted in elements."""

    strides: tuple[Int, ...]
    offset: Int = 0

    @staticmethod
    @memoised
    def dense(shape: Shape, order: Dims | None = None) -> Layout:
        """Returns a layout without gaps. `order` has the slowest axis first; None is row-major."""
        order = tuple(range(len(shape))) if order is None else order
        strides = {d: product(shape[e] for e in order[k + 1 :]) for k, d in enumerate(order)}
        return Layout(tuple(strides[d] for d in range(len(shape))))

    def is_dense(self, shape: Shape, order: Dims | None = None) -> bool:
        wanted = Layout.dense(shape, order).strides
        return all(n == 1 or a == b for n, a, b in zip(shape, self.strides, wanted, strict=True))

    def order(self) -> Dims:
        """Returns the axes from slowest to fastest, by the strides of the current call."""
        return tuple(sorted(range(len(self.strides)), key=lambda d: -current(self.strides[d])))

    def address(self, index: Index) -> Int:
        return _address(index, self.strides, self.offset)


@memoised
def _address(index: Index, strides: tuple[Int, ...], offset: Int) -> Int:
    return total([offset, *(i * s for i, s in zip(index, strides, strict=True))])
