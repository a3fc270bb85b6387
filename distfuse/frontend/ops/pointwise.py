"""Ops that compute each element from the operands' elements at the same index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from distfuse.frontend.promotion import common, converted, floating, like, promoted
from distfuse.frontend.registry import operator, recorded
from distfuse.frontend.tracer import Operand, ScalarValue, Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Function, Where

Rule = Callable[[Tracer, Sequence[Operand]], DType]
Result = Value | ScalarValue


def _apply(b: Tracer, function: Function, rule: Rule, *operands: Operand) -> Result:
    return like(compose.apply(b, function, *converted(b, operands, rule(b, operands))), operands)


def _unary(name: str, function: Function, rule: Rule) -> None:
    @recorded(f"ops.{name}")
    def op(b: Tracer, arg: Operand, /) -> Result:
        return _apply(b, function, rule, arg)


def _binary(name: str, function: Function, rule: Rule) -> None:
    @recorded(f"ops.{name}")
    def op(b: Tracer, left: Operand, right: Operand, /) -> Result:
        return _apply(b, function, rule, left, right)


for _function in (
    fn.EXP,
    fn.LOG,
    fn.SQRT,
    fn.RSQRT,
    fn.SIN,
    fn.COS,
    fn.TANH,
    fn.ERF,
    fn.RECIPROCAL,
    fn.SIGMOID,
):
    _unary(_function.name, _function, floating)
_unary("neg", fn.NEG, promoted)
_unary("abs", fn.ABS, common)

for _function in (fn.ADD, fn.SUB, fn.MUL, fn.DIV, fn.POW, fn.MAXIMUM, fn.MINIMUM):
    _binary(_function.name, _function, promoted)
for _function in (fn.EQ, fn.NE, fn.LT, fn.LE, fn.GT, fn.GE):
    _binary(_function.name, _function, promoted)
_binary("truediv", fn.DIV, floating)


@operator
def relu(b: Tracer, arg: Operand, /) -> Result:
    return like(compose.apply(b, fn.MAXIMUM, b.value(arg), 0), [arg])


@operator
def silu(b: Tracer, arg: Operand, /) -> Result:
    (x,) = converted(b, [arg], floating(b, [arg]))
    return like(compose.cast(b, b.add(fn.MUL, x, b.add(fn.SIGMOID, x)), b.value(arg).dtype), [arg])


@operator
def where(b: Tracer, condition: Operand, left: Operand, right: Operand, /) -> Result:
    b.require_category(b.value(condition).dtype, Category.BOOL)
    choices = converted(b, [left, right], common(b, [left, right]))
    return like(compose.apply(b, Where(), b.value(condition), *choices), [condition, left, right])


@operator
def cast(b: Tracer, arg: Operand, dtype: DType) -> Result:
    return like(compose.cast(b, b.value(arg), dtype), [arg])
