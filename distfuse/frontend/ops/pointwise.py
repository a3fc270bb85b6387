"""Ops that compute each element from the operands' elements at the same index.

Most are declared in the tables below, by a promotion rule, the type categories that they take, and
a formula. `_apply` casts the operands by the rule, and adds the formula's primitives to the graph.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence

from distfuse.frontend.trace.promotion import common, converted, floating, like, promoted
from distfuse.frontend.trace.registry import operator, recorded
from distfuse.frontend.trace.tracer import ScalarLike, ScalarValue, TensorOrScalar, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Copy, Function, Where
from distfuse.ir.simplify import constant_in

# A promotion rule gives the type to which the operands are cast.
PromotionRule = Callable[[Tracer, Sequence[TensorOrScalar]], DType]
Formula = Function | Callable[..., Value]  # the latter takes the tracer and converted operands
Result = Value | ScalarValue

ANY = tuple(Category)
ORDERED = (Category.BOOL, Category.INTEGER, Category.FLOAT)
BITS = (Category.BOOL, Category.INTEGER)
INTEGERS = (Category.INTEGER,)


def _apply(
    b: Tracer,
    formula: Formula,
    rule: PromotionRule,
    takes: Sequence[Category],
    *operands: TensorOrScalar,
) -> Result:
    dtype = rule(b, operands)
    b.require_category(dtype, *takes)
    args = converted(b, operands, dtype)
    if isinstance(formula, Function):
        return like(compose.apply(b, formula, *args), operands)
    return like(formula(b, *args), operands)


def _unary(
    rule: PromotionRule, takes: Sequence[Category], *same_name: Function, **named: Formula
) -> None:
    def define(name: str, formula: Formula) -> None:
        @recorded(f"ops.{name}")
        def op(b: Tracer, arg: TensorOrScalar, /) -> Result:
            return _apply(b, formula, rule, takes, arg)

    for name, formula in ({f.name: f for f in same_name} | named).items():
        define(name, formula)


def _binary(
    rule: PromotionRule, takes: Sequence[Category], *same_name: Function, **named: Formula
) -> None:
    def define(name: str, formula: Formula) -> None:
        @recorded(f"ops.{name}")
        def op(b: Tracer, left: TensorOrScalar, right: TensorOrScalar, /) -> Result:
            return _apply(b, formula, rule, takes, left, right)

    for name, formula in ({f.name: f for f in same_name} | named).items():
        define(name, formula)


def _boolean(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    return DType.b8


def _full_precision(b: Tracer, operands: Sequence[TensorOrScalar]) -> DType:
    if (dtype := common(b, operands)) not in (DType.f32, DType.f64):
        raise b.error(f"it takes torch.float32 or torch.float64, not {dtype.torch}")
    return dtype


def _rounding(function: Function) -> Formula:
    return lambda b, x: x if x.dtype.category in BITS else b.add(function, x)


def _frac(b: Tracer, x: Value) -> Value:
    return b.add(fn.SUB, x, x if x.dtype.category in BITS else b.add(fn.TRUNC, x))


def _relu(b: Tracer, x: Value) -> Value:
    return compose.apply(b, fn.RELU, x, 0)


def _silu(b: Tracer, x: Value) -> Value:
    wide = compose.cast(b, x, floating(b, [x]))
    return compose.cast(b, b.add(fn.MUL, wide, b.add(fn.SIGMOID, wide)), x.dtype)


def _pow(b: Tracer, base: Value, exponent: Value) -> Value:
    if constant_in(exponent) == 3 and not exponent.ndim:  # as in PyTorch; GELU depends on its speed
        return b.add(fn.MUL, b.add(fn.MUL, base, base), base)
    return compose.apply(b, fn.POW, base, exponent)


def _bitwise_not(b: Tracer, x: Value) -> Value:
    return b.add(fn.LOGICAL_NOT if x.dtype is DType.b8 else fn.BITWISE_NOT, x)


def _equals(number: float) -> Formula:
    return lambda b, x: compose.apply(b, fn.EQ, x, number)


def _real(b: Tracer, x: Value) -> Value:
    if x.dtype.category is Category.COMPLEX:
        return b.add(fn.REAL, x)
    return b.add(Copy(), x) if x.ndim else x


def _isreal(b: Tracer, x: Value) -> Value:
    if x.dtype.category is Category.COMPLEX:
        return compose.apply(b, fn.EQ, b.add(fn.IMAG, x), 0)
    return compose.full(b, x.shape, True, DType.b8)


_unary(floating, ANY, fn.EXP, fn.EXP2, fn.EXPM1, fn.LOG, fn.LOG2, fn.LOG10, fn.LOG1P)
_unary(floating, ANY, fn.SIN, fn.COS, fn.TAN, fn.ASIN, fn.ACOS, fn.ATAN)
_unary(floating, ANY, fn.SINH, fn.COSH, fn.TANH, fn.ASINH, fn.ACOSH, fn.ATANH)
_unary(floating, ANY, fn.SQRT, fn.RSQRT, fn.RECIPROCAL, fn.SIGMOID)
_unary(floating, ANY, fn.ISFINITE, fn.ISINF, fn.ISNAN)
_unary(floating, ORDERED, fn.ERF, fn.ERFC, fn.ERFINV, fn.ERFCINV, fn.LGAMMA)
_unary(floating, ORDERED, isneginf=_equals(-math.inf), isposinf=_equals(math.inf))
_unary(promoted, ANY, fn.NEG)
_unary(common, ANY, fn.ABS, fn.LOGICAL_NOT, silu=_silu, real=_real, isreal=_isreal)
_unary(common, ORDERED, fn.SIGN, fn.SIGNBIT, frac=_frac, relu=_relu)
_unary(common, ORDERED, **{f.name: _rounding(f) for f in (fn.CEIL, fn.FLOOR, fn.ROUND, fn.TRUNC)})
_unary(common, BITS, bitwise_not=_bitwise_not)
_unary(common, [Category.COMPLEX], fn.IMAG)

_binary(promoted, ANY, fn.ADD, fn.SUB, fn.MUL, fn.DIV, fn.EQ, fn.NE, pow=_pow)
_binary(promoted, ORDERED, fn.MAXIMUM, fn.MINIMUM, fn.REMAINDER, fmod=fn.MOD)
_binary(promoted, ORDERED, fn.LT, fn.LE, fn.GT, fn.GE)
_binary(common, BITS, fn.BITWISE_AND, fn.BITWISE_OR, fn.BITWISE_XOR, mod=fn.MOD)
_binary(common, INTEGERS, fn.LEFT_SHIFT, fn.RIGHT_SHIFT, fn.GCD)
_binary(floating, ANY, truediv=fn.DIV)
_binary(floating, ORDERED, fn.ATAN2)
_binary(_full_precision, ANY, fn.NEXTAFTER)
_binary(_boolean, ANY, logical_and=fn.BITWISE_AND, logical_or=fn.BITWISE_OR)


@operator
def logical_right_shift(b: Tracer, left: TensorOrScalar, right: TensorOrScalar, /) -> Result:
    """Shifts zeros in at the top of `left`, even where the result's type is wider."""
    size = b.value(left).dtype.itemsize

    def shift(b: Tracer, x: Value, count: Value) -> Value:
        if size < x.dtype.itemsize:
            x = compose.apply(b, fn.BITWISE_AND, x, 256**size - 1)
        return compose.apply(b, fn.LOGICAL_RIGHT_SHIFT, x, count)

    return _apply(b, shift, common, INTEGERS, left, right)


