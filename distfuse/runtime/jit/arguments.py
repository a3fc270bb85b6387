"""Checks a call's arguments against a definition, before anything is planned or run.

`check_call` takes the arguments as the user passed them. It returns a `CheckedCall`, which the
planner reads next, or raises an `ArgumentError` that names the argument and what was expected. A
`Fusion` calls it only for a call whose key it has not cached.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.dtypes import Category
from distfuse.ir.errors import ArgumentError
from distfuse.ir.expr import Int
from distfuse.ir.placement import Sharding
from distfuse.planner.passes.peer_collectives import PeerMemory
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.executor.intrinsics import contiguous_strides
from distfuse.runtime.jit import peer_memory
from distfuse.runtime.jit.aliasing import overlapping, overlaps_itself
from distfuse.runtime.jit.definition import (
    Definition,
    NumberParameter,
    ObjectParameter,
    TensorParameter,
)
from distfuse.runtime.tensor.device_mesh import coordinates_in, same_grid
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    even_shape,
    local_of,
    own_shape,
)

_NUMBERS = {
    Category.BOOL: (bool, "a bool"),
    Category.INTEGER: (numbers.Integral, "an int"),
    Category.FLOAT: (numbers.Real, "a float"),
    Category.COMPLEX: (numbers.Complex, "a complex number"),
}
INT64_RANGE = range(-(2**63), 2**63)
_META = torch.device("meta")


# Names one integer of a call: its kind ("size", "stride", "number" or "coordinate"), the argument's
# position, and the axis.
Slot: TypeAlias = tuple[str, int, int]


@dataclass(frozen=True, eq=False)
class TensorArgument:
    """A checked tensor argument. It holds no memory, so later calls with an equal one reuse it."""

    position: int
    shape: tuple[int, ...]  # global
    device: torch.device
    # The rest is of this rank's shard, which on the meta device is the global tensor.
    local_shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = MAX_ACCESS_BYTES  # of its address

    @cached_property
    def integers(self) -> dict[Slot, int]:
        """Its sizes and strides. A stride that leads to no other element counts as 0."""
        integers, is_empty = {}, 0 in self.local_shape
        for axis, (whole, n, stride) in enumerate(zip(self.shape, self.local_shape, self.strides)):
            integers["size", self.position, axis] = whole
            integers["stride", self.position, axis] = 0 if n == 1 or is_empty else stride
        return integers

    @cached_property
    def on_meta(self) -> TensorArgument:
        """A contiguous meta tensor of the global shape."""
        strides = contiguous_strides(self.shape)
        return TensorArgument(self.position, self.shape, _META, self.shape, strides)

    @cached_property
    def has_contiguous_strides(self) -> bool:
        """Whether it is empty, or has exactly the strides of a new tensor."""
        return 0 in self.local_shape or self.strides == contiguous_strides(self.local_shape)

    @cached_property
    def is_contiguous_and_aligned(self) -> bool:
        axes = zip(self.local_shape, self.strides, contiguous_strides(self.local_shape))
        return 0 in self.local_shape or (
            self.alignment == MAX_ACCESS_BYTES and all(n == 1 or a == b for n, a, b in axes)
        )


@dataclass(frozen=True, slots=True)
class CheckedCall:
    """A call whose arguments fit the definition, with the device that it runs on."""

    arguments: tuple[Any, ...]  # each a `TensorArgument`, a number, or a fallback op's object
    device: torch.device
    overlapping: frozenset[int]  # see `aliasing.overlapping`
    peer_memory: PeerMemory


def check_call(
    definition: Definition,
    arguments: Sequence[Any],
    device: torch.device | None,
    known: Sequence[TensorArgument | None] = (),
) -> CheckedCall:
    """`known` has the earlier result for each tensor whose `call_key` has not changed since."""
    if len(arguments) != len(definition.parameters):
        raise ArgumentError(
            f"The definition takes {len(definition.parameters)} arguments, "
            f"but got {len(arguments)}."
        )
    checker = _Checker(definition)
    pairs = enumerate(itertools.zip_longest(arguments, known))
    checked = [earlier or checker.argument(k, argument) for k, (argument, earlier) in pairs]
    checker.check_requirements(checked)
    device = checker.device(checked, device)
    for k, x in enumerate(checked):
        if type(x) is TensorArgument and x.device != device:
            checked[k] = local_of(arguments[k]).item()  # A scalar on the CPU is passed as a number.
    peers = peer_memory.available(definition.meshes, device, definition.peer_memory)
    return CheckedCall(tuple(checked), device, checker.overlapping(arguments, checked), peers)


class _Checker:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        # A model's arguments have few distinct shapes and shardings.
        self._accepted: set[Hashable] = set()

    def argument(self, position: int, argument: Any) -> Any:
        parameter = self._definition.parameters[position]
        if isinstance(parameter, ObjectParameter):
            return argument
        if isinstance(parameter, NumberParameter):
            kind, wanted = _NUMBERS[parameter.dtype.category]
            if not isinstance(argument, kind):
                raise self._error(position, wanted, _describe(argument))
            if isinstance(argument, int) and argument not in INT64_RANGE:
                raise self._error(position, "an int that fits in 64 bits", argument)
            return argument
        tensor = self._tensor(position, parameter, argument)
        for axis, (declared, extent) in enumerate(zip(parameter.shape, tensor.shape)):
            if isinstance(declared, int) and declared != extent:
                got = _show_extent(axis, tensor.shape)
                if (
                    parameter.sharding
                    and isinstance(argument, torch.Tensor)
                    and not argument.is_meta
                ):
                    got += f", of which the bare tensor {list(argument.shape)} is this rank's shard"
                raise self._error(position, f"size {declared} on axis {axis}", got)
        if parameter.updated and overlaps_itself(local_of(argument)):
            wanted = "a tensor whose elements have an address each, since it is written to"
            raise self._error(position, wanted, f"the strides {list(tensor.strides)}")
        return tensor

    def overlapping(self, arguments: Sequence[Any], checked: Sequence[Any]) -> frozenset[int]:
        if not (updated := self._definition.updated):
            return frozenset()
        tensors = [
            local_of(given) if type(x) is TensorArgument and x.device != _META else None
            for given, x in zip(arguments, checked)
        ]
        found = overlapping(tensors, updated)
        if found and self._definition.meshes:
            position = min(found & updated)
            wanted = "memory of its own, since a sharded definition writes to it"
            raise self._error(position, wanted, f"some of argument {min(found - {position})}'s")
        return found

    def _tensor(self, position: int, parameter: TensorParameter, argument: Any) -> TensorArgument:
        local = argument.local if isinstance(argument, DistributedTensor) else argument
        if not _is_plain_tensor(local):
            raise self._error(
                position, "a dense torch.Tensor or a DistributedTensor", _describe(local)
            )
        if local.is_neg() or local.is_conj():
            got = "one that is lazily negated or conjugated: call resolve_neg() or resolve_conj()"
            raise self._error(position, "a tensor whose memory holds its values", got)
        if local.dtype != parameter.dtype.torch:
            raise self._error(position, f"dtype {parameter.dtype.torch}", local.dtype)
        if len(argument.shape) != len(parameter.shape):
            got = f"rank {len(argument.shape)}, in the shape {list(argument.shape)}"
            raise self._error(position, f"rank {len(parameter.shape)}", got)
        if not isinstance(argument, DistributedTensor):
            is_shard = parameter.sharding is not None and not local.is_meta
            shape = (
                even_shape(local.shape, parameter.sharding)
                if parameter.sharding and is_shard
                else local.shape
            )
            return _described(position, tuple(shape), local)
        if argument.sharding.is_dispatched:  # It is described as if it had all the rows it may.
            shape = own_shape(argument.shape, argument.sharding)
            return replace(_described(position, tuple(argument.shape), local), local_shape=shape)
        key = argument.sharding, parameter.sharding, tuple(argument.shape), local.shape
        if key not in self._accepted:
            self._check_shard(position, parameter, argument)
            self._accepted.add(key)
        return _described(position, tuple(argument.shape), local)

    def _check_shard(
        self, position: int, parameter: TensorParameter, argument: DistributedTensor
    ) -> None:
        local = argument.local
        if not _holds_the_same(argument.sharding, parameter.sharding):
            raise self._error(
                position, parameter.sharding or "a tensor that is not sharded", argument.sharding
            )
        if coordinates_in(argument.mesh) is None and self._is_read_here(parameter):
            raise self._error(position, "a tensor that this rank has", f"one on {argument.mesh}")
        if (shard := own_shape(argument.shape, argument.sharding)) != local.shape:
            raise self._error(position, f"a local shard of shape {list(shard)}", list(local.shape))

    def _is_read_here(self, parameter: TensorParameter) -> bool:
        meshes = (parameter.sharding.mesh,) if parameter.sharding else self._definition.meshes
        return not meshes or any(coordinates_in(mesh) is not None for mesh in meshes)

    def check_requirements(self, arguments: Sequence[Any]) -> None:
        """Checks the extents that ops need to be equal, such as those of an addition's operands."""
        if not self._definition.requirements:
            return
        # For each symbolic extent: the argument's position, the axis, and the shape in this call.
        extents: dict[Int, tuple[int, int, tuple[int, ...]]] = {
            declared: (position, axis, x.shape)
            for position, (parameter, x) in enumerate(zip(self._definition.parameters, arguments))
            if isinstance(parameter, TensorParameter)
            for axis, declared in enumerate(parameter.shape)
            if not isinstance(declared, int)
        }
        for requirement in self._definition.requirements:
            sides = (requirement.first, requirement.second)
            *others, (position, axis, shape) = sorted(extents[x] for x in sides if x in extents)
            if others:
                ((other, other_axis, other_shape),) = others
                size = other_shape[other_axis]
                reason = f" as on axis {other_axis} of argument {other},"
            else:
                size, reason = next(x for x in sides if isinstance(x, int)), ""
            if shape[axis] != size:
                wanted = f"size {size} on axis {axis},{reason} for {requirement.origin}"
                raise self._error(position, wanted, _show_extent(axis, shape))

    def device(self, arguments: Sequence[Any], requested: torch.device | None) -> torch.device:
        """Returns the one device of the tensors, not counting scalars that may stay on the CPU."""
        device, reason, accepted = requested, "as requested", None
        for position, argument in enumerate(arguments):
            if not isinstance(argument, TensorArgument):
                continue
            if (own := argument.device) == accepted:
                continue
            parameter = self._definition.parameters[position]
            assert isinstance(parameter, TensorParameter)
            if parameter.on_cpu and own.type == "cpu" and not parameter.updated:
                continue
            if own.type not in ("cpu", "cuda", "meta"):
                raise self._error(position, "a CUDA or CPU tensor", f"one on {own}")
            if device is None:
                device, reason = own, f"where argument {position} is"
            if own != device:
                raise self._error(position, f"device {device}, {reason}", own)
            if (
                self._definition.meshes
                and own.type == "cuda"
                and own != (ours := Communicator.instance().device)
            ):
                raise self._error(position, f"device {ours}, which is this rank's", own)
            accepted = own
        return device or _default_device()

    def _error(self, position: int, wanted: object, got: object) -> ArgumentError:
        origin = self._definition.parameters[position].origin
        return ArgumentError(f"Argument {position} ({origin}): expected {wanted}, but got {got}.")


