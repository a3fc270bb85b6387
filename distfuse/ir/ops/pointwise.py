"""The elementwise primitives, each with its PyTorch reference and its C++ expression.

To add a function, declare it at the end of this file, and define it in `math.cuh` of
`codegen/include` unless it is an operator.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from distfuse.ir.dtypes import Category, DType
from distfuse.ir.op import Combiner, Evaluate, Factors, Pointwise
from distfuse.ir.ops import reference_math
from distfuse.ir.shapes import Dims, Shape
from distfuse.ir.tensor_type import TensorType

# The result's type, a function of the operands' type that gives it, or None if they are the same.
Returns: TypeAlias = DType | Callable[[DType], DType] | None


@dataclass(frozen=True)
class Function(Pointwise):
    """A function of operands of one type. Floats narrower than f32 compute in f32 and round."""

    name: str
    torch_form: Callable[..., torch.Tensor] = field(compare=False)
    cuda_form: str = field(compare=False)
    returns: Returns = None
    additive: bool = False  # f(a + b, c + d) = f(a, c) + f(b, d)
    wraps: bool = False  # Integers wrap around on overflow.

    def dtype(self, *operands: TensorType) -> DType:
        return self._result(operands[0].dtype)

    def _result(self, dtype: DType) -> DType:
        return self.returns(dtype) if callable(self.returns) else self.returns or dtype

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        dtype = DType(args[0].dtype)
        result = self._result(dtype)
        if self.additive and result.category is Category.COMPLEX:
            # PyTorch first multiplies an addend by 1 + 0j, which turns infinities into NaN.
            parts = (self.torch_form(*map(part, args)) for part in (torch.real, torch.imag))
            return torch.complex(*parts)
        wide = DType.i32 if dtype is DType.b8 else dtype.arithmetic  # as in C++
        return result.cast(self.torch_form(*(arg.to(wide.torch) for arg in args)))

    def cuda(self, *dtypes: DType) -> str:
        dtype = dtypes[0]
        if self.wraps and dtype in (DType.i32, DType.i64):
            inner = f"u{8 * dtype.itemsize}"  # C++ assumes that signed integers never overflow
        elif dtype.arithmetic is not dtype:
            inner = str(dtype.arithmetic)
        else:
            return self.cuda_form
        form = self.cuda_form.format(*(f"cast<{inner}>({{{k}}})" for k in range(len(dtypes))))
        return f"cast<{dtype}>({form})" if self._result(dtype) is dtype else form

    def commutes_with(self, combiner: Combiner) -> bool:
        return self.additive and combiner.name == "sum"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Where(Pointwise):
    def dtype(self, *operands: TensorType) -> DType:
        return operands[1].dtype

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return torch.where(*args)

    def cuda(self, *dtypes: DType) -> str:
        return "{0} ? {1} : {2}"


@dataclass(frozen=True)
class Cast(Pointwise):
    to: DType

    def dtype(self, *operands: TensorType) -> DType:
        return self.to

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return self.to.cast(args[0])

    def cuda(self, *dtypes: DType) -> str:
        return f"cast<{self.to}>({{0}})"


@dataclass(frozen=True)
class CastTerms(Cast):
    """Casts each rank's term of a partial sum, so that the ranks sum them in the new type."""


@dataclass(frozen=True)
class Scale(Pointwise):
    """Multiplies in the type of its second operand, and rounds to that of its first.

    Unlike a product with casts around it, it can be applied to each rank's term of a partial sum.
    Zeros stay zeros even if the factor is not finite, as the gradients of ignored labels do.
    """

    def factors(self, *shapes: Shape) -> Factors:
        return replace(super().factors(*shapes), scales=(1,))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        x, factor = args
        return torch.where(x == 0, x, (x.to(factor.dtype) * factor).to(x.dtype))

    def cuda(self, *dtypes: DType) -> str:
        x = f"cast<{dtypes[1]}>({{0}})"
        return f"cast<{dtypes[0]}>({x} == 0 ? {x} : {x} * {{1}})"

    def commutes_with(self, combiner: Combiner) -> bool:
        return combiner.name == "sum"


@dataclass(frozen=True, eq=False)
class Copy(Pointwise):
    """An identity op whose result gets a buffer of its own if it is stored."""

    order: Dims | None = None  # of the axes in memory, slowest first; None leaves it open

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]

    def cuda(self, *dtypes: DType) -> str:
        return "{0}"

    def commutes_with(self, combiner: Combiner) -> bool:
        return True

    # Copies compare by identity, so that common subexpression elimination never merges two.
    __eq__, __hash__ = object.__eq__, object.__hash__


