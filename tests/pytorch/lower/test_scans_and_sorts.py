"""Scans, sorts, top-k and histograms of ATen become ops of the IR."""

import torch

from tests.pytorch.steps import check_step


def test_scans_and_sorts_with_their_gradients(compile, real_device):
    def function(x):
        values, order = x.sort(0, descending=True)
        return values * order + x.cumsum(1), x.topk(2, 1, largest=False).values

    compiled = compile(function)
    check_step(compiled, function, [torch.randn(4, 5, device=real_device)])
    assert "PyTorch[" not in compiled.plans[0]


def test_running_extremes_and_histograms(compile, real_device):
    def function(x, i):
        ranges = (7, 0, 6), (7, 0, 7), (3, -2, 9), (20, 1, 4)
        counts = [torch.histc(i.float(), *bins) for bins in ranges]
        return x.cummax(1).values, x.cummin(0).values, x.cumprod(1), *counts

    x, i = torch.randn(4, 5, device=real_device), torch.randint(-3, 11, (9, 30), device=real_device)
    x[1, 2] = torch.nan
    compiled = compile(function)
    torch.testing.assert_close(compiled(x, i), function(x, i), equal_nan=True)
    assert "PyTorch[" not in compiled.plans[0]


def test_the_indices_of_a_running_maximum(compile, real_device):
    x = torch.randn(4, 5, device=real_device)
    torch.testing.assert_close(compile(lambda x: tuple(x.cummax(1)))(x), tuple(x.cummax(1)))
