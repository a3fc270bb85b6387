"""A further equal layer repeats none of the planner's costly decisions."""

from collections import Counter

import torch

import distfuse as df
from distfuse.mesh import propagate
from distfuse.planner import kernels
from distfuse.planner.fusion.matmul_policy import ByEstimates
from tests.mesh.support import on_meta
from tests.support import work

DECISIONS = [
    (propagate._Sweeps, "_cheapest"),
    (kernels, "can_schedule"),
    (kernels, "choose_schedule"),
    (kernels, "generate"),
    (ByEstimates, "wins_alone"),
    (ByEstimates, "gains"),
]
MESH = df.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))


def layers(t, x, *weights):
    for up, down in zip(weights[::2], weights[1::2]):
        normed = x * t.rsqrt(t.sum(x * x, [1], keepdim=True))
        hidden = t.tanh(t.linear(t.cast(normed, df.DataType.BFloat16), up))
        x = x + t.linear(t.cast(hidden, df.DataType.BFloat16), down)
    return [x]


def test_more_layers_take_no_more_decisions(monkeypatch):
    calls = Counter()

    def counted(name, function):
        return lambda *args, **kwargs: calls.update([name]) or function(*args, **kwargs)

    for owner, name in DECISIONS:
        monkeypatch.setattr(owner, name, counted(name, getattr(owner, name)))

    def decisions(depth):
        calls.clear()
        weights = [((8192, 1024), ("tp", None)), ((1024, 8192), (None, "tp"))] * depth
        fd, inputs = on_meta(layers, MESH, ((4096, 1024), ("dp", None)), *weights)
        assert work(fd, inputs).count("AllReduce") == depth
        return dict(calls)

    assert len(few := decisions(4)) == len(DECISIONS)
    assert decisions(8) == few


def test_equal_ops_on_other_shardings_get_their_own_strategies():
    def function(t, a, b, c, d):
        return [t.tanh(t.linear(a, b)), t.tanh(t.linear(c, d))]

    by_rows, by_columns = ((64, 64), ("tp", None)), ((64, 64), (None, "tp"))
    operands = by_rows, ((64, 64), (None, None)), by_columns, by_columns
    kinds = work(*on_meta(function, MESH, *operands, dtype=torch.float32))
    assert sorted(x for x in kinds if x != "Launch") == ["AllReduce", "Linear", "Linear"]
