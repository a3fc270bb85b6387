"""Compares a function's outputs and gradients with those of eager PyTorch in float64."""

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


def check_step_is_as_accurate_as_eager(function, reference, inputs):
    """Bounds each result's error against float64 by eager's own, on the same device and dtype.

    The largest error gets more slack than the root mean square, since one rounding decides it.
    """
    exact = step(reference, [*map(widened, inputs)])
    for ours, eager, wanted in zip(
        step(function, inputs), step(reference, inputs), exact, strict=True
    ):
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
        error, eager_error = ((widened(x) - wanted).abs() for x in (ours, eager))
        assert error.norm() <= 1.25 * eager_error.norm()
        assert error.max() <= 2 * eager_error.max()
