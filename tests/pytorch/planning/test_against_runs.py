"""`df.plan` against steps that really run, on simulated ranks."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distfuse as df
from benchmarks.traffic import counting_bytes
from distfuse.runtime.comm.simulation.group import SimulatedGroup


class Model(nn.Module):
    """Its vocabulary and its hidden width do not divide evenly."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(37, 16), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 27), nn.GELU(), nn.Linear(27, 16))

    def forward(self, tokens):
        x = self.embed(tokens)
        logits = F.linear(x + self.mlp(self.norm(x)), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def test_the_busiest_rank_sends_and_stores_what_was_planned(monkeypatch):
    monkeypatch.setenv("DISTFUSE_PEER", "0")
    mesh = df.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
    rows, columns = mesh.sharding("tp", None), mesh.sharding(None, "tp")
    layout = {
        "shardings": {"embed.weight": rows, "mlp.0.weight": rows, "mlp.2.weight": columns},
        "inputs": {"tokens": mesh.sharding("dp")},
        "activations": {"embed": mesh.sharding("dp", "tp")},
        "fully_shard": "dp",
        "recompute": ["mlp"],
        "param_dtype": torch.bfloat16,
    }
    original, tokens = Model(), torch.randint(37, (5, 6))
    report = df.plan(original, (tokens,), **layout)

    def script():
        model = df.parallelize(copy.deepcopy(original), **layout)
        model(tokens).backward()
        return sum(-(-x.to_local().nbytes // 512) * 512 for x in model.parameters())

    with counting_bytes(SimulatedGroup) as totals:
        stored = df.simulate(script, 4)
    for axis, name in enumerate(mesh.names):
        sent = max(totals[rank, mesh.group_ranks(rank, axis)] for rank in range(4))
        assert report.bytes_sent[name] == round(sent) > 0
    assert report.memory["weights"] == max(stored)


@pytest.mark.gpu
def test_the_peak_is_the_allocators():
    model = nn.Sequential(nn.Linear(1024, 8192), nn.GELU(), nn.Linear(8192, 1024)).cuda()
    x = torch.randn(1 << 15, 1024, device="cuda")
    report = df.plan(model, x, optimizer=None)
    others = torch.cuda.memory_allocated() - x.nbytes - report.memory["weights"]

    torch.cuda.reset_peak_memory_stats()
    torch.compile(model, backend="distfuse")(x).backward(torch.ones_like(x))
    assert report.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated() - others, rel=0.1)


def test_simulated_ranks_cannot_share_a_model():
    model, mesh = nn.Linear(4, 4), df.DeviceMesh([0, 1])
    with pytest.raises(df.DistfuseError, match="two ranks were given the same model"):
        df.simulate(lambda: df.parallelize(model, inputs={"input": mesh.sharding()}), ranks=2)
    assert type(model.weight) is nn.Parameter


def test_an_op_of_a_submodule_is_named_by_the_users_line():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())

        def forward(self, x):
            return self.inner(x)

    @torch.no_grad()
    def script():
        mesh = df.DeviceMesh([0, 1], names=["tp"])
        columns = {"inner.0.weight": mesh.sharding(None, "tp")}
        model = df.parallelize(Outer(), columns, recompute=["inner"])
        model(torch.ones(2, 4))
        return model.explain()

    text = df.simulate(script, ranks=2)[0]
    assert {*re.findall(r"(\w+)\.py:", text)} == {"test_against_runs"}, text
