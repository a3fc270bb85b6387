"""Finds attention that is written out as matmul, softmax, matmul, as PyTorch's math kernel also is.

    scores = q @ k.mT       then any of: times a number, one tanh, plus a bias, `where` with a mask
    weights = softmax(scores), perhaps with a column of sinks that is dropped again, and dropout
    output = weights @ v

Casts may come anywhere. The backward pass must be autograd's own for these steps, so a hook or a
custom function on the way leaves the attention as it is. So does any other reader of the scores or
the weights.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx

from distfuse.ir.ops.attention.library import FINITE_FILL
from distfuse.pytorch.fx.attention.grouping import changes_nothing
from distfuse.pytorch.fx.fx_meta import (
    RESHAPES,
    aten,
    example,
    have_one_shape,
    operator_of,
    tensors_of,
)
from distfuse.pytorch.fx.nodes import sole_user

_TRANSPOSE = [0, 2, 1]
_ON_SCORES = (aten._to_copy, aten.add, aten.div, aten.mul, aten.tanh, aten.where)


class _MismatchError(Exception):
    """The nodes are not attention, or not only that."""


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


class Fill(NamedTuple):
    """A `where` that puts `value` in place of some scores."""

    test: fx.Node
    hides: bool  # whether it does so where the test is true
    value: float
    later: int  # how many biases are added after it


@dataclass
class WrittenOut:
    """The parts of one attention. The scores are `cap * tanh(scale * q @ keys)` plus the biases."""

    last: fx.Node  # the matmul with the values
    output: fx.Node
    operands: list[fx.Node] = field(default_factory=list)  # q, k.mT and v
    scale: float = 1
    cap: float | None = None
    biases: list[fx.Node] = field(default_factory=list)  # Both lists start with the last one.
    masks: list[Fill] = field(default_factory=list)
    sinks: fx.Node | None = None
    dropout: tuple[fx.Node, float] | None = None  # the random numbers, and the probability
    is_sdpa: bool = False  # whether it has the softmax of PyTorch's math kernel
    # Of the backward pass: its first matmul, and the output's gradient.
    backward: tuple[fx.Node, fx.Node] | None = None
    gradients: dict[int, fx.Node] = field(default_factory=dict)  # of the operands, by position
    learned: fx.Node | None = None  # the bias that has a gradient
    # The nodes that hold that gradient. With each, its one reader that wants it, or None for all.
    of_learned: list[tuple[fx.Node, fx.Node | None]] = field(default_factory=list)
    of_sinks: fx.Node | None = None


def match(last: fx.Node) -> WrittenOut | None:
    """Returns the attention that ends with this `bmm`, if there is one."""
    try:
        return _Matcher(last).run()
    except _MismatchError:
        return None


class _Matcher:
    """Walks up from each pass's last matmul, and notes every node that it accounts for."""

    def __init__(self, last: fx.Node) -> None:
        self._found = WrittenOut(last, _batched(last))
        self._seen = {last}
        self._tanh: fx.Node | None = None
        self._kept: fx.Node | None = None  # dropout's mask

    def run(self) -> WrittenOut:
        found = self._found
        weights, values = found.last.args
        softmax, scores = self._softmax(self._before_dropout(self._unflattened(weights)))
        first = self._scores(scores)
        found.operands = [_unbatched(x) for x in (*first.args, values)]
        shapes = [example(x).shape for x in (*found.operands, found.output, scores)]
        _require(all(len(x) == 4 and have_one_shape(x[:2], shapes[0][:2]) for x in shapes))
        _require(len({example(x).dtype for x in found.operands}) == 1)
        ends = {found.last, *self._backward(first, softmax)}
        self._require_closed(first, ends)
        if found.dropout:
            self._require_closed(found.dropout[0], ends)
        return found

    # Both passes.

    def _bare(self, x: Any) -> Any:
        """Skips the views that change nothing, and casts between floats."""
        while isinstance(x, fx.Node) and (changes_nothing(x) or _is_float_cast(x)):
            self._seen.add(x)
            x = x.args[0]
        return x

    def _take(self, x: Any, *operators: Any) -> Any:
        """Returns the arguments of a node that calls one of these, or else None."""
        x = self._bare(x)
        if not isinstance(x, fx.Node) or operator_of(x) not in operators:
            return None
        has_alpha = operator_of(x) in (aten.add, aten.sub) and x.args[2:]
        if has_alpha or x.kwargs.keys() & {"alpha", "rounding_mode"}:
            return None
        self._seen.add(x)
        return x.args

    def _expect(self, x: Any, *operators: Any) -> Any:
        _require(args := self._take(x, *operators))
        return args

    def _unflattened(self, x: Any) -> Any:
        """Returns what a view merges the batch and the heads of, or splits them from."""
        source = self._expect(x, aten.view, aten._unsafe_view)[0]
        _require(_are_flat_and_batched(x, source) or _are_flat_and_batched(source, x))
        return source

    def _reduced(self, x: Any, reduction: Any) -> Any:
        """Returns what `x` reduces along the keys."""
        source, *rest = self._expect(x, reduction)
        _require(rest in ([[-1], True], [[3], True], [-1, True], [3, True]))
        return self._bare(source)

    def _scaling(self, x: Any) -> tuple[Any, float] | None:
        """Matches a product or a quotient with a number."""
        x = self._bare(x)
        if operator_of(x) not in (aten.mul, aten.div) or not is_number(x.args[1]) or x.kwargs:
            return None
        self._seen.add(x)
        return x.args[0], x.args[1] if operator_of(x) is aten.mul else 1 / x.args[1]

    # The forward pass.

    def _before_dropout(self, x: Any) -> Any:
        if not (scaled := self._scaling(x)):
            return x
        weights, self._kept = self._expect(scaled[0], aten.mul)
        _require(isinstance(self._kept, fx.Node) and self._kept.target is aten.ge.Scalar)
        draw, p = self._expect(self._kept, aten.ge)
        _require(draw.target is aten.rand.default and is_number(p) and 0 < p < 1)
        _require(have_one_shape(example(draw).shape, example(weights).shape))
        _require(math.isclose(scaled[1], 1 / (1 - p)))
        self._seen.add(draw)
        self._found.dropout = draw, p
        return weights

    def _softmax(self, x: Any) -> tuple[fx.Node, fx.Node]:
        """Returns the softmax's result, and the scores."""
        if dropped := self._take(x, aten.slice):
            _require(dropped[1:] in ((3, 0, -1), (-1, 0, -1)))
            x = dropped[0]
        softmax, safe = self._bare(x), self._take(x, aten.where)
        exps, total = self._expect(safe[2] if safe else x, aten.div)
        _require(self._reduced(total, aten.sum) is self._bare(exps))
        scores, top = self._expect(self._expect(exps, aten.exp)[0], aten.sub)
        _require(self._reduced(top, aten.amax) is (scores := self._bare(scores)))
        if safe:
            tested, value = self._expect(self._reduced(safe[0], aten.all), aten.eq)
            _require(self._bare(tested) is scores and value == -math.inf)
            self._expect(safe[1], aten.zeros_like)
            self._found.is_sdpa = True
        if not dropped:
            return softmax, scores
        if shifted := self._take(scores, aten.sub):  # Subtracting the maximum changes nothing.
            scores, top = map(self._bare, shifted)
            _require(
                isinstance(top, fx.Node) and top.target is operator.getitem and top.args[1] == 0
            )
            self._seen.update(top.args[0].users)
            _require(self._reduced(top.args[0], aten.max) is scores)
        parts, *dim = self._expect(scores, aten.cat)
        _require(len(parts) == 2 and dim in ([-1], [3]))
        _require(have_one_shape(example(parts[1]).shape[3:], [1]))
        self._found.sinks = parts[1]
        return softmax, parts[0]

    def _scores(self, x: Any) -> fx.Node:
        """Follows the scores back to their matmul. The biases and masks must come last."""
        found, shape = self._found, example(x).shape
        while operator_of(x := self._bare(x)) in (aten.add, aten.where):
            args = self._expect(x, aten.add, aten.where)
            _require(all(isinstance(y, fx.Node) and tensors_of(y) for y in args))
            if operator_of(x) is aten.add:
                x, bias = args if _comes_from_matmul(args[0]) else args[::-1]
                _require(example(bias).is_floating_point())
                found.biases.append(bias)
            else:
                is_first = (fill := constant_of(args[1])) is not None
                fill = fill if is_first else constant_of(args[2])
                _require(fill is not None and fill <= FINITE_FILL)
                found.masks.append(Fill(args[0], is_first, fill or 0, len(found.biases)))
                x = args[1 + is_first]
            _require(have_one_shape(example(x).shape, shape))
        while True:
            if scaled := self._scaling(x):
                x, found.scale = scaled[0], found.scale * scaled[1]
            elif not self._tanh and (args := self._take(x, aten.tanh)):
                self._tanh, x, found.cap, found.scale = self._bare(x), args[0], found.scale, 1
            else:
                break
        self._expect(first := self._bare(self._unflattened(x)), aten.bmm)
        return first  # type: ignore[no-any-return]

    # The backward pass.

    def _backward(self, first: fx.Node, softmax: fx.Node) -> set[fx.Node]:
        """Returns the matmuls and other nodes at which the gradients leave."""
        found = self._found
        operands: Any = first.args + found.last.args
        q, keys, weights, v = operands
        of_v, of_keys = (_matmuls_with_transpose(x, 0) for x in (weights, q))
        of_weights, of_q = (_matmuls_with_transpose(x, 1) for x in (v, keys))
        grads: set[Any] = {x.args[1] for x in of_v} | {x.args[0] for x in of_weights}
        of_scores = {x.args[1] for x in of_keys} | {x.args[0] for x in of_q}
        if not grads and not of_scores:
            return set()
        _require(len(grads) == 1 and len(of_scores) == len(of_weights) <= 1)
        ends, grad = {*of_q, *of_keys, *of_v}, _unbatched(*grads)
        found.backward = min(of_v + of_weights), grad
        found.gradients = {k: _batched(x[0]) for k, x in enumerate((of_q, of_keys, of_v)) if x}
        pairs = [
            (grad, found.output),
            *((x, found.operands[k]) for k, x in found.gradients.items()),
        ]
        _require(all(have_one_shape(example(x).shape, example(y).shape) for x, y in pairs))
        _require(len(ends) == len(found.gradients))
        self._seen.update(x.all_input_nodes[0] for x in of_v)
        if not of_scores:
            return ends
        of_biases = self._of_biases(*of_scores)
        arriving = self._softmax_gradient(of_biases[-1], softmax)
        if found.dropout:
            arriving, factors = self._expect(arriving, aten.mul)
            kept, factor = self._scaling(factors) or (None, 0)
            _require(self._bare(self._expect(kept, aten._to_copy)[0]) is self._kept)
            _require(math.isclose(factor, 1 / (1 - found.dropout[1])))
        _require(self._bare(self._unflattened(arriving)) is of_weights[0])
        ends |= self._find_learned(of_biases, ends)
        ends.update([found.of_sinks] if found.of_sinks else ())
        self._require_closed(of_weights[0], ends)
        return ends

    def _of_biases(self, x: Any) -> list[fx.Node]:
        """Follows the gradient of the products back to that of the scores, which comes last.

        It returns the nodes on the way that hold the gradient of a bias.
        """
        found, x, factor, tanh = self._found, self._unflattened(x), 1.0, None
        while True:
            if scaled := self._scaling(x):
                x, factor = scaled[0], factor * scaled[1]
            elif self._tanh and not tanh and (args := self._take(x, aten.mul)):
                one, square = self._expect(args[1], aten.sub)
                tanh, again = map(self._bare, self._expect(square, aten.mul))
                _require(one == 1 and tanh is again)
                x = args[0]
            else:
                break
        _require(tanh is self._tanh and math.isclose(factor, found.scale * (found.cap or 1)))
        chain, masks = [x], [*found.masks]
        while (x := chain[-1]) is not self._bare(x) or masks:
            if x is not self._bare(x):
                chain.append(x.args[0])
                continue
            (mask, hides, *_), (test, *choices) = masks.pop(), self._expect(x, aten.where)
            _require(self._bare(test) is self._bare(mask) and constant_of(choices[not hides]) == 0)
            chain.append(choices[hides])
        return chain

    def _find_learned(self, of_biases: list[fx.Node], ends: set[fx.Node]) -> set[fx.Node]:
        """Returns the other readers of these gradients, which must all want one bias's shape."""
        found, readers = self._found, set[fx.Node]()
        for x in of_biases:
            for user in sorted(x.users.keys() - self._seen - ends):
                is_sum = user.target is aten.sum.dim_IntList and user.args[2:] == (True,)
                found.of_learned.append((user, None) if is_sum else (x, user))
                readers.add(user)

        def is_learned(bias: fx.Node) -> bool:
            shape = (*[1] * (4 - example(bias).ndim), *example(bias).shape)
            return all(have_one_shape(example(x).shape, shape) for x, _ in found.of_learned)

        for n, given in enumerate(found.biases if readers else ()):
            inner = given.all_input_nodes[0] if given.target is aten.expand.default else given
            is_sum = inner.target is aten.add.Tensor and not inner.kwargs
            terms = [x for x in inner.all_input_nodes if is_sum and _is_float_tensor(x)]
            for parts in ([inner], [given], terms * (len(terms) == 2)):
                if learned := next(filter(is_learned, parts), None):
                    found.learned, found.biases[n : n + 1] = learned, parts
                    break
            if found.learned:
                break
        # In a row that is all a finite fill, the scores have gradients that a bias must not get.
        _require(not readers or (found.learned and all(x.value == -math.inf for x in found.masks)))
        return readers

    def _softmax_gradient(self, x: Any, softmax: fx.Node) -> Any:
        """Returns the gradient of the weights."""
        found = self._found
        if found.sinks:
            whole, *place = self._expect(x, aten.slice)
            _require(len(place) == 3 and place[:2] == [3, 0])
            others = [user for user in whole.users if user not in self._seen]
            found.of_sinks = others[0] if others else None
            _require(
                all(y.target is aten.slice.Tensor and y.args[1:3] == (3, place[2]) for y in others)
            )
            x = whole
            if added := self._take(x, aten.add):  # The maximum's gradient sums to nothing.
                zeros, _, _, total = self._expect(added[1], aten.scatter)
                self._expect(zeros, aten.zeros, aten.new_zeros)
                x = self._bare(added[0])
                _require(self._bare(self._expect(self._reduced(total, aten.sum), aten.neg)[0]) is x)
        shares, correction = map(self._bare, self._expect(x, aten.sub))
        weights, total = self._expect(correction, aten.mul)
        x, again = self._expect(shares, aten.mul)
        _require(self._bare(weights) is self._bare(again) is softmax)
        _require(self._reduced(total, aten.sum) is shares)
        return self._expect(x, aten.slice_backward)[0] if found.sinks else x

    def _require_closed(self, start: fx.Node, ends: set[fx.Node]) -> None:
        """Whatever depends on `start` must be accounted for, up to the `ends`."""
        pending, reached = [start], {start}
        while pending:
            for user in pending.pop().users.keys() - reached - ends:
                _require(user in self._seen or user.target is aten.sym_size.int)
                reached.add(user)
                pending.append(user)


