"""Finds a segment's iteration domain: the index space over which one kernel can compute it.

A `Segment` goes in, and a `Domain` comes out, or None if no single kernel can compute the segment.
The segmenter uses that answer to decide what to fuse, and the schedulers build their loop nests
over the domain's root axes.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from distfuse.codegen.elements import Element, indirect_indices, walk
from distfuse.codegen.matmul_operands import VECTOR, Matmuls, find_matmuls, is_matmul
from distfuse.codegen.schedule import Axis, Pairing, Target, variable
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import Int, Symbol, product, substitute
from distfuse.ir.graph import Value, post_order
from distfuse.ir.guards import current
from distfuse.ir.ops.copies import PartialUpdate
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.peer import Receive
from distfuse.ir.ops.reduce import Partials, Reduce, TileReduce
from distfuse.ir.shapes import Dims, Layout, Shape, flatten, pick

# Fusing a stencil into a stencil multiplies the elements to recompute. Past this many for each
# value, storing the intermediate is cheaper.
_MAX_ELEMENTS_PER_VALUE = 4


@dataclass(frozen=True, slots=True)
class Computation:
    """One reduction or output of a segment, and the root axes over which it is computed."""

    target: Target
    roots: tuple[Axis, ...]
    element: Element  # the element that is stored or reduced, indexed by the roots


@dataclass(frozen=True)
class Domain:
    """The root axes of a kernel's loops, and what is computed over them. There are three kinds.

    - A pointwise segment has one flat root.
    - A segment with reductions has two roots, rows and columns. Every reduction runs over the
      columns and is read only within its own row. Partial results (the first step of a split
      reduction) are read only by later kernels. They run over the columns too if there is no other
      reduction, and otherwise over the rows.
    - A segment with matmuls has three roots: batches, rows and columns. Its epilogue reads a
      matmul's result only at the index that it is computing. Its partial results are `TileReduce`s,
      which no other kind of segment has.

    A gated activation joins two columns into one. So a grouped matmul's columns may count pairs of
    the result's, and an output may have a pair for each, with a computation for either member.
    """

    roots: tuple[Axis, ...]
    reductions: tuple[Computation, ...]  # producers first
    partials: tuple[Computation, ...]
    outputs: tuple[Computation, ...]  # all but the partial results
    operands: dict[Element, list[Element]]  # of every element that the computations need
    matmuls: Matmuls | None = None

    @property
    def computations(self) -> tuple[Computation, ...]:
        return self.reductions + self.outputs + self.partials

    @cached_property
    def elements(self) -> list[Element]:
        return self.taken_by(self.computations)

    @property
    def streamed_inputs(self) -> list[Value]:
        """Lists the matrices, as opposed to vectors, that a matmul's epilogue loads."""
        results = self.matmuls.results if self.matmuls else ()
        longest = max(current(root.extent) for root in self.roots)
        leaves = (x.value for x in self.elements if not self.operands[x])
        loaded = (x for x in leaves if x not in results and not isinstance(x.node.op, Iota))
        return [x for x in loaded if current(product(x.shape)) > longest]

    def taken_by(self, computations: Iterable[Computation]) -> list[Element]:
        """Lists the elements that these computations need, each once and after its operands."""
        wanted = (computation.element for computation in computations)
        return [element for element, _ in post_order(wanted, self.operands.__getitem__)]


def find_domain(segment: Segment, *, at_any_cost: bool = False) -> Domain | None:
    """`at_any_cost` lifts the limit on recomputation, for a segment that cannot be cut."""
    search, is_in_place = _Search(segment), segment.overwritten or segment.partial_updates
    search.limit = sys.maxsize - 1 if at_any_cost else search.limit
    if search.matmuls:
        is_pointwise = not (search.reductions or search.partials or is_in_place)
        return search.matmul_epilogue() if is_pointwise else None
    if search.of_tiles:
        return None
    if search.reductions or search.partials:
        domain = None if segment.partial_updates else search.rows_and_columns()
        return domain if domain and search.updates_only_rows(domain) else None
    return search.pointwise((variable("i", product(next(iter(segment.outputs)).shape)),))


def pointwise_domain(segment: Segment, extents: Sequence[Int]) -> Domain | None:
    """Returns the domain of a pointwise segment, with a root of each extent instead of one."""
    return _Search(segment).pointwise(tuple(variable(f"i{k}_", n) for k, n in enumerate(extents)))


def transposing_domain(segment: Segment, leader: Value) -> Domain | None:
    """Returns the domain of a pointwise segment, with a root for each of the `leader`'s axes.

    The other outputs read the same elements of the inputs as that one, if some order lets them.
    """
    return _Search(segment).following(leader)


def _kept_and_reduced(value: Value) -> tuple[Dims, Dims]:
    op = value.node.op
    assert isinstance(op, Reduce)
    return op.kept(value.node.args[0].ndim), op.dims


