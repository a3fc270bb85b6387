"""Which collectives a sharded definition gets, and that the ranks then agree with PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from tests.support import assert_matches, define, widened, work


def collectives(function, *tensors, ranks=4):
    """Each tensor is a shape and its sharding's entries. Planning needs no other rank."""
    mesh = df.DeviceMesh(range(ranks), names=["tp"])
    with df.FusionDefinition() as fd:
        handles = [fd.define_tensor(shape, sharding=mesh.sharding(*e)) for shape, e in tensors]
        fd.add_output(function(fd.ops, mesh, *handles))
    steps = work(fd, [torch.empty(shape, device="meta") for shape, _ in tensors])
    return [step for step in steps if step.startswith(("All", "Reduce"))]


WHOLE, ROWS, COLUMNS = ((8, 64), (None, None)), ((8, 64), ("tp", None)), ((8, 64), (None, "tp"))


@pytest.mark.parametrize(
    ("function", "tensors", "expected"),
    [
        (lambda ops, m, x, w: ops.relu(ops.linear(x, w)), [WHOLE, ROWS], []),
        (lambda ops, m, x, w: ops.tanh(ops.linear(x, w)), [COLUMNS, COLUMNS], ["AllReduce"]),
        (lambda ops, m, x, w: ops.linear(x, w) + ops.linear(w, x), [COLUMNS] * 2, ["AllReduce"]),
        (
            lambda ops, m, x, w: ops.reshard(ops.tanh(ops.linear(x, w)), m.sharding("tp", None)),
            [COLUMNS, COLUMNS],
            ["ReduceScatter"],
        ),
        (lambda ops, m, x: ops.reshard(x, m.sharding(None, None)), [ROWS], ["AllGather"]),
        (lambda ops, m, x, y: x + y, [ROWS, WHOLE], []),
        (lambda ops, m, x: ops.reshape(x, [8, 4, 16]), [COLUMNS], []),
        (lambda ops, m, x: ops.reshape(ops.exp(ops.reshape(x, [512])), [8, 64]), [COLUMNS], []),
        (lambda ops, m, x: ops.var(x, [1], 0), [COLUMNS], ["AllReduce", "AllReduce"]),
    ],
)
def test_only_what_must_be_communicated_is(function, tensors, expected):
    assert collectives(function, *tensors) == expected
    assert collectives(function, *tensors, ranks=1) == []


@pytest.mark.mpi
def test_a_bias_after_a_row_parallel_linear_counts_once(device, communicator):
    mesh = df.DeviceMesh(range(communicator.size()))
    whole = [torch.randn(shape).to(device) for shape in [(5, 16), (3, 16), (3,)]]
    shardings = [mesh.sharding(None, "x"), mesh.sharding(None, "x"), mesh.sharding(None)]
    inputs = list(map(df.distribute, whole, shardings))
    results = define(lambda ops, *xs: abs(ops.linear(*xs)), inputs).execute(inputs)
    assert_matches(results, F.linear(*map(widened, whole)).abs())


@pytest.mark.mpi
def test_the_mean_of_uneven_shards(device, communicator):
    mesh = df.DeviceMesh(range(communicator.size()))
    x = df.distribute(torch.tensor([1.0, 2, 3, 4, 10], device=device), mesh.sharding("x"))
    (mean,) = define(lambda ops, x: ops.var_mean(x, [0])[1], [x]).execute([x])
    assert mean.local.item() == 4


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(8, 4), (5, 1)])
def test_every_sharding_reshards_to_every_other(shape, communicator):
    mesh = df.DeviceMesh(torch.arange(communicator.size()).flip(0).reshape(2, -1))
    entries = [
        (None, None),
        ("x", None),
        ("x", "y"),
        ("y", "x"),
        (("x", "y"), None),
        (None, ("y", "x")),
    ]
    whole = torch.randn(shape).to(communicator.device)
    for source, target in itertools.product([mesh.sharding(*e) for e in entries], repeat=2):
        x = df.distribute(whole, source)
        (y,) = define(lambda ops, x, to=target: ops.reshard(x, to), [x]).execute([x])
        assert torch.equal(y.local, df.distribute(whole, target).local)
        assert torch.equal(y.full_tensor(), whole)
