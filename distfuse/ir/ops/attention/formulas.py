"""Formulas: the scalar functions that give attention its mask and modify its scores.

A formula is a graph of the IR's pointwise ops without shapes, so it serves any shard or tile. This
one is a causal mask with padding, where capture 0 has the axes (BATCH, KEY):

    apply(BITWISE_AND, apply(LE, KEY_POSITION, QUERY_POSITION), read(0, DType.b8))

Equal formulas are one object, so the ops of equal layers compare equal at no cost.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Expr
from distfuse.ir.graph import post_order
from distfuse.ir.op import Evaluate, Pointwise
from distfuse.ir.ops.leaves import Constant
from distfuse.ir.tensor_type import TensorType

T = TypeVar("T")


class Axis(IntEnum):
    """The axes of the scores, which are also attention's factors."""

    BATCH, HEAD, QUERY, KEY = range(4)


Axes: TypeAlias = tuple[Axis, ...]  # of a capture


class Variable(Enum):
    SCORE = "score"  # scale * q . k, before it is modified
    GRADIENT = "gradient"  # that of the modified score; only the backward pass has it
    QUERY = "query"  # the positions
    KEY = "key"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, slots=True)
class Read:
    """The element of a capture that belongs to the score."""

    capture: int

    def __str__(self) -> str:
        return f"capture{self.capture}"


Operation: TypeAlias = Pointwise | Constant | Variable | Read


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """One operation on other formulas. The functions below make them."""

    op: Operation
    args: tuple[Formula, ...]
    dtype: DType

    def steps(self) -> Iterator[Formula]:
        """Yields each distinct part once, operands first."""
        return (x for x, _ in post_order([self], lambda x: [*x.args]))

    def fold(self, step: Callable[[Formula, list[T]], T]) -> T:
        """Computes a result for each distinct part from those of its operands."""
        results: dict[Formula, T] = {}
        for x in self.steps():
            results[x] = step(x, [results[arg] for arg in x.args])
        return results[self]

    def map(self, change: Callable[[Operation], Operation]) -> Formula:
        """Replaces each operation by one that gives the same type."""
        return self.fold(lambda x, args: _formula(change(x.op), tuple(args), x.dtype))

    def substitute(self, new: Mapping[Formula, Formula]) -> Formula:
        """Replaces some parts by others of the same types."""
        return self.fold(lambda x, args: new.get(x) or _formula(x.op, tuple(args), x.dtype))

    def __repr__(self) -> str:
        def show(x: Formula, args: list[str]) -> str:
            text = str(x.op.value if isinstance(x.op, Constant) else x.op)
            text += f"({', '.join(args)})" if args else ""
            return text if len(text) < _LONGEST_TEXT else f"{x.op}(...)"

        return self.fold(show)


_LONGEST_TEXT = 400  # Shared parts are printed each time, which could take exponential space.
_INTERNED = weakref.WeakValueDictionary[object, Formula]()


def _formula(op: Operation, args: tuple[Formula, ...], dtype: DType) -> Formula:
    return _INTERNED.setdefault((op, args, dtype), Formula(op, args, dtype))


def variable(which: Variable, dtype: DType) -> Formula:
    return _formula(which, (), dtype)


def constant(value: Number | Expr, dtype: DType) -> Formula:
    number = value if isinstance(value, Expr) else dtype.convert(value)
    return _formula(Constant(number, dtype), (), dtype)


def read(capture: int, dtype: DType) -> Formula:
    return _formula(Read(capture), (), dtype)


def apply(op: Pointwise, *operands: Formula | Number | Expr) -> Formula:
    """Applies `op`. Numbers take the type of the last operand that is a formula."""
    dtype = [x.dtype for x in operands if isinstance(x, Formula)][-1]
    args = tuple(x if isinstance(x, Formula) else constant(x, dtype) for x in operands)
    return _formula(op, args, op.dtype(*(TensorType(x.dtype, ()) for x in args)))


QUERY_POSITION, KEY_POSITION = (variable(x, DType.i64) for x in (Variable.QUERY, Variable.KEY))


@dataclass(frozen=True)
class Tile:
    """Evaluates formulas with PyTorch. Each value broadcasts against the scores [B, H, Sq, Sk]."""

    evaluate: Evaluate
    variables: Mapping[Variable, Tensor]
    captures: Sequence[Tensor]
    axes: Sequence[Axes]

    def __call__(self, formula: Formula) -> Tensor:
        return formula.fold(self._step)

    def _step(self, x: Formula, args: list[Tensor]) -> Tensor:
        result: Tensor
        match x.op:
            case Variable():
                result = self.variables[x.op]
            case Constant(value):
                number = self.evaluate(value) if isinstance(value, Expr) else value
                like = next(iter(self.variables.values()))
                result = like.new_full((1, 1, 1, 1), number, dtype=x.dtype.torch)
            case Read(k):
                result = aligned(self.captures[k], self.axes[k])
            case _:
                result = x.op.reference(self.evaluate, *torch.broadcast_tensors(*args))
        return result


def aligned(x: Tensor, axes: Axes) -> Tensor:
    """Views a capture so that it broadcasts against the scores."""
    ordered = x.permute([axes.index(axis) for axis in Axis if axis in axes])
    return ordered[tuple(slice(None) if axis in axes else None for axis in Axis)]


def part_of(capture: Tensor, axes: Axes, queries: slice, keys: slice = slice(None)) -> Tensor:
    """Returns what some of the queries and keys read of a capture."""
    parts = {Axis.QUERY: queries, Axis.KEY: keys}
    return capture[tuple(parts.get(axis, slice(None)) for axis in axes)]
