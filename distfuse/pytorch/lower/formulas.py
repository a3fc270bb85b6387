"""Finds the formula for the elements of a tensor that has the shape of attention's scores.

It follows the IR nodes that compute the tensor, with a symbol for each index. Views only change the
index. An integer that is linear in the positions stays a polynomial, so comparisons can be decided
and gathers seen through. Pointwise ops on both positions become the formula, and what they read of
only one becomes a capture. For transformers' causal mask with padding:

    where(ones & (k <= q) & padding[b, k], 0, -inf)
    where(bitwise_and(le(key, query), capture0), 0, -inf)       capture0 is padding, (BATCH, KEY)
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.expand_formula import expand
from distfuse.ir.expr import Expr, Int, Symbol, provably_le, substitute, symbols, terms
from distfuse.ir.graph import Value, upstream
from distfuse.ir.guards import at_most, specialise
from distfuse.ir.op import Evaluate, Pointwise, View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import (
    KEY_POSITION,
    QUERY_POSITION,
    Axis,
    Formula,
    Read,
    Variable,
    apply,
    constant,
    read,
    variable,
)
from distfuse.ir.ops.attention.masks import ARITHMETIC
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Constant, Iota, Leaf
from distfuse.ir.ops.pointwise import Cast, Copy, Function, Where
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.scan_sort import Cumulative
from distfuse.ir.ops.views import Reshape, Slice, sources_of
from distfuse.ir.shapes import Index, Shape, with_entry
from distfuse.ir.tensor_type import TensorType

# A polynomial for an i64 or i32 that is one, and None if not even a capture can give the element.
_Element: TypeAlias = int | Expr | Formula | None

_MAX_DEPTH, _MAX_STEPS = 60, 64  # Beyond these, a tensor is captured as it is.
_INTEGERS = (DType.i64, DType.i32)
_POSITIONS = {Variable.QUERY: Axis.QUERY, Variable.KEY: Axis.KEY}


@dataclass(frozen=True)
class Scores(Leaf):
    """Attention's unmodified scores. Whatever is computed from them ends up in a formula."""

    shape: Shape
    of: DType

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.of, self.shape),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        raise AssertionError("only a formula reads the scores")


class Capture(NamedTuple):
    """A part of a tensor. Each axis has a start, and the axes of the scores that it spans."""

    value: Value
    starts: Index
    spans: tuple[tuple[Axis, ...], ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for span in self.spans for axis in span)

    def build(self, b: Builder, shape: Shape) -> Value:
        x = self.value
        for dim, (start, span) in enumerate(zip(self.starts, self.spans)):
            length = functools.reduce(operator.mul, (shape[axis] for axis in span), 1)
            x = b.add(Slice(dim, start, length), x)
        return b.add(Reshape(tuple(shape[axis] for axis in self.axes)), x)


