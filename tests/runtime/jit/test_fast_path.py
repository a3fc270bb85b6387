"""The guard that recognises a repeated call, and the fast path that it opens."""

import pytest
import torch

import distfuse as df
from distfuse.runtime.backends.choice import backend_for
from distfuse.runtime.jit import fusion
from distfuse.runtime.jit.fast_path import guard_for
from tests.support import assert_matches, define, widened


def variants(x):
    """Each differs from `x` in one way that a plan depends on."""
    shifted = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    return [x.T, x[:2], x[:1].expand(x.shape), shifted]


def test_only_like_calls_match():
    x = torch.randn(4, 4)
    matches = guard_for([x, 0.5], [False, False])
    assert matches(x.clone(), 2.0)
    others = [x.double(), x.to("meta"), x.to_sparse(), torch._neg_view(x), 1.0, None]
    assert not any(matches(other, 0.5) for other in variants(x) + others)
    assert not any(matches(x, other) for other in (1, x, None))


def test_numbers_that_shape_the_graph_match_by_value():
    x = torch.randn(4)
    matches = guard_for([x, 0.0, 3, None], [False, True, False, False])
    assert matches(x, 0.0, -5, None)
    others = [(-0.0, 3, None), (0, 3, None), (0.0, 1 << 63, None), (0.0, True, None), (0.0, 3, x)]
    assert not any(matches(x, *other) for other in others)


@pytest.fixture
def on_any_backend(device, monkeypatch, empty_cache):
    """Opens the fast path, which only CUDA takes, to the backend under test."""
    monkeypatch.setattr(fusion, "_CUDA", backend_for(device))


@pytest.mark.usefixtures("on_any_backend")
def test_the_fast_path_ends_with_the_first_call_that_differs(device):
    x = torch.randn(16, 16, device=device)
    fd = define(lambda ops, x, scale: x * scale, [x, 0.5])
    for other in variants(x):
        for step, argument in enumerate([x] * 10 + [other]):
            assert_matches(fd.execute([argument, step / 2]), widened(argument) * step / 2)
            assert (fd._built().fusion._fast_path is not None) == (7 <= step < 10)


@pytest.mark.usefixtures("on_any_backend")
def test_repeated_calls_with_a_replicated_distributed_tensor(device):
    x, whole = torch.randn(16, device=device), df.DeviceMesh([0]).sharding(None)
    fd = define(lambda ops, x, y: x + y, [x, x])
    for step in range(12):
        assert_matches(fd.execute([x, df.distribute(x * step, whole)]), widened(x) * (step + 1))
