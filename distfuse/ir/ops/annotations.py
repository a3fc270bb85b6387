"""Identity ops on global tensors that tell `mesh` where or how a value is to be computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.op import Evaluate, Factors, Op, Source, View
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import Index, Shape


@dataclass(frozen=True)
class Annotation(Op):
    """An identity op that carries a request to the partitioner, which removes it."""

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]


@dataclass(frozen=True)
class Reshard(Annotation):
    """Gives its operand this sharding, which may be on another mesh."""

    sharding: Sharding


@dataclass(frozen=True)
class Relocate(Annotation):
    """Moves its operand to the mesh of its readers, and leaves the sharding to propagation."""


@dataclass(frozen=True)
class InChunks(Annotation, View):
    """Asks that its readers run in `count` chunks along `dim`, to overlap with communication."""

    dim: int
    count: int

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, index)]


@dataclass(frozen=True)
class OnStreams(InChunks):
    """Asks for the loop over chunks even where there is no communication to overlap."""


@dataclass(frozen=True)
class InRowChunks(Annotation):
    """Asks that the matmul which makes its operand run in chunks of rows, with all its readers."""


@dataclass(frozen=True)
class Donate(View):
    """Lets the last kernel that reads its operand write a result into that buffer."""

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]))

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, index)]

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]
