"""One definition over many calls."""

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from tests.support import assert_matches, define, widened


@pytest.fixture(autouse=True)
def empty_cache():
    df.FusionCache.reset()


def plans(fd):
    return len(fd._built().fusion._plans)


def test_a_size_that_changes_becomes_symbolic(device):
    fd = define(lambda ops, x: ops.sum(x, [1]), [torch.ones(2, 24)])
    for rows in range(2, 40):
        x = torch.randn(rows, 24, device=device)
        assert_matches(fd.execute([x]), widened(x).sum(1))
    assert plans(fd) == 2


def test_scalars_are_kernel_arguments(device):
    x = torch.ones(4, device=device)
    fd = define(lambda ops, x, scale: x * scale, [x, 0.5])
    assert [fd.execute([x, s])[0][0].item() for s in (0.5, 2.0, 3, -0.25)] == [0.5, 2, 3, -0.25]
    assert plans(fd) == 1


def test_a_scalar_that_decides_a_shape_is_looked_at(device):
    x = torch.arange(12.0, device=device)
    fd = define(lambda ops, x, rows: ops.sum(ops.reshape(x, [rows, -1]), [1]), [x, 2])
    for rows in (2, 3, 1, 4, 12, 2):
        assert_matches(fd.execute([x, rows]), widened(x).reshape(rows, -1).sum(1))


def test_only_the_strides_or_the_alignment_change(device):
    base = torch.randn(16, 17, device=device).bfloat16()
    fd = define(lambda ops, x: x + x, [base])
    flat = base.flatten()
    dense, shifted = flat[:256].view(16, 16), flat[1:257].view(16, 16)
    for x in (dense, shifted, dense.T, base[:, :16], base[:, 1:], dense[:1].expand(16, 16)):
        assert_matches(fd.execute([x]), widened(x) * 2)


def test_gradients_and_autocast_do_not_reach_library_calls(device):
    x = torch.nn.Parameter(torch.randn(8, 8, device=device))
    fd = define(lambda ops, x: [ops.tanh(ops.linear(x, x)), ops.permute(x, [1, 0])], [x])
    with torch.autocast(device.type, torch.bfloat16):
        results = fd.execute([x])
    assert_matches(results, [F.linear(widened(x), widened(x)).tanh(), widened(x).T])
    assert not any(result.requires_grad for result in results)


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulate")
    with pytest.raises(df.DistfuseError, match="'emulate'.*torch or emulator"):
        define(lambda ops, x: -x, [torch.ones(2)]).execute([torch.ones(2)])


@pytest.mark.gpu
def test_launches_follow_the_current_stream_and_can_be_captured():
    x = torch.ones(1000, device="cuda")
    fd = define(lambda ops, x: ops.sum(x * x), [x])
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (total,) = fd.execute([x])
    x.fill_(2)
    graph.replay()
    assert total.item() == 4000


def test_negative_indices_share_a_plan(device):
    x = torch.randn(50, device=device)
    fd = define(lambda ops, x, start: -ops.slice(x, [start], [99]), [x, 0])
    for start in range(-2, -40, -1):
        assert_matches(fd.execute([x, start]), -widened(x)[start:])
    assert plans(fd) == 2
