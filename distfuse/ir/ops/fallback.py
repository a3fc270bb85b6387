"""Fallback ops: library calls to PyTorch operators for which there is no primitive.

`pytorch.lower` makes them. It gives each a factor rule where it can, so they can be sharded too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse import _torch
from distfuse.ir.expr import Int, product
from distfuse.ir.op import Combiner, Evaluate, Factors, Labels
from distfuse.ir.ops.collectives import NOTHING
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.reduce import MIN
from distfuse.ir.shapes import Dims, Layout, Shape
from distfuse.ir.tensor_type import TensorType

OBJECT = NOTHING  # the type of anything other than a tensor that fallback ops pass on


@dataclass(frozen=True)
class Port:
    """The metadata of one operand or result of a fallback op, as PyTorch traced it."""

    type: TensorType  # global
    order: Dims  # of its axes in memory, slowest first
    labels: Labels  # in the op's factor rule
    has_gaps: bool = False  # It was not dense when traced, so it need not be now.

    def divided(self, parts: Mapping[int | None, tuple[Int, Int]]) -> TensorType:
        """Takes the global and the local extent of one axis for each sharded factor."""

        def extent(label: int | None, n: Int) -> Int:
            whole, part = parts.get(label, (n, n))
            return part if n == whole else n // (whole // part)

        return TensorType(self.type.dtype, tuple(map(extent, self.labels, self.type.shape)))


@dataclass(frozen=True, eq=False)
class Fallback(Library):
    """A call of `function(values of sizes, operands)`, which returns a list of results."""

    name: str
    function: Callable[[Sequence[int], Sequence[Any]], Sequence[Any]]
    sizes: tuple[Int, ...]
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    combiner: Combiner | None = None
    effects: bool = False
    leader: int | None = None
    global_flops: Int = 0
    needs_host: bool = False  # It does more than launch kernels, which a CUDA graph would skip.
    is_custom: bool = False  # It is not PyTorch's own, so it may run anything, even a sharded call.

    @property
    def has_effects(self) -> bool:
        return self.effects

    def factors(self, *shapes: Shape) -> Factors:
        operands, results = (tuple(p.labels for p in x) for x in (self.operands, self.results))
        return Factors(operands, results, self.combiner, proportional=True, leader=self.leader)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """Divides each factor of the results by as much as sharding has divided the operands'."""
        parts = self._parts([x.shape for x in operands])
        return tuple(port.divided(parts) for port in self.results)

    def flops(self, *shapes: Shape) -> Int:
        if self.global_flops == 0:
            return 0
        return self.global_flops // product(n // part for n, part in self._parts(shapes).values())

    def _parts(self, shapes: Sequence[Shape]) -> dict[int | None, tuple[Int, Int]]:
        return {
            label: (whole, part)
            for port, shape in zip(self.operands, shapes, strict=True)
            for label, whole, part in zip(port.labels, port.type.shape, shape)
            if label is not None and whole != part
        }

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        port = self.operands[operand]
        return super().accepts(operand, shape, layout) or (
            port.has_gaps and layout.strides[port.order[-1]] in (0, 1)
        )

    def operand_order(self, operand: int, ndim: int) -> Dims:
        return self.operands[operand].order

    def result_order(self, result: int, ndim: int) -> Dims:
        return self.results[result].order

    def reference(self, evaluate: Evaluate, *args: Any) -> Any:
        results = self.function([*map(evaluate, self.sizes)], args)
        return results[0] if len(results) == 1 else results

    def __str__(self) -> str:
        return f"PyTorch[{self.name}]"

    __eq__, __hash__ = object.__eq__, object.__hash__


@dataclass(frozen=True)
class Require(Library):
    """A device-side assertion that its operand is true. The host does not wait for it."""

    message: str

    @property
    def has_effects(self) -> bool:
        return True

    def factors(self, *shapes: Shape) -> Factors:
        return Factors(((),), ((None,),))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (NOTHING,)

    def commutes_with(self, combiner: Combiner) -> bool:
        return combiner == MIN

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        _torch.assert_async(args[0], self.message)

    def __str__(self) -> str:
        return "Require"
