"""The operators that stand for attention's two passes in an FX graph. They never run as such.

Both start with q, k, v, a bias that broadcasts against the scores, a causal flag, the scale, and
the names of the library's kernels that may run them, or none to choose by the device. The keys may
have fewer heads than the queries. The backward one then takes the output, its gradient, the
log-sum-exp, and whether the bias gets a gradient.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.ops.attention.kernels import TOKEN_MAJOR, Kernel
from distfuse.pytorch.fx.markers import declare

BIAS = 3  # its place among the arguments
_SHARED = "Tensor q, Tensor k, Tensor v, Tensor? bias, bool causal, float? scale, str kernels"


def names_of(kernels: Iterable[Kernel]) -> str:
    return " ".join(kernel.name for kernel in kernels)


def kernels_named(names: str) -> list[Kernel]:
    return [Kernel[name] for name in names.split()]


def _by_token(like: Tensor, shape: Any) -> Tensor:
    return torch.empty_permuted(shape, TOKEN_MAJOR, dtype=like.dtype, device=like.device)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    rows = q.new_empty(q.shape[:3], dtype=DType(q.dtype).arithmetic.torch)
    return _by_token(q, (*q.shape[:3], v.shape[3])), rows


def _fake_backward(*args: Any) -> list[Tensor]:
    of_bias = [args[BIAS].new_empty(args[BIAS].shape)] if args[-1] else []
    return [*(_by_token(x, x.shape) for x in args[:3]), *of_bias]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:BIAS], *output)
    ctx.options = inputs[BIAS:]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """Only `fd.ops` is differentiated through the operator, and it has no bias."""
    *qkv, output, log_sum_exp = ctx.saved_tensors
    gradients = BACKWARD(*qkv, *ctx.options, output, grad, log_sum_exp, False)
    return *gradients, *[None] * len(ctx.options)


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("The backward pass of attention has no derivative.")


FORWARD = declare("attention", f"({_SHARED}) -> (Tensor, Tensor)", _fake_forward)
BACKWARD = declare(
    "attention_backward",
    f"({_SHARED}, Tensor output, Tensor grad, Tensor log_sum_exp, bool of_bias) -> Tensor[]",
    _fake_backward,
)
torch.library.register_autograd(FORWARD, _gradients, setup_context=_save)
torch.library.register_autograd(BACKWARD, _refuse)
