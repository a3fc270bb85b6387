"""The convolutions that run as matmuls, and those whose bias runs in our kernels."""

import copy
import functools

import pytest
import torch
from torch import nn

import distfuse as df
from tests.support import assert_matches

LAST = torch.channels_last
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def whole_numbers(module):
    """With these, all results are exact before they are rounded."""
    for parameter in module.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    return module


def results(module, x, weights):
    y = module(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad((y * weights.to(y)).sum(), [x, *module.parameters()])


@pytest.mark.parametrize(
    ("layer", "shapes", "layout", "is_matmul"),
    [
        (nn.Conv2d(3, 5, (2, 4), (2, 4)), [(2, 3, 6, 8)], None, True),
        (nn.Conv2d(8, 5, 1, bias=False), [(2, 8, 3, 4)], LAST, True),
        (nn.Conv2d(3, 5, 2, 2), [(2, 3, 5, 4)], None, False),  # The last row is in no window.
        (nn.Conv2d(4, 4, 3, groups=4), [(2, 4, 5, 4)], LAST, False),
        slow(
            nn.ConvTranspose1d(4, 6, 3, 2, groups=2), [(2, 4, 5), (3, 4, 6), (0, 4, 6)], None, False
        ),
        slow(nn.Conv2d(3, 5, 2, 2), [(2, 3, 6, 4), (3, 3, 4, 8), (0, 3, 4, 8)], LAST, True),
        slow(nn.Conv2d(8, 5, 1), [(2, 8, 3, 4), (3, 8, 5, 2)], LAST, True),
        slow(nn.Conv3d(2, 3, (1, 2, 3), (1, 2, 3)), [(2, 2, 2, 4, 3)], None, True),
        slow(nn.Conv2d(4, 6, 1, groups=2), [(2, 4, 3, 4)], LAST, False),
    ],
)
def test_both_passes_match_eager(layer, shapes, layout, is_matmul):
    torch.compiler.reset()
    df.FusionCache.reset()
    layout, plans = layout or torch.contiguous_format, []
    layer = whole_numbers(layer).to(torch.bfloat16, memory_format=layout)
    compiled = torch.compile(layer, backend="distfuse", options={"explain": plans.append})
    for shape in shapes:
        x = torch.randint(-1, 2, shape).to(torch.bfloat16, memory_format=layout)
        weights = torch.randint_like(eager := layer(x), -1, 2)
        actual = results(compiled, x, weights)
        assert_matches(actual, results(copy.deepcopy(layer).double(), x.double(), weights))
        assert actual[0].stride() == eager.stride()
    assert plans
    assert ("convolution" not in plans[0] + plans[1]) == is_matmul
