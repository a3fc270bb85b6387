"""The IR builder that lowering rules write to, and the table of those rules.

The modules in aten/ register their rules with `lowers`. graphs.py makes one `Lowering` for each
graph, and points it at each FX node in turn before it calls the node's rule.
"""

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
from distfuse.pytorch.lower.formulas import FormulaFinder

Operand: TypeAlias = Value | Number | Expr
# A rule takes the builder and the operator's arguments. `NotImplemented` asks for a fallback op.
Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[Any, Rule] = {}  # A key is one overload, or an operator with all its overloads.


def lowers(*targets: Any) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(targets, rule))
        return rule

    return register


class Lowering(Builder):
    """A `Builder` that also knows the current FX node, and the type of its result in PyTorch."""

    def __init__(self, meshes: tuple[Mesh, ...]) -> None:
        super().__init__()
        self.meshes, self.sizes = meshes, SymbolicSizes()
        self.node: fx.Node  # the node that is being lowered
        # Each scatter into an input, with the views through which it was made (aten/writes.py).
        self.written_through: dict[Value, list[Value]] = {}
        self.formula_finders: dict[Shape, FormulaFinder] = {}  # by the shape of the scores
        self._required: set[Value] = set()  # the conditions that are checked already
        self._unrounded: dict[Value, Value] = {}
        self.copy_in = functools.cache(self._copy_in)

    @property
    def dtype(self) -> DType:
        """The dtype of the current node's first result."""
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
        """Converts `x` to `dtype`, and widens it to the type in which its arithmetic is done."""
        if not isinstance(x, Value):
            return compose.full(self, (), x, dtype.arithmetic)
        if x.dtype is dtype and x in self._unrounded:
            return self._unrounded[x]
        is_exact = x.ndim == 0 or dtype.holds_all_of(x.dtype)
        return compose.cast(self, x if is_exact else compose.cast(self, x, dtype), dtype.arithmetic)

    def rounded(self, x: Value) -> Value:
        """Casts `x` to the node's dtype.

        If the node has a single user, `operand` gives that user the unrounded value. So a chain of
        16-bit arithmetic skips the roundings that the program did not write as casts.
        """
        result = compose.cast(self, x, self.dtype)
        if len(self.node.users) == 1 and x.dtype is self.dtype.arithmetic:
            self._unrounded[result] = x
        return result

    def require(self, condition: Value, message: str) -> None:
        """Adds an assertion, which fails the program unless all elements are true."""
        holds = compose.reduce(self, MIN, condition, tuple(range(condition.ndim)))
        if holds not in self._required:
            self._required.add(holds)
            self.add(Require(f"{self.origin}: {message}"), holds)

    def _copy_in(self, x: Value, order: Dims) -> Value:
        return self.add(Copy(order), x)
