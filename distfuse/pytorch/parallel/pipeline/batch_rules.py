"""Tells how the result of an ATen operator depends on the batch, given how its operands do.

The batch's length is a symbol, so the axis that holds the examples is the one whose extent has that
symbol. A tensor is of one of these kinds, and each says what a microbatch computes in its place:

- None: it is the same for any batch, as a weight is.
- `Rows`: the microbatch's part of it.
- `Total.SUM`: a term. The microbatches' terms add up to it.
- `Total.MEAN`: an estimate. It is the mean of the estimates, weighted by the microbatches' lengths.
- `Total.COUNTS`: the microbatch's own histogram, by which a grouped matmul finds its sorted rows.
- `Mixed`: something else. No use may be made of it.

Whatever these rules do not know is `Mixed`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from distfuse import _torch
from distfuse.pytorch.fx.writes import tensors_among
from distfuse.pytorch.parallel.pipeline.operators import Call
from distfuse.pytorch.parallel.pipeline.sizes import expression, symbols_in

_ROWS = sympy.Symbol("rows", integer=True, positive=True)


@dataclass(frozen=True)
class Rows:
    """The batch's axis is [outer, batch, inner], in the `order` that a sort has given it.

    A field is None if any value would do, as for a tensor of zeros. If the elements are themselves
    numbers of rows, as those of `arange(batch)` are, `numbers` gives the extent and the order of
    the axis that they index.
    """

    outer: Any = 1
    order: object = "given"
    numbers: tuple[Any, object] | None = None


class Total(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()
    COUNTS = enum.auto()


@dataclass(frozen=True)
class Mixed:
    why: str = "combines the batch's examples"


Kind = Rows | Total | Mixed | None
NOT_LINEAR = Mixed("is not linear in a sum over the batch, or gives that sum back to the examples")
UNKNOWN = Mixed("is an operator that is not known to keep the batch's examples apart")
_UNIFORM = Rows(None, None)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MAKERS = _names(
    """empty empty_strided empty_permuted zeros ones full scalar_tensor rand randn randint new_empty
    new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like
    rand_like randn_like randint_like"""
)
_RESHAPES = _names("view _unsafe_view reshape _reshape_alias")
_MOVES = _RESHAPES | _names(
    """alias detach clone _to_copy lift_fresh lift_fresh_copy annotate permute transpose t
    unsqueeze squeeze expand repeat"""
)
_ELEMENTWISE = _names(
    """copy fill zero masked_fill floor_divide native_dropout bernoulli uniform normal exponential
    hardtanh hardswish hardsigmoid leaky_relu elu celu softplus mish log_sigmoid_forward threshold
    _prelu_kernel gelu rrelu_with_noise softshrink hardshrink view_as_real view_as_complex complex
    polar _conj stack embedding one_hot"""
)
# These work on the leading axes alike, and on this many of the last ones in some other way.
_LAST_AXES = {"tril": 2, "triu": 2, "pixel_shuffle": 3, "pixel_unshuffle": 3}
# These treat each index of their first axis alone, if they have this many axes or more.
_BY_FIRST_AXIS = {
    "convolution": 3,
    "native_group_norm": 2,
    "im2col": 4,
    "col2im": 3,
    "grid_sampler_2d": 4,
}
_BY_SAMPLE = ("pool", "upsample", "_pad1d", "_pad2d", "_pad3d")
_ACROSS_DIM = _names("renorm _weight_norm_interface")  # Their `dim` is the one axis left apart.
_MATMULS = _names("mm addmm bmm baddbmm mv addmv dot _scaled_mm")
_LINEAR = _MOVES | _names("add sub rsub neg sum mean select slice stack cat unbind split copy")
_MEAN, _SUM = 1, 2  # ATen's codes for a loss's reduction


class Rules:
    """The rules for one graph. Each of the `symbols` is the length of its batch.

    The `others` count as the numbers that they were in the capture, since Dynamo may have several
    symbols for one size, such as the length of the tokens and that of the labels.
    """

    def __init__(
        self, symbols: Collection[sympy.Symbol], others: Mapping[sympy.Symbol, int]
    ) -> None:
        self.symbols = frozenset(symbols)
        self._values = {s: sympy.Integer(n) for s, n in others.items()} | dict.fromkeys(
            symbols, _ROWS
        )

    def has_batch(self, size: Any) -> bool:
        return not self.symbols.isdisjoint(symbols_in(size))

    def axes(self, x: Tensor) -> list[int]:
        return [d for d, n in enumerate(x.shape) if self.has_batch(n)]

    def size_arguments(self, call: Call, *, as_numbers: bool) -> list[Any]:
        """Returns the arguments with the batch's length that give shapes, or else the others."""
        declared = _torch.schema_of(call.op).arguments
        is_range = _name(call) == "arange"
        return [
            call.arguments[x.name]
            for x in declared
            if ("SymInt" in x.real_type.str() or is_range) != as_numbers
            and self.has_batch(call.arguments[x.name])
        ]

    def results(self, call: Call, kind_of: Callable[[Tensor], Kind]) -> list[Kind]:
        """Returns the kinds of the call's tensor results."""
        results = tensors_among([call.result])
        kind = _Operator(self, call, kind_of).kind()
        kinds = kind if isinstance(kind, list) else [kind] * len(results)
        return [self._checked(x, kind) for x, kind in zip(results, kinds)]

    def _checked(self, x: Tensor, kind: Kind) -> Kind:
        axes = self.axes(x)
        if not isinstance(kind, Rows):
            return Mixed() if axes and not isinstance(kind, Mixed) else kind
        if len(axes) != 1 or not _is_whole(self.extent(x) / _ROWS / (kind.outer or 1)):
            return Mixed()
        return kind

    def plain(self, size: Any) -> Any:
        """Returns the size with one symbol for the batch's length."""
        return sympy.sympify(expression(size)).xreplace(self._values)

    def extent(self, x: Tensor) -> Any:
        return self.plain(x.shape[self.axes(x)[0]])


