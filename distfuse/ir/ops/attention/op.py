"""`Attention` and `AttentionBackward`. The package's docstring defines what they compute.

Their references are plain tensor math on a block of queries at a time, so that memory stays linear
in the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, minimum, product
from distfuse.ir.graph import Node
from distfuse.ir.op import Evaluate, Factors, Labels
from distfuse.ir.ops.attention import derivatives
from distfuse.ir.ops.attention.formulas import (
    Axes,
    Axis,
    Formula,
    Read,
    Tile,
    Variable,
    part_of,
    variable,
)
from distfuse.ir.ops.attention.kernels import TOKEN_MAJOR as TOKEN_MAJOR
from distfuse.ir.ops.attention.kernels import Hints
from distfuse.ir.ops.attention.masks import Band, band_of, first_position
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.random import philox
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.shapes import Dims, Layout, Shape
from distfuse.ir.tensor_type import TensorType

FIRST_CAPTURE = 5  # its place among the operands, after q, k, v and the positions
_ROWS = (Axis.BATCH, Axis.HEAD, Axis.QUERY)
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 26  # how many scores a reference holds at once


@dataclass(frozen=True)
class AttentionPass(Library):
    """The base of both passes. Without a `mask` all is true, and without a `score` it stays."""

    scale: float
    mask: Formula | None = None
    score: Formula | None = None
    captures: tuple[Axes, ...] = ()
    dropout: float = 0.0
    hints: Hints = field(default=Hints(), kw_only=True)

    @property
    def band(self) -> Band:
        return band_of(self.mask)

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        return True

    def operand_order(self, operand: int, ndim: int) -> Dims:
        is_capture = 0 <= operand - FIRST_CAPTURE < len(self.captures)
        return TOKEN_MAJOR if ndim == 4 and not is_capture else tuple(range(ndim))

    def result_order(self, result: int, ndim: int) -> Dims:
        return TOKEN_MAJOR if ndim == 4 and result < 3 else tuple(range(ndim))

    @property
    def loads_for_each_score(self) -> bool:
        """Whether a capture varies along both the queries and the keys, as a bias does."""
        return any({Axis.QUERY, Axis.KEY} <= {*axes} for axes in self.captures)

    def operand_labels(self, key: Axis | None) -> tuple[Labels, ...]:
        keys = (Axis.BATCH, Axis.HEAD, key, None)
        captures = (tuple(key if x is Axis.KEY else x for x in axes) for axes in self.captures)
        return ((*_ROWS, None), keys, keys, (Axis.QUERY,), (key,), *captures)

    def _count(self, shapes: Sequence[Shape], per_score: Int) -> Int:
        """Counts the work in the band, roughly. Shapes do not tell where a shard lies."""
        band, rows, keys = self.band, product(shapes[0][:3]), shapes[1][2]
        if band.low is not None and band.high is not None:
            return 2 * per_score * rows * minimum(keys, band.high - band.low + 1)
        return (1 if band.high == 0 else 2) * per_score * rows * keys

    def _blocks(
        self, evaluate: Evaluate, args: Sequence[Tensor]
    ) -> Iterator[tuple[slice, slice, Tile]]:
        """Yields each block's queries and keys, and the tile that holds its unmodified scores."""
        q, k, _, queries, keys, *captures = args[: FIRST_CAPTURE + len(self.captures)]
        elements = _CPU_BLOCK if q.is_cpu else _GPU_BLOCK
        step = max(elements // max(q.shape[0] * q.shape[1] * k.shape[2], 1), 32)
        k = widened(k).contiguous()
        for start in range(0, q.shape[2] if k.shape[2] else 0, step):
            rows = slice(start, start + step)
            if not (columns := self._keys_for(evaluate, queries[rows], keys)):
                continue
            products = _by_groups(widened(q[:, :, rows]) * self.scale, k[:, :, columns].mT)
            variables = {
                Variable.SCORE: products,
                Variable.QUERY: queries[rows].view(1, 1, -1, 1),
                Variable.KEY: keys[columns].view(1, 1, 1, -1),
            }
            parts = [part_of(x, axes, rows, columns) for x, axes in zip(captures, self.captures)]
            yield rows, columns, Tile(evaluate, variables, parts, self.captures)

    def _keys_for(self, evaluate: Evaluate, queries: Tensor, keys: Tensor) -> slice | None:
        """Returns the keys that the band may reach. On a GPU, finding out would make it wait."""
        if not keys.is_cpu:
            return slice(None)
        band, inside = self.band, torch.ones_like(keys, dtype=torch.bool)
        if band.low is not None:
            inside &= keys >= queries.min() + evaluate(band.low)
        if band.high is not None:
            inside &= keys <= queries.max() + evaluate(band.high)
        found = inside.nonzero()
        return slice(int(found[0]), int(found[-1]) + 1) if len(found) else None

    def _scores(self, tile: Tile) -> Tensor:
        scores = tile.variables[Variable.SCORE]
        if self.score:
            scores = tile(self.score).expand_as(scores)
        return torch.where(tile(self.mask), scores, -math.inf) if self.mask else scores

    def _dropout(self, tile: Tile) -> Callable[[Tensor], Tensor]:
        if not self.dropout:
            return lambda x: x
        queries, keys = (tile.variables[x].flatten() for x in (Variable.QUERY, Variable.KEY))
        (rows, row), (columns, column) = (
            torch.unique(x & ~8, return_inverse=True) for x in (queries, keys)
        )
        seeds = tile.captures[-1][:, :, None, None]
        words = philox(seeds, seeds.new_zeros(()), (rows[:, None] << 32) + columns)
        word = queries[:, None] // 8 % 2 * 2 + keys // 8 % 2
        kept = words[:, :, row[:, None], column, word] >= round(self.dropout * 2**32)
        return lambda x: x * kept / (1 - self.dropout)

    def __str__(self) -> str:
        parts = {"mask": self.mask, "score": self.score, "dropout": self.dropout}
        shown = "".join(f", {name}={x}" for name, x in parts.items() if x)
        return f"{type(self).__name__}[scale={self.scale}{shown}]"


@dataclass(frozen=True)
class Attention(AttentionPass):
    """Returns the output and the log-sum-exp."""

    def backward(self, dtype: DType, reads: Sequence[Formula] = ()) -> AttentionBackward | None:
        """Returns the backward op for operands of `dtype`, with a gradient for each of the `reads`.

        It returns None if the score has no derivative in `derivatives`.
        """
        score = variable(Variable.SCORE, dtype.arithmetic)
        if (found := derivatives.gradients(self.score or score, [score, *reads])) is None:
            return None
        fields = self.scale, self.mask, self.score, self.captures, self.dropout
        of_score = None if found[0].op is Variable.GRADIENT else found[0]
        return AttentionBackward(*fields, of_score, (*zip(reads, found[1:]),), hints=self.hints)

    def factors(self, *shapes: Shape) -> Factors:
        """The keys are no factor, since no one combiner joins two ranks' results."""
        results = ((*_ROWS, None), _ROWS)
        return Factors(self.operand_labels(None), results, proportional=_is_grouped(shapes))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        query, _, value = operands[:3]
        output = TensorType(query.dtype, (*query.shape[:3], value.shape[3]))
        return output, TensorType(query.dtype.arithmetic, query.shape[:3])

    def flops(self, *shapes: Shape) -> Int:
        return self._count(shapes, shapes[0][3] + shapes[2][3])

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        q, v = args[0], widened(args[2]).contiguous()
        output = q.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        log_sum_exp = v.new_full(q.shape[:3], -math.inf)
        for rows, columns, tile in self._blocks(evaluate, args):
            scores = self._scores(tile)
            top = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
            weights = (scores - top).exp_()
            total = weights.sum(-1, keepdim=True)  # It is at least 1, unless the row has no key.
            log_sum_exp[:, :, rows] = (top + total.log())[..., 0]
            sums = _by_groups(self._dropout(tile)(weights), v[:, :, columns])
            output[:, :, rows] = sums / total.clamp(min=1)
        return output, log_sum_exp


@dataclass(frozen=True)
class AttentionBackward(AttentionPass):
    """Returns the gradients of q, k and v, and then those of captures, in the scores' type.

    `score_gradient` gives the gradient of the unmodified score from `Variable.GRADIENT`, or is None
    if they are equal. Each of `capture_gradients` pairs a `Read` with what is added to the element
    that it reads. Both count only where the weight is not 0.
    """

    score_gradient: Formula | None = None
    capture_gradients: tuple[tuple[Formula, Formula], ...] = ()

    @property
    def differentiated(self) -> list[int]:
        """The capture that each of `capture_gradients` belongs to."""
        return [x.op.capture for x, _ in self.capture_gradients if isinstance(x.op, Read)]

    @property
    def unread(self) -> set[int]:
        """The captures that only give a gradient its shape."""
        reads = (x.op for formula in (self.mask, self.score) if formula for x in formula.steps())
        return {*self.differentiated} - {x.capture for x in reads if isinstance(x, Read)}

    def factors(self, *shapes: Shape) -> Factors:
        """A gradient that lacks a sharded factor is a partial sum."""
        shared = self.operand_labels(Axis.KEY)
        results = (*shared[:3], *(shared[FIRST_CAPTURE + k] for k in self.differentiated))
        operands = (*shared, shared[0], shared[0], _ROWS)
        return Factors(operands, results, SUM, proportional=_is_grouped(shapes))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shapes = (operands[FIRST_CAPTURE + k].shape for k in self.differentiated)
        return *operands[:3], *(TensorType(operands[0].dtype.arithmetic, x) for x in shapes)

    def flops(self, *shapes: Shape) -> Int:
        return self._count(shapes, 3 * shapes[0][3] + 2 * shapes[2][3])

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        q, k, v, output, grad, log_sum_exp = map(widened, (*args[:3], *args[-3:]))
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        k, v = k.contiguous(), v.contiguous()
        others = [q.new_zeros(args[FIRST_CAPTURE + n].shape) for n in self.differentiated]
        log_sum_exp = log_sum_exp.masked_fill(log_sum_exp == -math.inf, math.inf)
        for rows, columns, tile in self._blocks(evaluate, args):
            weights = (self._scores(tile) - log_sum_exp[:, :, rows, None]).exp_()
            arriving, dropped = grad[:, :, rows], self._dropout(tile)
            correction = (arriving * output[:, :, rows]).sum(-1, keepdim=True)
            gradient = weights * (dropped(_by_groups(arriving, v[:, :, columns].mT)) - correction)
            tile = replace(tile, variables={**tile.variables, Variable.GRADIENT: gradient})
            for total, n, (_, part) in zip(others, self.differentiated, self.capture_gradients):
                values = torch.where(weights == 0, 0, tile(part)).to(total.dtype)
                axes = self.captures[n]
                part_of(total, axes, rows, columns).add_(_summed_to(axes, values))
            if self.score_gradient:
                gradient = torch.where(weights == 0, 0, tile(self.score_gradient))
            grad_q[:, :, rows] = _by_groups(gradient, k[:, :, columns])
            grad_k[:, :, columns] += _over_groups(gradient, q[:, :, rows], k.shape[1])
            grad_v[:, :, columns] += _over_groups(dropped(weights), arriving, k.shape[1])
        gradients = (grad_q * self.scale, grad_k * self.scale, grad_v)
        return [*(x.to(args[0].dtype) for x in gradients), *others]


def local_band(node: Node) -> Band | None:
    """Returns an attention node's band in the indices of its operands, rather than in positions.

    It is None unless both sequences are provably consecutive, as whole ones and blocks are.
    """
    assert isinstance(node.op, AttentionPass)
    queries, keys = node.args[3:FIRST_CAPTURE]
    first_query, first_key = first_position(queries), first_position(keys)
    if first_query is None or first_key is None:
        return None
    return node.op.band.shifted(first_query - first_key).within(*queries.shape, *keys.shape)


def _is_grouped(shapes: Sequence[Shape]) -> bool:
    return shapes[0][1] != shapes[1][1]


def widened(x: Tensor) -> Tensor:
    return x.to(DType(x.dtype).arithmetic.torch)


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """Makes the rows of all query heads that share a key head the rows of one matrix."""
    return x.reshape(len(x), key_heads, x.shape[1] // max(key_heads, 1) * x.shape[2], x.shape[3])


def _by_groups(x: Tensor, y: Tensor) -> Tensor:
    """Multiplies each head of `x` by its key head of `y`."""
    return (_grouped(x, y.shape[1]) @ y).view(*x.shape[:3], y.shape[3])


def _over_groups(x: Tensor, y: Tensor, key_heads: int) -> Tensor:
    """Returns `x.mT @ y`, summed over the query heads that share a key head."""
    return _grouped(x, key_heads).mT @ _grouped(y, key_heads)


def _summed_to(axes: Axes, terms: Tensor) -> Tensor:
    """Sums the scores' terms into the gradient of a capture that has these axes."""
    summed = terms.sum([int(x) for x in Axis if x not in axes]) if len(axes) < 4 else terms
    return summed.permute([*map(sorted(axes).index, axes)])
