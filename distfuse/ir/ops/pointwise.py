"""Primitives that compute each element from the operands' elements at the same index."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.graph import TensorType
from distfuse.ir.op import Evaluate, Factors, Op
from distfuse.ir.shapes import Dims, Shape

if TYPE_CHECKING:
    from distfuse.ir.ops.reduce import Combiner


@dataclass(frozen=True)
class Pointwise(Op):
    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]), len(shapes))

    @abstractmethod
    def cuda(self, *dtypes: DType) -> str:
        """A C++ expression, with {0}, {1}, ... for operands of these types."""


@dataclass(frozen=True)
class Function(Pointwise):
    """Arithmetic on operands of one type. Types narrower than f32 compute in f32 and round."""

    name: str
    torch_form: Callable[..., torch.Tensor] = field(compare=False)
    cuda_form: str = field(compare=False)
    returns: DType | Callable[[DType], DType] | None = None  # None: the operands' type
    additive: bool = False  # f(a + b, c + d) = f(a, c) + f(b, d)

    def dtype(self, *operands: TensorType) -> DType:
        return self._result(operands[0].dtype)

    def _result(self, dtype: DType) -> DType:
        return self.returns(dtype) if callable(self.returns) else self.returns or dtype

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        dtype = DType(args[0].dtype)
        wide = DType.i32 if dtype is DType.b8 else dtype.arithmetic  # as in C++
        result = self.torch_form(*(arg.to(wide.torch) for arg in args))
        return result.to(self._result(dtype).torch)

    def cuda(self, *dtypes: DType) -> str:
        dtype = dtypes[0]
        if dtype.arithmetic is dtype:
            return self.cuda_form
        wide = self.cuda_form.format(*(f"cast<f32>({{{k}}})" for k in range(len(dtypes))))
        return f"cast<{dtype}>({wide})" if self._result(dtype) is dtype else wide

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
        return args[0].to(self.to.torch)

    def cuda(self, *dtypes: DType) -> str:
        return f"cast<{self.to}>({{0}})"


@dataclass(frozen=True, eq=False)
class Copy(Pointwise):
    """The same values, in a buffer of their own if they are stored."""

    order: Dims | None = None  # of the axes in memory, slowest first; None leaves it open

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]

    def cuda(self, *dtypes: DType) -> str:
        return "{0}"

    def commutes_with(self, combiner: Combiner) -> bool:
        return True

    # No two are equal, so none is merged with another.
    __eq__, __hash__ = object.__eq__, object.__hash__


def _call(
    name: str,
    arity: int = 1,
    torch_form: Callable[..., torch.Tensor] | None = None,
    returns: DType | None = None,
) -> Function:
    """The function of this name in `math.cuh`."""
    operands = ", ".join(f"{{{k}}}" for k in range(arity))
    return Function(name, torch_form or getattr(torch, name), f"{name}({operands})", returns)


def _infix(name: str, symbol: str, returns: DType | None = None) -> Function:
    return Function(name, getattr(torch, name), f"{{0}} {symbol} {{1}}", returns)


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point() or a.is_complex():
        return a / b
    # C++ leaves these two undefined and PyTorch traps; `math.cuh` defines them the same way.
    special = (b == 0) | (b == -1) if b.is_signed() else b == 0
    return torch.where(
        special, a * b, torch.div(a, b.masked_fill(special, 1), rounding_mode="trunc")
    )


def _fmod(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        return torch.fmod(a, b)
    return torch.fmod(a, b.masked_fill((b == 0) | (b.long() == -1), 1))


NEG = Function("neg", torch.neg, "-{0}", additive=True)
ADD = Function("add", torch.add, "{0} + {1}", additive=True)
SUB = Function("sub", torch.sub, "{0} - {1}", additive=True)
MUL = _infix("mul", "*")
DIV = _call("div", 2, _divide)  # integers round toward zero
POW = _call("pow", 2)
MAXIMUM, MINIMUM = _call("maximum", 2), _call("minimum", 2)
ABS = _call("abs")

EXP, LOG, SQRT, RSQRT = _call("exp"), _call("log"), _call("sqrt"), _call("rsqrt")
SIN, COS, TANH, ERF = _call("sin"), _call("cos"), _call("tanh"), _call("erf")
RECIPROCAL, SIGMOID = _call("reciprocal"), _call("sigmoid")

EQ, NE = _infix("eq", "==", DType.b8), _infix("ne", "!=", DType.b8)
LT, LE = _infix("lt", "<", DType.b8), _infix("le", "<=", DType.b8)
GT, GE = _infix("gt", ">", DType.b8), _infix("ge", ">=", DType.b8)

MOD = _call("fmod", 2, _fmod)  # has the dividend's sign
BITWISE_AND, BITWISE_OR = _infix("bitwise_and", "&"), _infix("bitwise_or", "|")
LOGICAL_NOT = Function("logical_not", torch.logical_not, "!cast<b8>({0})", DType.b8)
ISNAN = Function("isnan", torch.isnan, "{0} != {0}", DType.b8)

# The first two take complex operands only.
REAL = Function("real", torch.real, "{0}.re", lambda dtype: dtype.real, additive=True)
IMAG = Function("imag", torch.imag, "{0}.im", lambda dtype: dtype.real, additive=True)
COMPLEX = Function("complex", torch.complex, "complex({0}, {1})", lambda dtype: dtype.as_complex)
