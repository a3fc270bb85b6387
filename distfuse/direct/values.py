"""The handles of a fusion: `Val`, `TensorView`, `IterDomain`, and the `Expr`s between them.

A handle holds no state. It names a tensor, a scalar or an axis, and asks its `Recording` the rest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distfuse.direct.enums import DataType, MemoryType, ParallelType
from distfuse.direct.recording import Recording
from distfuse.direct.scheduling import without_sizes
from distfuse.frontend import data_type
from distfuse.frontend.handles import Handle
from distfuse.frontend.nvfuser.scheduling import iter_domain, tensor_view
from distfuse.frontend.nvfuser.scheduling_enums import CacheOp, LoadStoreOpType
from distfuse.frontend.record.rewriting import operands
from distfuse.frontend.trace.records import Record, RecordResult, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.simplify import constant_in
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class Val(Handle):
    """A scalar, and the base class of `TensorView`."""

    __slots__ = ()
    _fd: Recording

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_symbolic(self) -> bool:
        """Whether its value is known only once there is a call."""
        return not isinstance(constant_in(self._fd.value(self._ref)), int | float | complex)

    def dtype(self) -> DataType:
        if self._ref in self._fd.unsigned:
            return DataType.UInt64
        return DataType[data_type.DataType(self._fd.value(self._ref).dtype).name]

    def definition(self) -> Expr | None:
        """The op that computes it. An input, a constant, and what scheduling added have none."""
        record = self._fd.producers.get(self._ref)
        return _expr(self._fd, record) if record and "." in record.name else None

    def uses(self) -> list[Expr]:
        records = (record for record in self._fd.records if record.results)
        return [_expr(self._fd, record) for record in records if self._ref in operands(record)]

    def __repr__(self) -> str:
        return str(self._ref)


class TensorView(Val):
    """A tensor. Axis numbers count its loops as they are now, reduced ones included."""

    __slots__ = ()

    @property
    def ndim(self) -> int:
        """The number of its logical axes that are not reduced."""
        return self._size

    def size(self, dim: int) -> Val:
        if self._ref.kind != "T":
            return self.shape()[dim]
        size: Val = self._fd.query("ops.size", self, dim)
        return size

    def shape(self) -> list[Val]:
        if self._ref.kind != "T":  # No op can read a tensor that scheduling has added.
            return [_extent(self._fd, axis) for axis in self._view.kept]
        sizes: list[Val] = self._fd.query("ops.tensor_sizes", self)
        return sizes

    def axis(self, index: int) -> IterDomain:
        return self._axes([self._view.loops[self._view.position(index)]])[0]

    def get_loop_domain(self) -> list[IterDomain]:
        return self._axes(self._view.loops)

    def get_logical_domain(self) -> list[IterDomain]:
        return self._axes([x for x in self._view.roots if not (x.reduced and x.extent == 1)])

    def get_root_domain(self) -> list[IterDomain]:
        """The logical domain, since a view's result has axes of its own here."""
        return self.get_logical_domain()

    def has_root(self) -> bool:
        return False

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        """Splits a loop in two. `factor` is the extent of the inner one, or else of the outer."""
        return self._transform("split", axis, factor, bool(inner_split))

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, True)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> TensorView:
        """Merges an outer loop with an inner one, by default the next."""
        inner = self._view.position(axis_o) + 1 if axis_i is None else axis_i
        return self._transform("merge_axes", axis_o, inner)

    def reorder(self, old2new: Mapping[int, int]) -> TensorView:
        if not isinstance(old2new, Mapping):
            raise TypeError(
                f"reorder takes a dict from old positions to new ones, not {old2new!r}."
            )
        return self._transform("reorder_axes", tuple(old2new.items()))

    def swizzle(self, x: int, y: int) -> TensorView:
        return self._transform("swizzle", x, y)

    def swizzle1d(self, axis: int, parallel_type: ParallelType) -> TensorView:
        """In nvFuser each rank then starts that loop at its own place. It changes nothing here."""
        checked(parallel_type, ParallelType)
        return self._transform("swizzle1d", axis)

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """Returns a new producer that reduces `axes`. This tensor keeps the other reduced axes."""
        return self._add("rfactor", tuple(axes))

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
    ) -> TensorView:
        """Returns a copy, which this tensor's readers now read."""
        return self._add("cache_after", op_type, checked(cache_op, CacheOp))

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        """Returns a new tensor that is computed in this one's place, and then copied to it."""
        return self._add("cache_before", op_type)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        self._transform("set_memory", checked(memory_type, MemoryType))

    def set_allocation_domain(
        self,
        new_allocation_domain: Sequence[IterDomain],
        new_contiguity: bool | Sequence[bool | None] = True,
    ) -> None:
        """Lists its axes as they lie in memory, the slowest first. Outputs are always dense."""
        if any(checked(axis, IterDomain).tensor != self for axis in new_allocation_domain):
            raise ScheduleError(f"set_allocation_domain: not all of the axes are those of {self}.")
        self._transform("set_allocation_domain", tuple(x.pattern for x in new_allocation_domain))

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        grid = checked(mesh, DeviceMesh).grid()  # A subclass would not compare equal to its base.
        self._transform("set_device_mesh", DeviceMesh(grid, mesh.names))

    def __repr__(self) -> str:
        return f"{self._ref}[{', '.join(map(repr, self.get_loop_domain()))}]"

    @property
    def _view(self) -> tensor_view.TensorView:
        return self._fd.scheduling.views[self._ref]

    def _axes(self, axes: Sequence[iter_domain.IterDomain]) -> list[IterDomain]:
        return [IterDomain(self, without_sizes(axis)) for axis in axes]

    def _transform(self, method: str, *arguments: Any) -> TensorView:
        self._fd.schedule(method, self._ref, *arguments)
        return self

    def _add(self, method: str, *arguments: Any) -> TensorView:
        return scheduled_tensor(self._fd, self._fd.schedule(method, self._ref, *arguments))


