"""Checks a call's arguments against a definition, before anything is planned or run.

`check_call` takes the arguments as the user passed them. It returns a `CheckedCall`, which the
planner reads next, or raises an `ArgumentError` that names the argument and what was expected. A
`Fusion` calls it only for a call whose key it has not cached.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import Category
from distfuse.ir.errors import ArgumentError
from distfuse.ir.expr import Int
from distfuse.ir.placement import Sharding
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit.aliasing import overlapping, overlaps_itself
from distfuse.runtime.jit.definition import (
    Definition,
    NumberParameter,
    ObjectParameter,
    TensorParameter,
)
from distfuse.runtime.tensor.device_mesh import coordinates_in, same_grid
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, even_shape, own_shape

_NUMBERS = {
    Category.BOOL: (bool, "a bool"),
    Category.INTEGER: (numbers.Integral, "an int"),
    Category.FLOAT: (numbers.Real, "a float"),
    Category.COMPLEX: (numbers.Complex, "a complex number"),
}
INT64_RANGE = range(-(2**63), 2**63)


@dataclass(frozen=True, slots=True)
class TensorArgument:
    """A tensor argument, as this rank's shard and its global shape."""

    # On the meta device this is the global tensor. A rank outside the tensor's mesh never reads it.
    local: torch.Tensor
    shape: tuple[int, ...]  # global


@dataclass(frozen=True, slots=True)
class CheckedCall:
    """A call whose arguments fit the definition, with the device that it runs on."""

    arguments: tuple[Any, ...]  # each a `TensorArgument`, a number, or a fallback op's object
    device: torch.device
    overlapping: frozenset[int]  # see `aliasing.overlapping`


def check_call(
    definition: Definition, arguments: Sequence[Any], device: torch.device | None
) -> CheckedCall:
    if len(arguments) != len(definition.parameters):
        raise ArgumentError(
            f"The definition takes {len(definition.parameters)} arguments, "
            f"but got {len(arguments)}."
        )
    checker = _Checker(definition)
    checked = tuple(checker.argument(k, argument) for k, argument in enumerate(arguments))
    checker.check_requirements()
    device = checker.device(checked, device)
    passed = tuple(checker.passed(k, argument, device) for k, argument in enumerate(checked))
    return CheckedCall(passed, device, checker.overlapping(passed))


class _Checker:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        # For each symbolic extent: the argument's position, the axis, and the shape in this call.
        self._extents: dict[Int, tuple[int, int, tuple[int, ...]]] = {}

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
            if not isinstance(declared, int):
                self._extents[declared] = (position, axis, tensor.shape)
            elif declared != extent:
                got = _show_extent(axis, tensor.shape)
                if (
                    parameter.sharding
                    and isinstance(argument, torch.Tensor)
                    and not argument.is_meta
                ):
                    got += f", of which the bare tensor {list(argument.shape)} is this rank's shard"
                raise self._error(position, f"size {declared} on axis {axis}", got)
        if parameter.updated and overlaps_itself(tensor.local):
            wanted = "a tensor whose elements have an address each, since it is written to"
            raise self._error(position, wanted, f"the strides {list(tensor.local.stride())}")
        return tensor

    def passed(self, position: int, argument: Any, device: torch.device) -> Any:
        """Returns what the kernels get. A scalar tensor that stays on the CPU becomes a number."""
        is_elsewhere = isinstance(argument, TensorArgument) and argument.local.device != device
        return argument.local.item() if is_elsewhere else argument

    def overlapping(self, arguments: Sequence[Any]) -> frozenset[int]:
        if not (updated := self._definition.updated):
            return frozenset()
        tensors = [
            x.local if isinstance(x, TensorArgument) and not x.local.is_meta else None
            for x in arguments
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
            return TensorArgument(local, tuple(shape))
        if not _holds_the_same(argument.sharding, parameter.sharding):
            raise self._error(
                position, parameter.sharding or "a tensor that is not sharded", argument.sharding
            )
        if coordinates_in(argument.mesh) is None and self._is_read_here(parameter):
            raise self._error(position, "a tensor that this rank has", f"one on {argument.mesh}")
        if (shard := own_shape(argument.shape, argument.sharding)) != local.shape:
            raise self._error(position, f"a local shard of shape {list(shard)}", list(local.shape))
        return TensorArgument(local, tuple(argument.shape))

    def _is_read_here(self, parameter: TensorParameter) -> bool:
        meshes = (parameter.sharding.mesh,) if parameter.sharding else self._definition.meshes
        return not meshes or any(coordinates_in(mesh) is not None for mesh in meshes)

    def check_requirements(self) -> None:
        """Checks the extents that ops need to be equal, such as those of an addition's operands."""
        for requirement in self._definition.requirements:
            sides = (requirement.first, requirement.second)
            *others, (position, axis, shape) = sorted(
                self._extents[x] for x in sides if x in self._extents
            )
            if others:
                ((other, other_axis, other_shape),) = others
                size, reason = (
                    other_shape[other_axis],
                    f" as on axis {other_axis} of argument {other},",
                )
            else:
                size, reason = next(x for x in sides if isinstance(x, int)), ""
            if shape[axis] != size:
                wanted = f"size {size} on axis {axis},{reason} for {requirement.origin}"
                raise self._error(position, wanted, _show_extent(axis, shape))

    def device(self, arguments: Sequence[Any], requested: torch.device | None) -> torch.device:
        """Returns the one device of the tensors, not counting scalars that may stay on the CPU."""
        device, reason = requested, "as requested"
        for position, argument in enumerate(arguments):
            if not isinstance(argument, TensorArgument):
                continue
            own, parameter = argument.local.device, self._definition.parameters[position]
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
        return device or _default_device()

    def _error(self, position: int, wanted: object, got: object) -> ArgumentError:
        origin = self._definition.parameters[position].origin
        return ArgumentError(f"Argument {position} ({origin}): expected {wanted}, but got {got}.")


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
