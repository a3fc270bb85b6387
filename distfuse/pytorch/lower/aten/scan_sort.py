"""Lowering rules for scans, sorts, top-k and histograms.

Whether one runs in a generated kernel or in PyTorch is decided later, by the planner.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Value
from distfuse.ir.op import Combiner
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Cast, Where
from distfuse.ir.ops.reduce import MAX, MIN, PROD, SUM
from distfuse.ir.ops.scan_sort import ArgSort, Cumulative, Histogram, InvertPermutation, TopK
from distfuse.ir.ops.views import Reshape
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.lower.lowering import RULES, Lowering, lowers

_EXACT_IN_FLOAT32 = 1 << 22  # Up to this span * bins, PyTorch's bin of an integer is the exact one.


def _scan(combiner: Combiner, b: Lowering, x: Value, dim: int, **options: Any) -> Value:
    x = compose.cast(b, compose.cast(b, x, b.dtype), b.dtype.arithmetic)
    return b.add(Cumulative(dim % x.ndim, combiner), x) if x.ndim else x


def _running_extreme(combiner: Combiner, b: Lowering, x: Value, dim: int) -> Any:
    """Gives the values alone. If the indices are read too, the call is left to PyTorch."""
    if any(y.target is not operator.getitem or (y.args[1] and y.users) for y in b.node.users):
        return NotImplemented
    return [_scan(combiner, b, x, dim), compose.full(b, x.shape, 0, DType.i64)]


RULES[aten.cumsum.default] = functools.partial(_scan, SUM)
RULES[aten.cumprod.default] = functools.partial(_scan, PROD)
RULES[aten.cummax.default] = functools.partial(_running_extreme, MAX)
RULES[aten.cummin.default] = functools.partial(_running_extreme, MIN)


def _is_sortable(x: Value) -> bool:
    is_ordered = x.dtype.category in (Category.INTEGER, Category.FLOAT)
    return x.ndim > 0 and is_ordered and compose.library_dtype(x.dtype) is x.dtype


@lowers(aten.topk.default)
def topk(
    b: Lowering, x: Value, k: Int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if not _is_sortable(x):
        return NotImplemented
    return b.add_all(TopK(dim % x.ndim, k, largest, sorted), x)


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    b: Lowering, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Any:
    if not _is_sortable(x):
        return NotImplemented
    order = b.add(ArgSort(dim % x.ndim, descending, bool(stable)), x)
    return [compose.gather(b, x, order, dim % x.ndim), order]


@lowers(markers.INVERT_PERMUTATION)
def invert_permutation(b: Lowering, order: Value, dim: int) -> Value:
    return b.add(InvertPermutation(dim), order)


@lowers(aten.histc.default)
def histc(b: Lowering, x: Value, bins: Int = 100, min: Any = 0, max: Any = 0) -> Any:
    """Takes integers, also once they are cast to floats, between given integer bounds."""
    if isinstance(x.node.op, Cast) and x.dtype in (DType.f32, DType.f64):
        (x,) = x.node.args
    if x.dtype.category is not Category.INTEGER or not isinstance(bins, int):
        return NotImplemented
    if not all(isinstance(n, int | float) and n % 1 == 0 for n in (min, max)):
        return NotImplemented
    low, span = int(min), int(max - min)
    if not 0 < span * bins <= _EXACT_IN_FLOAT32 or abs(low) > _EXACT_IN_FLOAT32 or bins < 1:
        return NotImplemented
    keys = b.add(Reshape((product(x.shape),)), compose.cast(b, x, DType.i64))
    keys = compose.apply(b, fn.SUB, keys, low) if low else keys
    if span != bins - 1:  # Otherwise each integer has its own bin.
        tests = compose.apply(b, fn.GE, keys, 0), compose.apply(b, fn.LE, keys, span)
        scaled = compose.apply(b, fn.DIV, compose.apply(b, fn.MUL, keys, bins), span)
        scaled = compose.apply(b, fn.MINIMUM, scaled, bins - 1)  # The last bin is closed.
        keys = compose.apply(b, Where(), b.add(fn.BITWISE_AND, *tests), scaled, -1)
    return b.add(Histogram(bins), keys)