class FormulaFinder:
    """Finds formulas for scores of one shape. They all read from its list of `captures`."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.captures = shape, list[Capture]()
        self._axes = {Symbol(f"_{x.name}", 0, shape[x] - 1): x for x in Axis if shape[x] != 1}
        self._symbols = [*self._axes]  # and those for the elements that a scan adds up
        indices = {axis: symbol.expr for symbol, axis in self._axes.items()}
        self._index: Index = tuple(indices.get(axis, 0) for axis in Axis)
        self._of_scores: set[Value] = set()  # These depend on `Scores`, so cannot be captured.
        self._found: dict[tuple[Value, Index], _Element] = {}

    def of_scores(self, x: Value) -> Formula:
        """Returns the formula of a pointwise function of `Scores`."""
        for node in upstream([x]):
            if isinstance(node.op, Scores) or not self._of_scores.isdisjoint(node.args):
                self._of_scores.update(node.results)
        return self.formula(x)

    def formula(self, x: Value) -> Formula:
        """`x` has the shape of the scores."""
        element = self._element(x, self._index, 0)
        found = self._as_formula(element, x, self._index) or self._captured(x, self._index)
        assert found
        return found

    def whole(self, x: Value) -> Formula:
        """Captures a tensor that broadcasts against the scores, whatever computes it."""
        index = tuple(0 if n == 1 else i for n, i in zip(x.shape, self._index[4 - x.ndim :]))
        found = self._captured(x, index)
        assert found
        return found

    def dense(self, b: Builder, formula: Formula) -> Value:
        """Returns the formula's values, with size 1 along each axis that it does not depend on."""
        ops = [x.op for x in formula.steps()]
        read = {op.capture: self.captures[op.capture] for op in ops if isinstance(op, Read)}
        axes = {axis for x in read.values() for axis in x.axes}
        axes |= {axis for position, axis in _POSITIONS.items() if position in ops}
        shape = tuple(self.shape[axis] if axis in axes else 1 for axis in Axis)
        positions = {x: b.add(Iota(shape[axis])) for x, axis in _POSITIONS.items()}
        captures = {n: (x.build(b, self.shape), x.axes) for n, x in read.items()}
        return expand(b, formula, shape, positions, captures)

    def narrowed(self, b: Builder, formula: Formula) -> Formula:
        """Casts a capture beforehand if the formula narrows it, so that fewer bytes are read."""

        def narrow(x: Formula, dtype: DType) -> Formula:
            if isinstance(x.op, Where):
                return apply(x.op, x.args[0], *(narrow(y, dtype) for y in x.args[1:]))
            if not isinstance(x.op, Read):
                return _simplified(Cast(dtype), [x])
            capture = self.captures[x.op.capture]
            return self._read(capture._replace(value=b.add(Cast(dtype), capture.value)))

        casts = (x for x in formula.steps() if isinstance(x.op, Cast))
        narrowing = (x for x in casts if x.dtype.itemsize < x.args[0].dtype.itemsize)
        return formula.substitute({x: narrow(x.args[0], x.dtype) for x in narrowing})

    def _element(self, x: Value, index: Index, depth: int) -> _Element:
        if (x, index) not in self._found:
            depth = 0 if x in self._of_scores else depth + 1
            found = self._computed(x, index, depth) if depth < _MAX_DEPTH else None
            self._found[x, index] = self._captured(x, index) if found is None else found
        return self._found[x, index]

    def _computed(self, x: Value, index: Index, depth: int) -> _Element:
        op, args = x.node.op, x.node.args
        match op:
            case Constant(value) if x.dtype in _INTEGERS:
                assert isinstance(value, int | Expr)
                return value
            case Constant(value):
                return constant(value, x.dtype)
            case Scores():
                return variable(Variable.SCORE, x.dtype)
            case Iota():
                return index[0]
            case Copy():
                return self._element(args[0], index, depth)
            case View():
                for source in sources_of(x.node, index):
                    if all(provably_le(0, test) for test in source.when):
                        return self._element(args[source.operand], source.index, depth)
                    if not any(provably_le(test, -1) for test in source.when):
                        return None
            case Gather(dim):
                at = self._element(args[1], index, depth)
                if isinstance(at, int | Expr) and self._is_within(at, 0, args[0].shape[dim] - 1):
                    return self._element(args[0], with_entry(index, dim, at), depth)
            case Cumulative(dim, combiner) if combiner == SUM and x.dtype is DType.i64:
                step = self._constant_along(args[0], index, dim, depth)
                return None if step is None else step * (index[dim] + 1)
            case Function() | Where() | Cast():
                return self._pointwise(x, op, index, depth)
        return None

    def _constant_along(self, x: Value, index: Index, dim: int, depth: int) -> int | None:
        """The first element is tried apart from the others, since `diff` prepends one."""
        places: list[Int] = [0]
        if x.shape[dim] != 1:
            self._symbols.append(Symbol(f"_{len(self._symbols)}", 0, x.shape[dim] - 2))
            places.append(self._symbols[-1].expr + 1)
        first, *others = (self._element(x, with_entry(index, dim, i), depth) for i in places)
        return first if isinstance(first, int) and all(y == first for y in others) else None

    def _pointwise(self, x: Value, op: Pointwise, index: Index, depth: int) -> _Element:
        args = x.node.args
        operands = [self._element(arg, index, depth) for arg in args]
        if (found := self._of_polynomials(op, x.dtype, operands)) is not None:
            return found
        if isinstance(op, Where) and (truth := _number(operands[0])) is not None:
            return operands[1 if truth else 2]
        formulas = [self._as_formula(y, arg, index) for y, arg in zip(operands, args)]
        if None in formulas:
            return None
        result = _simplified(op, [y for y in formulas if y])
        if isinstance(result.op, Constant):
            number = result.op.value
            return number if x.dtype in _INTEGERS and isinstance(number, int) else result
        if x in self._of_scores:
            return result
        axes = {self._axes.get(symbol) for i in index for symbol in symbols(i)}
        has_both = all(axis in axes or self.shape[axis] == 1 for axis in (Axis.QUERY, Axis.KEY))
        # A choice between constants stays in sight, since it may be a mask.
        is_kept = has_both or result in formulas or _choice(result)
        return result if is_kept and sum(1 for _ in result.steps()) <= _MAX_STEPS else None

    def _of_polynomials(self, op: Pointwise, dtype: DType, operands: Sequence[Any]) -> _Element:
        if not all(isinstance(x, int | Expr) for x in operands):
            return None
        if op in ARITHMETIC:
            result, limits = ARITHMETIC[op](*operands), torch.iinfo(dtype.torch)
            if dtype is DType.i64 and all(abs(c) < 1 << 40 for c in terms(result).values()):
                return result  # type: ignore[no-any-return]
            return result if self._is_within(result, limits.min, limits.max) else None
        if op not in (fn.LE, fn.LT, fn.GE, fn.GT, fn.EQ, fn.NE):
            return None
        if not (span := self._range(operands[0] - operands[1])):
            return None
        # Each sign that the difference can have gives one outcome.
        low, high = span
        if op in (fn.EQ, fn.NE):
            is_decided = low == high == 0 or provably_le(1, low) or provably_le(high, -1)
            return constant((low == 0) == (op == fn.EQ), DType.b8) if is_decided else None
        limit, is_below = (0 if op in (fn.LE, fn.GT) else -1), op in (fn.LE, fn.LT)
        if at_most(high, limit):
            return constant(is_below, DType.b8)
        return constant(not is_below, DType.b8) if at_most(limit + 1, low) else None

    def _linear(self, x: Int) -> tuple[Int, dict[Symbol, Int]] | None:
        """Returns the constant term and the coefficient of each index, if it is linear in them."""
        own = [symbol for symbol in self._symbols if symbol in symbols(x)]
        zeros: dict[Symbol, Int] = dict.fromkeys(own, 0)
        start = substitute(x, zeros)
        slopes = {symbol: substitute(x, zeros | {symbol: 1}) - start for symbol in own}
        return (start, slopes) if sum((s.expr * c for s, c in slopes.items()), start) == x else None

    def _range(self, x: Int) -> tuple[Int, Int] | None:
        if not (linear := self._linear(x)):
            return None
        low = high = linear[0]
        for symbol, slope in linear[1].items():
            assert symbol.high is not None
            if at_most(0, slope):
                high += slope * symbol.high
            else:
                low += slope * symbol.high
        return low, high

    def _is_within(self, x: Int, low: Int, high: Int) -> bool:
        span = self._range(x)
        return span is not None and at_most(low, span[0]) and at_most(span[1], high)

    def _as_formula(self, element: _Element, x: Value, index: Index) -> Formula | None:
        if not isinstance(element, int | Expr):
            return element
        positions = {Axis.QUERY: QUERY_POSITION, Axis.KEY: KEY_POSITION}
        linear = self._linear(element)
        if not linear or any(self._axes.get(symbol) not in positions for symbol in linear[1]):
            return self._captured(x, index)
        if not linear[1] and isinstance(element, int):
            return constant(element, x.dtype)
        parts = [(positions[self._axes[symbol]], c) for symbol, c in linear[1].items()]
        addends = [y if c == 1 else apply(fn.MUL, y, c) for y, c in parts]
        addends += [constant(linear[0], DType.i64)] * (linear[0] != 0)
        total = functools.reduce(functools.partial(apply, fn.ADD), addends)
        return total if x.dtype is DType.i64 else apply(Cast(x.dtype), total)

    def _captured(self, x: Value, index: Index) -> Formula | None:
        """Each index must count through one axis of the scores, or through several as one."""
        starts, spans = [], []
        for i in index:
            if not (linear := self._linear(i)) or not linear[1].keys() <= self._axes.keys():
                return None
            step: Int = 1
            for symbol, slope in reversed(linear[1].items()):
                if slope != step:
                    return None
                step *= self.shape[self._axes[symbol]]
            starts.append(linear[0])
            spans.append(tuple(self._axes[symbol] for symbol in linear[1]))
        capture = Capture(x, tuple(starts), tuple(spans))
        return self._read(capture) if len({*capture.axes}) == len(capture.axes) else None

    def _read(self, capture: Capture) -> Formula:
        if capture not in self.captures:
            self.captures.append(capture)
        return read(self.captures.index(capture), capture.value.dtype)

    def are_equal_on_diagonal(self, a: Formula, b: Formula, offset: Int) -> bool:
        """Whether two reads give one element wherever the key is `offset` after the query."""

        def place(x: Formula) -> object:
            if not isinstance(x.op, Read):
                return x
            value, starts, spans = self.captures[x.op.capture]
            pairs = zip(starts, spans)
            return value, [
                (i + offset, (Axis.QUERY,)) if s == (Axis.KEY,) else (i, s) for i, s in pairs
            ]

        return a.dtype in _INTEGERS and place(a) == place(b)


