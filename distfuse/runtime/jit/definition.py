"""`Definition`: what a frontend hands to the runtime, in place of a finished graph.

A graph depends on the call, through its inputs' layouts and through numbers that decide shapes. So
a definition lists its parameters, for the argument checks, and has a function that traces a graph
for given `TraceInputs`, which the planner calls once for each plan.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from distfuse.ir.calling_convention import DEFAULT_CONVENTION, CallingConvention
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Expr, Int
from distfuse.ir.graph import Graph, Origin
from distfuse.ir.ops.fallback import OBJECT
from distfuse.ir.ops.leaves import Input
from distfuse.ir.placement import Mesh, Sharding
from distfuse.ir.shapes import Shape


@dataclass(frozen=True, slots=True)
class TensorParameter:
    origin: Origin
    dtype: DType
    shape: Shape  # global; a free extent is a symbol of its own
    sharding: Sharding | None = None
    on_cpu: bool = False  # a scalar that may stay on the CPU, and is then passed by value
    updated: bool = False  # whether the definition writes to it
    same_layout_on_all_ranks: bool = False  # true of a residual that a forward pass computed


@dataclass(frozen=True, slots=True)
class NumberParameter:
    origin: Origin
    dtype: DType
    shapes_graph: bool = False  # whether the graph depends on its value


@dataclass(frozen=True, slots=True)
class ObjectParameter:
    """A Python object of any type. Only fallback ops read it."""

    origin: Origin
    dtype: DType = OBJECT.dtype


Parameter = TensorParameter | NumberParameter | ObjectParameter


@dataclass(frozen=True, slots=True)
class Requirement:
    """Two extents, each a number or a parameter's symbol, that an op needs to be equal."""

    first: Int
    second: Int
    origin: Origin


@dataclass(frozen=True, slots=True)
class TraceInputs:
    """The inputs for which one graph is traced. Their sizes may be constants or symbols."""

    inputs: Sequence[Input]
    numbers: Mapping[int, Number | Expr]  # those that the graph depends on, by position
    overlapping: frozenset[int]  # the arguments that share memory with an updated one


@dataclass(frozen=True)
class Definition:
    parameters: tuple[Parameter, ...]
    requirements: tuple[Requirement, ...]
    meshes: tuple[Mesh, ...]
    # Traces with symbolic sizes, without any call. An FX graph lists its ops instead.
    trace_abstract: Callable[[], Graph | Sequence[str]]
    random_ops: int  # how many Philox offsets a call needs
    trace: Callable[[TraceInputs], Graph]
    convention: CallingConvention = DEFAULT_CONVENTION
    # The sizes that are known to change from call to call, by position and axis (0 for a number).
    # Each is a symbol, or an expression of others. Such a definition's plans are made to last.
    dynamic_sizes: Mapping[tuple[int, int], Int] = field(default_factory=dict)
    peer_memory: bool | None = None  # whether it requires or forgoes that; None if it has no say

    @functools.cached_property
    def _abstract(self) -> Graph | Sequence[str]:
        return self.trace_abstract()

    @property
    def abstract_graph(self) -> Graph:
        assert isinstance(self._abstract, Graph)
        return self._abstract

    @property
    def op_count(self) -> int:
        return len(self._abstract.nodes if isinstance(self._abstract, Graph) else self._abstract)

    @functools.cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks of all the meshes, sorted."""
        return tuple(sorted({rank for mesh in self.meshes for rank in mesh.ranks}))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the graph. It ignores source lines, so ranks can compare their definitions."""
        return hashlib.sha256(str(self._abstract).encode()).hexdigest()[:12]

    @functools.cached_property
    def by_value(self) -> tuple[bool, ...]:
        """For each parameter, whether it is a number on whose value the graph depends."""
        return tuple(isinstance(p, NumberParameter) and p.shapes_graph for p in self.parameters)

    @functools.cached_property
    def updated(self) -> frozenset[int]:
        """The positions of the tensors that the definition writes to."""
        parameters = enumerate(self.parameters)
        return frozenset(k for k, p in parameters if isinstance(p, TensorParameter) and p.updated)
