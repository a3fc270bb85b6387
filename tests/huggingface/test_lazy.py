"""Every part of a lazy tensor is that part of what the same operators give on real tensors."""

import functools
import itertools

import pytest
import torch

from distfuse.huggingface.loading.lazy import LazyTensor, copy_part

CONVERSIONS = {
    "experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
    "last axes": lambda a, b: torch.cat([torch.stack([a, b], -1), b[..., None]], -1),
    "transposed": lambda a, b: torch.stack([a, b]).transpose(0, -1).contiguous(),
    "rounded twice": lambda a, b: a.bfloat16().float(),
    "interleaved": lambda a, b: a.view(2, 2, 3).transpose(0, 1).reshape(4, 3),
    "split": lambda a, b: torch.cat([a, torch.ones(1, 3), b]).chunk(2)[1],
    "shaped by values": lambda a, b: torch.cat([a[b > 0], b[0]]),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_every_part(name):
    real = torch.randn(2, 4, 3).unbind()
    expected = CONVERSIONS[name](*real)
    lazy = CONVERSIONS[name](*(LazyTensor(x, functools.partial(copy_part, x)) for x in real))
    ranges = (itertools.combinations(range(n + 1), 2) for n in expected.shape)
    for box in itertools.product(*ranges):
        part = lazy.part([start for start, _ in box], [stop - start for start, stop in box])
        assert torch.equal(part, expected[tuple(itertools.starmap(slice, box))])
