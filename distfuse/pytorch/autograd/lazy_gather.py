"""Wraps a sharded output so that it passes for a plain tensor, and is gathered when first read.

parallel/capture.py passes each output of a model through `as_tensor`. An output that the script
never reads, such as the logits beside a loss, then costs no all-gather.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distfuse import _torch
from distfuse._torch import DisableTorchFunctionSubclass, pytree
from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu")
_NEEDS_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_READ_ON: set[Mesh] = set()  # Only a mesh's first read waits for the desync check.


def as_tensor(x: DistributedTensor) -> Tensor:
    """Returns the local tensor if it is already whole, and otherwise a `LazilyGathered`."""
    mesh = x.sharding.mesh
    is_cut = any(
        mesh.shape[axis] > 1 for d in range(len(x.shape)) for axis in x.sharding.axes_on(d)
    )
    return _apply(LazilyGathered, x) if is_cut else x.local


def materialised(x: Tensor) -> Tensor:
    """Returns a plain tensor, gathering `x` if it is a `LazilyGathered`."""
    whole: Tensor = x.whole() if isinstance(x, LazilyGathered) else x
    return whole


class LazilyGathered(Tensor):
    """A tensor whose first read is an all-gather, so all ranks of its mesh must read it or none."""

    value: DistributedTensor | Tensor

    def __new__(cls, x: DistributedTensor) -> LazilyGathered:
        self: LazilyGathered = _torch.make_wrapper_subclass(
            cls, x.shape, dtype=x.dtype, device=x.local.device
        )
        self.value = x
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def whole(self) -> Tensor:
        if isinstance(self.value, DistributedTensor):
            with torch.inference_mode(False), torch.enable_grad():  # Later reads may need grad.
                self.value = _apply(_gathered, self.value)
        return self.value

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _NEEDS_NO_DATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = pytree.tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise TypeError(f"{function} got a sharded result directly. Pass it result.clone().")


def _gathered(x: DistributedTensor) -> Tensor:
    """All-gathers after a desync check, so that a read by only some ranks fails and cannot hang."""
    call = Fingerprint.named("a read of a sharded result, which every rank must make")
    Communicator.instance().check_desync(x.mesh.sorted_ranks, call, x.mesh not in _READ_ON)
    _READ_ON.add(x.mesh)
    return x.full_tensor().detach()


def _apply(make: Callable[[DistributedTensor], Tensor], x: DistributedTensor) -> Tensor:
    result: Tensor = _AsFullTensor.apply(make, x, x.local)  # type: ignore[no-untyped-call]
    return result


class _AsFullTensor(torch.autograd.Function):
    """Links a whole tensor, lazy or gathered, to its shard in autograd's graph.

    Even the lazy one needs a `grad_fn`, since a user's `autograd.Function` takes it without going
    through `__torch_function__`.
    """

    @staticmethod
    def forward(ctx: Any, make: Any, x: DistributedTensor, local: Tensor) -> Any:
        ctx.sharding = x.sharding
        return make(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, distribute(gradient, ctx.sharding).local