def _equivalent_order(shape: Shape, other: Shape, order: Dims) -> Dims:
    """Maps `order`, of the axes of `other`, to the matching order for its reshape `shape`."""
    if shape == other:
        return order
    strides, others = ([*map(current, Layout.dense(s).strides)] for s in (shape, other))
    axis_of = [next((d for d, n in enumerate(others) if n <= stride), 0) for stride in strides]
    return tuple(sorted(range(len(shape)), key=lambda d: order.index(axis_of[d]) if order else 0))


def _pairings(matmuls: Matmuls) -> list[Pairing | None]:
    """Lists the ways in which an epilogue may take the result's columns, singly first."""
    is_single = len(matmuls.results) == 1 and not matmuls.rights[0].gather
    has_pairs = matmuls.groups and is_single and matmuls.columns % (2 * VECTOR) == 0
    return [None, *Pairing] if has_pairs else [None]


class _Search:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.reductions = [node.results[0] for node in segment.nodes if type(node.op) is Reduce]
        self.partials = [node.results[0] for node in segment.nodes if type(node.op) is Partials]
        self.matmuls = [node.results[0] for node in segment.nodes if is_matmul(node)]
        self.of_tiles = [n.results[0] for n in segment.nodes if isinstance(n.op, TileReduce)]
        self.leaves = {*segment.inputs, *self.reductions, *self.partials, *self.matmuls}
        self.leaves.update(self.of_tiles)
        entries = sum(current(n.args[0].shape[0]) for n in segment.nodes if type(n.op) is Receive)
        self.limit = _MAX_ELEMENTS_PER_VALUE * (len(segment.nodes) + len(segment.inputs) + entries)
        self.operands: dict[Element, list[Element]] = {}  # the computations share most of these
        self.pairing: Pairing | None = None  # of a matmul's result

    def pointwise(self, roots: tuple[Axis, ...]) -> Domain | None:
        first, storage = next(iter(self.segment.outputs.items()))
        outputs = []
        for value, own in self.segment.outputs.items():
            order = (storage if value.shape == first.shape else own).layout.order()
            if (computation := self._output(Target(value, order), roots)) is None:
                return None
            outputs.append(computation)
        domain = Domain(roots, (), (), tuple(outputs), self.operands)
        return domain if self._writes_what_it_read(domain) else None

    def following(self, leader: Value) -> Domain | None:
        order = self.segment.outputs[leader].layout.order()
        extents = (n for n in pick(leader.shape, order) if n != 1)
        roots = tuple(variable(f"i{k}_", n) for k, n in enumerate(extents))
        if (first := self._output(Target(leader, order), roots)) is None:
            return None
        outputs = []
        for value, own in self.segment.outputs.items():
            usual = order if value.shape == leader.shape else own.layout.order()
            # Transposing a matrix, whichever axes make up its rows, rotates the order of the axes.
            orders = (usual[k:] + usual[:k] for k in range(len(usual)))
            attempts = filter(None, (self._output(Target(value, x), roots) for x in orders))
            alike = (x for x in attempts if not self._rereads_in_another_order(x, [first]))
            if not (computation := next(alike, None) or self._output(Target(value, usual), roots)):
                return None
            outputs.append(computation)
        return Domain(roots, (), (), tuple(outputs), self.operands)

    def matmul_epilogue(self) -> Domain | None:
        if (matmuls := find_matmuls(self.segment)) is None:
            return None
        attempts = (self._epilogue(matmuls.paired(x)) for x in _pairings(matmuls))
        return next(filter(None, attempts), None)

    def _epilogue(self, matmuls: Matmuls) -> Domain | None:
        self.operands, self.pairing = {}, matmuls.pairing
        extents = matmuls.batches, matmuls.rows, matmuls.columns
        roots, outputs = tuple(map(variable, ("batch", "row", "col"), extents)), []
        partials = []
        for value in self.of_tiles:
            (x,) = value.node.args
            if (1, *x.shape) != extents or value not in self.segment.outputs:
                return None
            if (computation := self._computation(Target(value, (0, 1)), roots, x)) is None:
                return None
            partials.append(computation)
        others = {self.segment.pulled, *self.of_tiles}
        for value in (x for x in self.segment.outputs if x not in others):
            target = Target(value, self._order_of(value))
            if computation := self._output(target, roots):
                outputs.append(computation)
            elif matmuls.groups and (members := self._output_of_pairs(target, roots)):
                outputs += members
            else:
                return None
        return Domain(roots, (), tuple(partials), tuple(outputs), self.operands, matmuls)

    def _output_of_pairs(self, target: Target, roots: tuple[Axis, ...]) -> list[Computation]:
        """Returns both members' computations, for an output with two elements at each index."""
        value = target.value
        if product(value.shape) != 2 * product(root.extent for root in roots):
            return []
        for pairing in Pairing if value.shape[target.order[-1]] % 2 == 0 else ():
            targets = (replace(target, member=(pairing, n)) for n in range(2))
            members = [x for t in targets if (x := self._computation(t, roots, value))]
            if len(members) == 2:
                return members
        return []

    def _order_of(self, output: Value) -> Dims:
        """Returns the order of the output's axes that visits the matmul's result row by row."""
        axes = [Axis(f"i{d}", extent) for d, extent in enumerate(output.shape)]
        start = Element(output, tuple(axis.index for axis in axes))
        taken = islice(walk([start], lambda x: x.value in self.leaves), self.limit)
        read = next((x for x, _ in taken if x.value in self.matmuls), None)
        if read is None or indirect_indices(read.at):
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
        computations: dict[Value, Computation | None] = {}
        for value, (along_rows, along_columns) in sides.items():
            computations[value] = self._computation(
                Target(value, along_rows + along_columns), roots, value.node.args[0]
            )
            if not computations[value]:
                return None
        outputs = []
        for value in (v for v in self.segment.outputs if v not in self.partials):
            size = product(value.shape)
            operands = ((v.node.args[0].shape, a + b) for v, (a, b) in sides.items())
            orders = [
                _equivalent_order(value.shape, s, order)
                for s, order in operands
                if product(s) == size
            ]
            stored = self.segment.outputs[value].layout.order()
            candidates = dict.fromkeys([*orders, tuple(range(value.ndim)), stored])
            targets = (Target(value, order) for order in candidates)
            attempts = (self._output(t, part) for t in targets for part in (roots, roots[:1]))
            is_reshaped = orders and all(v.node.args[0].shape != value.shape for v in sides)
            reduced = [*filter(None, computations.values())]
            suitable = (
                x
                for x in attempts
                if x and not (is_reshaped and self._rereads_in_another_order(x, reduced))
            )
            if not (computation := next(suitable, None)):
                return None
            outputs.append(computation)
        reductions, partials = (
            tuple(filter(None, map(computations.get, x))) for x in (self.reductions, self.partials)
        )
        return Domain(roots, reductions, partials, tuple(outputs), self.operands)

    def _output(self, target: Target, roots: tuple[Axis, ...]) -> Computation | None:
        if product(target.value.shape) != product(root.extent for root in roots):
            return None
        return self._computation(target, roots, target.value)

    def _rereads_in_another_order(
        self, output: Computation, reductions: Iterable[Computation]
    ) -> bool:
        """Whether the output would reread a full-size input of the reductions in another order."""
        size = product(root.extent for root in output.roots)

        def read(computations: Iterable[Computation]) -> set[Element]:
            taken = post_order(
                (computation.element for computation in computations), self.operands.__getitem__
            )
            inputs = (x for x, _ in taken if x.value in self.segment.inputs)
            return {x for x in inputs if product(x.value.shape) == size}

        ours, theirs = read([output]), read(reductions)
        common = {x.value for x in ours} & {x.value for x in theirs}
        return bool(common) and ours.isdisjoint(theirs)

    def _computation(
        self, target: Target, roots: tuple[Axis, ...], value: Value
    ) -> Computation | None:
        root = Element(value, target.index(roots, value.shape))
        needed = walk([root], lambda element: element.value in self.leaves, self.operands)
        new = dict(islice(needed, self.limit + 1))
        extents = [root.extent for root in roots]
        own = flatten([root.index for root in roots], extents) if self.matmuls else roots[0].index
        local = {own}
        if self.pairing:
            pair, count = roots[-1].index, roots[-1].extent
            local = {2 * (own - pair) + self.pairing.position(pair, n, count) for n in range(2)}
        is_local = all(
            value not in self.partials + self.of_tiles and flatten(at, value.shape) in local
            for value, at, _ in new
            if value in self.leaves and value not in self.segment.inputs
        )
        if not is_local or self._takes_too_many(root, new):
            return None
        self.operands.update(new)
        return Computation(target, roots, root)

    def _takes_too_many(self, root: Element, new: dict[Element, list[Element]]) -> bool:
        if len(new) + len(self.operands) <= self.limit:
            return False
        taken = post_order([root], (self.operands | new).__getitem__)
        return len(new) > self.limit or sum(1 for _ in taken) > self.limit

    def updates_only_rows(self, domain: Domain) -> bool:
        """Whether all that is updated in place has an element for each row, as running means do.

        One thread writes each, while the row's others may still read it. So no other result may
        depend on the old value.
        """
        for new, old in self.segment.overwritten.items():
            update = next(x for x in domain.computations if x.target.value is new)
            others = (x for x in domain.computations if x is not update)
            if domain.partials or update.roots != domain.roots[:1]:
                return False
            if any(x.value is old for x in domain.taken_by(others)):
                return False
        return self._writes_what_it_read(domain)

    def _writes_what_it_read(self, domain: Domain) -> bool:
        """Whether each element updated in place is read only by the thread that writes it."""
        written = {x.target.value: x.element.at for x in domain.outputs}
        for new, old in self.segment.overwritten.items():
            index, op = written[new], new.node.op
            read = {at for value, at, _ in domain.elements if value is old}
            if isinstance(op, PartialUpdate):
                storage, own = self.segment.inputs[old], self.segment.outputs[new].layout
                assert storage
                if op.dims or any(storage.layout.address(at) != own.address(index) for at in read):
                    return False
            elif read - {index}:
                return False
        return True
