"""Analyses a domain's accesses to global memory, for the schedulers' heuristics.

A segment and its domain go in. Out come the addresses of its loads and stores as expressions in the
roots, and from those the vector width and the misalignment.
"""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.codegen.domain import Domain
from distfuse.codegen.elements import IndirectIndex
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Axis, variable
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int, Symbol, product, substitute, symbols
from distfuse.ir.graph import Value
from distfuse.ir.guards import current, roughly_at_most


@dataclass(frozen=True, slots=True)
class Access:
    value: Value
    address: Int  # an expression in the roots

    @property
    def count(self) -> int:
        return current(product(self.value.shape))

    def moves_along(self, root: Axis) -> bool:
        return root in symbols(self.address)

    def is_contiguous(self, root: Axis, run: int = 2) -> bool:
        """Whether `run` steps along the root, from a multiple of `run`, are adjacent in memory."""
        group, lane = variable("group", root.extent).expr, variable("lane", run)
        address = substitute(self.address, {root: group * run + lane.index})
        return self.moves_along(root) and lane not in symbols(address - lane.index)

    def is_interleaved(self, root: Axis) -> bool:
        """Whether the steps along the root take every other element."""
        return root not in symbols(self.address - 2 * root.index)

    def starts_contiguous(self, root: Axis) -> bool:
        positions = (s for s in symbols(self.address) if isinstance(s, Axis | IndirectIndex))
        others: dict[Symbol, Int] = dict.fromkeys(positions, 0)
        first, second = (substitute(self.address, {**others, root: n}) for n in (0, 1))
        return second - first == 1


def stores(segment: Segment, domain: Domain) -> list[Access]:
    targets = ((computation.target, computation.roots) for computation in domain.outputs)
    return [
        Access(t.value, segment.outputs[t.value].layout.address(t.index(roots, t.value.shape)))
        for t, roots in targets
    ]


def loads(segment: Segment, domain: Domain) -> list[Access]:
    elements = dict.fromkeys((value, at) for value, at, _ in domain.elements)
    return [
        Access(v, storage.layout.address(at))
        for v, at in elements
        if (storage := segment.inputs.get(v))
    ]


def streams(segment: Segment, domain: Domain, along: Axis) -> list[Access]:
    """Returns the accesses to the largest tensors that vary along this root, stores first."""
    moved = [x for x in stores(segment, domain) + loads(segment, domain) if x.moves_along(along)]
    largest = max((x.count for x in moved), default=0)
    return [x for x in moved if 4 * x.count >= largest]


def vector_width(accesses: list[Access], along: Axis) -> int:
    """Returns a thread's elements for 16-byte accesses, or fewer if none is contiguous."""
    sizes = [x.value.dtype.itemsize for x in accesses] or [4]
    # A thread's accesses to one tensor are adjacent: more than two would waste cache lines.
    width = MAX_ACCESS_BYTES // max(min(sizes), max(sizes) // 2)
    while width > 1 and not any(x.is_contiguous(along, width) for x in accesses):
        width //= 2
    return width


def misalignment(
    accesses: list[Access], along: Axis, vector: int, period: int | None = None
) -> Int:
    """Returns how many elements past a vector boundary the first access starts along the root.

    With a `period`, it returns 0 unless that offset repeats every `period` steps of the other root.
    """
    if not accesses:
        return 0
    start = accesses[0].address - along.index
    others = {s for s in symbols(start) if isinstance(s, Axis | IndirectIndex)}
    if along in others or any(isinstance(s, IndirectIndex) for s in others):
        return 0
    if (
        period
        and substitute(start, {s: s.expr + period for s in others}) % vector != start % vector
    ):
        return 0
    return start % vector


def narrowed(vector: int, elements: Int, gpu: GpuSpec) -> int:
    """Narrows the vectors of a small kernel, which ends sooner with more threads and less code."""
    while vector > 2 and roughly_at_most(elements, gpu.multiprocessors * 256 * vector):
        vector //= 2
    return vector
