"""Sizes that are known to change get a few plans, each of which serves a wide range of them."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from distfuse.ir.errors import ArgumentError
from distfuse.ir.guards import Guards
from distfuse.runtime.jit import arguments, signature
from distfuse.runtime.jit.fusion import Fusion
from tests.support import assert_matches, define, widened


def with_dynamic(function, x, axes):
    """A fusion whose input has one dynamic size along all `axes`, and a list of its plans."""
    definition, plans = define(function, [x])._built().fusion.definition, []
    sizes = dict.fromkeys(((0, axis) for axis in axes), Guards().size(None).expr)
    return Fusion(replace(definition, dynamic_sizes=sizes), plans.append), plans


def softmax(t, x):
    e = t.exp(x)
    return e / t.sum(e, [1], keepdim=True)


def both_ways(t, x):
    return [t.sum(x * x, [0]), x - t.sum(x, [1], keepdim=True)]


# A function, the shape that it is planned for, and the axes that then change.
KERNELS = {
    "pointwise": (lambda t, x: t.tanh(x) * x, (1031, 2200), [0]),
    "transpose": (lambda t, x: x + t.permute(x, [1, 0]), (301, 301), [0, 1]),
    "many rows": (softmax, (3001, 40), [0]),
    "long rows": (softmax, (3, 9001), [1]),
    "split rows": (lambda t, x: t.sum(x, [1]), (2, 300_001), [1]),
    "long columns": (lambda t, x: t.sum(x * x, [0]), (9001, 72), [0]),
    "many columns": (lambda t, x: t.sum(x * x, [0]), (40, 9001), [1]),
    "rows and columns": (both_ways, (3001, 72), [0]),
}


@pytest.mark.parametrize(("function", "shape", "axes"), KERNELS.values(), ids=KERNELS)
def test_a_guard_with_slack_affects_only_speed(device, monkeypatch, function, shape, axes):
    monkeypatch.setattr(signature, "_SLACK", 1 << 24)
    planned = torch.empty(shape, device=device)
    fusion, plans = with_dynamic(function, planned, axes)
    fusion.prepare([planned], None)
    for size in (2, 7, 64):
        x = torch.randn([size if d in axes else n for d, n in enumerate(shape)], device=device)
        assert_matches(fusion.execute([x]), function(torch, widened(x)), scale=size**0.5)
    assert len(plans) == 1


def test_a_row_that_outgrows_its_kernel_gets_a_new_plan(device):
    fusion, plans = with_dynamic(softmax, torch.empty(3, 2), [1])
    for length, count in [(301, 1), (500, 1), (515, 2), (300, 2)]:
        x = torch.randn(3, length, device=device)
        assert_matches(fusion.execute([x]), softmax(torch, widened(x)))
        assert len(plans) == count


def test_a_model_on_many_lengths_gets_few_plans():
    def model(x, first, second):
        for _ in range(3):
            shifted = F.pad(x, (0, 0, 1, 0))[:, :-1]
            x = x + F.gelu(F.layer_norm(x * shifted, [16]) @ first) @ second
        return x.square().mean()

    plans, lengths = [], random.Random(0).sample(range(600, 1400), 12)
    compiled = torch.compile(model, backend="distfuse", options={"explain": plans.append})
    weights = [(torch.randn(16, 16) / 4).requires_grad_() for _ in range(2)]
    for length in (601, *lengths):
        x = torch.randn(3, length, 16)
        torch._dynamo.mark_dynamic(x, 1)
        wide = [widened(w).detach().requires_grad_() for w in weights]
        expected = torch.autograd.grad(model(widened(x), *wide), wide)
        assert_matches(torch.autograd.grad(compiled(x, *weights), weights), expected)
    assert len(plans) == 3  # One for each pass, and one more when the mean outgrows its kernel.


def test_a_new_length_checks_only_the_arguments_that_changed(monkeypatch):
    w, checked, check = torch.randn(4, 4), [], arguments._Checker.argument
    fd = define(lambda t, x, w: t.matmul(x, w), [w, w])
    fd.execute([w, w])

    def spy(self, position, argument):
        checked.append(position)
        return check(self, position, argument)

    monkeypatch.setattr(arguments._Checker, "argument", spy)
    x = torch.randn(6, 4)
    assert_matches(fd.execute([x, w]), widened(x) @ widened(w))
    assert_matches(fd.execute([x, w.T]), widened(x) @ widened(w).T)
    assert checked == [0, 1]
    with pytest.raises(ArgumentError, match=r"Argument 1 .*dtype"):
        fd.execute([x, w.T.double()])
    with pytest.raises(ArgumentError, match=r"Argument 1 .*size 5 on axis 0"):
        fd.execute([torch.randn(6, 5), w.T])
