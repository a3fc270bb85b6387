"""Builds one rank's part of an attention step in which ranks communicate, for `rank_builder.py`.

With both sequences sharded, the rank calls attention once for each part of the keys, and starts to
fetch the next part before each call. The forward pass combines the calls' partial results by their
log-sum-exps, as an online softmax does. The backward pass has the log-sum-exp of all keys, so its
calls' results only add up. With the keys alone sharded, each rank makes one call, and all combine
all results.

Each call is the ordinary op on consecutive positions, so the planner can give it any kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.op import Labels
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention import formulas
from distfuse.ir.ops.attention.formulas import KEY_POSITION, QUERY_POSITION, Axis, Formula
from distfuse.ir.ops.attention.masks import Band, all_of, band_of, conditions_of
from distfuse.ir.ops.attention.op import FIRST_CAPTURE, AttentionBackward, AttentionPass
from distfuse.ir.ops.collectives import AllGather, Fence
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Broadcast, Permute, Reshape, Slice
from distfuse.ir.shapes import flatten, inverse, pick, with_entry
from distfuse.mesh.context.rule import BOTH, SEQUENCE, axes_with, factors_with_keys, scheme_of
from distfuse.mesh.context.schemes import Part, Run, Scheme, communicate
from distfuse.mesh.spmd import ComputeStep


def lower_attention(
    b: Builder, step: ComputeStep, args: Sequence[Value], coordinates: Sequence[Int]
) -> Sequence[Value]:
    """Takes the rank's shards of the operands, and gives those of the results."""
    mesh, node = step.writes[0].mesh, step.node
    if axes_with(mesh, step.choices, BOTH):
        scheme, axes = scheme_of(mesh, node, step.reads[0].placements)
        rank = flatten(pick(coordinates, tuple(axes)), pick(mesh.shape, tuple(axes)))
        return _InParts(b, step, scheme, rank).build(args)
    results: Sequence[Value] = b.add_all(node.op, *args)
    for axis in axes_with(mesh, step.choices, Axis.KEY):
        stacks, softmax = communicate(b, AllGather(mesh, axis), results), None
        for k in range(mesh.shape[axis]):
            output, log = (b.add(Reshape(x.shape[1:]), b.add(Slice(0, k, 1), x)) for x in stacks)
            softmax = _Softmax.add(b, softmax, output, log)
        assert softmax
        results = softmax.finish(b)
    return results


class _Softmax(NamedTuple):
    """Attention over the keys so far. Its sums are relative to the largest log-sum-exp, `top`."""

    top: Value
    total: Value
    weighted: Value

    @staticmethod
    def add(b: Builder, old: _Softmax | None, output: Value, log_sum_exp: Value) -> _Softmax:
        output = compose.cast(b, output, log_sum_exp.dtype)
        if old is None:
            return _Softmax(
                log_sum_exp, compose.full(b, log_sum_exp.shape, 1, output.dtype), output
            )
        top = b.add(fn.MAXIMUM, old.top, log_sum_exp)
        finite = compose.apply(b, Where(), compose.apply(b, fn.EQ, top, -math.inf), 0, top)
        kept, new = (b.add(fn.EXP, b.add(fn.SUB, x, finite)) for x in (old.top, log_sum_exp))
        total = b.add(fn.ADD, b.add(fn.MUL, old.total, kept), new)
        weighted = b.add(fn.ADD, _scaled(b, old.weighted, kept), _scaled(b, output, new))
        return _Softmax(top, total, weighted)

    def finish(self, b: Builder) -> list[Value]:
        """The output and its log-sum-exp. The total is at least 1, unless the row has no key."""
        share = b.add(fn.RECIPROCAL, compose.apply(b, fn.MAXIMUM, self.total, 1))
        return [
            _scaled(b, self.weighted, share),
            b.add(fn.ADD, self.top, b.add(fn.LOG, self.total)),
        ]


