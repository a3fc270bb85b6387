"""A wrong argument is named, with what was expected and what came, before anything runs."""

import numpy
import pytest
import torch

import distfuse as df
from distfuse.ir.errors import ArgumentError
from distfuse.runtime.jit import planning
from tests.support import define


@pytest.fixture
def affine(monkeypatch, device):
    """Yields x * scale + bias, run once. From then on, planning or launching fails the test."""
    df.FusionCache.reset()
    with df.FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, 8]), fd.define_tensor([-1, -1])
        fd.add_output(x * fd.define_scalar(df.DataType.Int) + bias)
    good = [torch.ones(4, 8, device=device), torch.ones(4, 8, device=device), 2]
    assert fd.execute(good)[0].eq(3).all()
    monkeypatch.setattr(planning, "plan", pytest.fail)
    for executable, _ in fd._built().fusion._executables.items():
        object.__setattr__(executable, "run", pytest.fail)
    yield fd, good
    df.FusionCache.reset()


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x.half(), "expected dtype torch.float32, but got torch.float16"),
        (1, lambda x: x[0], r"expected rank 2, but got rank 1, in the shape \[8\]"),
        (0, lambda x: x[:, :7], r"expected size 8 on axis 1, but got 7, in the shape \[4, 7\]"),
        (
            1,
            lambda x: x[:3],
            "expected size 4 on axis 0, as on axis 0 of argument 0, for add at .*got 3",
        ),
        (1, lambda x: x[:1], "expected size 4 on axis 0, .* but got 1"),
        (1, lambda x: x[:, :5], "expected size 8 on axis 1, for add at .* but got 5"),
        (1, lambda x: x.to("meta"), "expected device c.*, where argument 0 is, but got meta"),
        (0, lambda x: 1.5, "expected a dense torch.Tensor .*, but got the float 1.5"),
        (0, lambda x: None, "expected a dense torch.Tensor .*, but got a NoneType"),
        (
            0,
            lambda x: x.to_sparse(),
            "expected a dense .*, but got a Tensor of layout torch.sparse_coo",
        ),
        (0, torch._neg_view, "expected a tensor whose memory holds its values, .* resolve_neg"),
        (2, lambda n: numpy.uint64(2**63), "expected an int that fits in 64 bits"),
        (2, lambda n: 2.5, "expected an int, but got the float 2.5"),
        (2, lambda n: 2**63, "expected an int that fits in 64 bits, but got 9223372036854775808"),
        (2, torch.tensor, "expected an int, but got a Tensor"),
    ],
)
def test_a_wrong_argument_is_named(affine, position, spoil, message):
    fd, inputs = affine
    inputs[position] = spoil(inputs[position])
    origin = rf"Argument {position} \(define_\w+ at test_arguments.py:\d+\)"
    with pytest.raises(ArgumentError, match=f"{origin}: {message}"):
        fd.execute(inputs)


@pytest.mark.parametrize("count", [2, 4])
def test_a_wrong_number_of_arguments(affine, count):
    fd, inputs = affine
    with pytest.raises(ArgumentError, match=f"takes 3 arguments, but got {count}"):
        fd.execute([*inputs, 1][:count])


@pytest.mark.gpu
def test_a_cpu_tensor_among_cuda_ones():
    inputs = [torch.ones(4, device="cuda"), torch.ones(4)]
    with pytest.raises(ArgumentError, match="Argument 1 .* expected device cuda:0, .* but got cpu"):
        define(lambda ops, x, y: x + y, inputs).execute(inputs)


def test_sizes_that_only_an_op_can_judge():
    fd = define(lambda ops, x: ops.reshape(x, [-1, 4]), [torch.ones(8)])
    for size in (8, 12):
        fd.execute([torch.ones(size)])
    with pytest.raises(
        ArgumentError, match=r"reshape at .* \[10\] to \[-1, 4\].* argument 0 is \[10\]"
    ):
        fd.execute([torch.ones(10)])


def test_meta_tensors_are_only_explained():
    x = torch.ones(4, device="meta")
    fd = define(lambda ops, x: -x, [x])
    assert "kernels: 1" in fd.explain([x])
    with pytest.raises(ArgumentError, match="Argument 0.* on meta"):
        fd.execute([x])


@pytest.mark.mpi
def test_a_wrong_sharding_is_named(communicator):
    size = communicator.size()
    mesh, backwards = df.DeviceMesh(range(size)), df.DeviceMesh(range(size)[::-1])
    whole = torch.ones(8, 8, device=communicator.device)
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([8, 8], sharding=mesh.sharding("x", None))
        fd.add_output(x + fd.define_tensor([8, 8]))
    good = df.distribute(whole, mesh.sharding("x", None))
    assert fd.execute([good, whole])[0].full_tensor().eq(2).all()
    assert fd.execute([good.local, whole])[0].shape == (8, 8)

    for wrong in (
        mesh.sharding(None, "x"),
        mesh.sharding(None, None),
        backwards.sharding("x", None),
    ):
        with pytest.raises(ArgumentError) as error:
            fd.execute([df.distribute(whole, wrong), whole])
        assert f"expected {good.sharding}, but got {wrong}" in str(error.value)
    with pytest.raises(ArgumentError, match="Argument 1 .* not sharded, but got sharding"):
        fd.execute([good, good])
    with pytest.raises(
        ArgumentError, match=f"expected size 8 on axis 0, but got {8 * size}.* bare"
    ):
        fd.execute([whole, whole])
