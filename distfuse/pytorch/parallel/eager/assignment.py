"""Makes `p.data = x` and `p.grad = x` work on DTensors, whatever kind of tensor `x` is.

PyTorch's own `.data =` changes a DTensor's shape and dtype, but leaves its shard as it was. Here
the shard is replaced too. It is not overwritten, since `backup = p.data` must keep the old values.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from distfuse import _dynamo, _torch
from distfuse.pytorch.autograd import lazy_tensor
from distfuse.pytorch.parallel.eager import wholes
from distfuse.pytorch.parallel.eager.shard_views import ShardView
from distfuse.pytorch.stand_ins.tensor import StandIn, whole

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_KNOWN = (*wholes.PLAIN, DTensor, ShardView)


class Linked(dict[Tensor, StandIn]):
    """Stand-ins by their parameters. `model.to()` drops one, since it keeps the old shard alive."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self) -> None:
        _LINKED.add(self)


_LINKED = weakref.WeakSet[Linked]()


def install(after_resize: Callable[[DTensor], None]) -> None:
    """Replaces the setters. The getters stay PyTorch's own, and as quick."""

    def set_data(x: DTensor, value: Any) -> None:
        if not isinstance(value, Tensor) or not wholes.is_served(x):
            _DATA.__set__(x, value)
            return
        shape = x.shape
        rebind(x, conformed(value, x))
        if x.shape != shape:
            after_resize(x)

    def swap_tensors(first: Tensor, second: Tensor) -> None:
        """A new parametrization swaps a DTensor with itself, which would break its gradient."""
        if first is not second:
            for table in _LINKED:
                table.pop(first, None)
            swap(first, second)

    def new_parameter(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        """PyTorch wants `detach` to keep the class, but a script that calls it gathers a result."""
        return new(cls, data.detach() if isinstance(data, StandIn) else data, requires_grad)

    new: Any = nn.Parameter.__new__
    _dynamo.never_capture(new_parameter)
    nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[method-assign]
    swap: Any = torch.utils.swap_tensors
    torch.utils.swap_tensors = swap_tensors
    DTensor.data = property(_DATA.__get__, set_data)  # type: ignore[assignment]
    DTensor.grad = property(_GRAD.__get__, _set_grad, _GRAD.__delete__)  # type: ignore[assignment]
    Tensor.data = property(_DATA.__get__, _set_plain_data)  # type: ignore[assignment]
    register_module_parameter_registration_hook(_finish_parameter)


def _finish_parameter(module: nn.Module, name: str, x: Any) -> None:
    """Reduces a new parameter that is a partial result, as a norm of sharded weights may be.

    Otherwise, loading a value into it would set each rank's term to the whole value.
    """
    is_dtensor = not torch.compiler.is_compiling() and type(x) is DTensor
    if is_dtensor and wholes.is_served(x) and not wholes.is_in_blocks(x):
        rebind(x, wholes.sharded_like(wholes.whole_of(x, x.device_mesh), x))


def _set_plain_data(x: Tensor, value: Any) -> None:
    """A plain tensor would take a sharded one's null pointer, and crash on its next use."""
    if isinstance(value, DTensor) and wholes.is_served(value):
        value = wholes.on_every_rank(value)
    elif isinstance(value, StandIn) and not isinstance(x, StandIn):
        with _torch.DisableTorchFunctionSubclass():
            value = whole(value)
    lazy_tensor.set_data(x, value)


_dynamo.never_capture(_set_plain_data)


def _set_grad(x: DTensor, value: Any) -> None:
    if type(value) in _KNOWN and value.shape == x.shape and wholes.is_served(x):
        value = conformed(value, x)
    _GRAD.__set__(x, value)


def conformed(value: Tensor, like: DTensor) -> DTensor:
    """Returns `value` in the sharding of `like`: an alias where it can, and otherwise a copy."""
    mesh = like.device_mesh
    if type(value) is DTensor and value.device_mesh == mesh:
        has_other_axes = value.ndim != like.ndim and wholes.is_in_blocks(value)
        if has_other_axes or value.placements == like.placements:
            return value
    if isinstance(value, DTensor) and value.device_mesh != mesh and wholes.is_staged(value):
        value = wholes.on_every_rank(value)
    if wholes.is_absent(like):
        return wholes.absent(torch.empty(value.shape, dtype=value.dtype, device="meta"), like)
    full = wholes.whole_of(value, mesh).to(like.device)
    result = wholes.sharded_like(full, like)
    can_alias = (
        type(value) in wholes.PLAIN and value.device == like.device and value.is_contiguous()
    )
    if can_alias and wholes.is_replicated(result):  # as where parameters are views of one buffer
        return wholes.replicated(value.data.copy_(full), mesh)
    return result


def rebind(x: DTensor, value: DTensor) -> None:
    """Makes `x` an alias of `value`. It keeps its identity, its gradient and its hooks."""
    _DATA.__set__(x, value)
    _torch.set_dtensor_spec(x, _torch.dtensor_spec(value))
    x.__class__ = type(value)
    if isinstance(value, ShardView):
        vars(x).update(source=value.source, layout_in_source=value.layout_in_source)
    else:
        _torch.set_local_tensor(x, _torch.local_tensor(value).detach())