@dataclass(frozen=True, repr=False)
class IterDomain:
    """An axis of a tensor: a logical one, or one that splits and merges have made."""

    tensor: TensorView
    pattern: iter_domain.IterDomain

    def parallelize(self, parallel_type: ParallelType) -> None:
        kind = checked(parallel_type, ParallelType)
        self.tensor._transform("parallelize_axis", self.pattern, kind)

    def is_reduction(self) -> bool:
        return self.tensor._view.reduces(self._axis)

    def extent(self) -> Val:
        """Records a scalar for its number of iterations."""
        extent: Val = _extent(self.tensor._fd, self._axis)
        return extent

    def definition(self) -> Expr | None:
        """The split or merge that made it."""
        match self.pattern:
            case iter_domain.SplitAxis(whole, factor, inner_split):
                halves = (
                    iter_domain.SplitAxis(whole, factor, inner_split, x) for x in (False, True)
                )
                return Split(self._others(whole), self._others(*halves))
            case iter_domain.MergedAxis(outer, inner):
                return Merge(self._others(outer, inner), (self,))
        return None

    def __repr__(self) -> str:
        kind = self.tensor._fd.scheduling.parallel_type(self.tensor._ref, self._axis)
        extent = self._axis.extent if isinstance(self._axis.extent, int) else "?"
        where = "" if kind is ParallelType.serial else f"@{kind.name}"
        return f"{'r' * self.is_reduction()}{extent}{where}"

    @property
    def _axis(self) -> iter_domain.IterDomain:
        return self.tensor._fd.scheduling.axis(self.tensor._ref, self.pattern)

    def _others(self, *patterns: iter_domain.IterDomain) -> tuple[IterDomain, ...]:
        return tuple(IterDomain(self.tensor, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Expr:
    """An op between values, or a transform between axes."""

    _inputs: tuple[Any, ...]
    _outputs: tuple[Any, ...]

    def inputs(self) -> list[Any]:
        return [*self._inputs]

    def outputs(self) -> list[Any]:
        return [*self._outputs]

    def input(self, index: int) -> Any:
        return self._inputs[index]

    def output(self, index: int) -> Any:
        return self._outputs[index]


class Split(Expr):
    def outer(self) -> Any:
        return self.output(0)

    def inner(self) -> Any:
        return self.output(1)


class Merge(Expr):
    def outer(self) -> Any:
        return self.input(0)

    def inner(self) -> Any:
        return self.input(1)


class BroadcastOp(Expr):
    pass


class ReshapeOp(Expr):
    pass


class SqueezeOp(Expr):
    pass


HANDLES: dict[str, type[Handle]] = {"T": TensorView, "S": Val}
_EXPRS = {
    "ops.broadcast": BroadcastOp,
    "ops.broadcast_in_dim": BroadcastOp,
    "ops.reshape": ReshapeOp,
    "ops.squeeze": SqueezeOp,
}


def checked(argument: Any, kind: type) -> Any:
    if not isinstance(argument, kind):
        got = f"{type(argument).__module__}.{type(argument).__name__}".removeprefix("builtins.")
        raise TypeError(f"Expected distfuse.direct's {kind.__name__}, but got the type {got}.")
    return argument


def handle(recording: Recording, ref: Ref) -> Val:
    """The handle of a recorded tensor or scalar."""
    kind = TensorView if ref.kind == "T" else Val
    return kind(recording, RecordResult(ref, recording.value(ref).ndim))


def scheduled_tensor(recording: Recording, ref: Ref) -> TensorView:
    return TensorView(recording, RecordResult(ref, len(recording.scheduling.views[ref].kept)))


def _expr(recording: Recording, record: Record) -> Expr:
    inputs = tuple(handle(recording, ref) for ref in operands(record))
    outputs = tuple(handle(recording, ref) for ref, _ in record.results)
    return _EXPRS.get(record.name, Expr)(inputs, outputs)


def _extent(recording: Recording, axis: iter_domain.IterDomain) -> Any:
    sizes = {
        root.extent: (ref, dim)
        for ref, view in reversed(recording.scheduling.views.items())
        for dim, root in enumerate(view.kept)
        if ref.kind == "T"
    }
    record = recording.query

    def extent(axis: iter_domain.IterDomain) -> Any:
        match axis:
            case _ if isinstance(axis.extent, int):
                return record("define_scalar", axis.extent)
            case iter_domain.SplitAxis(whole, factor):
                return record("ops.div", record("ops.add", extent(whole), factor - 1), factor)
            case iter_domain.MergedAxis(outer, inner):
                return record("ops.mul", extent(outer), extent(inner))
        ref, dim = sizes[axis.extent]
        return record("ops.size", handle(recording, ref), dim)

    return extent(axis)
