"""What shortens a capture changes neither its graph, nor what it notices, nor the process."""

from __future__ import annotations

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch._dynamo import config, guards

import distfuse as df
from distfuse.pytorch.parallel import capture, capture_time


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x).tanh()
        return self.linear(x).sin() + x.cos()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.layers[0](x)


def parallelised(model):
    df.parallelize(model, inputs={"x": df.DeviceMesh([0], ["dp"]).sharding("dp", None)})
    return model


@pytest.fixture
def captures(monkeypatch):
    """The stack traces of each captured graph, and whether the collector was on."""
    seen, describe = [], capture._describe_break

    def record(module):
        calls = [x for x in module.graph.nodes if x.op.startswith("call")]
        seen.append(([x.stack_trace.partition("in forward")[2] for x in calls], gc.isenabled()))
        return describe(module)

    monkeypatch.setattr(capture, "_describe_break", record)
    return seen


def test_nodes_have_the_stack_traces_that_dynamo_would_give_them(device, captures, monkeypatch):
    x = torch.randn(2, 4, device=device)
    parallelised(Model().to(device))(x)
    monkeypatch.setattr(capture_time, "shortened", contextlib.nullcontext)
    parallelised(Model().to(device))(x)
    (shared, _), (own, _) = captures
    assert shared == own
    assert 1 < len({*own}) < len(own)


def test_the_process_is_left_as_it_was(device, captures):
    before = guards.format_frame, dict(vars(guards.GuardBuilder))
    parallelised(Model().to(device))(torch.randn(2, 4, device=device))
    assert [was_collecting for _, was_collecting in captures] == [False]
    assert gc.isenabled()
    assert before == (guards.format_frame, dict(vars(guards.GuardBuilder)))
    with config.patch(verbose=True):
        assert config.verbose
    assert not config.verbose


@pytest.mark.parametrize("is_pre_hook", [False, True])
def test_a_later_hook_with_keyword_arguments_runs(device, is_pre_hook):
    reference, x = Model().to(device), torch.randn(2, 4, device=device)
    model = parallelised(copy.deepcopy(reference))
    model(x)
    for linear in (model.layers[2].linear, reference.layers[2].linear):
        if is_pre_hook:
            linear.register_forward_pre_hook(lambda _, xs, kw: ((-xs[0],), kw), with_kwargs=True)
        else:
            linear.register_forward_hook(lambda _, xs, kw, y: -y, with_kwargs=True)
    torch.testing.assert_close(model(x), reference(x))


def test_a_later_backward_hook_runs_where_forward_turns_gradients_on():
    class Enabling(Model):
        def forward(self, x):
            with torch.enable_grad():
                return super().forward(x)

    model, x, seen = parallelised(Enabling()), torch.randn(2, 4), []
    with torch.no_grad():
        model(x)
        model.layers[1].register_full_backward_hook(lambda *_: seen.append(True))
        y = model(x)
    y.sum().backward()
    assert seen == [True]


def test_arguments_may_become_one_tensor_while_another_is_left_out():
    class Masked(nn.Linear):
        def forward(self, x, y, mask=None, scale=None):
            return super().forward(x) * y * (mask if scale is None else scale)

    model, (x, y, z) = Masked(4, 4), (torch.randn(2, 4) for _ in range(3))
    expected = model(x, x, z).detach()
    parallelised(model)
    with torch.no_grad():
        model(x=x, y=y, mask=z)
        torch.testing.assert_close(model(x=x, y=x, scale=z), expected)
    assert model.explain().count("forward:") == 1 and "break" not in model.explain()