def is_number(x: object) -> bool:
    """Whether it is a factor that can be undone."""
    return isinstance(x, int | float) and 0 < abs(x) < math.inf


def constant_of(x: Any) -> float | None:
    """Returns the number that a node is filled with, if it is made so."""
    if not isinstance(x, fx.Node):
        return None
    if operator_of(x) in (aten.zeros, aten.zeros_like, aten.new_zeros):
        return 0
    is_full = operator_of(x) in (aten.scalar_tensor, aten.full, aten.full_like, aten.new_full)
    return x.args[-1] if is_full and isinstance(x.args[-1], int | float) else None


def _is_float_cast(x: fx.Node) -> bool:
    if x.target is not aten._to_copy.default:
        return False
    old, new = example(x.all_input_nodes[0]), example(x)
    are_floats = all(y.is_floating_point() and y.itemsize > 1 for y in (old, new))
    return are_floats and old.device == new.device


def _are_flat_and_batched(flat: fx.Node, batched: fx.Node) -> bool:
    three, four = example(flat).shape, example(batched).shape
    return (len(three), len(four)) == (3, 4) and have_one_shape(three[1:], four[2:])


def _unbatched(flat: Any) -> fx.Node:
    """Returns the tensor with four axes that a matmul's operand is a view of."""
    _require(flat.target in RESHAPES and _are_flat_and_batched(flat, x := flat.args[0]))
    while changes_nothing(x):
        x = x.args[0]
    return x  # type: ignore[no-any-return]


def _batched(matmul: fx.Node) -> fx.Node:
    """Returns the view with four axes through which alone a matmul's result is read."""
    view = sole_user(matmul)
    if not (view and view.target in RESHAPES and _are_flat_and_batched(matmul, view)):
        raise _MismatchError
    return view


def _matmuls_with_transpose(x: fx.Node, position: int) -> list[fx.Node]:
    transposes = (
        y for y in x.users if y.target is aten.permute.default and y.args[1] == _TRANSPOSE
    )
    return [
        z
        for y in transposes
        for z in y.users
        if z.target is aten.bmm.default and z.args[position] is y
    ]


def _comes_from_matmul(x: fx.Node, depth: int = 16) -> bool:
    """Tells which of two addends is the scores."""
    if x.target is aten.bmm.default:
        return True
    is_step = changes_nothing(x) or x.target in RESHAPES or operator_of(x) in _ON_SCORES
    return (
        is_step and depth > 0 and any(_comes_from_matmul(y, depth - 1) for y in x.all_input_nodes)
    )


def _is_float_tensor(node: fx.Node) -> bool:
    return isinstance(x := example(node), Tensor) and x.is_floating_point()
