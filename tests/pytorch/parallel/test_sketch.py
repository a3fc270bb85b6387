"""Sketches differ by about the same fraction as their tensors, whatever the type and shape."""

import math

import pytest
import torch

from distfuse.pytorch.parallel.replicas import sketch

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
EXACT = [torch.int64, torch.int32, torch.uint16, torch.int8, torch.bool, torch.float8_e4m3fn]


@pytest.fixture
def device(communicator):
    return communicator.device


def differ(x, y):
    ours, theirs = (sketch.sketches([t], t.device)[0].cpu() for t in (x, y))
    scale = ours.abs().max().clamp_min(1e-300)
    return ((ours - theirs) / scale).norm() > sketch.tolerance(x.dtype) * (ours / scale).norm()


@pytest.mark.parametrize("shape", [(2, 1), (5, 7), (8, 16), (4, 4096), (3, 20_011)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS + EXACT, ids=str)
def test_a_permutation_of_rows_shows_and_a_layout_does_not(dtype, shape, device):
    x = torch.randint(2, shape, device=device)
    x[0, 0], x[1, 0] = 0, 1
    assert differ(x.to(dtype), x[[1, 0, *range(2, len(x))]].to(dtype))
    assert not differ(x.to(dtype), x.T.contiguous().to(dtype).T)
    assert not differ(x[:, 0].to(dtype), x.to(dtype)[:, 0])


@pytest.mark.parametrize("length", [1, 100, 40_000, (1 << 21) + 5])
@pytest.mark.parametrize("largest", [200_000, 1 << 62])
def test_one_integer_that_is_off_by_one_shows(largest, length, device):
    x = torch.randint(largest, (min(length, 40_000) if largest >> 32 else length,), device=device)
    for position in (0, len(x) // 2, -1):
        y = x.clone()
        y[position] += 1
        assert differ(x, y)


@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1.0, 1e30])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_rounding_is_told_from_one_other_token_at_any_scale(dtype, scale, device):
    exact = torch.randn(8, 64, 32, dtype=torch.float64, device=device) * scale
    x, noise = exact.to(dtype), torch.randn_like(exact) * torch.finfo(dtype).eps / 4
    assert not differ(x, (exact * (1 + noise)).to(dtype))
    y = x.clone()
    y[3, 5] = x[3, 6]
    assert differ(x, y)


@pytest.mark.parametrize("special", [math.nan, -math.inf, torch.finfo(torch.float32).min])
def test_masks_and_missing_values(special, device):
    mask = torch.full((8, 8), special, device=device).triu(1)
    assert not differ(mask, mask.clone()) and differ(mask, mask.T)
    if not math.isfinite(special):
        assert differ(mask + torch.randn_like(mask) / 1e6, mask + torch.randn_like(mask) / 1e6)


def test_a_sketch_does_not_depend_on_the_tensors_beside_it(device):
    sizes = [0, 3, 16_384, 16_385, 30_000, 1, 900_000, 800_000, 700_000]
    tensors = [torch.randn(n, device=device) for n in sizes] + [torch.tensor(7), torch.ones(0) > 0]
    together = sketch.sketches(tensors, tensors[0].device)
    alone = torch.cat([sketch.sketches([x], tensors[0].device) for x in tensors])
    torch.testing.assert_close(together, alone)
