"""Scans, sorts, top-k and histograms of ATen become ops of the IR."""

import pytest
import torch

from tests.pytorch.steps import check_step
from tests.support import work_in


def test_scans_and_sorts_with_their_gradients(compile, real_device):
    def function(x):
        values, order = x.sort(0, descending=True)
        return values * order + x.cumsum(1), x.topk(2, 1, largest=False).values

    compiled = compile(function)
    check_step(compiled, function, [torch.randn(4, 5, device=real_device)])
    assert "PyTorch[" not in compiled.plans[0]


def test_running_extremes_and_histograms(compile, device):
    def function(x, i):
        ranges = (7, 0, 6), (7, 0, 7), (3, -2, 9), (20, 1, 4)
        counts = [torch.histc(i.float(), *bins) for bins in ranges]
        return x.cummax(1).values, x.cummin(0).values, x.cumprod(1), *counts

    x, i = torch.randn(4, 5, device=device), torch.randint(-3, 11, (9, 30), device=device)
    x[1, 2] = torch.nan
    compiled = compile(function)
    torch.testing.assert_close(compiled(x, i), function(x, i), equal_nan=True)
    assert "PyTorch[" not in compiled.plans[0]


def test_the_indices_of_a_running_maximum(compile, real_device):
    x = torch.randn(4, 5, device=real_device)
    torch.testing.assert_close(compile(lambda x: tuple(x.cummax(1)))(x), tuple(x.cummax(1)))


@pytest.mark.parametrize(("tokens", "bias", "kernels"), [(3, 0, 2), (700, 0, 3), (700, 9, 3)])
def test_a_routing_is_a_top_k_and_one_counting_sort(tokens, bias, kernels, compile, device):
    def route(scores):
        keys, order = scores.topk(3).indices.flatten().sort(stable=True)
        counts = torch.histc(keys.int() if keys.is_cuda else keys.float(), 40, 0, 39)
        return order, order.argsort(), counts.cumsum(0, dtype=torch.int32)

    scores = torch.randn(tokens, 40, device=device)
    scores[:, 5:8] += bias  # which leaves most experts without a token
    compiled = compile(route)
    torch.testing.assert_close(compiled(scores), route(scores))
    assert work_in(compiled.plans[0]) == ["Launch"] * kernels
