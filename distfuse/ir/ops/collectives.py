"""Primitives that move data between ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.graph import TensorType
from distfuse.ir.op import Evaluate, Factors, Op, Opaque
from distfuse.ir.ops.reduce import Combiner
from distfuse.ir.placement import Mesh, Sharding
from distfuse.ir.shapes import Shape


@dataclass(frozen=True)
class Reshard(Op):
    """The same global tensor, in this sharding. Partitioning replaces it with collectives."""

    sharding: Sharding

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]


@dataclass(frozen=True)
class Collective(Opaque):
    """Among the ranks along one mesh axis, on local tensors of the same shape."""

    mesh: Mesh
    axis: int

    @property
    def has_effects(self) -> bool:
        return True

    def factors(self, *shapes: Shape) -> Factors:
        whole = tuple(range(len(shapes[0])))
        return Factors.elementwise(len(whole), whole=whole)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        raise AssertionError("a communicator runs collectives")

    def __str__(self) -> str:
        return f"{type(self).__name__}[{self.mesh.names[self.axis]}]"


@dataclass(frozen=True)
class AllGather(Collective):
    """Stacks the ranks' tensors along a new first axis."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return (TensorType(x.dtype, (self.mesh.shape[self.axis], *x.shape)),)


@dataclass(frozen=True)
class Combining(Collective):
    combiner: Combiner

    def __str__(self) -> str:
        return f"{type(self).__name__}[{self.mesh.names[self.axis]}, {self.combiner}]"


@dataclass(frozen=True)
class AllReduce(Combining):
    """Combines the ranks' tensors."""

    @property
    def overwrites(self) -> bool:
        return True

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands


@dataclass(frozen=True)
class ReduceScatter(Combining):
    """Combines the ranks' tensors; each rank gets its own entry of the first axis."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return (TensorType(x.dtype, x.shape[1:]),)
