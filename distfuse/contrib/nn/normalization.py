"""Instance normalisation modules, which take and return what `torch.nn`'s do.

The forward and the backward pass are each a hand-written `FusionDefinition`, and a
`torch.autograd.Function` joins them. A definition has symbolic sizes, so one is recorded for each
combination of rank, dtypes and mode.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import nn

from distfuse import DataType, FusionDefinition, Tensor
from distfuse.pytorch_utils import torch_dtype_to_nvfuser_dtype

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]


class InstanceNorm1dNVFuser(nn.InstanceNorm1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _normalise(self, input, spatial_axes=1)


class InstanceNorm2dNVFuser(nn.InstanceNorm2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _normalise(self, input, spatial_axes=2)


class InstanceNorm3dNVFuser(nn.InstanceNorm3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _normalise(self, input, spatial_axes=3)


def _normalise(module: Any, x: torch.Tensor, spatial_axes: int) -> torch.Tensor:
    name, shape = type(module).__name__, list(x.shape)
    if x.ndim == spatial_axes + 1:
        return _normalise(module, x.unsqueeze(0), spatial_axes).squeeze(0)
    if x.ndim != spatial_axes + 2:
        raise ValueError(
            f"{name} takes {spatial_axes + 1} or {spatial_axes + 2} axes, not {shape}."
        )
    if not x.is_floating_point():
        raise ValueError(f"{name} takes floating-point tensors, not {x.dtype}.")
    if (module.affine or module.track_running_stats) and shape[1] != module.num_features:
        raise ValueError(f"{name} has {module.num_features} channels, but {shape} has {shape[1]}.")
    from_input = module.training or not module.track_running_stats
    if from_input and math.prod(shape[2:]) == 1:
        raise ValueError(f"{name} needs more than one element in each channel, unlike {shape}.")
    running = (module.running_mean, module.running_var) if module.track_running_stats else ()
    y: torch.Tensor = _InstanceNorm.apply(  # type: ignore[no-untyped-call]
        x, module.weight, module.bias, running, from_input, module.momentum or 0.0, module.eps
    )
    return y


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running: tuple[torch.Tensor, ...],
        from_input: bool,
        momentum: float,
        eps: float,
    ) -> Any:
        affine = (_dtype(weight), _dtype(bias))
        fd = _forward(x.ndim, x.dtype, *affine, tuple(r.dtype for r in running), from_input)
        y, mean, invstd = fd.execute([x, *_present(weight, bias), *running, momentum, eps])
        ctx.save_for_backward(x, mean, invstd, weight)
        ctx.variant = (x.ndim, x.dtype, *affine, from_input)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        wanted = ctx.needs_input_grad[:3]
        grads = iter(_backward(*ctx.variant, wanted).execute([grad, *_present(*ctx.saved_tensors)]))
        return *(next(grads) if is_wanted else None for is_wanted in wanted), *[None] * 4


class _Definition(FusionDefinition):
    """A definition on tensors of [batch, channel, *spatial], computed in float32 or wider."""

    def __init__(self, ndim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.ndim, self.spatial = ndim, list(range(2, ndim))
        self.wide = torch.promote_types(dtype, torch.float32)

    def tensor(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        return self.define_tensor(shape, dtype=torch_dtype_to_nvfuser_dtype(dtype))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Any:
        return self.ops.cast(x, torch_dtype_to_nvfuser_dtype(dtype))

    def along_channels(self, vector: Tensor) -> Any:
        return self.ops.broadcast(self.cast(vector, self.wide), [d != 1 for d in range(self.ndim)])

    def count(self, x: Tensor, dims: list[int]) -> Any:
        return self.ops.cast(functools.reduce(self.ops.mul, map(x.size, dims)), DataType.Double)


@functools.cache
def _forward(
    ndim: int,
    dtype: torch.dtype,
    weight: torch.dtype | None,
    bias: torch.dtype | None,
    running: tuple[torch.dtype, ...],
    from_input: bool,
) -> FusionDefinition:
    """Defines the fusion that returns y, mean and 1/std, and updates the running statistics."""
    with _Definition(ndim, dtype) as fd:
        x = fd.cast(fd.tensor([-1] * ndim, dtype), fd.wide)
        scale = fd.along_channels(fd.tensor([-1], weight)) if weight else None
        shift = fd.along_channels(fd.tensor([-1], bias)) if bias else None
        buffers = [fd.tensor([-1], kind) for kind in running]
        momentum, eps = fd.define_scalar(), fd.define_scalar()
        if from_input:
            variance, mean = fd.ops.var_mean(x, fd.spatial, correction=0, keepdim=True)
            n = fd.count(x, fd.spatial)
            for buffer, value in zip(buffers, (mean, variance * (n / (n - 1)))):
                batch = fd.ops.sum(value, [0, *fd.spatial]) / fd.count(x, [0])
                fd.add_output(fd.cast(buffer, fd.wide) * (1 - momentum) + batch * momentum, buffer)
        else:
            mean, variance = map(fd.along_channels, buffers)
            mean = fd.ops.set(mean)  # the buffer may change before the backward pass
        invstd = fd.ops.rsqrt(variance + eps)
        y = (x - mean) * invstd
        y = y if scale is None else y * scale
        y = y if shift is None else y + shift
        for output in (fd.cast(y, dtype), mean, invstd):
            fd.add_output(output)
    return fd


@functools.cache
def _backward(
    ndim: int,
    dtype: torch.dtype,
    weight: torch.dtype | None,
    bias: torch.dtype | None,
    from_input: bool,
    wanted: tuple[bool, ...],
) -> FusionDefinition:
    """Defines the fusion that returns the `wanted` ones of the gradients of x, weight and bias."""
    with _Definition(ndim, dtype) as fd:
        grad, x = (fd.cast(fd.tensor([-1] * ndim, dtype), fd.wide) for _ in range(2))
        statistics = [-1 if from_input else 1, -1, *(1 for _ in fd.spatial)]
        mean, invstd = (fd.tensor(statistics, fd.wide) for _ in range(2))
        gain = invstd * fd.along_channels(fd.tensor([-1], weight)) if weight else invstd
        normalised = (x - mean) * invstd
        projection = fd.ops.sum(grad * normalised, fd.spatial, keepdim=True)
        total = fd.ops.sum(grad, fd.spatial, keepdim=True)
        if from_input:
            grad = grad - (total + normalised * projection) / fd.count(x, fd.spatial)
        if wanted[0]:
            fd.add_output(fd.cast(grad * gain, dtype))
        for is_wanted, per_instance, kind in zip(wanted[1:], (projection, total), (weight, bias)):
            if is_wanted and kind:
                fd.add_output(fd.cast(fd.ops.sum(per_instance, [0, *fd.spatial]), kind))
    return fd


def _dtype(tensor: torch.Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _present(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
