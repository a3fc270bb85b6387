"""Primitives that move elements. Each is defined by a map from its result's index to an operand's.

A kernel composes these maps into its addresses, so a view costs no memory traffic of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from distfuse.ir.expr import Int, memoised
from distfuse.ir.graph import Node
from distfuse.ir.op import Combiner, Evaluate, Factors, Op, Source, View
from distfuse.ir.shapes import (
    Dims,
    Index,
    Shape,
    inverse,
    pick,
    reindex,
    reshape_groups,
    with_entry,
)
from distfuse.ir.tensor_type import TensorType


def sources_of(node: Node, index: Index) -> Sequence[Source]:
    assert isinstance(node.op, View)
    return node.op.sources(index, *[arg.shape for arg in node.args])


@dataclass(frozen=True)
class _ToShape(View):
    shape: Shape

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].dtype, self.shape),)

    def localised(self, shape: Shape) -> Op:
        return self if shape == self.shape else replace(self, shape=shape)


@dataclass(frozen=True)
class Reshape(_ToShape):
    @memoised
    def factors(self, *shapes: Shape) -> Factors:
        groups = reshape_groups(shapes[0], self.shape)
        labels = [
            {d: f for f, group in enumerate(groups) if all(group) for d in group[side]}
            for side in (0, 1)
        ]
        operand = tuple(map(labels[0].get, range(len(shapes[0]))))
        return Factors((operand,), (tuple(map(labels[1].get, range(len(self.shape)))),))

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, reindex(index, self.shape, shapes[0]))]

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0].reshape([*map(evaluate, self.shape)])

    def commutes_with(self, combiner: Combiner) -> bool:
        return True


def divides_indices(node: Node) -> bool:
    """Whether the node is a reshape that merges axes, and so needs `//` and `%` to index.

    Each such view on a path may double the length of an index expression.
    """
    return isinstance(node.op, Reshape) and _merges_axes(node.args[0].shape, node.op.shape)


@memoised
def _merges_axes(source: Shape, target: Shape) -> bool:
    return any(len(dims) > 1 for dims, _ in reshape_groups(source, target))


@dataclass(frozen=True)
class Broadcast(_ToShape):
    """Adds axes, and makes the operand's axes the result's `dims`.

    It never stretches an existing axis, so an extent of 1 has no special meaning.
    """

    dims: Dims

    def factors(self, *shapes: Shape) -> Factors:
        return Factors((self.dims,), (tuple(range(len(self.shape))),))

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, pick(index, self.dims))]

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        axes = tuple(slice(None) if d in self.dims else None for d in range(len(self.shape)))
        return args[0][axes].expand([*map(evaluate, self.shape)])


@dataclass(frozen=True)
class Permute(View):
    dims: Dims

    def factors(self, *shapes: Shape) -> Factors:
        return Factors((tuple(range(len(self.dims))),), (self.dims,))

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, pick(index, inverse(self.dims)))]

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0].permute(self.dims)

    def commutes_with(self, combiner: Combiner) -> bool:
        return True


@dataclass(frozen=True)
class _AlongAxis(View):
    dim: int

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]), len(shapes), whole=(self.dim,))

    def commutes_with(self, combiner: Combiner) -> bool:
        return True


@dataclass(frozen=True)
class Slice(_AlongAxis):
    """Takes `length` elements along `dim`, from `start` and `step` apart. All must be in range."""

    start: Int
    length: Int
    step: int = 1

    def extent(self, *operands: TensorType) -> Int:
        return self.length

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        return [Source(0, with_entry(index, self.dim, self.start + index[self.dim] * self.step))]

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        start = evaluate(self.start)
        window = slice(start, start + evaluate(self.length) * self.step, self.step)
        return args[0][(slice(None),) * self.dim + (window,)]


@dataclass(frozen=True)
class Cat(_AlongAxis):
    """Concatenates along `dim`. Padding is a `Cat` with a broadcast constant."""

    def extent(self, *operands: TensorType) -> Int:
        return sum(operand.shape[self.dim] for operand in operands)

    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        sources, position = [], index[self.dim]
        for k, shape in enumerate(shapes):
            beyond = position - shape[self.dim]
            when = (position,) * (k > 0) + (-beyond - 1,) * (k < len(shapes) - 1)
            sources.append(Source(k, with_entry(index, self.dim, position), when))
            position = beyond
        return sources

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return torch.cat(args, self.dim)
