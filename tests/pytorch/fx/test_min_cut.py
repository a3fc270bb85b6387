"""What the partition saves, with PyTorch's own partitioner as the reference."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from distfuse import _torch
from distfuse.pytorch.fx.partition import min_cut, saved_values
from tests.pytorch.steps import check_step


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        y = (q @ k.mT).softmax(-1) @ v
        return x + F.dropout(self.out(F.silu(y) * v), 0.1)


def blocks(count=2):
    return nn.Sequential(*(Block() for _ in range(count)))


def checkpointed():
    first, second = blocks()
    return lambda x: checkpoint(
        second, checkpoint(first, x, use_reentrant=False), use_reentrant=False
    )


def long_chain():
    def function(x):
        for _ in range(120):
            x = x.sin()
        return x

    return function


def saved_bytes(compile, function, **options):
    torch.compiler.reset()
    output = compile(function, **options)(torch.randn(3, 5, 8, requires_grad=True))
    return sum(x.nbytes for x in output.grad_fn.saved_tensors)


@pytest.mark.parametrize(
    ("make", "dynamic"),
    [(blocks, False), (blocks, True), (checkpointed, False), (long_chain, False)],
)
def test_it_saves_what_pytorchs_partitioner_saves(compile, monkeypatch, make, dynamic):
    function = make()
    ours = saved_bytes(compile, function, dynamic=dynamic)
    monkeypatch.setattr(min_cut, "needs_pytorchs_partitioner", lambda graph: True)
    assert ours == saved_bytes(compile, function, dynamic=dynamic)


def test_equal_layers_add_no_flow_problems(compile, monkeypatch):
    solved, solve = [], saved_values._minimum_cut
    monkeypatch.setattr(saved_values, "_minimum_cut", lambda x: solved.append(x) or solve(x))
    saved_bytes(compile, blocks(3))
    count = len(solved)
    saved_bytes(compile, blocks(6))
    assert len(solved) == 2 * count > 0


def test_pytorchs_memory_budget_applies(compile):
    model = blocks(1)
    usual = saved_bytes(compile, model)
    with _torch.functorch_config.patch(activation_memory_budget=0.0):
        assert saved_bytes(compile, model) < usual


def test_a_size_that_only_the_backward_pass_needs_is_saved(compile):
    def function(x):
        return x.flatten()[1:].sum() * x.shape[0]

    compiled = compile(function, dynamic=True)
    for shape in ((3, 4), (5, 2)):
        check_step(compiled, function, [torch.randn(shape)])
