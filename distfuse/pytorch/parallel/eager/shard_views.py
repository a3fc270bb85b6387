"""Views of a DTensor that cross its shards, such as `p[:3]` where the rows are sharded.

DTensor would gather a copy, so that a write to it is lost and a later write to `p` is not seen. A
`ShardView` has no data of its own. Each read gathers the rows that it spans, and each write goes
back to the shards. To everything else it is a replicated DTensor.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.ir.errors import ShardingError
from distfuse.ir.guards import current
from distfuse.ir.placement import Shard
from distfuse.mesh.shards import span
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.fx.writes import written_by
from distfuse.pytorch.parallel.eager import wholes
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.device_mesh import own_coordinates
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, from_dtensor

_NEGATING = (aten._conj.default, aten._neg_view.default)  # Strides cannot describe these views.


def is_strided_view(op: Any) -> bool:
    return op.is_view and op not in _NEGATING


def view_of(x: DTensor, op: Any, args: Any, kwargs: Any) -> Any:
    """Applies a view operator to `x` and the remaining arguments, without communication."""
    if isinstance(x, ShardView):
        source, layout = x.source, x.layout_in_source
    else:
        layout = _layout_of(x)
        source = _Source(from_dtensor(x), layout, x.device_mesh)
    if op is aten.as_strided.default:
        shape, strides, offset = (*args, None)[:3]
        shift = 0 if offset is None else offset - x.storage_offset()
        args = shape, strides, layout.storage_offset() + shift
        _check_is_inside(source.layout, *args)
    views = op(layout, *args, **kwargs)
    with torch.inference_mode(x.is_inference()):  # A view shares its base's version, if any.
        return pytree.tree_map_only(Tensor, lambda view: ShardView(source, view), views)


def _check_is_inside(source: Tensor, shape: Any, strides: Any, offset: int) -> None:
    """Refuses an `as_strided` that reaches into the gaps of a view, since they are not gathered."""
    size = source.untyped_storage().nbytes() // source.element_size()
    is_inside = offset >= 0
    if is_inside and size > source.numel():
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        marks.as_strided(source.shape, source.stride()).fill_(True)
        is_inside = bool(marks.as_strided(shape, strides, offset).all())
    if not is_inside:
        raise ShardingError("as_strided may address only the elements of a sharded tensor's view.")


def _layout_of(x: DTensor) -> Tensor:
    """Returns a meta tensor with the strides of `x`, or contiguous if its elements may overlap."""
    axes = sorted((stride, n) for stride, n in zip(x.stride(), x.shape) if n > 1)
    reaches = [1, *(stride * n for stride, n in axes)]
    if any(stride < reach for (stride, _), reach in zip(axes, reaches)):
        return torch.empty(x.shape, dtype=x.dtype, device="meta")
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


@dataclass(frozen=True)
class _Source:
    """The sharded tensor behind views. `layout` is a meta tensor with its global strides."""

    tensor: DistributedTensor
    layout: Tensor
    mesh: TorchMesh

    def read(self, view: Tensor) -> Tensor:
        """Gathers a view, as a sum of bytes to which one rank contributes each."""
        window, rows, own, shard = self._rows_around(view)
        mesh, placements = self.tensor.mesh, self.tensor.sharding.placements
        if not any(k for k, p in zip(own_coordinates(mesh), placements) if type(p) is not Shard):
            own.copy_(shard)
        what = f"a read of {list(view.shape)} at {view.storage_offset()} in a sharded tensor"
        communicator = Communicator.instance()
        with communicator.sharded_call(mesh.sorted_ranks):
            communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(what), is_new=False)
            (group,) = communicator.groups([mesh.ranks], rows.device)
            group.all_reduce(rows.view(torch.uint8), "sum", what).wait()
        return window

    def write(self, view: Tensor, value: Tensor) -> None:
        window, _, own, shard = self._rows_around(view)
        own.copy_(shard)
        window.copy_(value)
        shard.copy_(own)

    def _rows_around(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Allocates zeros for the rows that a view spans, so that `p[i]` costs only one row.

        Returns the view of them, all of them as a flat tensor, the part of them that this rank
        owns, and that part of its shard. A row is a step along the axis with the largest stride.
        """
        x, shape, strides = self.tensor, [*self.layout.shape], self.layout.stride()
        size, shard = x.local.element_size(), x.local
        axes = [d for d, n in enumerate(shape) if n > 1]
        outer = max(axes, key=strides.__getitem__, default=None)
        row = 1 if outer is None else strides[outer]
        reach = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.stride()))
        begin, end = (k * view.element_size() for k in (view.storage_offset(), reach))
        first, last = begin // (row * size), -(-(begin + end) // (row * size))
        if view.element_size() > size:  # Its offset must remain a whole number of its elements.
            first = 0
        if not view.numel():
            first = last = begin = 0
        rows = shard.new_zeros(max(1, last - first) * row)
        window = rows.new_empty(0, dtype=view.dtype)
        offset = (begin - first * row * size) // view.element_size()
        window.set_(rows.untyped_storage(), offset, view.shape, view.stride())
        if outer is not None:
            shape[outer] = last - first
        own = rows.as_strided(shape, strides)
        for d in range(len(shape)):
            place = span(x.mesh, x.shape, x.sharding.placements, d, own_coordinates(x.mesh))
            start = current(place[0]) - (first if d == outer else 0)
            before = (slice(None),) * d
            own = own[(*before, slice(max(0, start), max(0, start + shard.shape[d])))]
            shard = shard[(*before, slice(max(0, -start), max(0, -start) + own.shape[d]))]
        return window, rows, own, shard