class _InParts:
    """Builds a step whose queries and keys are both sharded."""

    def __init__(self, b: Builder, step: ComputeStep, scheme: Scheme, rank: Int) -> None:
        assert isinstance(step.node.op, AttentionPass)
        self._b, self._op, self._scheme, self._rank = b, step.node.op, scheme, rank
        self._factors, self._parts = factors_with_keys(step.node), scheme.parts(rank)
        self._queries, self._dtype = scheme.own_queries(rank), step.node.args[0].dtype

    def build(self, shards: Sequence[Value]) -> Sequence[Value]:
        b, scheme, rank = self._b, self._scheme, self._rank
        labels = [*self._factors.operands]
        labels[3:FIRST_CAPTURE] = (), ()  # Each call gets positions of its own.
        args = self._moved(shards, labels, back=False)
        blocks = [_to_front(b, x, SEQUENCE) for x in args[1:3]]

        def calls() -> Iterator[Sequence[Value]]:
            # Without fences, the kernels that unpack the parts would merge, and wait for them all.
            ahead = scheme.fetch(b, rank, 0, blocks)
            for k, part in enumerate(self._parts):
                arrived = ahead
                b.add(Fence())
                if k + 1 < len(self._parts):
                    ahead = scheme.fetch(b, rank, k + 1, blocks)
                    b.add(Fence())
                keys, values = (_from_front(b, scheme.unpack(b, k, x), SEQUENCE) for x in arrived)
                yield self._call(part, [args[0], keys, values, *args[3:]])

        combine = self._gradients if isinstance(self._op, AttentionBackward) else self._outputs
        first, *others = combine(calls())
        results = [compose.cast(b, first, self._dtype), *others]
        return self._moved(results, self._factors.results, back=True)

    def _moved(self, xs: Sequence[Value], labels: Sequence[Labels], *, back: bool) -> list[Value]:
        """Takes the tensors that run along the queries to the ranks that compute, or back."""
        b, result = self._b, [*xs]
        dims = {k: x.index(Axis.QUERY) for k, x in enumerate(labels) if Axis.QUERY in x}
        move = self._scheme.collect_queries if back else self._scheme.spread_queries
        moved = move(b, self._rank, [_to_front(b, xs[k], dim) for k, dim in dims.items()])
        for (k, dim), x in zip(dims.items(), moved, strict=True):
            result[k] = _from_front(b, x, dim)
        return result

    def _call(self, part: Part, args: list[Value]) -> Sequence[Value]:
        """Attention on one part of the keys. Its results have a row for each of our queries."""
        b, op, (first, _, step) = self._b, self._op, self._queries
        for k, labels in enumerate(self._factors.operands):
            if Axis.QUERY in labels and k != 3:
                args[k] = b.add(Slice(labels.index(Axis.QUERY), *part.rows), args[k])
            if Axis.KEY in labels and k >= FIRST_CAPTURE:
                args[k] = _take_along(b, args[k], labels.index(Axis.KEY), part.keys.positions(b))
        if part.overhangs:
            limits = (fn.GE, 0), (fn.LT, self._scheme.keys)
            exists = (formulas.apply(test, KEY_POSITION, x) for test, x in limits)
            op = replace(op, mask=all_of([*conditions_of(op.mask), *exists]))
        runs = Run(first + step * part.rows.start, part.rows.length, step), part.keys
        if op.dropout:  # Its random numbers follow from the positions themselves.
            args[3:FIRST_CAPTURE] = (run.positions(b) for run in runs)
        else:
            op = _counting_from_zero(op, *runs, part.band)
            args[3:FIRST_CAPTURE] = (b.add(Iota(run.length)) for run in runs)
        results = [*b.add_all(op, *args)]
        if part.rows == Run(0, self._queries.length):
            return results
        index = Run(-part.rows.start, self._queries.length).positions(b)
        for k, (x, labels) in enumerate(zip(results, self._factors.results)):
            if Axis.QUERY in labels:
                results[k] = _take_along(b, x, labels.index(Axis.QUERY), index)
        if not isinstance(op, AttentionBackward):
            limits = (fn.GE, 0), (fn.LT, part.rows.length)
            is_called = b.add(fn.BITWISE_AND, *(compose.apply(b, op, index, x) for op, x in limits))
            results[1] = compose.apply(b, Where(), is_called, results[1], -math.inf)
        return results

    def _outputs(self, calls: Iterator[Sequence[Value]]) -> list[Value]:
        softmax = None
        for output, log_sum_exp in calls:
            softmax = _Softmax.add(self._b, softmax, output, log_sum_exp)
        assert softmax
        return softmax.finish(self._b)

    def _gradients(self, calls: Iterator[Sequence[Value]]) -> list[Value]:
        b, scheme, sums, pieces = self._b, self._scheme, dict[int, Value](), []
        for n, results in enumerate(calls):
            pieces.append(scheme.send_back(b, n, [_to_front(b, x, SEQUENCE) for x in results[1:3]]))
            for k in (0, *range(3, len(results))):
                x, labels = results[k], self._factors.results[k]
                x = compose.cast(b, x, x.dtype.arithmetic)
                if Axis.KEY in labels:
                    x = self._along_all_keys(x, labels.index(Axis.KEY), self._parts[n].keys)
                sums[k] = b.add(fn.ADD, sums[k], x) if n else x
        joined = (_from_front(b, scheme.join(b, self._rank, x), SEQUENCE) for x in zip(*pieces))
        return [sums.pop(0), *joined, *sums.values()]

    def _along_all_keys(self, x: Value, dim: int, keys: Run) -> Value:
        """Puts the gradient of a part of a capture in its place among zeros."""
        b = self._b
        zeros = compose.full(b, with_entry(x.shape, dim, self._scheme.keys), 0, x.dtype)
        index = b.add(Broadcast(x.shape, (dim,)), keys.positions(b))
        return compose.scatter(b, zeros, index, x, dim, adds=False)


