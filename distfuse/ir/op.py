"""The base classes of ops, which say what a primitive must declare. `ops/` has the primitives.

Every op has a factor rule, for shape inference and sharding, and a PyTorch reference. `Pointwise`
adds a C++ expression, `View` an index map, and `Opaque` the layouts that it needs in memory. Passes
mostly test for these kinds, so a new primitive of an existing kind needs no change to them.
"""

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
    """The associative and commutative function of a reduction, with its identity element."""

    name: str
    function: Pointwise = field(compare=False)
    start: float = field(compare=False)  # the identity; an infinity stands for a type's limit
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
    """An op's factor rule, which labels its axes as an einsum does: (i, k), (k, j) -> (i, j).

    Each axis is labelled with its factor, or with None if it cannot be sharded. Several axes of one
    tensor may share a factor, as the axes that a reshape merges do. Sharding a factor that a
    result lacks leaves it partial, until `combiner` reduces it across the ranks. If all results
    lack the factor, an operand that lacks it too, such as a bias, is counted only once. The
    exceptions are the `scales`: operands that multiply the result, and so every rank's part.

    Operands 1, 2, ... hold indices into the `indexed` axes of operand 0. When such an axis is
    sharded, each rank sees all the indices, relative to the start of its own shard.

    If the rule is `proportional`, the axes of one factor may differ in extent, as the query heads
    and key heads of grouped-query attention do. Such factors are only sharded evenly.

    The `leader` is an operand that is never resharded, so the op follows that operand's sharding.
    """

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    combiner: Combiner | None = None
    indexed: Dims = ()
    proportional: bool = False
    leader: int | None = None
    scales: Dims = ()

    @staticmethod
    @memoised
    def elementwise(ndim: int, arity: int = 1, whole: Dims = ()) -> Factors:
        """Returns a rule in which all tensors share their axes. `whole` axes are unshardable."""
        labels = tuple(None if d in whole else d for d in range(ndim))
        return Factors((labels,) * arity, (labels,))

    @staticmethod
    def local(shapes: Sequence[Shape]) -> Factors:
        """Returns the rule of an op that only a rank's own graph has, and so is never sharded."""
        return Factors(tuple((None,) * len(shape) for shape in shapes), ())


@dataclass(frozen=True)
class Op:
    """A primitive with its attributes. Operands are never broadcast or promoted implicitly.

    It is not an `ABC`, which would slow every pass's `isinstance`. mypy checks the abstract
    methods.
    """

    @abstractmethod
    def factors(self, *shapes: Shape) -> Factors:
        """Returns the factor rule for operands of these shapes."""

    @abstractmethod
    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        """Computes the result with PyTorch, as a tensor or a tuple of them."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """Infers the types of the results, by default from the factor rule."""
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
        """Returns the extent of the result's axis that has no factor."""
        raise NotImplementedError

    def localised(self, shape: Shape) -> Op:
        """Returns this op as it applies to one rank's shards, where its result has this shape."""
        return self

    def commutes_with(self, combiner: Combiner) -> bool:
        """Whether the op may run on partial operands, with the result combined afterwards."""
        return False

    @property
    def has_effects(self) -> bool:
        """Whether its nodes must never be merged, dropped, or reordered with other such nodes."""
        return False

    @property
    def sets_size(self) -> bool:
        """Whether it gives a `DataSize` a new value, so that earlier results have another shape."""
        return False

    def __str__(self) -> str:
        attributes = ", ".join(str(getattr(self, f.name)) for f in fields(self))
        return type(self).__name__ + (f"[{attributes}]" if attributes else "")


@dataclass(frozen=True)
class Pointwise(Op):
    """An op that computes each element from the operands' elements at the same index."""

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]), len(shapes))

    @abstractmethod
    def cuda(self, *dtypes: DType) -> str:
        """Returns a C++ expression, with {0}, {1}, ... for operands of these types."""


@dataclass(frozen=True, slots=True)
class Source:
    """An operand's element that a view reads, provided that all expressions in `when` are >= 0."""

    operand: int
    index: Index
    when: tuple[Int, ...] = ()


@dataclass(frozen=True)
class View(Op):
    """An op that moves elements without changing them. In a kernel it is only index arithmetic."""

    @abstractmethod
    def sources(self, index: Index, *shapes: Shape) -> Sequence[Source]:
        """Maps an index of the result to operands' elements. The first that applies is read."""


@dataclass(frozen=True)
class Opaque(Op):
    """An op that needs its operands and results whole in memory, and so separates kernels.

    The one exception is a matmul, which the segmenter may turn into a generated kernel.
    """

    def overwrites(self, k: int) -> bool:
        """Whether result `k` is written in place, into the buffer of operand `k`."""
        return False

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        """Whether an operand may have this layout. If not, it is copied into `operand_order`."""
        return layout.is_dense(shape, self.operand_order(operand, len(shape)))

    def operand_order(self, operand: int, ndim: int) -> Dims:
        """Returns the preferred memory order of an operand's axes, slowest first."""
        return tuple(range(ndim))

    def result_order(self, result: int, ndim: int) -> Dims:
        return tuple(range(ndim))