def _with_scaled_term(
    b: Tracer,
    function: Function,
    start: TensorOrScalar,
    factors: Sequence[TensorOrScalar],
    scale: ScalarLike,
) -> Result:
    """Computes `function(start, product(factors) * scale)`.

    The scale does not affect the result's type, but it is not rounded to that type before use.
    """
    dtype, operands = promoted(b, [start, *factors]), [start, *factors, scale]
    if dtype.category in ORDERED:
        b.require_category(b.value(scale).dtype, *ORDERED)
    first, product, *rest = converted(b, operands, promoted(b, operands))
    for factor in rest:
        product = compose.apply(b, fn.MUL, product, factor)
    return like(compose.cast(b, compose.apply(b, function, first, product), dtype), operands)


@operator
def add_alpha(
    b: Tracer, left: TensorOrScalar, right: TensorOrScalar, alpha: ScalarLike, /
) -> Result:
    """left + right * alpha"""
    return _with_scaled_term(b, fn.ADD, left, [right], alpha)


@operator
def sub_alpha(
    b: Tracer, left: TensorOrScalar, right: TensorOrScalar, alpha: ScalarLike, /
) -> Result:
    """left - right * alpha"""
    return _with_scaled_term(b, fn.SUB, left, [right], alpha)


@operator
def addcmul(
    b: Tracer,
    arg: TensorOrScalar,
    left: TensorOrScalar,
    right: TensorOrScalar,
    value: ScalarLike,
    /,
) -> Result:
    """arg + left * right * value"""
    return _with_scaled_term(b, fn.ADD, arg, [left, right], value)