class ShardView(DTensor):
    """`layout_in_source` is the same view of a meta tensor, which gives its strides and offset."""

    __slots__ = ()  # so that assignment.py can change a tensor's class to or from this one
    source: _Source
    layout_in_source: Tensor

    def __new__(cls, source: _Source, view: Tensor) -> ShardView:
        device = source.tensor.local.device
        self: ShardView = _torch.make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=device
        )
        vars(self).update(source=source, layout_in_source=view)
        _torch.set_dtensor_spec(self, _torch.dtensor_spec(wholes.replicated(view, source.mesh)))
        return self

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        """DTensor's own methods, such as `full_tensor`, read the values through this."""
        return self.source.read(self.layout_in_source)

    def gathered(self) -> DTensor:
        return wholes.replicated(self._local_tensor, self.device_mesh)

    def __deepcopy__(self, memo: Any) -> DTensor:
        return copy.deepcopy(self._saved(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._saved().__reduce_ex__(protocol)

    def _saved(self) -> DTensor:
        x = wholes.replicated(self._local_tensor.clone(), self.device_mesh)
        vars(x).update((k, v) for k, v in vars(self).items() if k not in ShardView.__annotations__)
        x.requires_grad = self.requires_grad
        return x

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _torch.is_composite(op):
            return op.decompose(*args, **kwargs)
        if is_strided_view(op):
            return view_of(args[0], op, args[1:], kwargs)
        written = [x for x in written_by(op, args, kwargs) if isinstance(x, cls)]
        if written and torch.Tag.inplace_view in op.tags:
            raise ShardingError(
                f"{op} cannot change the shape of a view that crosses a sharded tensor's shards. "
                "Use the operator that returns a new view."
            )
        views = {id(x): x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls)}
        values = {key: x.gathered() for key, x in views.items()}
        args, kwargs = pytree.tree_map_only(cls, lambda x: values[id(x)], (args, kwargs))
        result = op(*args, **kwargs)
        for x in written:
            x.source.write(x.layout_in_source, _torch.local_tensor(values[id(x)]))
        originals = {id(values[id(x)]): x for x in written}
        return pytree.tree_map(lambda x: originals.get(id(x), x), result)
