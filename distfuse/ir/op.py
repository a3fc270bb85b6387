"""What a primitive declares, by kind. `ops/` has the primitives themselves."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import torch

from distfuse.ir.dtypes import Category, DType, Number
from distfuse.ir.expr import Int, memoised
from distfuse.ir.shapes import Dims, Index, Layout, Shape
from distfuse.ir.tensor_type import TensorType

Evaluate: TypeAlias = Callable[[Int], int]  # gives an extent's value in the running call
Labels: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class Combiner:
    """An associative and commutative function, with its identity."""

    name: str
    function: Pointwise = field(compare=False)
    start: float = field(compare=False)  # infinities stand for a type's limits
    torch_form: Callable[[torch.Tensor, int], torch.Tensor] = field(compare=False)

    def identity(self, dtype: DType) -> Number:
        if math.isinf(self.start) and dtype.category is Category.BOOL:
            return self.start > 0
        if math.isinf(self.start) and dtype.category is Category.INTEGER:
            limits = torch.iinfo(dtype.torch)
            return limits.max if self.start > 0 else limits.min
        return dtype.convert(self.start)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Factors:
    """Which axes of an op's operands and results run together: (i, k), (k, j) -> (i, j).

    Each axis is labelled with its factor, or with None if it cannot be sharded. Several axes of
    one tensor may share a factor, as its digits. Sharding a factor that the results lack leaves
    them partial, pending `combiner`; an operand that also lacks it (a bias) is counted once.

    Operand 1 may hold positions along the `indexed` axis of operand 0. If that axis is sharded,
    each rank sees all positions, counted from the start of its block.

    The axes of a `proportional` factor may differ in extent, as the heads of queries and keys do.
    They are only sharded evenly.

    The `leader` is an operand that is never resharded: the op is sharded as that operand is.
    """

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    combiner: Combiner | None = None
    indexed: int | None = None
    proportional: bool = False
    leader: int | None = None

    @staticmethod
    @memoised
    def elementwise(ndim: int, arity: int = 1, whole: Dims = ()) -> Factors:
        """Every tensor has the same axes; those in `whole` cannot be sharded."""
        labels = tuple(None if d in whole else d for d in range(ndim))
        return Factors((labels,) * arity, (labels,))


@dataclass(frozen=True)
class Op:
    """A primitive with its attributes. Operands never broadcast or promote implicitly.

    It is no `ABC`, which would slow every pass's `isinstance`. mypy checks the abstract methods.
    """

    @abstractmethod
    def factors(self, *shapes: Shape) -> Factors:
        """The sharding rule, which also gives the extents that results share with operands."""

    @abstractmethod
    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        """The result by PyTorch: a tensor, or a tuple of them."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rule = self.factors(*(operand.shape for operand in operands))
        extents: dict[int | None, Int] = {}
        for operand, labels in zip(operands, rule.operands, strict=True):
            for label, extent in zip(labels, operand.shape, strict=True):
                if label not in extents or isinstance(extent, int):
                    extents[label] = extent
        (labels,) = rule.results
        shape = tuple(self.extent(*operands) if f is None else extents[f] for f in labels)
        return (TensorType(self.dtype(*operands), shape),)

    def dtype(self, *operands: TensorType) -> DType:
        return operands[0].dtype

    def extent(self, *operands: TensorType) -> Int:
        """The extent of the result's axis that has no factor."""
        raise NotImplementedError

    def localised(self, shape: Shape) -> Op:
        """The same op on one rank's shards, where its result has this shape."""
        return self

    def commutes_with(self, combiner: Combiner) -> bool:
        """Whether it may run on operands that are all partial, leaving the result partial."""
        return False

    @property
    def has_effects(self) -> bool:
        """Whether it must run once for each node, and in order with other such ops."""
        return False

    def __str__(self) -> str:
        attributes = ", ".join(str(getattr(self, f.name)) for f in fields(self))
        return type(self).__name__ + (f"[{attributes}]" if attributes else "")


@dataclass(frozen=True)
class Pointwise(Op):
    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]), len(shapes))

    @abstractmethod
    def cuda(self, *dtypes: DType) -> str:
        """A C++ expression, with {0}, {1}, ... for operands of these types."""


@dataclass(frozen=True, slots=True)
class Source:
    """An element of an operand. It is the one meant if every expression in `when` is >= 0."""

    operand: int
    index: Index
    when: tuple[Int, ...] = ()


@dataclass(frozen=True)
class View(Op):
    """Moves elements without changing them, so in a kernel it is only index arithmetic."""

    @abstractmethod
    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        """Where the result's element at `index` comes from: the first source that applies."""


@dataclass(frozen=True)
class Opaque(Op):
    """Runs on whole tensors in memory, and fuses with nothing."""

    def overwrites(self, k: int) -> bool:
        """Whether result `k` takes over the buffer of operand `k`."""
        return False

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        """Whether it takes this layout without copying. It takes `operand_order` in any case."""
        return layout.is_dense(shape, self.operand_order(operand, len(shape)))

    def operand_order(self, operand: int, ndim: int) -> Dims:
        """The memory order, slowest axis first, in which to hand it an operand."""
        return tuple(range(ndim))

    def result_order(self, result: int, ndim: int) -> Dims:
        return tuple(range(ndim))
