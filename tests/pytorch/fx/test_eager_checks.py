"""Python numbers as bounds, and calls that eager PyTorch refuses, against eager on one device."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.pytorch.steps import step

BOUNDED = {
    "clamp": lambda x, c: x.clamp(-c, c),
    "clamp_min": lambda x, c: x.clamp_min(c),
    "clamp_max": lambda x, c: x.clamp_max(c),
    "hardtanh": lambda x, c: F.hardtanh(x, min(c, 0), max(c, 0)),
    "threshold": lambda x, c: F.threshold(x, c, 7),
    "threshold's value": lambda x, c: F.threshold(x, 1, c),
    "hardshrink": lambda x, c: F.hardshrink(x, abs(c)),
    "softshrink": lambda x, c: F.softshrink(x, abs(c)),
    "softplus": lambda x, c: F.softplus(x, 1, c),
    "leaky_relu": lambda x, c: F.leaky_relu(x, c),
    "comparisons": lambda x, c: torch.stack([x < c, x <= c, x == c, x != c, x >= c, x > c]),
    "where": lambda x, c: torch.where(x > 0, x, c),
    "masked_fill": lambda x, c: x.masked_fill(x > 0, c),
}
# 0.3 rounds up in both 16-bit types, and 0.7 down in bfloat16. The others are beyond some type.
BOUNDS = [0.3, 0.7, -0.5, -3, 257, -500, 2049, 1e5]


def around_the_bounds(dtype, device):
    if not dtype.is_floating_point:
        return torch.tensor([-128, -12, -4, -3, -1, 0, 1, 2, 12, 127], device=device).to(dtype)
    bounds = torch.tensor([0, *BOUNDS, *(-c for c in BOUNDS)]).clamp(-6e4, 6e4).to(dtype)
    neighbours = [bounds[1:].view(torch.int16) + k for k in (-1, 1)]
    return torch.cat([bounds, *(x.view(dtype) for x in neighbours)]).to(device)


def outcome(function, *inputs):
    try:
        return step(function, inputs)
    except (RuntimeError, TypeError, ValueError) as error:
        return error


def differences(x, ours, theirs):
    """A wrong branch moves a result by far more than the one rounding that is allowed."""
    if ours.dtype != theirs.dtype:
        return f"{ours.dtype} for eager's {theirs.dtype}"
    slack = 2 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    wrong = ~torch.isclose(ours.double(), theirs.double(), slack, 0, equal_nan=True)
    at, got, wanted = (y.expand(ours.shape)[wrong][:3].tolist() for y in (x, ours, theirs))
    return f"at {at}, {got} for eager's {wanted}" if at else None


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16, torch.half], ids=str)
def test_bounds_are_compared_as_in_eager(dtype, compile, real_device):
    x = around_the_bounds(dtype, real_device)
    calls = [(name, c) for name in BOUNDED for c in BOUNDS]
    eager = {(name, c): outcome(lambda x: BOUNDED[name](x, c), x) for name, c in calls}  # noqa: B023
    valid = [call for call in calls if isinstance(eager[call], list)]
    compiled = compile(lambda *xs: [BOUNDED[name](x, c) for x, (name, c) in zip(xs, valid)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "distfuse leaves")
        results = step(compiled, [x.clone() for _ in valid])
    report = [
        f"{name}, {dtype}, bound {c}, {kind}: {text}"
        for k, (name, c) in enumerate(valid)
        for kind, *pair in zip(("value", "gradient"), results[k :: len(valid)], eager[name, c])
        if (text := differences(x, *pair))
    ]
    assert not report, "\n".join(report)


@pytest.mark.filterwarnings("ignore:distfuse leaves")
@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.int8, lambda x: x.clamp(-500, 500)),
        (torch.int8, lambda x: x.clamp_min(200)),
        (torch.uint8, lambda x: F.hardtanh(x, 0, 300)),
        (torch.int8, lambda x: F.threshold(x, 200, 0)),
        (torch.half, lambda x: x.clamp_max(1e5)),
        (torch.half, lambda x: x.masked_fill(x > 1, -1e9)),
        (torch.half, lambda x: torch.where(x > 1, x, -1e9)),
        (torch.int8, lambda x: x.new_full((2,), 300)),
        (torch.int8, lambda x: F.pad(x, (1, 1), value=300)),
        (torch.int8, lambda x: x.add(x, alpha=300)),
        (torch.int64, lambda x: x**-1),
        (torch.int64, lambda x: x.softmax(0)),
        (torch.float32, lambda x: F.celu(x, 0.0)),
        (torch.float32, lambda x: F.smooth_l1_loss(x, x, beta=-1.0)),
        (torch.float32, lambda x: x.bernoulli_(1.5)),
        (torch.float32, lambda x: x.repeat(3, 1).index_add(0, x.long(), x[:, None])),
        (torch.float32, lambda x: F.embedding(x, x.view(3, 1))),
        (torch.float32, lambda x: x.index_select(0, x)),
        (torch.float32, lambda x: x.view(1, 3).mv(x.double())),
    ],
)
def test_arguments_are_refused_where_eager_refuses_them(dtype, function, compile, real_device):
    x = torch.arange(3, device=real_device).to(dtype)
    ours, theirs = outcome(compile(function), x), outcome(function, x)
    if isinstance(theirs, Exception):
        assert isinstance(ours, RuntimeError), f"eager raises {theirs!r}, and we give {ours}"
    else:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:distfuse leaves")
def test_a_bound_that_changes_is_checked_each_time(compile):
    compiled, x = compile(lambda x, c: x.clamp_min(c)), torch.tensor([1, 9], dtype=torch.int8)
    assert [compiled(x, c).tolist() for c in (2, 3, 4)] == [[2, 9], [3, 9], [4, 9]]
    with pytest.raises(RuntimeError, match="overflow|representable"):
        compiled(x, 300)


# On a GPU a failed assertion ends the process's use of the device, so these run on the CPU.
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x, t: F.binary_cross_entropy(x, t), 1.0, 2.0, "target should be between"),
        (lambda x, t: F.binary_cross_entropy(x * t, x), 1.0, -0.5, "input should be between"),
        (lambda x, t: F.binary_cross_entropy(x * t, x), 1.0, torch.nan, "input should be between"),
        (lambda x, p: x * p.bernoulli(), 1.0, 1.5, "p should be between"),
        (lambda x, i: x.index_add(0, i, x), 1, -1, "out of range"),
        (lambda x, i: x * F.one_hot(i, 2), 1, 2, "one_hot"),
        (lambda x, i: x * F.one_hot(i, 2), 1, -1, "one_hot"),
        (lambda x, i: F.nll_loss(x.expand(2, 2), i), -100, -1, "out of range"),
        (lambda x, i: x * (7 // i), 2, 0, "ZeroDivisionError"),
        (lambda x, i: x * (i % i), 2, 0, "ZeroDivisionError"),
    ],
)
def test_values_are_checked_as_in_eager(function, good, bad, message, requires_grad, compile):
    x, compiled = torch.tensor([0.25, 0.5], requires_grad=requires_grad), compile(function)
    good, bad = torch.tensor([good, good]), torch.tensor([good, bad])
    ours, theirs = compiled(x, good), function(x, good)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    if requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
        assert "between" not in message or "Require" not in compiled.plans[1]
    with pytest.raises((RuntimeError, IndexError)):
        function(x, bad)
    with pytest.raises(RuntimeError, match=message):
        compiled(x, bad)
