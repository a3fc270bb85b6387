"""The graph builder that the functions in `ops/` write to.

A definition is traced in two ways. The *abstract trace* runs once, while the definition is being
recorded. Its free sizes have no values, so it finds the parameters, and the errors that every call
would have. It ends in a `Definition` for the runtime. Each plan then traces the records again, with
the `TraceInputs` of a real call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from distfuse.frontend.trace.updates import HandleUses, Updates
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import Category, DType, Number, category_of, widest
from distfuse.ir.errors import DefinitionError
from distfuse.ir.expr import Expr, Int
from distfuse.ir.graph import Graph, Value, upstream
from distfuse.ir.guards import Guards, less, specialise
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.ir.ops.pointwise import ADD
from distfuse.ir.placement import Mesh, Sharding
from distfuse.ir.shapes import Dims, Shape
from distfuse.ir.simplify import constant_in
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.mesh_assignment import check_updates, meshes_of
from distfuse.runtime.jit.definition import (
    Definition,
    NumberParameter,
    Parameter,
    Requirement,
    TensorParameter,
    TraceInputs,
)


@dataclass(frozen=True, slots=True)
class ScalarValue:
    """A scalar. In the graph it is a tensor without axes, but it promotes as a number."""

    value: Value


@dataclass(frozen=True, slots=True)
class VectorValue:
    entries: tuple[ScalarLike, ...]


# Ops annotate their parameters with these. A tensor is a `Value`.
ScalarLike: TypeAlias = ScalarValue | Number
TensorOrScalar: TypeAlias = Value | ScalarLike
Extents: TypeAlias = Sequence[ScalarValue | int]  # A vector passes for this too.


class Tracer(Builder):
    """A `Builder` that also tracks a definition's parameters, outputs and writes to inputs."""

    def __init__(self, inputs: TraceInputs | None = None, meshes: tuple[Mesh, ...] = ()) -> None:
        """Without `inputs` the trace is abstract, and the `meshes` are not known yet."""
        super().__init__()
        self.meshes = meshes
        self.is_abstract = inputs is None
        self.parameters: list[Parameter] = []
        self.outputs: list[Value] = []
        self.handles = HandleUses()
        # The results of reductions promote as tensors with axes, even if they have none left.
        self.reduced: set[Value] = set()
        self._trace_inputs = inputs or TraceInputs((), {}, frozenset())
        self._updates = Updates(self, self._trace_inputs.overlapping)
        self._unknowns = Guards()
        self._generator: list[Value] = []
        self._random_ops = 0

    def tensor_input(
        self, dtype: DType, declared: Sequence[int], sharding: Sharding | None, on_cpu: bool
    ) -> Value:
        shape = tuple(self.unknown() if n == -1 else n for n in declared)
        parameter = TensorParameter(self.origin, dtype, shape, sharding, on_cpu)
        value = self._input(
            parameter, Input(len(self.parameters), TensorType(dtype, shape), sharding=sharding)
        )
        value = compose.cast(self, value, dtype)  # A CPU scalar arrives as a wide number.
        self._updates.add_input(value, len(self.parameters) - 1)
        return value

    def number_input(self, dtype: DType) -> ScalarValue:
        position = len(self.parameters)
        value = self._input(
            NumberParameter(self.origin, dtype), Input(position, TensorType(dtype.widest, ()))
        )
        if position in self._trace_inputs.numbers:
            value = self.constant(self._trace_inputs.numbers[position], dtype.widest)
        return ScalarValue(compose.cast(self, value, dtype))

    def _input(self, parameter: Parameter, abstract_input: Input) -> Value:
        self.parameters.append(parameter)
        return self.input(
            abstract_input
            if self.is_abstract
            else self._trace_inputs.inputs[abstract_input.position]
        )

    def read(self, tensor: Value) -> Value:
        """The value that a handle to `tensor` has now, after writes to overlapping arguments."""
        return self._updates.read(tensor)

    def is_input(self, tensor: Value) -> bool:
        return tensor in self._updates.positions

    def update(self, target: Value, value: Value) -> None:
        """Writes `value` into the buffer of an input, in that input's dtype."""
        if not self.is_input(target):
            raise self.error("only a tensor that is an input of the definition can be written to")
        problem = f"cannot write {list(value.shape)} into an input of shape {list(target.shape)}"
        if value.ndim != target.ndim:
            raise self.error(problem)
        for extent, wanted in zip(value.shape, target.shape):
            self.require_equal(extent, wanted, problem)
        self._updates.write(
            self._updates.positions[target], compose.cast(self, value, target.dtype)
        )

    def generator_state(self) -> tuple[Value, Value]:
        """Returns the seed of PyTorch's generator in this call, and a new offset for one op."""
        word = TensorType(DType.i64, ())
        self._generator = self._generator or [self.input(Input(p, word)) for p in (SEED, OFFSET)]
        seed, first = self._generator
        self._random_ops += 1
        return seed, compose.apply(self, ADD, first, self._random_ops - 1)

    def definition(self, replay: Callable[[Tracer], None]) -> Definition:
        """Finishes an abstract trace. `replay` must make the same calls on any other tracer."""

        def trace(inputs: TraceInputs) -> Graph:
            replay(tracer := Tracer(inputs, meshes))
            if not tracer.outputs and not tracer._updates.written:
                raise DefinitionError("The definition has no outputs: name them with fd.add_output")
            return tracer._graph()

        abstract = self._graph()
        parameters = tuple(
            replace(p, updated=k in self._updates.written) if isinstance(p, TensorParameter) else p
            for k, p in enumerate(self.parameters)
        )
        meshes = meshes_of(abstract)
        check_updates(abstract, meshes)
        return Definition(
            parameters, self._requirements(), meshes, lambda: abstract, self._random_ops, trace
        )

    def _graph(self) -> Graph:
        return self.finish(self._updates.finish(self.outputs, self.handles))

    def _requirements(self) -> tuple[Requirement, ...]:
        """The equalities of sizes that ops assumed and that a call's arguments alone can check."""
        free = {n for p in self.parameters if isinstance(p, TensorParameter) for n in p.shape}
        found: dict[frozenset[Int], Requirement] = {}
        for a, b, origin in self.assumed_equal:
            if all(isinstance(x, int) or x in free for x in (a, b)):
                found.setdefault(frozenset((a, b)), Requirement(a, b, origin))
        return tuple(found.values())

    def value(self, operand: TensorOrScalar) -> Value:
        if isinstance(operand, ScalarValue):
            return operand.value
        return (
            operand
            if isinstance(operand, Value)
            else self.constant(operand, widest(category_of(operand)))
        )

    def scalar(self, extent: Int) -> ScalarValue:
        return ScalarValue(self.constant(extent, DType.i64))

    def number(self, scalar: ScalarLike) -> Number | None:
        """Returns the scalar's value, on which the plan then depends.

        An abstract trace knows only constants. For anything else it returns None, and marks the
        scalar inputs involved as shaping the graph.
        """
        if not isinstance(scalar, ScalarValue):
            return scalar
        if (constant := constant_in(scalar.value)) is not None and not isinstance(constant, Expr):
            return constant
        nodes = upstream([scalar.value])
        if self.is_abstract:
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

    def integer(self, scalar: ScalarLike) -> Int:
        """Like `number`, but an integer that is computed from sizes stays symbolic."""
        if not self.is_abstract and isinstance(size := constant_in(self.value(scalar)), Expr):
            return size
        number = self.number(scalar)
        if number is None:
            return self._unknowns.size(None, -math.inf).expr
        if isinstance(number, complex) or not math.isfinite(number):
            raise self.error(f"{number} cannot be a size or an index")
        return int(number)

    def shape(self, extents: Sequence[ScalarLike], *, lowest: int = 0) -> Shape:
        shape = tuple(map(self.integer, extents))
        if any(less(n, lowest) for n in shape):
            raise self.error(f"the shape {list(shape)} has a size below {lowest}")
        return shape

    def computed(self, extent: Int) -> Int:
        """Makes a computed extent unknown to an abstract trace.

        That trace must assume nothing about it, because in a call where it is 1 it may broadcast.
        """
        return self.unknown() if self.is_abstract and isinstance(extent, Expr) else extent

    def unknown(self) -> Expr:
        """Returns a new symbol for an extent that only a call can determine."""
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