def _described(position: int, shape: tuple[int, ...], local: torch.Tensor) -> TensorArgument:
    alignment = math.gcd(local.data_ptr(), MAX_ACCESS_BYTES)
    return TensorArgument(position, shape, local.device, (*local.shape,), local.stride(), alignment)


def _default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _is_plain_tensor(x: object) -> bool:
    """Tells whether a pointer and strides describe `x`. For wrappers like DTensor they do not."""
    return (
        isinstance(x, torch.Tensor)
        and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and x.layout is torch.strided
        and not x.is_nested
    )


def _holds_the_same(given: Sharding, declared: Sharding | None) -> bool:
    """Tells whether each rank has the same shard in both. Mesh axes of size 1 do not count."""

    def cuts(sharding: Sharding) -> list[list[int]]:
        dims = range(sharding.ndim)
        return [[a for a in sharding.axes_on(d) if sharding.mesh.shape[a] > 1] for d in dims]

    if declared is None or not any(cuts(declared)):
        return not any(cuts(given))
    return same_grid(given.mesh, declared.mesh) and cuts(given) == cuts(declared)


def _show_extent(axis: int, shape: Sequence[int]) -> str:
    return f"{shape[axis]}, in the shape {list(shape)}"


def _describe(x: object) -> str:
    if isinstance(x, numbers.Number):
        return f"the {type(x).__name__} {x}"
    sparse = isinstance(x, torch.Tensor) and x.layout is not torch.strided
    return f"a {type(x).__name__}" + (
        f" of layout {x.layout}" if isinstance(x, torch.Tensor) and sparse else ""
    )
