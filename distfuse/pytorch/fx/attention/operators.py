"""The operators that stand for attention's two passes in an FX graph. They never run as such.

Both take `Arguments`. The forward one returns the output and the log-sum-exp. The backward one then
takes the output, its gradient and the log-sum-exp, and returns the gradients of q, k and v, and of
`learned` and `sinks` where those are given.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.ops.attention.kernels import TOKEN_MAJOR, Kernel
from distfuse.planner.passes.flash_attention import SHORT_LENGTH, AttentionMode, kernels_take
from distfuse.pytorch.fx.fx_meta import hint
from distfuse.pytorch.fx.markers import declare
from distfuse.runtime.backends.choice import gpu_for, is_gpu


class Arguments(NamedTuple):
    """The tensors are nodes in a graph, and IR values in lowering."""

    q: Any
    k: Any  # It may have fewer heads.
    v: Any
    bias: Any = None  # It is added to the scores, and broadcasts against them.
    learned: Any = None  # The same, but it gets a gradient.
    sinks: Any = None  # [B, H, Sq, 1]: a score for a key whose value is zero
    scores: Any = None  # a pointwise function of `SCORES`, to which the biases are added
    seeds: Any = None  # [B, H], for dropout
    causal: bool = False
    lower_right: bool = False  # whether `causal` aligns the last query and key, and not the first
    scale: float | None = None
    dropout: float = 0.0
    # Whether a row that is all `finfo.min` must have the gradients of a plain softmax, which
    # PyTorch's fused kernels do not give it.
    exact_rows: bool = False
    plain_softmax: bool = False  # It gives NaN, and not zeros, for a row that is all -inf.
    kernels: str = ""  # the names of those of the library that may run; none leaves it open


COUNT = len(Arguments._fields)
_SHARED = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? learned, Tensor? sinks, Tensor? scores, "
    "Tensor? seeds, bool causal, bool lower_right, float? scale, float dropout, bool exact_rows, "
    "bool plain_softmax, str kernels"
)


def names_of(kernels: Iterable[Kernel]) -> str:
    return " ".join(kernel.name for kernel in kernels)


def kernels_named(names: str) -> list[Kernel]:
    return [Kernel[name] for name in names.split()]


def _by_token(like: Tensor, shape: Any) -> Tensor:
    return torch.empty_permuted(shape, TOKEN_MAJOR, dtype=like.dtype, device=like.device)


def _fake_scores(q: Tensor, k: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:3], k.shape[2]), dtype=DType(q.dtype).arithmetic.torch)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    rows = q.new_empty(q.shape[:3], dtype=DType(q.dtype).arithmetic.torch)
    return _by_token(q, (*q.shape[:3], v.shape[3])), rows


def _fake_backward(*args: Any) -> list[Tensor]:
    given = Arguments(*args[:COUNT])
    others = (x.new_empty(x.shape) for x in (given.learned, given.sinks) if x is not None)
    return [*(_by_token(x, x.shape) for x in args[:3]), *others]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """Only `fd.ops` is differentiated through the operator, and it has no other tensors."""
    *qkv, output, log_sum_exp = ctx.saved_tensors
    return *BACKWARD(*qkv, *ctx.options, output, grad, log_sum_exp), *[None] * len(ctx.options)


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("The backward pass of attention has no derivative.")


# The scaled products of these queries and keys, which only a formula may read.
SCORES = declare("attention_scores", "(Tensor q, Tensor k) -> Tensor", _fake_scores)
FORWARD = declare("attention", f"({_SHARED}) -> (Tensor, Tensor)", _fake_forward)
BACKWARD = declare(
    "attention_backward",
    f"({_SHARED}, Tensor output, Tensor grad, Tensor log_sum_exp) -> Tensor[]",
    _fake_backward,
)
torch.library.register_autograd(FORWARD, _gradients, setup_context=_save)
torch.library.register_autograd(BACKWARD, _refuse)


def is_short(q: Tensor, k: Tensor) -> bool:
    """Whether the planner would rather give such operands to the library, if they have a bias."""
    fit = all(isinstance(x.shape[2], int) and x.shape[2] <= SHORT_LENGTH for x in (q, k))
    return fit and AttentionMode.from_environment() is AttentionMode.AUTO


def is_generated(q: Tensor, v: Tensor, dtype: torch.dtype) -> bool:
    """Whether the planner has generated kernels for such operands, once they have `dtype`."""
    mode, widths = AttentionMode.from_environment(), [hint(x.shape[3]) for x in (q, v)]
    is_allowed = mode.generates_for(gpu_for(q.device), on_gpu=is_gpu(q.device))
    return is_allowed and kernels_take(DType(dtype), widths)
