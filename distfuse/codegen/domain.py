"""Finds the index space over which one kernel can compute a segment, if there is one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from distfuse.codegen.elements import Element, fetched_in, walk
from distfuse.codegen.matmul_operands import Matmuls, find_matmuls
from distfuse.codegen.schedule import Axis, Target, variable
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import Int, Symbol, product, substitute
from distfuse.ir.graph import Value, post_order
from distfuse.ir.guards import current
from distfuse.ir.ops.library import Gemm
from distfuse.ir.ops.reduce import Partials, Reduce
from distfuse.ir.shapes import Dims, Layout, Shape, flatten, pick

# A stencil over a stencil multiplies the elements to compute; past this, storing is cheaper.
_MAX_ELEMENTS_PER_VALUE = 4


@dataclass(frozen=True, slots=True)
class Work:
    """A reduction or an output."""

    target: Target
    roots: tuple[Axis, ...]
    element: Element  # that is stored, or reduced


@dataclass(frozen=True)
class Domain:
    """Without reductions, one flat root. With them, rows and columns.

    Every reduction then runs over the columns and is read only within its own row. Partial results
    are read by later kernels alone. They run over the columns too if there is no reduction, and
    otherwise over the rows.

    With matrix products, their batches, rows and columns. Each element is read only in its place.
    """

    roots: tuple[Axis, ...]
    reductions: tuple[Work, ...]  # producers first
    partials: tuple[Work, ...]
    outputs: tuple[Work, ...]  # all but the partial results
    operands: dict[Element, list[Element]]  # of every element that the works take
    matmuls: Matmuls | None = None

    @property
    def works(self) -> tuple[Work, ...]:
        return self.reductions + self.outputs + self.partials

    @cached_property
    def elements(self) -> list[Element]:
        return self.taken_by(self.works)

    @property
    def streamed_inputs(self) -> int:
        """How many loads from matrices, rather than vectors, each element of a product takes."""
        results = self.matmuls.results if self.matmuls else ()
        leaves = (x.value for x in self.elements if not self.operands[x])
        return sum(value not in results and value.ndim > 1 for value in leaves)

    def taken_by(self, works: Iterable[Work]) -> list[Element]:
        """Each element once, after its operands."""
        wanted = (work.element for work in works)
        return [element for element, _ in post_order(wanted, self.operands.__getitem__)]


def find_domain(segment: Segment) -> Domain | None:
    search = _Search(segment)
    if search.matmuls:
        is_pointwise = not (search.reductions or search.partials or segment.overwritten)
        return search.after_products() if is_pointwise else None
    if search.reductions or search.partials:
        return None if segment.overwritten else search.rows_and_columns()
    return search.pointwise((variable("i", product(next(iter(segment.outputs)).shape)),))


def over(segment: Segment, extents: Sequence[Int]) -> Domain | None:
    """The domain of a segment without reductions, its flat root cut into several."""
    return _Search(segment).pointwise(tuple(variable(f"i{k}_", n) for k, n in enumerate(extents)))


def _kept_and_reduced(value: Value) -> tuple[Dims, Dims]:
    op = value.node.op
    assert isinstance(op, Reduce)
    return op.kept(value.node.args[0].ndim), op.dims


def _alike(shape: Shape, other: Shape, order: Dims) -> Dims:
    """An order of axes that walks as `order` does, if the one shape is a reshape of the other."""
    if shape == other:
        return order
    strides, others = ([*map(current, Layout.dense(s).strides)] for s in (shape, other))
    homes = [next((d for d, n in enumerate(others) if n <= stride), 0) for stride in strides]
    return tuple(sorted(range(len(shape)), key=lambda d: order.index(homes[d]) if order else 0))


class _Search:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.reductions = [node.results[0] for node in segment.nodes if type(node.op) is Reduce]
        self.partials = [node.results[0] for node in segment.nodes if type(node.op) is Partials]
        self.matmuls = [node.results[0] for node in segment.nodes if isinstance(node.op, Gemm)]
        self.leaves = {*segment.inputs, *self.reductions, *self.partials, *self.matmuls}
        self.limit = _MAX_ELEMENTS_PER_VALUE * (len(segment.nodes) + len(segment.inputs))
        self.operands: dict[Element, list[Element]] = {}  # works share most of their elements

    def pointwise(self, roots: tuple[Axis, ...]) -> Domain | None:
        first, storage = next(iter(self.segment.outputs.items()))
        outputs = []
        for value, own in self.segment.outputs.items():
            order = (storage if value.shape == first.shape else own).layout.order()
            if (work := self._output(Target(value, order), roots)) is None:
                return None
            outputs.append(work)
        domain = Domain(roots, (), (), tuple(outputs), self.operands)
        return domain if self._writes_what_it_read(domain) else None

    def after_products(self) -> Domain | None:
        if (matmuls := find_matmuls(self.segment)) is None:
            return None
        extents = matmuls.batches, matmuls.rows, matmuls.columns
        roots, outputs = tuple(map(variable, ("batch", "row", "col"), extents)), []
        for value in self.segment.outputs:
            if (work := self._output(Target(value, self._order_of(value)), roots)) is None:
                return None
            outputs.append(work)
        return Domain(roots, (), (), tuple(outputs), self.operands, matmuls)

    def _order_of(self, output: Value) -> Dims:
        """The order of its axes that walks through a product as that lies."""
        axes = [Axis(f"i{d}", extent) for d, extent in enumerate(output.shape)]
        start = Element(output, tuple(axis.index for axis in axes))
        taken = islice(walk([start], lambda x: x.value in self.leaves), self.limit)
        read = next((x for x, _ in taken if x.value in self.matmuls), None)
        if read is None or fetched_in(read.at):
            return self.segment.outputs[output].layout.order()
        origin: dict[Symbol, Int] = dict.fromkeys(axes, 0)
        at = flatten(read.at, read.value.shape)
        strides = [current(substitute(at, origin | {axis: 1})) for axis in axes]
        return tuple(sorted(range(output.ndim), key=lambda d: -strides[d]))

    def rows_and_columns(self) -> Domain | None:
        sides = {value: _kept_and_reduced(value) for value in self.reductions + self.partials}
        if self.reductions:
            sides |= {value: (sides[value][1], sides[value][0]) for value in self.partials}
        splits = {
            tuple(product(pick(v.node.args[0].shape, dims)) for dims in sides[v]) for v in sides
        }
        if len(splits) > 1 or len({value.shape[0] for value in self.partials}) > 1:
            return None
        ((rows, columns),) = splits
        roots = (variable("row", rows), variable("col", columns))
        works: dict[Value, Work | None] = {}
        for value, (along_rows, along_columns) in sides.items():
            works[value] = self._work(
                Target(value, along_rows + along_columns), roots, value.node.args[0]
            )
            if not works[value]:
                return None
        outputs = []
        for value in (v for v in self.segment.outputs if v not in self.partials):
            size = product(value.shape)
            operands = ((v.node.args[0].shape, a + b) for v, (a, b) in sides.items())
            orders = [_alike(value.shape, s, order) for s, order in operands if product(s) == size]
            targets = (Target(value, o) for o in dict.fromkeys([*orders, tuple(range(value.ndim))]))
            attempts = (self._output(t, part) for t in targets for part in (roots, roots[:1]))
            if not (work := next(filter(None, attempts), None)):
                return None
            is_reshaped = all(v.node.args[0].shape != value.shape for v in sides)
            if is_reshaped and orders and self._reads_apart(work, filter(None, works.values())):
                return None
            outputs.append(work)
        reductions, partials = (
            tuple(filter(None, map(works.get, x))) for x in (self.reductions, self.partials)
        )
        return Domain(roots, reductions, partials, tuple(outputs), self.operands)

    def _output(self, target: Target, roots: tuple[Axis, ...]) -> Work | None:
        if product(target.value.shape) != product(root.extent for root in roots):
            return None
        return self._work(target, roots, target.value)

    def _reads_apart(self, output: Work, reductions: Iterable[Work]) -> bool:
        """Whether it would read a whole input of theirs a second time, in another order."""
        size = product(root.extent for root in output.roots)

        def read(works: Iterable[Work]) -> set[Element]:
            taken = post_order((work.element for work in works), self.operands.__getitem__)
            inputs = (x for x, _ in taken if x.value in self.segment.inputs)
            return {x for x in inputs if product(x.value.shape) == size}

        ours, theirs = read([output]), read(reductions)
        common = {x.value for x in ours} & {x.value for x in theirs}
        return bool(common) and ours.isdisjoint(theirs)

    def _work(self, target: Target, roots: tuple[Axis, ...], value: Value) -> Work | None:
        root = Element(value, target.index(roots, value.shape))
        needed = walk([root], lambda element: element.value in self.leaves, self.operands)
        new = dict(islice(needed, self.limit + 1))
        extents = [root.extent for root in roots]
        own = flatten([root.index for root in roots], extents) if self.matmuls else roots[0].index
        in_own_place = all(
            value not in self.partials and flatten(at, value.shape) == own
            for value, at, _ in new
            if value in self.leaves and value not in self.segment.inputs
        )
        if not in_own_place or self._takes_too_many(root, new):
            return None
        self.operands.update(new)
        return Work(target, roots, root)

    def _takes_too_many(self, root: Element, new: dict[Element, list[Element]]) -> bool:
        if len(new) + len(self.operands) <= self.limit:
            return False
        taken = post_order([root], (self.operands | new).__getitem__)
        return len(new) > self.limit or sum(1 for _ in taken) > self.limit

    def _writes_what_it_read(self, domain: Domain) -> bool:
        """Whether an element that is overwritten is read by no other thread than its writer."""
        targets = {work.target.value: work.target for work in domain.outputs}
        written = {
            old: targets[new].index(domain.roots, new.shape)
            for new, old in self.segment.overwritten.items()
        }
        return not written or all(written.get(value, at) == at for value, at, _ in domain.operands)