def _is_whole(count: Any) -> bool:
    """Returns whether it is an integer that does not depend on the batch's length."""
    return bool(sympy.fraction(count)[1] == 1 and _ROWS not in count.free_symbols)


def _name(call: Call) -> str:
    name: str = call.op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def _common(kinds: Sequence[Rows]) -> Kind:
    """Returns the kind in which tensors meet row by row."""
    outers, orders = {x.outer for x in kinds} - {None}, {x.order for x in kinds} - {None}
    if len(outers) > 1 or len(orders) > 1:
        return Mixed()
    return Rows(next(iter(outers), None), next(iter(orders), None))


class _Operator:
    def __init__(self, rules: Rules, call: Call, kind_of: Callable[[Tensor], Kind]) -> None:
        self._rules, self._call, self._kind_of = rules, call, kind_of
        self._name, self._given = _name(call), call.arguments
        self._operands = tensors_among([*call.arguments.values()])
        self._results = tensors_among([call.result])
        self._rows = {id(x): kind for x in self._operands if isinstance(kind := kind_of(x), Rows)}
        self._batched = [x for x in self._operands if id(x) in self._rows]

    def kind(self) -> Kind | list[Kind]:
        rules, name, kinds = self._rules, self._name, [*map(self._kind_of, self._operands)]
        is_batched = any(map(rules.axes, self._results))
        if self._call.is_random and not is_batched:
            return Mixed("draws random numbers that all examples share")
        if name in _MAKERS:
            return (Rows() if self._call.is_random else _UNIFORM) if is_batched else None
        if mixed := [x for x in kinds if isinstance(x, Mixed)]:
            return mixed[0]
        if name == "arange" and is_batched:
            is_plain = not self._given.get("start") and self._given.get("step", 1) == 1
            return Rows(None, None, (rules.extent(self._results[0]), None)) if is_plain else Mixed()
        if rules.size_arguments(self._call, as_numbers=False) and name not in _MOVES | {"slice"}:
            return Mixed()
        if any(isinstance(x, Total) for x in kinds):
            return self._of_totals(kinds)
        if not self._batched:
            is_spread = name in ("expand", "repeat") and self._is_broadcast()
            has_length = rules.size_arguments(self._call, as_numbers=False)
            return _UNIFORM if is_spread else Mixed() if has_length else None
        if name == "slice":  # Along the batch, `_moved` accepts only one that takes all.
            is_along = self._named_axes(self._batched[0]) == [self._axis(self._batched[0])]
            has_length = rules.size_arguments(self._call, as_numbers=False)
            return Mixed() if has_length and not is_along else self._moved()
        if name in _MOVES:
            return self._moved()
        if found := self._by_row_numbers():
            return found
        if any(x.numbers for x in self._rows.values()):
            return Mixed("depends on an example's place in the batch")
        if not isinstance(common := _common([*self._rows.values()]), Rows):
            return common
        if self._call.op.namespace != "aten" and torch.Tag.pointwise not in self._call.op.tags:
            return UNKNOWN
        if not is_batched:
            return self._reduced()
        if (
            name in ("sort", "argsort")
            and self._operands[0].ndim == 1
            and common.outer in (1, None)
        ):
            order = object()
            numbers = Rows(1, order, (rules.extent(self._operands[0]), common.order))
            return [Rows(1, order), numbers] if name == "sort" else numbers
        is_by_row = self._keeps_extent() and self._is_by_row()
        return UNKNOWN if is_by_row is None else common if is_by_row else Mixed()

    def _keeps_extent(self) -> bool:
        batched = (x for x in (*self._batched, *self._results) if self._rules.axes(x))
        return len({*map(self._rules.extent, batched)}) == 1

    def _axis(self, x: Tensor) -> int:
        return self._rules.axes(x)[0]

    def _is_broadcast(self) -> bool:
        x, y = self._operands[0], self._results[0]
        axes = (d - y.ndim for d in self._rules.axes(y))
        return bool([*self._rules.axes(y)]) and all(
            d < -x.ndim or expression(x.shape[d]) == 1 for d in axes
        )

    def _moved(self) -> Kind:
        rules, x, y = self._rules, self._operands[0], self._results[0]
        kind = self._rows[id(x)]
        if len(rules.axes(y)) != 1:
            return Mixed()
        if self._name not in _RESHAPES:
            return kind if self._keeps_extent() else Mixed()
        if kind == _UNIFORM:
            return kind
        before, after = (math.prod(map(rules.plain, z.shape[: self._axis(z)])) for z in (x, y))
        if before == after and self._keeps_extent():
            return kind
        outer = sympy.sympify((kind.outer or 1) * before) / after
        if kind.order not in ("given", None) or not _is_whole(outer):
            return Mixed()
        numbers = kind.numbers and (kind.numbers[0], kind.numbers[1] or "given")
        return Rows(outer, "given", numbers)

    def _named_axes(self, x: Tensor) -> list[int] | None:
        """Returns the axes that the call names, or None if it has no such argument."""
        for name in ("dim", "dims", "dimension"):
            if name in self._given:
                dims = [self._given[name]] if isinstance(self._given[name], int) else None
                return [d % x.ndim for d in dims or self._given[name] or range(x.ndim)]
        return None

    def _is_by_row(self) -> bool | None:
        """Returns whether each result's row follows from the operands' row alone, if known."""
        name, given, first = self._name, self._given, self._operands[0]
        if torch.Tag.pointwise in self._call.op.tags or name in _ELEMENTWISE:
            return name != "embedding" or not (
                id(first) in self._rows or given["scale_grad_by_freq"]
            )
        if name in _MATMULS:  # A sum over the batch would leave the result without that axis.
            return True
        if name in ("index", "index_put", "_unsafe_index"):
            return self._is_indexed_by_row()
        if name in ("index_select", "gather") and id(first) not in self._rows:  # a table
            index = given["index"]
            return name == "index_select" or self._axis(index) == given["dim"] % index.ndim
        if name.startswith("scatter") and id(given["index"]) not in self._rows:
            return False  # It writes to the first rows alone.
        if (named := self._named_axes(self._batched[0])) is not None and name not in _ACROSS_DIM:
            inputs = [x for x in self._batched if x.ndim == self._batched[0].ndim]
            return all(self._axis(x) not in named for x in inputs)
        axes = {self._axis(x) for x in self._batched}
        if "reduction" in given:
            return "nll" not in name or (axes == {0} and "weight" not in self._batched_names())
        if "batch_norm" in name:
            return not given.get("training", "no_" not in name) and id(first) in self._rows
        if "attention" in name:  # The last two axes are positions and features.
            return all(self._axis(x) < x.ndim - 2 for x in self._batched)
        last = _LAST_AXES.get(name) or len(given.get("normalized_shape") or ())
        if name == "constant_pad_nd":
            pads = given["pad"][2 * (first.ndim - 1 - self._axis(first)) :][:2]
            return all(expression(n) == 0 for n in pads)
        if last:
            return all(self._axis(x) < x.ndim - last for x in self._batched)
        least = 3 if any(part in name for part in _BY_SAMPLE) else _BY_FIRST_AXIS.get(name)
        is_first = axes == {0} and "weight" not in self._batched_names()
        return None if least is None else first.ndim >= least and is_first

    def _batched_names(self) -> list[str]:
        return [name for name, x in self._given.items() if id(x) in self._rows]

    def _is_indexed_by_row(self) -> bool:
        x, indices = self._given["self"], [*self._given["indices"]]
        if id(x) not in self._rows:
            return self._name != "index_put"
        axis = self._axis(x)
        is_whole = axis >= len(indices) or indices[axis] is None
        return is_whole and not any(id(y) in self._rows for y in indices)

    def _by_row_numbers(self) -> Kind | list[Kind]:
        """Follows `x[arange(batch), ...]`, and the sort by which experts get their tokens."""
        name, given, rules, x = self._name, self._given, self._rules, self._operands[0]
        if (own := self._rows.get(id(x))) is None:
            return None
        if own.numbers and name in ("sort", "argsort") and x.ndim == 1:  # It inverts the sort.
            inverse = Rows(1, own.numbers[1], (rules.extent(x), own.order))
            if own.numbers[0] != rules.extent(x):
                return None
            return [Mixed(), inverse] if name == "sort" else inverse
        is_floor = name == "floor_divide" or given.get("rounding_mode") in ("floor", "trunc")
        if own.numbers and is_floor and isinstance(divisor := given["other"], int):
            fewer = own.numbers[0] / divisor, own.numbers[1] or "given"
            return Rows(own.outer or 1, own.order or "given", fewer)
        axis, others = self._axis(x), []
        if name in ("index", "index_put") and axis < len(given["indices"]):
            index, others = given["indices"][axis], given["indices"]
        elif "index" in given and self._named_axes(x) == [axis]:
            index = given["index"]
        else:
            return None
        if not (kind := self._rows.get(id(index))) or not kind.numbers:
            return None
        (extent, order), rest = kind.numbers, [y for y in others if y is not index]
        is_own = order is None  # Each row has its own number.
        if extent != rules.extent(x) or not (is_own or own.outer in (1, None)):
            return Mixed()
        if not is_own and own.order not in (order, None):
            return Mixed()
        beside = [self._rows[id(y)] for y in rest if id(y) in self._rows]
        sources = (given.get(key) for key in ("values", "source", "src"))
        written = [self._rows[id(y)] for y in sources if id(y) in self._rows]
        rows = _common([own if is_own else kind, *beside, *written])
        if not isinstance(rows, Rows) or any(y.numbers for y in beside):
            return Mixed()
        if name in ("index", "index_select", "gather"):
            numbers = own.numbers and (own.numbers[0], own.numbers[1] or order)
            return replace(rows, numbers=numbers)
        numbers = next((y.numbers for y in written if y.numbers), None)
        numbers = numbers and (numbers[0], numbers[1] or rows.order)
        return replace(rows, numbers=numbers) if is_own else Rows(1, order, numbers)

    def _reduced(self) -> Kind | list[Kind]:
        """Returns the kind of results that have lost the batch's axis."""
        name, reduction = self._name, self._given.get("reduction")
        if name in ("histc", "bincount"):
            return Total.COUNTS
        if name in ("sum", "nansum", "mm", "mv", "dot", "bmm"):
            return Total.SUM
        if name == "mean" or (reduction == _MEAN and "nll" not in name and "ctc" not in name):
            return Total.MEAN
        return Total.SUM if reduction == _SUM else Mixed()

    def _of_totals(self, kinds: Sequence[Kind]) -> Kind:
        name, given, totals = self._name, self._given, {x for x in kinds if isinstance(x, Total)}
        if Total.COUNTS in totals:
            if "grouped_mm" in name and id(self._operands[0]) in self._rows:
                return _common([*self._rows.values()])
            is_kept = name == "cumsum" or name in _MOVES
            return Total.COUNTS if is_kept else Mixed()
        if self._batched or len(totals) > 1:
            return NOT_LINEAR
        (total,), count = totals, sum(isinstance(x, Total) for x in kinds)
        if name == "div" and total is Total.SUM and self._rules.has_batch(given["other"]):
            is_mean = _is_whole(self._rules.plain(given["other"]) / _ROWS)  # as in "batchmean"
            return Total.MEAN if is_mean else NOT_LINEAR
        if any(x.is_floating_point() for x in self._operands) and not all(
            x.is_floating_point() for x in self._results
        ):
            return NOT_LINEAR
        if name in _LINEAR:  # Each microbatch would add another term again.
            has_constant = count < len(kinds) or (name.endswith(("add", "sub")) and count < 2)
            return NOT_LINEAR if total is Total.SUM and has_constant else total
        if name == "masked_fill" and count == 1 and kinds[0] is total:
            return total if len(kinds) == 2 and given["value"] == 0 else NOT_LINEAR
        if name == "where":
            is_chosen = not isinstance(kinds[0], Total) and total is Total.MEAN
            return total if is_chosen else NOT_LINEAR
        is_divided = name == "div" and kinds[0] is total and not given.get("rounding_mode")
        is_scaled = name in ("mul", "mm", "mv", "dot", "bmm") or is_divided
        return total if is_scaled and count == 1 else NOT_LINEAR