@operator
def lerp(
    b: Tracer, start: TensorOrScalar, end: TensorOrScalar, weight: TensorOrScalar, /
) -> Result:
    """start + weight * (end - start), computed from the nearer end so that both are exact."""

    def interpolate(b: Tracer, start: Value, end: Value, weight: Value) -> Value:
        span = compose.apply(b, fn.SUB, end, start)
        if weight.dtype.category not in BITS:
            is_near = compose.apply(b, fn.LT, b.add(fn.ABS, weight), 0.5)
            start = compose.apply(b, Where(), is_near, start, end)
            weight = b.add(Where(), is_near, weight, compose.apply(b, fn.SUB, weight, 1))
        return compose.apply(b, fn.ADD, start, compose.apply(b, fn.MUL, weight, span))

    return _apply(b, interpolate, promoted, ANY, start, end, weight)


@operator
def where(
    b: Tracer, condition: TensorOrScalar, left: TensorOrScalar, right: TensorOrScalar, /
) -> Result:
    if (dtype := b.value(condition).dtype) is not DType.b8:
        raise b.error(f"the condition must be torch.bool, not {dtype.torch}")
    choices = converted(b, [left, right], common(b, [left, right]))
    return like(compose.apply(b, Where(), b.value(condition), *choices), [condition, left, right])


def _for_comparing(b: Tracer, arg: TensorOrScalar, *bounds: ScalarLike) -> list[Value]:
    """Casts the operand and its bounds to a type in which no bound wraps around."""
    for operand in (arg, *bounds):
        b.require_category(b.value(operand).dtype, *ORDERED)
    dtype = b.value(arg).dtype
    return converted(b, [arg, *bounds], DType.i64 if dtype.category in BITS else dtype.arithmetic)


@operator
def clamp(b: Tracer, arg: TensorOrScalar, low: ScalarLike, high: ScalarLike, /) -> Result:
    """min(max(arg, low), high)"""
    x, least, most = _for_comparing(b, arg, low, high)
    clamped = compose.apply(b, fn.CLAMP_MAX, compose.apply(b, fn.CLAMP_MIN, x, least), most)
    return like(compose.cast(b, clamped, b.value(arg).dtype), [arg])


@operator
def threshold(b: Tracer, arg: TensorOrScalar, limit: ScalarLike, value: ScalarLike, /) -> Result:
    """value if arg <= limit else arg"""
    if b.value(limit).dtype.category is Category.FLOAT and b.value(arg).dtype.category in BITS:
        limit = ScalarValue(b.add(fn.FLOOR, b.value(limit)))
    is_low = compose.apply(b, fn.LE, *_for_comparing(b, arg, limit))
    choices = converted(b, [value, arg], b.value(arg).dtype)
    return like(compose.apply(b, Where(), is_low, *choices), [arg])


@operator
def cast(b: Tracer, arg: TensorOrScalar, dtype: DType) -> Result:
    x = b.value(arg)
    is_real = dtype.category in (Category.INTEGER, Category.FLOAT)
    if b.is_abstract and x.dtype.category is Category.COMPLEX and is_real:
        warnings.warn(f"{b.origin}: {dtype.torch} drops the imaginary part.", stacklevel=1)
    return like(compose.cast(b, x, dtype), [arg])
