"""Lowering rules for elementwise operators, casts and factories.

PyTorch's type promotion is not restated here: a rule takes its result's dtype from the traced node
(`Lowering.dtype`), and converts the operands to it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import fx

from distfuse import _torch
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Function, Where
from distfuse.ir.ops.views import Permute
from distfuse.ir.simplify import constant_in
from distfuse.pytorch.fx.fx_meta import aten, example, operator_of, order_of, prims
from distfuse.pytorch.lower.lowering import RULES, Lowering, Operand, lowers

_ARITHMETIC = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor cos cosh erf erfc
    erfinv exp exp2 expm1 gcd lgamma log log10 log1p log2 maximum minimum mul neg reciprocal
    rsqrt sigmoid sign sin sinh sqrt tan tanh
"""
_LARGEST_ROUNDED_TO_E4M3 = 464  # halfway between 448 and the next step
_ROOTS = {0.5: fn.SQRT, -0.5: fn.RSQRT, -1: fn.RECIPROCAL}


def _arithmetic(function: Function, b: Lowering, *operands: Operand) -> Value:
    """Applies the function after converting the operands to the result's type."""
    return b.rounded(compose.apply(b, function, *(b.operand(x, b.dtype) for x in operands)))


def _division(function: Function, b: Lowering, x: Operand, y: Operand) -> Value:
    _check_divisor(b, y)
    return _arithmetic(function, b, x, y)


def _check_divisor(b: Lowering, y: Operand) -> None:
    """Eager refuses to divide integers by zero, though only on a CPU."""
    is_checked = b.dtype.category is Category.INTEGER and example(b.node).is_cpu
    if is_checked and constant_in(divisor := b.operand(y, b.dtype)) in (None, 0):
        b.require(compose.apply(b, fn.NE, divisor, 0), "ZeroDivisionError")


def _comparison(function: Function, b: Lowering, *operands: Operand) -> Value:
    first, second = fx.map_arg(b.node.args, example)
    if not isinstance(second, torch.Tensor):
        second = b.sizes(second)
        second = second if isinstance(second, bool | float | complex) else 0
    dtype = DType(torch.result_type(first, second))  # type: ignore[arg-type]
    return compose.apply(b, function, *(_as(b, x, dtype) for x in operands))


def _logical(function: Function, b: Lowering, *operands: Value) -> Value:
    return compose.apply(b, function, *(compose.cast(b, x, DType.b8) for x in operands))


def _rounding(function: Function, b: Lowering, x: Value) -> Value:
    return b.add(function, x) if x.dtype.category is Category.FLOAT else x


def _test(function: Function, b: Lowering, x: Value) -> Value:
    return b.add(function, x if x.dtype.category >= Category.FLOAT else _as(b, x, DType.f32))


def _as(b: Lowering, x: Operand, dtype: DType) -> Value:
    return compose.cast(b, x, dtype) if isinstance(x, Value) else compose.full(b, (), x, dtype)


for _family, _names in (
    (_arithmetic, _ARITHMETIC),
    (_comparison, "eq ne lt le gt ge"),
    (_rounding, "ceil floor trunc"),
    (_test, "isnan isinf signbit"),
):
    for _name in _names.split():
        RULES[getattr(aten, _name)] = functools.partial(_family, getattr(fn, _name.upper()))
RULES |= {
    aten.fmod: functools.partial(_division, fn.MOD),
    aten.remainder: functools.partial(_division, fn.REMAINDER),
    aten.bitwise_left_shift: functools.partial(_arithmetic, fn.LEFT_SHIFT),
    aten.bitwise_right_shift: functools.partial(_arithmetic, fn.RIGHT_SHIFT),
    aten.round.default: functools.partial(_rounding, fn.ROUND),
    aten.logical_and: functools.partial(_logical, fn.BITWISE_AND),
    aten.logical_or: functools.partial(_logical, fn.BITWISE_OR),
    aten.logical_xor: functools.partial(_logical, fn.BITWISE_XOR),
    aten.logical_not: functools.partial(_logical, fn.LOGICAL_NOT),
    aten.abs: lambda b, x: b.add(fn.ABS, x),
}


