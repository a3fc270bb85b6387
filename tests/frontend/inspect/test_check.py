"""`fd.check` passes sound sharded runs, and names the op or the argument at fault in others."""

import pytest
import torch

import distfuse as df
from distfuse.runtime.comm.simulation.group import SimulatedGroup
from tests.support import define

GRID = df.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
PAIR = df.DeviceMesh([0, 1])


def complaints(function, make_inputs, ranks):
    """What `check` raises on each rank, or None."""

    def script():
        inputs = make_inputs(df.Communicator.instance().rank())
        try:
            return define(function, inputs).check(inputs)
        except AssertionError as error:
            return str(error)

    return df.simulate(script, ranks)


def mlp(ops, x, w, scale):
    hidden = ops.tanh(ops.linear(x, w)) * scale
    return hidden, ops.argmax(hidden, 0), ops.sum(hidden - ops.sum(hidden) / 35) * 2


def mlp_inputs(rank, dtype=torch.float32):
    x, w = torch.randn(5, 64, dtype=dtype), torch.randn(7, 64, dtype=dtype) / 8
    return [
        df.distribute(x, GRID.sharding("dp", "tp")),
        df.distribute(w, GRID.sharding(None, "tp")),
        0.5,
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_rounding_is_no_difference_even_where_terms_cancel(dtype):
    assert complaints(mlp, lambda rank: mlp_inputs(rank, dtype), 4) == [None] * 4


def test_a_faulty_collective_is_traced_to_its_op(monkeypatch, empty_cache):
    sound = SimulatedGroup.all_reduce

    def faulty(self, x, *args):
        return sound(self, x.mul_(1.01) if self._rank == 3 and x.ndim == 2 else x, *args)

    monkeypatch.setattr(SimulatedGroup, "all_reduce", faulty)
    (message,) = set(complaints(mlp, mlp_inputs, 4))
    line = mlp.__code__.co_firstlineno + 1
    assert message.startswith(f"linear at test_check.py:{line} is the first op")


def test_an_overflow_on_one_side_is_a_difference(monkeypatch, empty_cache):
    sound = SimulatedGroup.all_reduce

    def rounding_parts(self, x, *args):
        return sound(self, x.copy_(x.half()) if x.ndim == 2 else x, *args)

    def inputs(rank):
        x = torch.tensor([[200.0, -200.0] * 2] * 64, dtype=torch.float16)
        w = torch.tensor([[200.0, -200.0, -200.0, 200.0]], dtype=torch.float16)
        wide = [t.repeat_interleave(64, 1) / 8 for t in (x, w)]
        return [df.distribute(t, PAIR.sharding(None, "x")) for t in wide]

    assert complaints(lambda ops, x, w: -ops.linear(x, w), inputs, 2) == [None] * 2
    monkeypatch.setattr(SimulatedGroup, "all_reduce", rounding_parts)
    (message,) = set(complaints(lambda ops, x, w: -ops.linear(x, w), inputs, 2))
    assert message.startswith("linear at ")


@pytest.mark.parametrize("position", [1, 2])
def test_replicas_that_differ_are_named(position):
    def inputs(rank):
        x, w, scale = mlp_inputs(rank)
        if rank == 2 and position == 1:
            w.local[0, 0] += 1e-6
        return [x, w, scale + (rank == 2 and position == 2)]

    (message,) = set(complaints(mlp, inputs, 4))
    assert message.startswith(f"Argument {position} ")
    assert "on ranks [2]" in message


def test_several_meshes():
    last = df.DeviceMesh([3, 2])

    def stages(ops, x, w):
        return ops.linear(ops.reshard(ops.relu(x), last.sharding(None, "x")), w), ops.sum(x)

    def inputs(rank):
        x, w = torch.randn(3, 16), torch.randn(4, 16)
        return [
            df.distribute(x, PAIR.sharding("x", None)),
            df.distribute(w, last.sharding(None, "x")),
        ]

    assert complaints(stages, inputs, 5) == [None] * 5


def test_what_cannot_be_compared_is_refused():
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(df.DistfuseError, match="no sharding"):
        define(lambda ops, x: -x, [x]).check([x])
    inputs = [df.distribute(x, df.DeviceMesh([0]).sharding(None, "x", None, None))]
    with pytest.raises(df.DistfuseError, match="dropout_p of 0"):
        define(lambda ops, x: ops.sdpfa_fwd(x, x, x, 0.5)[0], inputs).check(inputs)


@pytest.mark.mpi
def test_inputs_and_generators_are_left_alone(communicator):
    device, mesh = communicator.device, df.DeviceMesh(range(communicator.size()))
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([-1, 8], sharding=mesh.sharding("x", None))
        step = fd.define_tensor([], is_cpu=True)
        fd.add_output(fd.ops.sum(noisy := x + fd.ops.rand_like(x) * step, [0]))
        fd.add_output(noisy, x)
    inputs = [torch.randn(3, 8).to(device) + communicator.rank(), torch.tensor(0.5)]
    before = inputs[0].clone()
    torch.manual_seed(1)
    expected = torch.rand(4, device=device)
    torch.manual_seed(1)
    fd.check(inputs)
    assert torch.equal(inputs[0], before)
    assert torch.equal(torch.rand(4, device=device), expected)
    with pytest.raises(AssertionError, match="Argument 1 .* is replicated"):
        fd.check([inputs[0], torch.tensor(float(communicator.rank()))])


def test_ranks_that_are_seeded_apart_pass():
    def inputs(rank):
        torch.manual_seed(rank)
        return [df.distribute(torch.ones(4), PAIR.sharding(None))]

    assert complaints(lambda ops, x: x * ops.rand_like(x), inputs, 2) == [None, None]


def test_a_weight_that_is_gathered_and_updated_passes():
    def script():
        with df.FusionDefinition() as fd:
            w = fd.define_tensor([4], sharding=PAIR.sharding("x"))
            fd.add_output(fd.ops.reshard(w, PAIR.sharding(None)))
            fd.add_output(w + 100, w)
        return fd.check([df.distribute(torch.arange(4.0), PAIR.sharding("x"))])

    assert df.simulate(script, 2) == [None, None]
