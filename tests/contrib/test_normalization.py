"""The fused instance norms against torch.nn's, in float64."""

import pytest
import torch
from torch import nn

from distfuse.contrib.nn import InstanceNorm1dNVFuser, InstanceNorm2dNVFuser, InstanceNorm3dNVFuser
from tests.support import assert_matches


def step(module, x, grad):
    module.zero_grad()
    y = module(x := x.detach().requires_grad_())
    y.backward(grad)
    running = [b for b in module.buffers() if b.is_floating_point()]
    return [y.detach(), x.grad, *(p.grad for p in module.parameters()), *running]


@pytest.mark.parametrize(
    ("fused", "plain", "shape", "dtype", "stateful"),
    [
        (InstanceNorm1dNVFuser, nn.InstanceNorm1d, (3, 10), torch.float64, False),
        (InstanceNorm2dNVFuser, nn.InstanceNorm2d, (2, 3, 4, 5), torch.float32, True),
        (InstanceNorm3dNVFuser, nn.InstanceNorm3d, (1, 3, 2, 1, 6), torch.bfloat16, True),
    ],
)
def test_training_and_evaluation(device, fused, plain, shape, dtype, stateful):
    options = {"momentum": 0.3, "affine": stateful, "track_running_stats": stateful}
    ours, theirs = fused(3, **options, device=device, dtype=dtype), plain(3, **options).double()
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    for training in (True, False):
        theirs.load_state_dict(ours.state_dict())
        x, grad = (torch.randn(shape, dtype=dtype) + 1 for _ in range(2))
        results = step(ours.train(training), x.to(device), grad.to(device))
        assert {result.dtype for result in results} == {dtype}
        assert_matches(results, step(theirs.train(training), x.double(), grad.double()))


def test_channels_last_is_kept_and_only_wanted_gradients_are_made(device):
    x = torch.randn(2, 4, 3, 5, device=device).to(memory_format=torch.channels_last)
    ours, theirs = InstanceNorm2dNVFuser(4, affine=True, device=device), nn.InstanceNorm2d(4)
    ours.bias.requires_grad_(False)
    y, expected = ours(x), theirs(x.cpu().double())
    y.square().sum().backward()
    assert y.stride() == x.stride()
    assert ours.bias.grad is None
    assert_matches([y.detach(), ours.weight.grad], [expected, 2 * expected.square().sum((0, 2, 3))])


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3,), "2 or 3 axes"), ((2, 4, 5), "has 3 channels"), ((2, 3, 1), "more than one element")],
)
def test_wrong_shapes(shape, message):
    with pytest.raises(ValueError, match=message):
        InstanceNorm1dNVFuser(3, affine=True)(torch.ones(shape))
