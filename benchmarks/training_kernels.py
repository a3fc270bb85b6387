"""The `training` suite of kernels.py: cross-entropy, dropout, group norm and AdamW."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.workloads import CHANNELS, DROPOUT, EPSILON, GROUPS, Workload, layer_norm
from distfuse import DataType, FusionDefinition, Tensor

BETAS, DECAY = (0.9, 0.999), 0.01


def cross_entropy(ops: Any, logits: Tensor, labels: Tensor) -> list[Tensor]:
    top = ops.max(logits, [1], True)
    log_sum_exp = top + ops.log(ops.sum(ops.exp(logits - top), [1], True))
    return [log_sum_exp - ops.gather(logits, labels, 1), log_sum_exp]


def eager_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
    log_sum_exp = logits.logsumexp(1, True)
    return [log_sum_exp - logits.gather(1, labels), log_sum_exp]


def cross_entropy_backward(
    ops: Any, logits: Tensor, labels: Tensor, log_sum_exp: Tensor, grad: Tensor
) -> list[Tensor]:
    is_label = ops.cast(ops.eq(ops.iota(logits.size(1), None, None), labels), DataType.Float)
    return [(ops.exp(logits - log_sum_exp) - is_label) * grad]


def eager_cross_entropy_backward(
    logits: torch.Tensor, labels: torch.Tensor, log_sum_exp: torch.Tensor, grad: torch.Tensor
) -> list[torch.Tensor]:
    is_label = torch.arange(logits.size(1), device=logits.device) == labels
    return [((logits - log_sum_exp).exp() - is_label.float()) * grad]


def dropout_residual_norm(
    ops: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor
) -> list[Tensor]:
    kept = ops.rand_like(x) >= DROPOUT
    h = ops.where(kept, x * (1 / (1 - DROPOUT)), 0.0) + residual
    return [h, layer_norm(ops, h, weight, bias)[0], kept]


def masked_residual_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    kept: torch.Tensor,
) -> list[torch.Tensor]:
    h = torch.where(kept, x / (1 - DROPOUT), 0) + residual
    return [h, F.layer_norm(h, weight.shape, weight, bias, EPSILON), kept]


def eager_dropout_residual_norm(x: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    return masked_residual_norm(x, *others, torch.rand_like(x) >= DROPOUT)


def group_norm(ops: Any, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    groups = ops.reshape(x, [x.size(0), GROUPS, -1])
    variance, mean = ops.var_mean(groups, [2], correction=0, keepdim=True)
    return [ops.reshape((groups - mean) * ops.rsqrt(variance + EPSILON), x.shape()) * weight + bias]


def eager_group_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> list[torch.Tensor]:
    return [F.group_norm(x, GROUPS, weight.view(CHANNELS), bias.view(CHANNELS), EPSILON)]


VOCABULARIES = [(4096, 50257), (2048, 128256)]
TRAINING = {
    "cross_entropy": (Workload("xl", "ff", eager_cross_entropy, cross_entropy), VOCABULARIES),
    "cross_entropy_backward": (
        Workload("xlss", "n", eager_cross_entropy_backward, cross_entropy_backward),
        VOCABULARIES,
    ),
    "dropout_residual_norm": (
        Workload(
            "xxww", "nnf", eager_dropout_residual_norm, dropout_residual_norm, masked_residual_norm
        ),
        [(32768, 768), (16384, 4096)],
    ),
    "group_norm": (Workload("icc", "n", eager_group_norm, group_norm), [(32, 4096)]),
}


def adamw_inputs(count: int, device: str, width: int = 768) -> list[torch.Tensor]:
    """Returns the learning rate, then `count` weights, each with its gradient and two moments."""
    layer = [(width,), (width,), (3 * width, width), (3 * width,), (width, width), (width,)]
    layer += [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    shapes = [layer[k % len(layer)] for k in range(count)]
    makers = (torch.randn, torch.randn, torch.randn, torch.rand)
    return [
        torch.tensor(1e-3, device=device),
        *(make(s, device=device) for s in shapes for make in makers),
    ]


def define_adamw(inputs: Sequence[torch.Tensor]) -> FusionDefinition:
    with FusionDefinition() as fd:
        rate, *state = map(fd.from_pytorch, inputs)
        for weight, grad, mean, square in zip(*(state[k::4] for k in range(4))):
            new_mean = mean * BETAS[0] + grad * (1 - BETAS[0])
            new_square = square * BETAS[1] + grad * grad * (1 - BETAS[1])
            step = new_mean / (fd.ops.sqrt(new_square) + EPSILON) + weight * DECAY
            for value, target in [
                (weight - step * rate, weight),
                (new_mean, mean),
                (new_square, square),
            ]:
                fd.add_output(value, target)
    return fd


def eager_adamw(rate: torch.Tensor, *state: torch.Tensor) -> None:
    """Uses the foreach ops of `torch.optim`, which torch.compile fuses horizontally."""
    weights, grads, means, squares = (list(state[k::4]) for k in range(4))
    torch._foreach_lerp_(means, grads, 1 - BETAS[0])
    torch._foreach_mul_(squares, BETAS[1])
    torch._foreach_addcmul_(squares, grads, grads, 1 - BETAS[1])
    steps = torch._foreach_div(means, torch._foreach_add(torch._foreach_sqrt(squares), EPSILON))
    steps = torch._foreach_add(steps, weights, alpha=DECAY)
    torch._foreach_sub_(weights, torch._foreach_mul(steps, rate))
