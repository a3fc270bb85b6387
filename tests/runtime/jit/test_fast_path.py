"""The guard that recognises a repeated call, and the fast path that it opens."""

import pytest
import torch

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


@pytest.mark.gpu
def test_the_fast_path_ends_with_the_first_call_that_differs():
    x = torch.randn(16, 16, device="cuda")
    fd = define(lambda ops, x, scale: x * scale, [x, 0.5])
    for other in variants(x):
        for step, argument in enumerate([x] * 10 + [other]):
            assert_matches(fd.execute([argument, step / 2]), widened(argument) * step / 2)
            assert (fd._built().fusion._fast_path is not None) == (7 <= step < 10)
