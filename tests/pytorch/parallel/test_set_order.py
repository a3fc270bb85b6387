"""Ranks hash strings differently, so their sets, and what is made from them, differ in order."""

import copy
import itertools

import torch
from torch import nn

import distfuse as df
from distfuse.pytorch.parallel.replicas.set_order import SetInOrder
from tests.support import assert_matches, widened

# Simulated ranks share a seed, but strings whose hashes collide follow the order of insertion.
PAIRS = itertools.combinations([f"kind{k}" for k in range(100)], 2)
KINDS = next((a, b) for a, b in PAIRS if [*{a, b}] != [*{b, a}])


class Kinds(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.weight = set(kinds), nn.Parameter(torch.ones(4))
        for kind in kinds:
            self.register_buffer(kind, torch.arange(4.0) + KINDS.index(kind))

    def forward(self, x, shifts):
        for kind in self.kinds:
            x = (x * getattr(self, kind)).sin() + shifts[kind]
        return x * self.weight * (len(self.kinds) + ("z" in self.kinds))


def test_every_rank_computes_what_the_first_would():
    device = df.Communicator.instance().device
    x = torch.randn(4, 4, device=device)
    shifts = {kind: torch.randn(4, device=device) for kind in KINDS}

    def script():
        kinds = KINDS[::-1] if df.Communicator.instance().rank() else KINDS
        model, mesh = Kinds(kinds).to(device), df.DeviceMesh([0, 1], names=["dp"])
        df.parallelize(model, inputs={"x": mesh.sharding("dp")})
        result = model(x, {kind: shifts[kind] for kind in kinds}).clone()
        assert model.explain().count("forward:") == 1
        return result.detach()

    expected = Kinds(KINDS).double()(widened(x), {k: widened(y) for k, y in shifts.items()})
    for result in df.simulate(script, ranks=2, device=device.type):
        assert_matches([result], expected.detach())


def test_a_set_stays_shared_with_the_script():
    class Switches(nn.Module):
        def __init__(self, on):
            super().__init__()
            self.on = on

        def forward(self, x):
            self.on.discard("once")
            return x * sum(map(len, self.on))

    def script():
        model, mesh = Switches(on := {"a", "bc", "once"}), df.DeviceMesh([0, 1], names=["dp"])
        df.parallelize(model, inputs={"x": mesh.sharding("dp")})
        assert model(x).tolist() == [3, 3] and on == {"a", "bc"}
        on.add("def")
        assert model(x).tolist() == [6, 6] and model.on is on

    x = torch.ones(2, device=df.Communicator.instance().device)
    df.simulate(script, ranks=2, device=x.device.type)


def test_such_a_set_can_be_copied_and_changed():
    kinds = SetInOrder("abc", order="cab")
    assert [*copy.deepcopy(kinds)] == ["c", "a", "b"]
    kinds.remove("a")
    assert [*kinds] == ["c", "b"]
    kinds.add("d")
    assert [*kinds] == ["c", "b", "d"] and kinds.pop() == "c"
