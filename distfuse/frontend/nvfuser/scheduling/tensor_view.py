"""A tensor with its schedule, as in nvFuser: its loop axes, their bindings and its memory.

The calls in `manual.py` edit a `TensorView`, and `stages.py` reads it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from distfuse.codegen.schedule import AccessKind, Binding, Memory
from distfuse.frontend.nvfuser.loop_domain import LoopDomain
from distfuse.frontend.nvfuser.scheduling.iter_domain import (
    IterDomain,
    MergedAxis,
    RootAxis,
    SplitAxis,
    ancestors,
    roots_of,
)
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Value
from distfuse.ir.guards import current, is_known
from distfuse.ir.shapes import Dims

NOT_INLINABLE = (Binding.VECTOR, Binding.BULK)  # loops that readers cannot share
_SHOWN = {Binding.BULK: "tma"}


@dataclass(eq=False)
class TensorView(LoopDomain[IterDomain]):
    """`roots` are the axes that the tensor starts with, and `loops` what transforms left."""

    name: str
    value: Value
    # If it reduces, this is the `Reduce` result behind `value`, whose operand's axes are the roots.
    reduction: Value | None
    roots: list[RootAxis]
    loops: list[IterDomain]
    bindings: dict[IterDomain, Binding] = field(default_factory=dict)  # the other loops are serial
    memory: Memory = Memory.REGISTERS
    order: Dims | None = None  # of an output's axes in memory
    inlined: int = 0  # how many outer loops it shares with its readers
    is_cache: bool = False
    load: AccessKind | None = None  # cp.async or TMA, if it bypasses registers
    # An rfactor is a step of its owner's reduction. It leaves some reduced loops to later steps.
    owner: TensorView | None = None
    rfactors: list[TensorView] = field(default_factory=list)
    passed_on: frozenset[IterDomain] = frozenset()

    @staticmethod
    def of(name: str, value: Value, reduction: Value | None = None, dims: Dims = ()) -> TensorView:
        shape = reduction.node.args[0].shape if reduction else value.shape
        # In an abstract trace a free size stays a symbol, which is only ever shown or compared.
        extents = (current(n) if is_known(n) else cast(int, n) for n in shape)
        roots = [RootAxis(d, extent, d in dims) for d, extent in enumerate(extents)]
        loops: list[IterDomain] = [x for x in roots if not (x.reduced and x.extent == 1)]
        return TensorView(name, value, reduction, roots, loops)

    @property
    def kept(self) -> list[RootAxis]:
        """The roots that are not reduced, one for each axis of its value."""
        return [root for root in self.roots if not root.reduced]

    @property
    def is_untouched(self) -> bool:
        return not self.bindings and self.loops == self.kept

    def binding(self, loop: IterDomain) -> Binding:
        return self.bindings.get(loop, Binding.SERIAL)

    def reduces(self, loop: IterDomain) -> bool:
        return loop.reduced and self.passed_on.isdisjoint(ancestors(loop))

    def bind(self, loop: IterDomain, binding: Binding) -> None:
        if binding is Binding.BULK and self.load is not AccessKind.TMA_TILES:
            raise ScheduleError(f"{self} is not from cache_after(input, LoadStoreOpType.tma)")
        self.bindings.pop(loop, None)
        if binding is not Binding.SERIAL:
            self.bindings[loop] = binding

    def split(self, axis: int, factor: int, inner_split: bool) -> None:
        whole = self.loops[k := self._to_split(axis, factor)]
        self.loops[k : k + 1] = (SplitAxis(whole, factor, inner_split, x) for x in (False, True))

    def merge(self, axis: int) -> None:
        k = self._to_merge(axis)
        self.loops[k : k + 2] = [MergedAxis(*self.loops[k : k + 2])]

    def reorder(self, old2new: Mapping[int, int]) -> None:
        self.replace_loops(self._reordered(old2new))

    def replace_loops(self, loops: list[IterDomain]) -> None:
        if loops[: self.inlined] != self.loops[: self.inlined]:
            raise ScheduleError(f"the first {self.inlined} axes of {self} are inlined already")
        self.loops = loops
        self.bindings = {x: binding for x, binding in self.bindings.items() if x in loops}

    def rfactor(self, axes: Sequence[int], name: str) -> TensorView:
        """Returns a new producer that reduces `axes`. This tensor keeps the other reduced axes."""
        first, reduced = self._to_rfactor(axes), set(filter(self.reduces, self.loops))
        owner, passed_on = self.owner or self, self.passed_on | (reduced - first)
        producer = TensorView(name, self.value, None, self.roots, [*self.loops], {**self.bindings})
        producer.owner, producer.passed_on = owner, passed_on
        self.replace_loops([loop for loop in self.loops if loop not in first])
        owner.rfactors.append(producer)
        return producer

    def whole_nest(self) -> dict[IterDomain, Binding]:
        """Its loops in order with their bindings, including those that its rfactors reduce."""
        nest = {loop: self.binding(loop) for loop in self.loops}
        for factor in self.rfactors:
            nest |= {loop: factor.binding(loop) for loop in factor.loops if factor.reduces(loop)}
        for factor in self.rfactors:
            for loop, binding in factor.bindings.items():
                if nest.get(loop) not in (Binding.SERIAL, binding):
                    raise ScheduleError(f"{factor} and {self} bind a common axis differently")
                nest[loop] = binding
        if self.rfactors and nest.keys() == set(order := self.rfactors[0].loops):
            return {loop: nest[loop] for loop in order}
        return nest

    def order_of_loops(self) -> Dims:
        """The order in memory of its value's axes, if strides can follow the loop order."""
        axes = [loop for loop in self.loops if not loop.reduced]
        while (k := _rejoinable(axes)) is not None:
            half = axes[k]
            assert isinstance(half, SplitAxis)
            axes[k : k + 2] = [half.whole]
        if any(isinstance(x, SplitAxis) for loop in axes for x in ancestors(loop)):
            raise ScheduleError(f"no strides describe {self}: the parts of a split are apart")
        return tuple(self.kept.index(root) for loop in axes for root in roots_of(loop))

    def _mutable_position(self, axis: int) -> int:
        if self.loops[k := self.position(axis)] in self.bindings or k < self.inlined:
            raise ScheduleError(f"axis {k} of {self} is parallelized or inlined already")
        return k

    def __str__(self) -> str:
        shown = (
            "r" * self.reduces(x)
            + str(x.extent)
            + (f"@{_SHOWN.get(b, b.name.lower())}" if b else "")
            for x in self.loops
            for b in [self.bindings.get(x)]
        )
        return f"{self.name} [{', '.join(shown)}]"


def _rejoinable(loops: Sequence[IterDomain]) -> int | None:
    """The position of the outer half of a split whose inner half comes right after it."""
    for k, (x, following) in enumerate(itertools.pairwise(loops)):
        if isinstance(x, SplitAxis) and following == SplitAxis(
            x.whole, x.factor, x.inner_split, True
        ):
            return k
    return None
