"""Copies that must reach global memory: kernel boundaries, and the handling of mutated arguments.

The graph stays functional. A write to an argument is an `Update` node, which the segmenter orders
after the reads of the old values. Layout assignment replaces one that only scatters into the
argument by a `PartialUpdate` and an `Updated` for each scatter.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.graph import Value
from distfuse.ir.op import Evaluate, Factors, Opaque
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.shapes import Dims, Shape


@dataclass(frozen=True, eq=False)
class Boundary(Copy):
    """A copy that only later kernels may read, which is how `segment_set` forces a cut."""


@dataclass(frozen=True, eq=False)
class Snapshot(Copy):
    """A copy of an argument as it is now, since writes to an overlapping argument may change it."""

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Update(Copy):
    """A copy into the buffer of the argument at `position`.

    Every read of that argument in the graph sees its old values. Only a `Snapshot` can observe when
    the write happens, so an update that is `in_order` keeps its place among the effects. The others
    are moved to the end.
    """

    position: int
    in_order: bool = False

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class PartialUpdate(Update):
    """Takes values and indices of one shape, and copies or `adds` the values into an argument.

    Its result is the values, and its layout says where in the argument they go. Along each of
    `dims`, an index stands in for a value's position; one that is out of range writes nothing.
    """

    shape: Shape  # of what the layout spans: the argument's extents along `dims`, else the values'
    dims: Dims
    adds: bool


@dataclass(frozen=True)
class Updated(Opaque):
    """Takes a `PartialUpdate`, and gives the whole argument as it is afterwards. It is no work."""

    position: int

    def factors(self, *shapes: Shape) -> Factors:
        raise AssertionError("it appears only after partitioning")

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        raise AssertionError("the host program names the argument instead")


def argument_of(value: Value) -> int | None:
    """Returns the position of the argument in whose buffer the value lies, if there is one."""
    op = value.node.op
    return op.position if isinstance(op, Input | Update | Updated) else None
