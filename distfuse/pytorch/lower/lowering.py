"""The builder that ATen's operators write to, and the table of those that have a rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import fx

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Expr
from distfuse.ir.graph import Value
from distfuse.ir.ops.fallback import Require
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.reduce import MIN
from distfuse.ir.placement import Mesh
from distfuse.ir.shapes import Dims, Shape
from distfuse.pytorch.fx.sizes import SymbolicSizes

Operand: TypeAlias = Value | Number | Expr
# It takes the builder and the operator's arguments. `NotImplemented` leaves the call to PyTorch.
Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[Any, Rule] = {}  # by overload, or for all of an operator's


def lowers(*targets: Any) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(targets, rule))
        return rule

    return register


class Lowering(Builder):
    def __init__(self, meshes: tuple[Mesh, ...]) -> None:
        super().__init__()
        self.meshes, self.sizes = meshes, SymbolicSizes()
        self.node: fx.Node  # that is being lowered
        self._required: set[Value] = set()  # the conditions that are checked already
        self._unrounded: dict[Value, Value] = {}
        self.copy_in = functools.cache(self._copy_in)

    @property
    def dtype(self) -> DType:
        """Of the node's first result."""
        return DType(self._example.dtype)

    @property
    def shape(self) -> Shape:
        return self.shape_of(self._example)

    @property
    def _example(self) -> torch.Tensor:
        example = self.node.meta["val"]
        first: torch.Tensor = example[0] if isinstance(example, list | tuple) else example
        return first

    def shape_of(self, example: torch.Tensor) -> Shape:
        return tuple(map(self.sizes, example.shape))

    def operand(self, x: Operand, dtype: DType) -> Value:
        """`x` in `dtype`, widened to the type that its arithmetic happens in."""
        if not isinstance(x, Value):
            return compose.full(self, (), x, dtype.arithmetic)
        if x.dtype is dtype and x in self._unrounded:
            return self._unrounded[x]
        is_exact = x.ndim == 0 or dtype.holds_all_of(x.dtype)
        return compose.cast(self, x if is_exact else compose.cast(self, x, dtype), dtype.arithmetic)

    def rounded(self, x: Value) -> Value:
        """The node's result. If it has one reader, that may skip a rounding which nobody wrote."""
        result = compose.cast(self, x, self.dtype)
        if len(self.node.users) == 1 and x.dtype is self.dtype.arithmetic:
            self._unrounded[result] = x
        return result

    def require(self, condition: Value, message: str) -> None:
        """The program fails unless all elements are true."""
        holds = compose.reduce(self, MIN, condition, tuple(range(condition.ndim)))
        if holds not in self._required:
            self._required.add(holds)
            self.add(Require(f"{self.origin}: {message}"), holds)

    def _copy_in(self, x: Value, order: Dims) -> Value:
        return self.add(Copy(order), x)
