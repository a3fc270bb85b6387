"""Float16 sums over ranks, whose parts lie outside the type's range though the whole does not."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distfuse as df
from distfuse.planner.host_ir import Communicate
from tests.mesh.support import here, on_meta, rank, run, shard
from tests.support import define, program

WHOLE, ROWS, COLUMNS = (None, None), ("tp", None), (None, "tp")


def cancelling(rows, columns, *batch, depth=8):
    """Operands of `linear`. The halves of each sum nearly cancel, and all sums are exact."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(200, 204, (*batch, rows, depth), generator=generator)
    w = torch.randint(200, 204, (*batch, columns, depth), generator=generator)
    w[..., depth // 2 :] *= -1
    return x.half(), w.half()


def assert_exact(result, expected):
    assert expected.half().isfinite().all()
    torch.testing.assert_close(result.full_tensor().cpu(), expected.half(), rtol=0, atol=0)


@pytest.mark.parametrize("target", [WHOLE, ROWS])
@pytest.mark.parametrize("chunks", [1, 2])
def test_a_row_parallel_linear(target, chunks, tp):
    (x, w), bias = cancelling(8, 8), torch.arange(8).half()

    def function(ops, x, w, bias):
        return ops.reshard(ops.linear(ops.in_chunks(x, 0, chunks), w, bias), tp.sharding(*target))

    (y,) = run(function, shard(x, tp, *COLUMNS), shard(w, tp, *COLUMNS), shard(bias, tp, None))
    assert_exact(y, F.linear(x.double(), w.double(), bias.double()))


@pytest.mark.parametrize(("left", "right"), [((), ()), ((2, 3), ()), ((2, 3), (2, 3))])
def test_a_matmul_whose_sum_waits_for_a_view(left, right, tp):
    x, w = cancelling(3, 5, *left)[0], cancelling(3, 5, *right)[1].mT
    inputs = shard(x, tp, *[None] * len(left), *COLUMNS), shard(w, tp, *[None] * len(right), *ROWS)
    (y,) = run(lambda ops, x, w: ops.slice(ops.reshape(ops.matmul(x, w), [-1]), [1], [4]), *inputs)
    assert_exact(y, (x.double() @ w.double()).flatten()[1:4])


@pytest.mark.parametrize("with_lookup", [False, True])
def test_parts_that_are_concatenated_before_their_sum(with_lookup, tp):
    (x, w), table = cancelling(4, 4), torch.arange(32).view(8, 4).half()

    def function(ops, x, w, table):
        y = ops.linear(x, w)
        return ops.cat([ops.index_select(table, ops.iota(4), 0) if with_lookup else y, y], 0)

    (y,) = run(function, shard(x, tp, *COLUMNS), shard(w, tp, *COLUMNS), shard(table, tp, *ROWS))
    whole = F.linear(x.double(), w.double())
    assert_exact(y, torch.cat([table[:4].double() if with_lookup else whole, whole]))


def test_a_vector_with_empty_shards_and_a_bias_that_is_a_sum_too(tp):
    x, w = torch.tensor([400, 400]).half(), torch.tensor([[400, -399]]).half()
    inputs = shard(x, tp, "tp"), shard(w, tp, *COLUMNS)
    (y,) = run(lambda ops, x, w: ops.linear(x, w, ops.linear(x, w)), *inputs)
    assert_exact(y, torch.tensor([800.0]))


def test_a_sum_over_two_mesh_axes_and_one_for_another_mesh(tp):
    grid, first = df.DeviceMesh(torch.arange(tp.size).view(2, -1)), df.DeviceMesh([0])
    x, w = cancelling(4, 4)
    expected = F.linear(x.double(), w.double())
    inputs = [shard(z, grid, None, ("y", "x")) for z in (x, w)]
    assert_exact(run(lambda ops, x, w: ops.linear(x, w), *inputs)[0], expected)
    (y,) = run(lambda ops, x, w: ops.reshard(ops.linear(x, w), first.sharding(*WHOLE)), *inputs)
    assert y.local.dtype is torch.float16
    assert rank() or torch.equal(y.local.cpu(), expected.half())


@pytest.mark.parametrize("make", [lambda: nn.Linear(1, 1), lambda: nn.Conv1d(1, 1, 1)])
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.mpi
def test_data_parallel_gradients(make, accumulates, communicator):
    tp = df.DeviceMesh(range(communicator.size()), ["tp"])
    layer = make().half()
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    x, tangent = (z.view(8, 1, 1) for z in cancelling(1, 1))
    exact = copy.deepcopy(layer).double()
    exact(x.double()).backward(tangent.double())
    model = df.parallelize(
        layer.to(here(0).device), inputs={"input": tp.sharding("tp", None, None)}
    )
    with model.no_sync() if accumulates else contextlib.nullcontext():
        (model(here(x)).float() * here(tangent)).sum().backward()
    if accumulates:
        (model(here(x)).float() * 0).sum().backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_exact(ours.grad, theirs.grad)


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("matmuls", ["fused", "library"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_on_tensor_cores(batch, matmuls, device, monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", matmuls)
    df.FusionCache.reset()
    mesh, (x, w) = df.DeviceMesh([0, 1], ["tp"]), cancelling(70, 40, *batch, depth=32)
    lead = [None] * len(batch)

    def script():
        inputs = [
            df.distribute(x.to(device), mesh.sharding(*lead, *COLUMNS)),
            df.distribute(w.mT.to(device), mesh.sharding(*lead, *ROWS)),
        ]
        fd = define(lambda ops, x, w: ops.matmul(x, w), inputs)
        assert_exact(fd.execute(inputs)[0], x.double() @ w.double().mT)
        assert ("WideMatmul(" in fd.explain(inputs)) == (matmuls == "library")

    df.simulate(script, ranks=2, device=device)
    df.FusionCache.reset()


@pytest.mark.parametrize(
    ("function", "dtype", "sent"),
    [
        (lambda ops, x, w: [ops.linear(x, w)], torch.float16, [torch.float32]),
        (lambda ops, x, w: [ops.linear(x, w)], torch.bfloat16, [torch.bfloat16]),
        (lambda ops, x, w: [ops.index_select(x, ops.iota(3), 1)], torch.float16, [torch.float16]),
    ],
)
def test_only_sums_that_could_overflow_are_widened(function, dtype, sent):
    mesh = df.DeviceMesh([0, 1], ["tp"])
    fd, inputs = on_meta(function, mesh, *[((8, 64), COLUMNS)] * 2, dtype=dtype)
    steps = (step for step in program(fd, inputs).steps if isinstance(step, Communicate))
    assert [step.node.args[0].dtype.torch for step in steps] == sent
