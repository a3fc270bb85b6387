"""A function's outputs and gradients, beside those of eager PyTorch in float64."""

import torch

from tests.support import as_list, assert_matches, widened


def step(function, inputs):
    """The outputs, and then the gradients of a sum of them with fixed, uneven weights."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = as_list(function(*leaves))
    moving = [y for y in outputs if y.requires_grad]
    weights = [(torch.arange(y.numel()).view(y.shape) % 7 / 4 - 0.5).to(y) for y in moving]
    wanted = [x for x in leaves if x.requires_grad]
    gradients = (
        torch.autograd.grad(moving, wanted, weights, materialize_grads=True) if moving else []
    )
    return [x.detach() for x in (*outputs, *gradients)]


def check_step(function, reference, inputs, scale=None):
    assert_matches(step(function, inputs), step(reference, [*map(widened, inputs)]), scale)
