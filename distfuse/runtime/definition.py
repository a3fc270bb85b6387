"""What a frontend hands to the runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Expr, Int
from distfuse.ir.graph import Graph, Origin
from distfuse.ir.ops.leaves import Input
from distfuse.ir.placement import Mesh, Sharding
from distfuse.ir.shapes import Shape


@dataclass(frozen=True, slots=True)
class TensorParameter:
    origin: Origin
    dtype: DType
    shape: Shape  # global; a free extent is a symbol of its own
    sharding: Sharding | None = None
    on_cpu: bool = False  # a tensor without axes whose value travels with the launch


@dataclass(frozen=True, slots=True)
class NumberParameter:
    origin: Origin
    dtype: DType
    shapes_graph: bool = False  # whether the graph depends on its value


Parameter = TensorParameter | NumberParameter


@dataclass(frozen=True, slots=True)
class Requirement:
    """Two extents, each a number or a parameter's symbol, that an op needs to be equal."""

    first: Int
    second: Int
    origin: Origin


@dataclass(frozen=True, slots=True)
class Definition:
    parameters: tuple[Parameter, ...]
    requirements: tuple[Requirement, ...]
    mesh: Mesh | None
    # The graph for these inputs, given by position the numbers that shape it.
    trace: Callable[[Sequence[Input], Mapping[int, Number | Expr]], Graph]
