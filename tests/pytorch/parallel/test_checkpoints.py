"""A `checkpoint` that a graph break leaves outside the graphs, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint

import distfuse as df
from tests.pytorch.modules import check_step, with_reference


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 4)

    def forward(self, x, shared, key):
        shared[key] = bool(shared)  # so that its guards fail in the recomputation
        # In a large graph, symbols change the order of the saved tensors by themselves.
        a, b = (x @ self.weight, x.flip(0) @ self.weight)
        if statically_known_true(x.shape[1] == 3):
            return (a.sin() + b.cos() * 2).sum()
        return (b.cos() * 2 + a.sin()).sum() + (x.square() @ self.weight).sin().sum() * 0


class Twice(nn.Module):
    """Its second call makes Dynamo take the length for a symbol from then on."""

    def __init__(self, keys):
        super().__init__()
        self.block, self.keys = Block(), keys

    def forward(self, x):
        shared, total = {}, 0
        for length, key in zip((3, 5), self.keys):
            total = total + checkpoint(self.block, x[:, :length], shared, key, use_reentrant=False)
        return total


# With one key, the second call's graph would pass Dynamo's own guards in the first's recomputation.
@pytest.mark.parametrize("keys", ["aa", pytest.param("ab", marks=pytest.mark.slow)])
def test_a_recomputation_has_the_symbols_of_its_forward_pass(keys):
    device = df.Communicator.instance().device
    model, reference = with_reference(Twice(keys), device)
    df.parallelize(model, inputs={"x": df.DeviceMesh([0], names=["dp"]).sharding("dp")})
    check_step(model, reference, torch.randn(4, 6, 8, device=device))
