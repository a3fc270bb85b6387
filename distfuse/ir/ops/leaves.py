"""Primitives without operands, at which every graph starts: inputs, constants and iotas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Expr, Int
from distfuse.ir.op import Evaluate, Factors, Op
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.tensor_type import TensorType

# The `Input` positions of the RNG state, which is passed after the user's arguments.
SEED, OFFSET = -2, -1


@dataclass(frozen=True)
class Leaf(Op):
    def factors(self, *shapes: Shape) -> Factors:
        return Factors((), ((None,) * len(self.types()[0].shape),))


@dataclass(frozen=True)
class Input(Leaf):
    """An argument of the program. `layout` is that of this rank's shard, or None for a number."""

    position: int
    type: TensorType
    layout: Layout | None = None
    alignment: int = 16  # of its address, in bytes
    sharding: Sharding | None = None

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (self.type,)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        raise AssertionError("the caller supplies inputs")

    def __str__(self) -> str:
        return f"Input[{self.position}{f', {self.sharding}' if self.sharding else ''}]"


@dataclass(frozen=True, eq=False)
class Constant(Leaf):
    """A scalar that is either a number or an expression of the call's sizes."""

    value: Number | Expr
    of: DType

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.of, ()),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        number = evaluate(self.value) if isinstance(self.value, Expr) else self.value
        return torch.tensor(number, dtype=self.of.torch, device="cpu")

    def _key(self) -> tuple[object, DType]:
        # Numbers are compared as text, since 0.0 == -0.0 and nan != nan.
        return (self.value if isinstance(self.value, Expr) else repr(self.value), self.of)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return f"Constant[{self.value}]"


@dataclass(frozen=True)
class Iota(Leaf):
    """The vector 0, 1, ..., length - 1."""

    length: Int

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(DType.i64, (self.length,)),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return torch.arange(evaluate(self.length), device="cpu")
