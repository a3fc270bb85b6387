"""Replicas are equal bit for bit, whatever each rank's strides, alignment and earlier calls."""

import zlib

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.ir.ops.reduce import Partials
from tests.mesh.support import here, rank, shard
from tests.pytorch.modules import check_step, with_reference
from tests.support import assert_matches, define, launches, program

WHOLE, ROWS, COLUMNS = (None, None), ("tp", None), (None, "tp")
PAIR = df.DeviceMesh([0, 1], ["tp"])
LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "misaligned": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
    "gaps": lambda x: F.pad(x, (0, 3))[:, :-3],
}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def placed(x, device, *entries, layout=None, mesh=PAIR):
    """Distributes `x`, with the odd ranks' shards in `layout`."""
    x = df.distribute(x.to(device), mesh.sharding(*entries))
    local = LAYOUTS[layout](x.local) if layout and rank() % 2 else x.local.contiguous()
    return df.DistributedTensor(local, x.sharding, x.shape)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def locals_of(fd, inputs):
    return [y.local for y in fd.execute(inputs)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_replicas_are_equal_whatever_the_layouts(layout, device):
    x, w = normal(9, 1000), normal(5, 1000)

    def script():
        inputs = [placed(z, device, *WHOLE, layout=layout) for z in (x, w)]
        fd = define(lambda ops, x, w: [ops.sum(x, [1]), ops.linear(x, w)], inputs)
        assert ("argument 0 is copied" in fd.explain(inputs)) == (rank() == 1)
        return locals_of(fd, inputs)

    first, second = df.simulate(script, ranks=2, device=device)
    assert_identical(first, second)
    assert_matches(second, [x.double().sum(1), x.double() @ w.double().T])


def test_shards_that_are_replicated_along_another_axis(device):
    mesh, x = df.DeviceMesh([[0, 1], [2, 3]], ["tp", "dp"]), normal(17, 1000)

    def script():
        inputs = [placed(x, device, *ROWS, layout="transposed", mesh=mesh)]
        return locals_of(define(lambda ops, x: ops.sum(x, [1]), inputs), inputs)[0]

    results = df.simulate(script, ranks=4, device=device)
    assert_identical(results[::2], results[1::2])
    assert_matches([torch.cat(results[1::2])], x.double().sum(1))


def test_an_input_that_is_copied_is_still_updated(device):
    x = normal(9, 1000)

    def script():
        given = placed(x.clone(), device, *WHOLE, layout="transposed")
        with df.FusionDefinition() as fd:
            old = fd.from_pytorch(given)
            fd.add_output(old / fd.ops.sum(old * old, [1], True), old)
        fd.execute([given])
        return given.local

    first, second = df.simulate(script, ranks=2, device=device)
    assert_identical(first, second)
    assert_matches([second], x.double() / x.double().square().sum(1, True))


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_the_operands_of_a_sharded_matmul_are_read_in_place(activation, device):
    def function(ops, x, w):
        return getattr(ops, activation)(ops.linear(x, w)) if activation else ops.linear(x, w)

    def script():
        results = []
        for rows, depth in ((8, 64), (24, 64), (40, 64), (40, 96)):
            x, w = normal(rows, depth), normal(16, depth) / 8
            inputs = [placed(z, device, *COLUMNS, layout="transposed") for z in (x, w)]
            fd, y = define(function, inputs), x.double() @ w.double().T
            results += locals_of(fd, inputs)
            assert_matches(results[-1:], y.tanh() if activation else y)
            assert not program(fd, inputs).made_contiguous
        return results

    assert_identical(*df.simulate(script, ranks=2, device=device))


@pytest.mark.mpi
def test_a_backward_pass_reads_saved_views_in_place(communicator):
    mesh = df.DeviceMesh(range(communicator.size()), ["tp"])
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
    model, reference = with_reference(layers, communicator.device)
    df.parallelize(model, {"0.weight": mesh.sharding(*COLUMNS)})
    check_step(model, reference, here(normal(4, 8)))
    assert "is copied" not in model.explain()


def transpose_at_times(fd, x):
    local = LAYOUTS["transposed"](x.local) if x.shape[1] == 40 else x.local
    return df.DistributedTensor(local, x.sharding, x.shape)


def inspect_another_size(fd, x):
    fd.cuda_code_for([df.from_local(x.local.new_zeros(2560, 52), x.sharding)])
    return x


def empty_the_cache(fd, x):
    df.FusionCache.reset()
    return x


@pytest.mark.parametrize("disturb", [transpose_at_times, inspect_another_size, empty_the_cache])
def test_replicas_are_equal_whatever_the_earlier_calls(disturb, tp):
    """On a CPU different plans often round alike, so it compares the kernels too."""
    results = []
    for shape in ((2048, 40), (2048, 36), (2304, 44), (2048, 40), (2304, 36)):
        x = shard(normal(*shape), tp, *WHOLE)
        if rank() % 2:
            x = disturb(define(variance, [x]), x)
        fd = define(variance, [x])
        (y,) = locals_of(fd, [x])
        assert_matches([y], normal(*shape).double().var(0, correction=0))
        results.append((y.tolist(), fd.cuda_code_for([x])))
    assert_same_on_all_ranks(results, tp)


def test_a_rank_with_a_shorter_shard_plans_with_the_others(tp):
    for count, columns in ((40, 36), (41, 44), (tp.size + 1, 300), (43, 700), (3, 1100)):
        inputs = [shard(normal(count), tp, "tp"), shard(normal(2048, columns), tp, *WHOLE)]
        fd = define(lambda ops, x, w: [x + 1, variance(ops, w)], inputs)
        fd.execute(inputs)
        outputs = (x for step in launches(fd, inputs) for x in step.segment.outputs)
        parts = [x.shape[0] for x in outputs if isinstance(x.node.op, Partials)]
        assert parts
        assert_same_on_all_ranks(parts, tp)


def variance(ops, x):
    return ops.var(x, [0], 0)


def assert_same_on_all_ranks(value, mesh):
    own = here([zlib.crc32(repr(value).encode())])
    assert (
        df.from_local(own, mesh.sharding("tp")).full_tensor().tolist() == own.tolist() * mesh.size
    )
