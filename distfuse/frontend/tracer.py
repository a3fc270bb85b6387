"""The builder that `fd.ops` write to.

A definition is traced once as it is recorded, as a draft whose free sizes have no values: that
finds its parameters, and the errors that every call would have. Each plan then traces it again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import Category, DType, Number, category_of, widest
from distfuse.ir.errors import DefinitionError
from distfuse.ir.expr import Expr, Int
from distfuse.ir.graph import Graph, TensorType, Value, upstream
from distfuse.ir.guards import Guards, less, specialise
from distfuse.ir.ops.leaves import Input
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import Dims, Shape
from distfuse.ir.simplify import constant_in
from distfuse.mesh.propagate import mesh_of
from distfuse.runtime.definition import (
    Definition,
    NumberParameter,
    Parameter,
    Requirement,
    TensorParameter,
)


@dataclass(frozen=True, slots=True)
class ScalarValue:
    """In the graph it is a tensor without axes, but it promotes as a number."""

    value: Value


@dataclass(frozen=True, slots=True)
class VectorValue:
    entries: tuple[Scalar, ...]


# The kinds of operand that ops declare. A tensor is a `Value`.
Scalar: TypeAlias = ScalarValue | Number
Operand: TypeAlias = Value | Scalar
Extents: TypeAlias = Sequence[ScalarValue | int]  # or a vector


class Tracer(Builder):
    def __init__(
        self,
        inputs: Sequence[Input] | None = None,
        numbers: Mapping[int, Number | Expr] | None = None,
    ) -> None:
        """Without `inputs`, a draft."""
        super().__init__()
        self.is_draft = inputs is None
        self.parameters: list[Parameter] = []
        self.outputs: list[Value] = []
        self.reduced: set[Value] = set()  # these promote as tensors with axes, even with none left
        self._given, self._numbers = inputs or (), numbers or {}
        self._unknowns = Guards()

    def tensor_input(
        self, dtype: DType, declared: Sequence[int], sharding: Sharding | None, on_cpu: bool
    ) -> Value:
        shape = tuple(self.unknown() if n == -1 else n for n in declared)
        parameter = TensorParameter(self.origin, dtype, shape, sharding, on_cpu)
        value = self._input(
            parameter, Input(len(self.parameters), TensorType(dtype, shape), sharding=sharding)
        )
        return compose.cast(self, value, dtype)

    def number_input(self, dtype: DType) -> ScalarValue:
        position = len(self.parameters)
        value = self._input(
            NumberParameter(self.origin, dtype), Input(position, TensorType(dtype.widest, ()))
        )
        if position in self._numbers:
            value = self.constant(self._numbers[position], dtype.widest)
        return ScalarValue(compose.cast(self, value, dtype))

    def _input(self, parameter: Parameter, draft: Input) -> Value:
        self.parameters.append(parameter)
        return self.input(draft if self.is_draft else self._given[draft.position])

    def read(self, tensor: Value) -> Value:
        return tensor

    def definition(self, replay: Callable[[Tracer], None]) -> Definition:
        """Of a finished draft. `replay` makes the same calls on another tracer."""

        def trace(inputs: Sequence[Input], numbers: Mapping[int, Number | Expr]) -> Graph:
            replay(tracer := Tracer(inputs, numbers))
            if not tracer.outputs:
                raise DefinitionError("The definition has no outputs: name them with fd.add_output")
            return tracer.finish(tracer.outputs)

        mesh = mesh_of(self.finish(self.outputs))
        return Definition(tuple(self.parameters), self._requirements(), mesh, trace)

    def _requirements(self) -> tuple[Requirement, ...]:
        """The equalities that can be checked on the arguments alone."""
        free = {n for p in self.parameters if isinstance(p, TensorParameter) for n in p.shape}
        found: dict[frozenset[Int], Requirement] = {}
        for a, b, origin in self.assumed_equal:
            if all(isinstance(x, int) or x in free for x in (a, b)):
                found.setdefault(frozenset((a, b)), Requirement(a, b, origin))
        return tuple(found.values())

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, ScalarValue):
            return operand.value
        return (
            operand
            if isinstance(operand, Value)
            else self.constant(operand, widest(category_of(operand)))
        )

    def scalar(self, extent: Int) -> ScalarValue:
        return ScalarValue(self.constant(extent, DType.i64))

    def number(self, scalar: Scalar) -> Number | None:
        """Its value, on which the plan then depends. In a draft, None unless it is a constant."""
        if not isinstance(scalar, ScalarValue):
            return scalar
        if (constant := constant_in(scalar.value)) is not None and not isinstance(constant, Expr):
            return constant
        nodes = upstream([scalar.value])
        if self.is_draft:
            for position in (node.op.position for node in nodes if isinstance(node.op, Input)):
                parameter = self.parameters[position]
                assert isinstance(parameter, NumberParameter)
                self.parameters[position] = replace(parameter, shapes_graph=True)
            return None
        values: dict[Value, torch.Tensor] = {}
        for node in nodes:
            values[node.results[0]] = node.op.reference(specialise, *(values[a] for a in node.args))
        result: Number = values[scalar.value].item()
        return result

    def integer(self, scalar: Scalar) -> Int:
        """Like `number`, but one that is computed from sizes stays symbolic."""
        if not self.is_draft and isinstance(size := constant_in(self.value(scalar)), Expr):
            return size
        number = self.number(scalar)
        if number is None:
            return self._unknowns.size(None, -math.inf).expr
        if isinstance(number, complex) or not math.isfinite(number):
            raise self.error(f"{number} cannot be a size or an index")
        return int(number)

    def shape(self, extents: Sequence[Scalar], *, lowest: int = 0) -> Shape:
        shape = tuple(map(self.integer, extents))
        if any(less(n, lowest) for n in shape):
            raise self.error(f"the shape {list(shape)} has a size below {lowest}")
        return shape

    def computed(self, extent: Int) -> Int:
        """A draft must assume nothing about it: in a call where it is 1, it may broadcast."""
        return self.unknown() if self.is_draft and isinstance(extent, Expr) else extent

    def unknown(self) -> Expr:
        """An extent that only a call can tell."""
        return self._unknowns.size(None).expr

    def axis(self, dim: int, ndim: int) -> int:
        if not -ndim <= dim < ndim:
            raise self.error(f"there is no axis {dim} among {ndim} axes")
        return dim % ndim

    def axes(self, dims: Sequence[int], ndim: int) -> Dims:
        axes = tuple(self.axis(dim, ndim) for dim in dims)
        if len(set(axes)) < len(axes):
            raise self.error(f"{list(dims)} names an axis twice")
        return axes

    def permutation(self, dims: Sequence[int], ndim: int) -> Dims:
        if len(dims) != ndim:
            raise self.error(f"{list(dims)} must have an entry for each of {ndim} axes")
        return self.axes(dims, ndim)

    def require_category(self, dtype: DType, *allowed: Category) -> None:
        if dtype.category not in allowed:
            kinds = " or ".join(category.name.lower() for category in allowed)
            raise self.error(f"it takes {kinds} types, not {dtype.torch}")

    def require_same_dtype(self, *tensors: Value) -> None:
        if len(dtypes := dict.fromkeys(str(x.dtype.torch) for x in tensors)) > 1:
            raise self.error(f"its operands must have one dtype, not {' and '.join(dtypes)}")
