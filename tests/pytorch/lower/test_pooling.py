"""Max pooling with small windows becomes generated kernels."""

import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize(
    ("shape", "layout", "size", "stride", "padding", "ceil_mode"),
    [
        ((2, 8, 9, 10), torch.channels_last, 3, 2, 1, False),
        ((2, 3, 7, 6), torch.contiguous_format, (2, 3), (3, 1), (1, 0), True),
        ((3, 7, 5), torch.contiguous_format, 2, None, 0, False),
    ],
)
def test_ties_nans_and_infinities_go_where_eager_sends_them(
    compile, real_device, shape, layout, size, stride, padding, ceil_mode
):
    def function(x):
        return F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode, return_indices=True)

    def step(function, x):
        y, indices = function(x.requires_grad_())
        weights = torch.arange(y.numel(), device=y.device).view(y.shape).to(y.dtype)
        return [z.cpu() for z in (y, indices, *torch.autograd.grad(y, x, weights))]

    x = torch.randint(3, shape).float().contiguous(memory_format=layout)
    x[0, ..., :3, :3], x[1, ..., 2, 2:4] = -torch.inf, torch.nan
    compiled = compile(function)
    results = step(compiled, x.to(real_device))
    torch.testing.assert_close(results, step(function, x), equal_nan=True)
    assert not any("PyTorch[" in plan for plan in compiled.plans)
