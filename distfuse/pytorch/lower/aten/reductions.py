"""Lowering rules for reductions and matmuls.

Normalisations and softmax arrive here already decomposed (fx/decompositions.py). Whether a matmul
runs in a generated kernel or in PyTorch is decided later, by the planner.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.op import Combiner
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.library import Linear, Matmul
from distfuse.ir.ops.reduce import MAX, MIN, PROD, SUM
from distfuse.ir.ops.scaled_matmul import ScaledMatmul
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.shapes import Dims, pick
from distfuse.pytorch.fx.experts.grouped_matmul import GROUPED_MM
from distfuse.pytorch.fx.fx_meta import aten, prims
from distfuse.pytorch.lower.lowering import RULES, Lowering, lowers

Axes: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dim: Axes) -> Dims:
    """Returns the axes to reduce, in order. None and an empty list both mean all of them."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(sorted(d % x.ndim for d in dims)) if dims and x.ndim else tuple(range(x.ndim))


def _shaped(b: Lowering, reduced: Value, dims: Dims) -> Value:
    return reduced if reduced.ndim == len(b.shape) else compose.restore_axes(b, reduced, dims)


def _reduce(
    combiner: Combiner, b: Lowering, x: Value, dim: Axes = None, *args: Any, **options: Any
) -> Value:
    dims = _axes(x, dim)
    return b.rounded(_shaped(b, compose.reduce(b, combiner, b.operand(x, b.dtype), dims), dims))


def _truth(combiner: Combiner, b: Lowering, x: Value, dim: Axes = None, *args: Any) -> Any:
    return NotImplemented if dim == [] else _reduce(combiner, b, compose.cast(b, x, DType.b8), dim)


for _rule, _combiner, _targets in (
    (_reduce, SUM, [aten.sum, prims.sum]),
    (_reduce, PROD, [aten.prod]),
    (_reduce, MAX, [aten.amax, aten.max.default]),
    (_reduce, MIN, [aten.amin, aten.min.default]),
    (_truth, MAX, [aten.any]),
    (_truth, MIN, [aten.all]),
):
    RULES.update(dict.fromkeys(_targets, functools.partial(_rule, _combiner)))


@lowers(aten.mean)
def mean(b: Lowering, x: Value, dim: Axes = None, *args: Any, **options: Any) -> Value:
    dims = _axes(x, dim)
    total = compose.reduce(b, SUM, b.operand(x, b.dtype), dims)
    return b.rounded(
        _shaped(b, compose.apply(b, fn.DIV, total, product(pick(x.shape, dims))), dims)
    )


@lowers(aten.var_mean.correction)
def var_mean(
    b: Lowering, x: Value, dim: Axes = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = 1 if correction is None else correction
    if correction != int(correction) or x.dtype.category is not Category.FLOAT:
        return NotImplemented
    dims = _axes(x, dim)
    pair = compose.variance_and_mean(b, b.operand(x, x.dtype), dims, int(correction))
    return [_shaped(b, result, dims) for result in pair]


@lowers(aten.var.correction)
def var(b: Lowering, *args: Any, **options: Any) -> Any:
    pair = var_mean(b, *args, **options)
    return pair if pair is NotImplemented else pair[0]


@lowers(aten.mm.default, aten.bmm.default)
def matmul(b: Lowering, left: Value, right: Value) -> Value:
    return b.add(Matmul(), left, right)


@lowers(aten.addmm.default)
def addmm(
    b: Lowering, bias: Value, x: Value, weight: Value, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    if beta != 1 or alpha != 1:
        return NotImplemented
    if bias.shape not in (weight.shape[1:], (1, weight.shape[1])):
        return compose.apply(b, fn.ADD, matmul(b, x, weight), bias)
    bias = b.add(Reshape(weight.shape[1:]), bias)
    return b.add(Linear(), x, b.add(Permute((1, 0)), weight), bias)


@lowers(aten._scaled_mm.default)
def scaled_mm(
    b: Lowering,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    """Takes scales per tensor and per row. Those per block, and float8 results, are PyTorch's."""
    scales, (rows, _), (_, columns) = (left_scale, right_scale), left.shape, right.shape
    is_scaled_in_f32 = all(x.dtype is DType.f32 for x in scales) and scale_result is None
    if not is_scaled_in_f32 or b.dtype not in (DType.f16, DType.bf16, DType.f32):
        return NotImplemented
    if all(product(x.shape) == 1 for x in scales):
        vectors = [b.add(Reshape(()), x) for x in scales]
    elif (left_scale.shape, right_scale.shape) == ((rows, 1), (1, columns)):
        vectors = [b.add(Reshape((n,)), x) for x, n in zip(scales, (rows, columns))]
    else:
        return NotImplemented
    vectors += [b.add(Reshape((columns,)), bias)] if bias else []
    return b.add(ScaledMatmul(b.dtype, use_fast_accum), left, right, *vectors)


@lowers(aten._grouped_mm.default, GROUPED_MM)
def grouped_mm(
    b: Lowering, left: Value, right: Value, offs: Value | None = None, *args: Any, **options: Any
) -> Value:
    """Tracing has refused a bias, and a result of another type."""
    return compose.grouped_matmul(b, left, right, offs) if offs else matmul(b, left, right)


@lowers(aten._scaled_grouped_mm.default)
def scaled_grouped_mm(
    b: Lowering,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    offs: Value | None = None,
    bias: None = None,
    scale_result: None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    if offs is None or left_scale.dtype is not DType.f32:
        return NotImplemented
    scales = left_scale, right_scale
    return compose.grouped_matmul(b, left, right, offs, scales, b.dtype, use_fast_accum)
