"""A sharded result that passes for an ordinary tensor, and is gathered when first read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distfuse.runtime.distributed_tensor import DistributedTensor, distribute, with_local

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu")
_NEEDS_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


def as_tensor(x: DistributedTensor) -> Tensor:
    mesh = x.sharding.mesh
    is_cut = any(
        mesh.shape[axis] > 1 for d in range(len(x.shape)) for axis in x.sharding.axes_on(d)
    )
    return Ungathered(x) if is_cut else x.local


class Ungathered(Tensor):
    """Reading it is a collective, so all ranks of its mesh must."""

    held: DistributedTensor | Tensor

    def __new__(cls, x: DistributedTensor) -> Ungathered:
        local = x.local
        self = Tensor._make_wrapper_subclass(
            cls, x.shape, dtype=x.dtype, device=local.device, requires_grad=local.requires_grad
        )
        self.held = x
        return self

    def whole(self) -> Tensor:
        if isinstance(self.held, DistributedTensor):
            with torch.enable_grad():  # later readers get the same tensor
                self.held = _Gather.apply(self.held, self.held.local)  # type: ignore[no-untyped-call]
        assert isinstance(self.held, Tensor)
        return self.held

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _NEEDS_NO_DATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise TypeError(f"{function} got a sharded result directly. Pass it result.clone().")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DistributedTensor, local: Tensor) -> Any:
        ctx.sharding = x.sharding
        return with_local(x, local).full_tensor().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, distribute(gradient, ctx.sharding).local