def _call(
    name: str,
    arity: int = 1,
    torch_form: Callable[..., torch.Tensor] | None = None,
    returns: Returns = None,
) -> Function:
    """Declares an op that calls the function of this name in `math.cuh`."""
    operands = ", ".join(f"{{{k}}}" for k in range(arity))
    return Function(name, torch_form or getattr(torch, name), f"{name}({operands})", returns)


def _infix(name: str, symbol: str, returns: DType | None = None) -> Function:
    return Function(name, getattr(torch, name), f"{{0}} {symbol} {{1}}", returns)


def _real(dtype: DType) -> DType:
    return dtype.real


# Any type.
NEG = Function("neg", torch.neg, "-{0}", additive=True, wraps=True)
ADD = Function("add", torch.add, "{0} + {1}", additive=True, wraps=True)
SUB = Function("sub", torch.sub, "{0} - {1}", additive=True, wraps=True)
MUL = Function("mul", torch.mul, "{0} * {1}", wraps=True)
DIV = _call("div", 2, reference_math.div)  # integers round toward zero
POW = _call("pow", 2, reference_math.power)
ABS = _call("abs", returns=_real)
EQ, NE = _infix("eq", "==", DType.b8), _infix("ne", "!=", DType.b8)
ISNAN = Function("isnan", torch.isnan, "{0} != {0}", DType.b8)
LOGICAL_NOT = Function("logical_not", torch.logical_not, "!cast<b8>({0})", DType.b8)

# Any but complex. Minimum and maximum take -0 to be below 0.
LT, LE = _infix("lt", "<", DType.b8), _infix("le", "<=", DType.b8)
GT, GE = _infix("gt", ">", DType.b8), _infix("ge", ">=", DType.b8)
MAXIMUM = _call("maximum", 2, reference_math.maximum)
MINIMUM = _call("minimum", 2, reference_math.minimum)
# These compute the same values, but differ in which operand gets the gradient of a tie.
RELU, CLAMP_MIN = replace(MAXIMUM, name="relu"), replace(MAXIMUM, name="clamp_min")
CLAMP_MAX = replace(MINIMUM, name="clamp_max")
CLAMP_TIES_GET_GRADIENT = torch.__version__ < "2.14"  # as in a clamp by a number
MOD = _call("fmod", 2, reference_math.fmod)  # has the dividend's sign
REMAINDER = _call("remainder", 2, reference_math.remainder)  # has the divisor's sign
SIGN, SIGNBIT = _call("sign"), _call("signbit", returns=DType.b8)

# Bool and integers.
BITWISE_AND, BITWISE_OR = _infix("bitwise_and", "&"), _infix("bitwise_or", "|")
BITWISE_XOR = _infix("bitwise_xor", "^")

# Integers.
BITWISE_NOT = Function("bitwise_not", torch.bitwise_not, "~{0}")
LEFT_SHIFT, RIGHT_SHIFT = _call("bitwise_left_shift", 2), _call("bitwise_right_shift", 2)
LOGICAL_RIGHT_SHIFT = _call("logical_right_shift", 2, reference_math.logical_right_shift)
GCD = _call("gcd", 2, reference_math.gcd)

# Floats and complex numbers.
EXP, EXP2, LOG, LOG2, LOG10 = map(_call, ("exp", "exp2", "log", "log2", "log10"))
EXPM1, LOG1P = _call("expm1", 1, reference_math.expm1), _call("log1p", 1, reference_math.log1p)
SIN, COS, TAN = map(_call, ("sin", "cos", "tan"))
ASIN, ACOS, ATAN = _call("asin"), _call("acos", 1, reference_math.acos), _call("atan")
SINH, COSH, TANH = map(_call, ("sinh", "cosh", "tanh"))
ASINH, ACOSH, ATANH = map(_call, ("asinh", "acosh", "atanh"))
SQRT, RSQRT, RECIPROCAL, SIGMOID = map(_call, ("sqrt", "rsqrt", "reciprocal", "sigmoid"))
ISFINITE, ISINF = _call("isfinite", returns=DType.b8), _call("isinf", returns=DType.b8)

# Floats.
CEIL, FLOOR, ROUND, TRUNC = map(_call, ("ceil", "floor", "round", "trunc"))
ERF, ERFC, ERFINV, LGAMMA = map(_call, ("erf", "erfc", "erfinv", "lgamma"))
ERFCINV = _call("erfcinv", 1, reference_math.erfcinv)
ATAN2, NEXTAFTER = _call("atan2", 2), _call("nextafter", 2)
COMPLEX = _call("complex", 2, returns=lambda dtype: dtype.as_complex)

# Complex numbers.
REAL = Function("real", torch.real, "{0}.re", _real, additive=True)
IMAG = Function("imag", torch.imag, "{0}.im", _real, additive=True)
