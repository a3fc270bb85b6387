"""`DistributedTensor`: this rank's shard of a global tensor, with its sharding and global shape.

Users make one with `distribute`, `from_local` or `from_dtensor`. Sharded programs take and return
them. Which elements a shard has is decided in `mesh.shards`.
"""

from __future__ import annotations

import functools
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch

from distfuse.ir.errors import ShardingError
from distfuse.ir.guards import current
from distfuse.ir.placement import Shard, Sharding
from distfuse.mesh.shards import block, local_shape, span
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor import ragged
from distfuse.runtime.tensor.device_mesh import DeviceMesh, absent_shape, coordinates_in

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True, slots=True, eq=False)
class DistributedTensor:
    """A global tensor, of which this rank holds the shard `local`.

    On a rank outside its mesh, it has its global shape and an empty `local`.
    """

    local: torch.Tensor
    sharding: Sharding
    shape: tuple[int, ...]  # global

    @property
    def mesh(self) -> DeviceMesh:
        return cast(DeviceMesh, self.sharding.mesh)

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    def axis_sharded_on(self, parallel_type: Enum) -> int:
        """The axis that `ParallelType.mesh_x`, a mesh's only axis, shards; -1 if there is none."""
        if not isinstance(parallel_type, Enum):
            raise TypeError(f"axis_sharded_on takes a ParallelType, not {parallel_type!r}.")
        if len(self.mesh.shape) > 1:
            raise ShardingError(f"The {self.mesh} has several axes, so read .sharding instead.")
        (placement,) = self.sharding.placements
        on_mesh = parallel_type.name == "mesh_x"
        return placement.dim if on_mesh and isinstance(placement, Shard) else -1

    def full_tensor(self) -> torch.Tensor:
        """The whole tensor, on every rank of the mesh. All of them must call this."""
        communicator, tensor = Communicator.instance(), self.local.detach()
        mesh, coordinates = self.mesh, coordinates_in(self.mesh)
        if coordinates is None:
            raise ShardingError(
                f"full_tensor: rank {communicator.rank()} is not in the {mesh}, so it has none of "
                "this tensor. Call it only on the mesh's ranks, or move it with fd.ops.reshard."
            )
        call = Fingerprint.named(
            f"full_tensor() of {self.dtype}{list(self.shape)} in {self.sharding}"
        )
        for dim in range(len(self.shape)):
            axes, extents = self.sharding.axes_on(dim), [self.shape[dim]]
            for axis in axes[:-1]:
                extents.append(current(block(extents[-1], mesh.shape[axis], coordinates[axis])[1]))
            for axis, extent in reversed(list(zip(axes, extents))):
                group_ranks = mesh.group_ranks(communicator.rank(), axis)
                ranks, rows = mesh.shape[axis], tensor.movedim(dim, 0)
                padded = rows.new_zeros((-(-extent // ranks), *rows.shape[1:]))
                padded[: len(rows)] = rows
                stack = padded.new_empty((ranks, *padded.shape))
                with communicator.sharded_call(members := tuple(sorted(group_ranks))):
                    communicator.check_desync(members, call, is_new=False)
                    (group,) = communicator.groups([group_ranks], tensor.device)
                    group.all_gather(stack, padded, "full_tensor()").wait()
                tensor = stack.flatten(0, 1)[:extent].movedim(0, dim)
        return tensor.contiguous()

    def to_dtensor(self, device_mesh: TorchMesh | None = None) -> DTensor:
        """The same memory as a DTensor, by default on `mesh.to_torch()`."""
        from distfuse.runtime.tensor import dtensor

        return dtensor.wrap(self.local, self.sharding, self.shape, device_mesh)

    def __repr__(self) -> str:
        return f"DistributedTensor({list(self.shape)} in {self.sharding}, local={self.local})"


def distribute(tensor: torch.Tensor, sharding: Sharding, *, copy: bool = True) -> DistributedTensor:
    """Keeps this rank's shard of a tensor that every rank has whole, by default as a copy."""
    _check_types("distribute", tensor, sharding)
    _check_axes("distribute", tensor, sharding)
    mesh, local = sharding.mesh, tensor.detach()
    if (coordinates := coordinates_in(mesh)) is None:
        return DistributedTensor(
            local.new_empty(absent_shape(tensor.ndim)), sharding, tuple(tensor.shape)
        )
    for dim in range(tensor.ndim):
        if any(mesh.shape[axis] > 1 for axis in sharding.axes_on(dim)):
            start, length = span(mesh, tuple(tensor.shape), sharding.placements, dim, coordinates)
            local = local.narrow(dim, current(start), current(length))
    shard = local.clone(memory_format=torch.contiguous_format) if copy else local
    return DistributedTensor(shard, sharding, tuple(tensor.shape))


def from_local(
    local: torch.Tensor,
    sharding: Sharding,
    shape: Sequence[int] | None = None,
    *,
    pad: float | None = None,
) -> DistributedTensor:
    """Wraps this rank's shard, without a copy.

    Uneven shards need the global `shape`. So does a rank outside the mesh, whose shard is empty.

    With `pad`, the ranks' shapes may differ. The axes that are not sharded are filled up with that
    value, at their ends, to the longest rank's or to `shape`. Without `shape`, every rank of the
    mesh must call this, and each may have any number of rows: the whole is their concatenation.
    """
    _check_types("from_local", local, sharding)
    if coordinates_in(sharding.mesh) is not None:
        _check_axes("from_local", local, sharding)
    elif shape is None or local.numel():
        raise ShardingError(
            f"from_local: this rank is not in the {sharding.mesh}, so it must pass an empty tensor "
            "and the global shape."
        )
    else:
        local = local.reshape(absent_shape(sharding.ndim))
    if pad is not None and not isinstance(pad, numbers.Number):
        raise TypeError(f"from_local: pad is the number to fill with, not {pad!r}.")
    if pad is not None and shape is None:
        local, shape = ragged.shard_of(local, sharding, pad)
    whole = even_shape(local.shape, sharding) if shape is None else tuple(shape)
    if len(whole) != sharding.ndim:
        raise ShardingError(
            f"from_local: the shape {list(whole)} does not have {sharding.ndim} axes."
        )
    expected = own_shape(whole, sharding)
    if pad is not None:
        sizes = enumerate(zip(local.shape, expected))
        if all(n == m if sharding.axes_on(dim) else n <= m for dim, (n, m) in sizes):
            local = ragged.padded(local, expected, pad)
    if expected != local.shape:
        raise ShardingError(
            f"from_local: this rank's shard of {list(whole)} in {sharding} has the shape "
            f"{list(expected)}, not {list(local.shape)}."
        )
    return DistributedTensor(local, sharding, whole)


def from_dtensor(tensor: DTensor) -> DistributedTensor:
    """Wraps the shard of a DTensor in Shard and Replicate placements, without a copy."""
    if not is_dtensor(tensor):
        raise TypeError(f"from_dtensor takes a DTensor, not a {type(tensor).__name__}.")
    return DistributedTensor(*_unwrapper()(tensor), tuple(tensor.shape))


@functools.cache
def _unwrapper() -> Callable[[DTensor], tuple[torch.Tensor, Sharding]]:
    """Imports once, since an import statement would cost a microsecond for each parameter."""
    from distfuse.runtime.tensor import dtensor

    return dtensor.unwrap


def is_dtensor(x: object) -> TypeGuard[DTensor]:
    """Whether `x` is a DTensor, without importing their module, which is slow to load."""
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(x: Any) -> Any:
    """The shard of a `DistributedTensor`. Anything else is returned as it is."""
    return x.local if isinstance(x, DistributedTensor) else x


def with_local(x: Any, local: Any) -> Any:
    return (
        DistributedTensor(local, x.sharding, x.shape) if isinstance(x, DistributedTensor) else local
    )


def even_shape(shard: Sequence[int], sharding: Sharding) -> tuple[int, ...]:
    """The global shape, if every rank's shard has this one."""
    counts = (
        math.prod(sharding.mesh.shape[a] for a in sharding.axes_on(d)) for d in range(len(shard))
    )
    return tuple(extent * count for extent, count in zip(shard, counts))


def own_shape(shape: Sequence[int], sharding: Sharding) -> tuple[int, ...]:
    if (coordinates := coordinates_in(sharding.mesh)) is None:
        return absent_shape(len(shape))
    local = local_shape(sharding.mesh, tuple(shape), sharding.placements, coordinates)
    return tuple(map(current, local))


def _check_types(call: str, tensor: object, sharding: object) -> None:
    if not isinstance(tensor, torch.Tensor) or not isinstance(sharding, Sharding):
        raise TypeError(
            f"{call} takes a torch.Tensor and a mesh.sharding(...), not "
            f"{type(tensor).__name__} and {type(sharding).__name__}."
        )


def _check_axes(call: str, tensor: torch.Tensor, sharding: Sharding) -> None:
    if tensor.ndim != sharding.ndim:
        raise ShardingError(
            f"{call}: the tensor has {tensor.ndim} axes, but {sharding} has {sharding.ndim}."
        )
