"""Ops that move elements."""

import pytest
import torch

from tests.support import check, define


def test_only_an_expanded_axis_can_be_squeezed(device):
    def squeezed(ops, x):
        return ops.squeeze(ops.exp(x), [0], squeeze_expanded=True)

    row = torch.randn(1, 3, device=device)
    check(squeezed, lambda x: x[0].exp(), [row.expand(2, 3)])
    for x in (row.repeat(2, 1), row[:0]):
        with pytest.raises(RuntimeError, match="axis 0 .* is not expanded"):
            define(squeezed, [x]).execute([x])
