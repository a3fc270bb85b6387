"""Primitives that leave a global tensor as it is, and say where or how it is to be computed."""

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
    """Partitioning leaves none."""

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]


@dataclass(frozen=True)
class Reshard(Annotation):
    sharding: Sharding


@dataclass(frozen=True)
class Relocate(Annotation):
    """To the mesh of its readers, in whichever sharding suits."""


@dataclass(frozen=True)
class InChunks(Annotation, View):
    """Asks that its readers run in `count` chunks along `dim`."""

    dim: int
    count: int

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, index)]
