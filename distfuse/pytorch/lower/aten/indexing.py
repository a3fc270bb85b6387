"""Lowering rules for operators that take indices from tensors.

They become the IR's gather and scatter. As in eager, an index out of range is an error, so each
rule also adds an assertion, unless fx/experts/index_ranges.py has shown that it holds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Value
from distfuse.ir.guards import equal, less
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.shapes import Dims, Shape, inverse, pick, with_entry
from distfuse.pytorch.fx.experts import index_ranges
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.lower.aten import writes
from distfuse.pytorch.lower.lowering import RULES, Lowering, Operand, lowers


def _checked(b: Lowering, index: Value, extent: Int, *, wraps: bool = False) -> Value:
    index = compose.cast(b, index, DType.i64)
    if index_ranges.is_in_range(b.node):
        return index
    if wraps:
        from_end = compose.apply(b, fn.ADD, index, extent)
        index = b.add(Where(), compose.apply(b, fn.LT, index, 0), from_end, index)
    tests = compose.apply(b, fn.GE, index, 0), compose.apply(b, fn.LT, index, extent)
    b.require(b.add(fn.BITWISE_AND, *tests), "an index is out of range")
    return index


@dataclass(frozen=True)
class _Table:
    """Reduces advanced indexing to a gather or scatter of whole rows of a table.

    The indexed axes `dims` of `x` are moved to the front and flattened into one, and their indices
    are combined into one row number. For x of [A, B, C], `x[i, :, j]` reads the rows `i * C + j` of
    a table of [A * C, B].
    """

    b: Lowering
    x: Value
    dims: Dims
    rows: Value  # the index, of any shape
    indices: tuple[Value, ...] = ()  # for each of `dims`, if `x` may be written in place

    @staticmethod
    def of(b: Lowering, x: Value, indices: Sequence[Value | None], *, wraps: bool) -> _Table:
        given = {d: _checked(b, i, x.shape[d], wraps=wraps) for d, i in enumerate(indices) if i}
        rows, *others = given.values()
        for extent, index in zip(pick(x.shape, tuple(given)[1:]), others):
            rows = compose.apply(b, fn.ADD, compose.apply(b, fn.MUL, rows, extent), index)
        return _Table(b, x, tuple(given), rows, tuple(given.values()))

    @property
    def _rest(self) -> Dims:
        return tuple(d for d in range(self.x.ndim) if d not in self.dims)

    @property
    def _shape(self) -> Shape:
        """The shape of the selected rows, with the index's axes first."""
        return (*self.rows.shape, *pick(self.x.shape, self._rest))

    @property
    def _placement(self) -> Dims:
        """The permutation from `_shape` to PyTorch's result.

        If the indexed axes are adjacent, the index's axes take their place. Otherwise they stay in
        front.
        """
        count, first = self.rows.ndim, self.dims[0]
        ahead = first if self.dims[-1] - first < len(self.dims) else 0
        axes = range(len(self._shape))
        return (*axes[count : count + ahead], *axes[:count], *axes[count + ahead :])

    def _flat(self, *, stored: bool = False) -> tuple[Value, Value]:
        b, rest = self.b, pick(self.x.shape, self._rest)
        moved = b.add(Permute(self.dims + self._rest), self.x)
        table = b.add(Reshape((product(pick(self.x.shape, self.dims)), *rest)), moved)
        index = b.add(Reshape((product(self.rows.shape),)), self.rows)
        index = b.copy_in(index, (0,)) if stored else index  # Or its broadcast is stored.
        return table, compose.broadcast_to(b, index, (*index.shape, *rest), (0,))

    def _coordinates(self) -> list[writes.Coordinate]:
        """Returns where the elements of `_shape` lie along each axis of `x`."""
        at: dict[int, writes.Coordinate] = {
            d: writes.Window(axis) for axis, d in enumerate(self._rest, self.rows.ndim)
        }
        for d, index in zip(self.dims, self.indices):
            at[d] = self.b.add(Reshape((*index.shape, *[1] * len(self._rest))), index)
        return [at[d] for d in range(self.x.ndim)]

    def read(self) -> Value:
        rows = compose.gather(self.b, *self._flat(), 0)
        return self.b.add(Permute(self._placement), self.b.add(Reshape(self._shape), rows))

    def has_few_rows(self) -> bool:
        """Whether `summed` pays. It is unsafe on a mesh, whose ranks may choose other places."""
        count = product(pick(self.x.shape, self.dims))
        return not self.b.meshes and less(2 * product(self.rows.shape), count)

    def summed(self, values: Value) -> tuple[Value, Value, Value]:
        """Sums the values for each row in a small table, at the place of one of the row's indices.

        It returns that table, each index's place in it, and each row's place or else -1.
        """
        b, count = self.b, product(self.rows.shape)
        flat = b.add(Reshape((count,)), self.rows)
        nowhere = compose.full(b, (product(pick(self.x.shape, self.dims)),), 0, DType.i64)
        places = compose.apply(b, fn.ADD, b.add(Iota(count)), 1)
        of_row = compose.scatter(b, nowhere, flat, places, 0, adds=False)
        of_index = b.add(Reshape(self.rows.shape), compose.gather(b, of_row, flat, 0))
        of_index, of_row = (compose.apply(b, fn.SUB, x, 1) for x in (of_index, of_row))
        zeros = compose.full(b, (count, *pick(self.x.shape, self._rest)), 0, values.dtype)
        return _Table(b, zeros, (0,), of_index).written(values, adds=True), of_index, of_row

    def written(self, values: Value, *, adds: bool) -> Value:
        b, order = self.b, self.dims + self._rest
        shape = pick(self._shape, self._placement)
        values = b.add(Reshape(values.shape[max(values.ndim - len(shape), 0) :]), values)
        spread = compose.broadcast_to(b, compose.cast(b, values, self.x.dtype), shape)
        rows = b.add(Permute(inverse(self._placement)), spread)
        if self.indices and (
            result := writes.write(b, self.x, self._coordinates(), rows, adds=adds)
        ):
            return result
        if adds and self.indices and writes.is_to_input(b, self.x) and self.has_few_rows():
            # No atomic adds in this type, so each row's sum is found first, and then assigned.
            wide = rows.dtype.arithmetic
            sums, place, _ = self.summed(compose.cast(b, rows, wide))
            added = b.add(Permute(self._placement), _Table(b, sums, (0,), place).read())
            total = b.add(fn.ADD, compose.cast(b, self.read(), wide), added)
            return self.written(total, adds=False)
        table, index = self._flat(stored=True)
        table = compose.scatter(b, table, index, b.add(Reshape(index.shape), rows), 0, adds=adds)
        return b.add(Permute(inverse(order)), b.add(Reshape(pick(self.x.shape, order)), table))


