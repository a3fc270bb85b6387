"""One tensor as `multidevice_schedule` sees it: its loop axes, its mesh and its sharded axis.

The annotator applies the hook's calls to it, and `shardings.py` reads the outcome.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from distfuse.frontend.nvfuser.loop_domain import LoopDomain
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from distfuse.frontend.record.rewriting import operands
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Int, ceildiv
from distfuse.ir.shapes import Dims
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_REDUCTIONS = {"ops.sum", "ops.prod", "ops.max", "ops.min"}
_MATMULS = {"ops.matmul", "ops.linear"}


@dataclass(frozen=True, eq=False)
class LoopAxis:
    extent: Int
    dims: Dims = ()  # the tensor's axes that it runs over: none if reduced, several if merged
    path: tuple[int, ...] = ()  # for each split, 0 if this is the outer part and 1 if the inner
    reduced: bool = False
    merged: bool = False


@dataclass
class AnnotatedTensor(LoopDomain[LoopAxis]):
    """What the hook has said about one tensor."""

    name: str
    loops: list[LoopAxis]
    can_rfactor: bool = False
    mesh: DeviceMesh | None = None
    sharded: LoopAxis | None = None
    allocation: tuple[LoopAxis, ...] | None = None
    # The tensors that rfactor has made, the earliest first.
    producers: list[AnnotatedTensor] = field(default_factory=list)

    def reduces(self, loop: LoopAxis) -> bool:
        return loop.reduced

    def split(self, axis: int, factor: int, inner: bool) -> None:
        k = self._to_split(axis, factor)
        loop = self.loops[k]
        rest = ceildiv(loop.extent, factor)
        self.loops[k : k + 1] = (
            replace(loop, extent=extent, path=(*loop.path, part))
            for part, extent in enumerate((rest, factor) if inner else (factor, rest))
        )

    def merge(self, axis: int) -> None:
        k = self._to_merge(axis)
        outer, inner = self.loops[k : k + 2]
        extent, dims = outer.extent * inner.extent, outer.dims + inner.dims
        self.loops[k : k + 2] = [LoopAxis(extent, dims, (), outer.reduced, merged=True)]

    def reorder(self, old2new: Mapping[int, int]) -> None:
        self.loops = self._reordered(old2new)

    def shard(self, axis: int) -> None:
        loop = self.loops[self.position(axis)]
        if self.sharded not in (None, loop):
            raise ScheduleError(f"{self} is on mesh_x already, and only one axis can be")
        if loop.merged or (loop.dims and any(loop.path)):
            kind = "a merged axis" if loop.merged else "the inner part of a split"
            raise ScheduleError(
                f"axis {axis} of {self} is {kind}, but shards are contiguous blocks of one axis: "
                "put mesh_x on the outer part of split(tensor, axis, mesh.size, False)"
            )
        self.sharded = loop

    def rfactor(self, axes: Sequence[int], name: str) -> AnnotatedTensor:
        """Returns a new producer that reduces `axes`. This tensor keeps the other reduced axes."""
        if not self.can_rfactor:
            raise ScheduleError(f"{self} is not from sum, prod, max, min, matmul or linear")
        first = self._to_rfactor(axes)
        copies = {loop: replace(loop, reduced=loop in first) for loop in self.loops}
        sharded = copies[self.sharded] if self.sharded else None
        self.producers.append(AnnotatedTensor(name, [*copies.values()], True, self.mesh, sharded))
        self.loops = [loop for loop in self.loops if loop not in first]
        self.sharded = None if self.sharded in first else self.sharded
        return self.producers[-1]

    def rfactor_chain(self) -> list[AnnotatedTensor]:
        """The rfactors that compute this tensor, in order, and last the tensor itself."""
        return [*(link for producer in self.producers for link in producer.rfactor_chain()), self]

    def memory_order(self) -> Dims | None:
        """A shard's axes in memory, the slowest first. None if the hook has not set an order."""
        if self.allocation is None:
            return None
        # If the sharded axis is split, its inner part says where it lies in a shard.
        local = [x for x in self.allocation if x.dims and not (x is self.sharded and x.path)]
        order = tuple(dict.fromkeys(dim for loop in local for dim in loop.dims))
        if local != sorted(local, key=lambda loop: (order.index(loop.dims[0]), loop.path)):
            raise ScheduleError(
                f"set_allocation_as_loop: no strides describe {self}, since the parts of a split "
                "axis are apart or out of order"
            )
        return order

    def _mutable_position(self, axis: int) -> int:
        if self.loops[k := self.position(axis)] is self.sharded:
            raise ScheduleError(f"axis {k} of {self} is on mesh_x, so it cannot change")
        return k

    def __str__(self) -> str:
        shown = (
            "r" * loop.reduced
            + (str(loop.extent) if isinstance(loop.extent, int) else "?")
            + "@mesh_x" * (loop is self.sharded)
            for loop in self.loops
        )
        return f"{self.name} [{', '.join(shown)}]"


def unannotated(graph: UnsimplifiedGraph, tensor: Ref) -> AnnotatedTensor:
    """The tensor before any call of the hook.

    As in nvFuser, a reduced axis stays among the loops of the tensor that reduces it, unless it has
    size 1.
    """
    record = graph.producers[tensor]
    loops = [LoopAxis(extent, (dim,)) for dim, extent in enumerate(graph.shape(tensor))]
    if record.name in _MATMULS:
        loops.append(LoopAxis(graph.shape(next(operands(record)))[-1], reduced=True))
    elif _is_reduced(record, tensor):
        shape = graph.shape(next(operands(record)))
        for dim in _reduced_dims(record, len(shape)):
            loops.insert(dim, LoopAxis(shape[dim], reduced=True))
    loops = [loop for loop in loops if not (loop.reduced and loop.extent == 1)]
    return AnnotatedTensor(graph.name(tensor), loops, record.name in _REDUCTIONS | _MATMULS)


def _is_reduced(record: Record, tensor: Ref) -> bool:
    """Whether the tensor is a reduction's direct result in nvFuser, and so has reduced axes.

    A variance, and a result with `keepdim`, are computed from that direct result.
    """
    is_mean = record.name == "ops.var_mean" and tensor == record.results[1].ref
    reduces = is_mean or record.name in (*_REDUCTIONS, "ops.welford")
    return reduces and not record.arguments.get("keepdim")


def _reduced_dims(record: Record, ndim: int) -> list[int]:
    named = record.arguments.get("dims", record.arguments.get("dim"))
    dims = named if isinstance(named, tuple) else (named,)
    return [d for d in range(ndim) if named is None or d in dims or d - ndim in dims]