@lowers(aten.add, aten.sub)
def add(b: Lowering, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    x, y, scale = (b.operand(z, b.dtype) for z in (x, y, alpha))
    y = y if constant_in(scale) == 1 else compose.apply(b, fn.MUL, y, scale)
    function = fn.ADD if operator_of(b.node) is aten.add else fn.SUB
    return b.rounded(compose.apply(b, function, x, y))


@lowers(aten.div)
def div(b: Lowering, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode and b.dtype.category is not Category.INTEGER:
        return NotImplemented
    if rounding_mode != "floor":
        return _division(fn.DIV, b, x, y)
    _check_divisor(b, y)
    x, y = b.operand(x, b.dtype), b.operand(y, b.dtype)
    differs = compose.apply(b, fn.NE, *(compose.apply(b, f, x, y) for f in (fn.MOD, fn.REMAINDER)))
    return b.add(fn.SUB, compose.apply(b, fn.DIV, x, y), compose.cast(b, differs, b.dtype))


@lowers(aten.floor_divide)
def floor_divide(b: Lowering, x: Operand, y: Operand) -> Any:
    return div(b, x, y, rounding_mode="floor")


@lowers(aten.pow)
def power(b: Lowering, base: Operand, exponent: Operand) -> Value:
    if exponent in _ROOTS and b.dtype.category is Category.FLOAT:
        return _arithmetic(_ROOTS[exponent], b, base)  # type: ignore[index]
    if exponent == 3:
        x = b.operand(base, b.dtype)
        return b.rounded(b.add(fn.MUL, b.add(fn.MUL, x, x), x))
    return _arithmetic(fn.POW, b, base, exponent)


@lowers(aten.bitwise_not)
def bitwise_not(b: Lowering, x: Value) -> Value:
    return b.add(fn.LOGICAL_NOT if x.dtype is DType.b8 else fn.BITWISE_NOT, x)


@lowers(aten.clamp.default)
def clamp(b: Lowering, x: Value, min: float | None = None, max: float | None = None) -> Value:
    """Takes the case that fx/decompositions.py leaves whole."""
    for function, bound in ((fn.CLAMP_MIN, min), (fn.CLAMP_MAX, max)):
        x = x if bound is None else compose.apply(b, function, x, b.operand(bound, b.dtype))
    return x


@lowers(aten.where)
def where(b: Lowering, condition: Value, x: Operand, y: Operand) -> Value:
    choices = _as(b, x, b.dtype), _as(b, y, b.dtype)
    return compose.apply(b, Where(), _as(b, condition, DType.b8), *choices)


@lowers(aten._to_copy, prims.convert_element_type)
def convert(b: Lowering, x: Value, *args: Any, **options: Any) -> Any:
    if b.dtype is x.dtype:
        return clone(b, x)
    if b.dtype is DType.f8e4m3 and not _saturates():  # The IR's cast always does.
        x = compose.cast(b, x, DType.f32)
        overflows = compose.apply(b, fn.GT, b.add(fn.ABS, x), _LARGEST_ROUNDED_TO_E4M3)
        x = compose.apply(b, Where(), overflows, compose.full(b, (), math.nan, x.dtype), x)
    return compose.cast(b, x, b.dtype)


@functools.cache
def _saturates() -> bool:
    """Whether PyTorch casts what is too large for float8_e4m3fn to 448. Up to 2.11 it gives NaN."""
    with _torch.disable_current_modes():
        return not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()


@lowers(aten.clone, aten.lift_fresh_copy)
def clone(b: Lowering, x: Value, **options: Any) -> Value:
    """Copies only if the layout changes, which the views that follow usually rely on."""
    source, result = example(b.node.all_input_nodes[0]), example(b.node)
    if order_of(source) == (order := order_of(result)):
        return x
    is_for_reshape = all(user.target is aten._unsafe_view.default for user in b.node.users)
    if is_for_reshape and isinstance(op := x.node.op, Permute):
        # With its producer's axes, the copy can also fuse with a kernel that reduces.
        return b.add(op, b.copy_in(x.node.args[0], tuple(op.dims[d] for d in order)))
    return b.copy_in(x, order)


@lowers(aten.copy)
def copy(b: Lowering, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return compose.broadcast_to(b, compose.cast(b, source, b.dtype), target.shape)


def _constant(number: int, b: Lowering, *args: Any, **options: Any) -> Value:
    return compose.full(b, b.shape, number, b.dtype)


for _number, _name in ((0, "empty"), (0, "zeros"), (1, "ones")):
    for _form in ("{}", "{}_like", "new_{}"):
        RULES[getattr(aten, _form.format(_name))] = functools.partial(_constant, _number)
for _name in ("empty_strided", "new_empty_strided", "empty_permuted", "zero"):
    RULES[getattr(aten, _name)] = functools.partial(_constant, 0)


@lowers(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
def full(b: Lowering, *args: Any, **options: Any) -> Value:
    return compose.full(b, b.shape, args[-1], b.dtype)


@lowers(aten.arange)
def arange(b: Lowering, *bounds: Operand, **options: Any) -> Value:
    start, _, step = (0, 0, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if b.dtype.category is Category.INTEGER:  # PyTorch truncates these, not the results
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    return iota(b, start=start, step=step)


@lowers(prims.iota)
def iota(b: Lowering, *length: Any, start: Operand, step: Operand, **options: Any) -> Value:
    wide = DType.f64 if isinstance(start, float) or isinstance(step, float) else DType.i64
    x = compose.cast(b, b.add(Iota(*b.shape)), wide)
    x = x if step == 1 else compose.apply(b, fn.MUL, x, step)
    return x if start == 0 else compose.apply(b, fn.ADD, x, start)