def _are_positions(indices: Sequence[Value | None]) -> bool:
    """Returns whether all indices are integers, and none is a mask."""
    return all(
        i.dtype.category is Category.INTEGER and i.dtype is not DType.u8 for i in indices if i
    )


def _may_scatter() -> bool:
    """The IR's scatter adds in no fixed order, so deterministic mode needs PyTorch's."""
    return not torch.are_deterministic_algorithms_enabled()


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Lowering, x: Value, indices: Sequence[Value | None]) -> Any:
    return (
        _Table.of(b, x, indices, wraps=True).read() if _are_positions(indices) else NotImplemented
    )


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(
    b: Lowering, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Any:
    if not (_are_positions(indices) and _may_scatter()):
        return NotImplemented
    return _Table.of(b, x, indices, wraps=True).written(values, adds=accumulate)


@lowers(aten.index_select.default)
def index_select(b: Lowering, x: Value, dim: int, index: Value) -> Any:
    if not x.ndim:
        return NotImplemented
    rows = b.add(Reshape((product(index.shape),)), index)
    return _Table.of(b, x, [*[None] * (dim % x.ndim), rows], wraps=False).read()


@lowers(aten.index_copy.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_copy(b: Lowering, x: Value, dim: int, index: Value, source: Operand) -> Any:
    """Also lowers `index_fill`. What eager refuses goes to a fallback op, for eager's error."""
    if not (x.ndim and index.ndim <= 1 and index.dtype is DType.i64 and _may_scatter()):
        return NotImplemented
    dim, rows = dim % x.ndim, b.add(Reshape((product(index.shape),)), index)
    fills = b.node.target is not aten.index_copy.default
    shape = () if fills else with_entry(x.shape, dim, *rows.shape)
    if not isinstance(source, Value):
        source = compose.full(b, (), source, x.dtype)
    if source.dtype is not x.dtype or source.ndim != len(shape):
        return NotImplemented
    if not all(map(equal, source.shape, shape)):
        return NotImplemented
    return _Table.of(b, x, [*[None] * dim, rows], wraps=fills).written(source, adds=False)


@lowers(aten.embedding.default)
def embedding(b: Lowering, weight: Value, index: Value, *options: Any) -> Value:
    return _Table.of(b, weight, [index], wraps=False).read()


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    b: Lowering, gradient: Value, index: Value, count: Int, padding: Int, by_frequency: bool
) -> Any:
    if by_frequency or not _may_scatter():
        return NotImplemented
    index = compose.cast(b, index, DType.i64)
    if padding != -1:  # a scatter skips what is out of range
        index = compose.apply(b, Where(), compose.apply(b, fn.EQ, index, padding), -1, index)
    table = _Table(b, compose.full(b, b.shape, 0, b.dtype), (0,), index)
    if not table.has_few_rows():
        return table.written(gradient, adds=True)
    sums, _, place_of_row = table.summed(compose.cast(b, gradient, b.dtype))  # Most rows stay zero.
    return _Table(b, sums, (0,), place_of_row).read()


def _cropped(b: Lowering, x: Value, shape: Shape, whole: int | None = None) -> Value:
    for dim, extent in enumerate(shape):
        x = x if dim == whole else b.add(Slice(dim, 0, extent), x)
    return x


@lowers(aten.gather.default)
def gather(b: Lowering, x: Value, dim: int, index: Value, **options: Any) -> Any:
    if not 0 < x.ndim == index.ndim:
        return NotImplemented
    dim %= x.ndim
    return compose.gather(
        b, _cropped(b, x, index.shape, dim), _checked(b, index, x.shape[dim]), dim
    )


def _scatter(b: Lowering, x: Value, dim: int, index: Value, source: Operand, *, adds: bool) -> Any:
    if not (0 < x.ndim == index.ndim and _may_scatter()):
        return NotImplemented
    if isinstance(source, Value):
        values = _cropped(b, source, index.shape)
    else:
        values = compose.full(b, index.shape, source, x.dtype)
    dim, index = dim % x.ndim, _checked(b, index, x.shape[dim])
    at = [index if d == dim else writes.Window(d) for d in range(x.ndim)]
    in_place = writes.write(b, x, at, values, adds=adds)
    return in_place or compose.scatter(b, x, index, values, dim, adds=adds)


RULES[aten.scatter_add.default] = functools.partial(_scatter, adds=True)
RULES[aten.scatter.src] = RULES[aten.scatter.value] = functools.partial(_scatter, adds=False)