def _counting_from_zero(op: AttentionPass, queries: Run, keys: Run, band: Band) -> AttentionPass:
    """The op for these queries and keys, if both are given the positions 0, 1, 2 and so on.

    Its `band` is stated anew in those, so that a stripe of a causal mask is again seen to be one.
    """
    positions = {
        x: formulas.apply(fn.ADD, formulas.apply(fn.MUL, x, run.step), run.start)
        for x, run in ((QUERY_POSITION, queries), (KEY_POSITION, keys))
    }

    def moved(x: Formula) -> Formula:
        return x.substitute(positions)

    others = (moved(x) for x in conditions_of(op.mask) if not band_of(x).exact)
    mask = all_of([*conditions_of(band.formula()), *others])
    hints = replace(op.hints, stride=queries.step)
    op = replace(op, mask=mask, score=op.score and moved(op.score), hints=hints)
    if not isinstance(op, AttentionBackward):
        return op
    return replace(
        op,
        score_gradient=op.score_gradient and moved(op.score_gradient),
        capture_gradients=tuple((read, moved(x)) for read, x in op.capture_gradients),
    )


def _scaled(b: Builder, x: Value, by_row: Value) -> Value:
    return b.add(fn.MUL, x, b.add(Broadcast(x.shape, (0, 1, 2)), by_row))


def _take_along(b: Builder, x: Value, dim: int, index: Value) -> Value:
    spread = b.add(Broadcast(with_entry(x.shape, dim, *index.shape), (dim,)), index)
    return compose.gather(b, x, spread, dim)


def _to_front(b: Builder, x: Value, dim: int) -> Value:
    return b.add(Permute(_first(x.ndim, dim)), x)


def _from_front(b: Builder, x: Value, dim: int) -> Value:
    return b.add(Permute(inverse(_first(x.ndim, dim))), x)


def _first(ndim: int, dim: int) -> tuple[int, ...]:
    return (dim, *(d for d in range(ndim) if d != dim))
