"""Finds the index space over which one kernel can compute a segment, if there is one."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

from distfuse.codegen.elements import Element, walk
from distfuse.codegen.schedule import Axis, Target, variable
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import product
from distfuse.ir.graph import Value
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.shapes import Dims, Index, flatten, pick

# A stencil over a stencil multiplies the elements to compute; past this, storing is cheaper.
_MAX_ELEMENTS_PER_VALUE = 4


@dataclass(frozen=True, slots=True)
class Work:
    """A reduction or an output, with all the elements that it takes."""

    target: Target
    roots: tuple[Axis, ...]
    elements: dict[Element, list[Element]]  # each with its operands


@dataclass(frozen=True, slots=True)
class Domain:
    """Without reductions, one flat root. With them, rows and columns.

    Every reduction then runs over the columns and is read only within its own row.
    """

    roots: tuple[Axis, ...]
    reductions: tuple[Work, ...]  # producers first
    outputs: tuple[Work, ...]


def find_domain(segment: Segment) -> Domain | None:
    reductions = [node.results[0] for node in segment.nodes if isinstance(node.op, Reduce)]
    if reductions:
        return None if segment.overwritten else _Search(segment, reductions).rows_and_columns()
    first, storage = next(iter(segment.outputs.items()))
    roots = (variable("i", product(first.shape)),)
    search, outputs = _Search(segment, []), []
    for value, own in segment.outputs.items():
        order = (storage if value.shape == first.shape else own).layout.order()
        if (work := search.output(Target(value, order), roots)) is None:
            return None
        outputs.append(work)
    return Domain(roots, (), tuple(outputs)) if _writes_what_it_read(segment, outputs) else None


def _writes_what_it_read(segment: Segment, outputs: list[Work]) -> bool:
    """Whether an element that is overwritten is read by no other thread than its writer."""
    written = {
        segment.overwritten[work.target.value]: work.target.index(
            work.roots, work.target.value.shape
        )
        for work in outputs
        if work.target.value in segment.overwritten
    }
    return all(written.get(value, at) == at for work in outputs for value, at, _ in work.elements)


def _row_order(reduction: Value) -> Dims:
    op = reduction.node.op
    assert isinstance(op, Reduce)
    return op.kept(reduction.node.args[0].ndim) + op.dims


class _Search:
    def __init__(self, segment: Segment, reductions: list[Value]) -> None:
        self.segment, self.reductions = segment, reductions
        self.leaves = {*segment.inputs, *reductions}
        self.limit = _MAX_ELEMENTS_PER_VALUE * (len(segment.nodes) + len(segment.inputs))

    def rows_and_columns(self) -> Domain | None:
        splits = {
            (product(r.shape), product(pick(r.node.args[0].shape, _row_order(r)[r.ndim :])))
            for r in self.reductions
        }
        if len(splits) > 1:
            return None
        ((rows, columns),) = splits
        roots = (variable("row", rows), variable("col", columns))
        reductions, outputs = [], []
        for value in self.reductions:
            target, (operand,) = Target(value, _row_order(value)), value.node.args
            if not (work := self._work(target, roots, operand, target.index(roots, operand.shape))):
                return None
            reductions.append(work)
        for value in self.segment.outputs:
            orders = [_row_order(r) for r in self.reductions if r.node.args[0].shape == value.shape]
            targets = (Target(value, o) for o in dict.fromkeys([*orders, tuple(range(value.ndim))]))
            attempts = (self.output(t, part) for t in targets for part in (roots, roots[:1]))
            if not (work := next(filter(None, attempts), None)):
                return None
            outputs.append(work)
        return Domain(roots, tuple(reductions), tuple(outputs))

    def output(self, target: Target, roots: tuple[Axis, ...]) -> Work | None:
        shape = target.value.shape
        if product(shape) != product(root.extent for root in roots):
            return None
        return self._work(target, roots, target.value, target.index(roots, shape))

    def _work(
        self, target: Target, roots: tuple[Axis, ...], value: Value, index: Index
    ) -> Work | None:
        elements = dict(
            islice(walk([Element(value, index)], self.leaves.__contains__), self.limit + 1)
        )
        in_own_row = all(
            flatten(element.at, element.value.shape) == roots[0].index
            for element in elements
            if element.value in self.leaves and element.value not in self.segment.inputs
        )
        return Work(target, roots, elements) if in_own_row and len(elements) <= self.limit else None