def _number(x: _Element) -> Any:
    is_number = isinstance(x, Formula) and isinstance(x.op, Constant)
    return x.op.value if is_number and not isinstance(x.op.value, Expr) else None  # type: ignore[union-attr]


def _choice(x: Formula) -> Sequence[Formula] | None:
    """Returns a condition and two constants, if the formula chooses between those."""
    if isinstance(x.op, Where) and all(_number(y) is not None for y in x.args[1:]):
        return x.args
    return None


def _simplified(op: Pointwise, args: Sequence[Formula]) -> Formula:
    """Applies `op`, and folds constants. A function of one truth value becomes a choice."""
    unknown = [x for x in dict.fromkeys(args) if _number(x) is None]
    if not unknown:
        result = op.reference(
            specialise, *(Constant(_number(x), x.dtype).reference(specialise) for x in args)
        )
        return constant(result.item(), DType(result.dtype))
    (x, *others), truths = unknown, [constant(y, DType.b8) for y in (True, False)]
    if not others and (choice := (x, *truths) if x.dtype is DType.b8 else _choice(x)):
        a, b = (_simplified(op, [y if z is x else z for z in args]) for y in choice[1:])
        if a is b:
            return a
        if a.dtype is DType.b8:
            return choice[0] if _number(a) else negated(choice[0])
        return apply(Where(), choice[0], a, b)
    if isinstance(op, Where) and truths[1] is args[2]:
        return apply(fn.BITWISE_AND, *args[:2])
    return apply(op, *args)


def negated(x: Formula) -> Formula:
    return (
        x.args[0]
        if x.op == fn.LOGICAL_NOT and x.args[0].dtype is DType.b8
        else apply(fn.LOGICAL_NOT, x)
    )


def cast(x: Formula, dtype: DType) -> Formula:
    return x if x.dtype is dtype else apply(Cast(dtype), x)
