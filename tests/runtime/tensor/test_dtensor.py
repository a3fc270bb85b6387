"""DTensors in and out."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import distfuse as df
from tests.support import assert_matches, define

pytestmark = pytest.mark.mpi


@pytest.fixture(scope="module")
def line(communicator):
    return df.DeviceMesh(range(communicator.size())).to_torch()


def scattered(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize("shape", [(8, 4), (5, 1)], ids=str)
def test_there_and_back_without_a_copy(placement, shape, line):
    whole = torch.randn(shape).to(line.device_type)
    theirs = scattered(whole, line, placement)
    ours = df.from_dtensor(theirs)
    back = ours.to_dtensor()
    assert ours.local.data_ptr() == theirs.to_local().data_ptr() == back.to_local().data_ptr()
    assert (back.device_mesh, back.placements, back.shape) == (line, (placement,), whole.shape)
    assert torch.equal(ours.full_tensor(), whole)
    assert torch.equal(back.full_tensor(), whole)


def test_a_definition_takes_dtensors(line):
    x, w = torch.randn(5, 16), torch.randn(7, 16)
    inputs = [scattered(x, line, Shard(1)), scattered(w, line, Shard(0))]
    inputs[0] = inputs[0].redistribute(line, [Replicate()], async_op=True)
    fd = define(lambda ops, x, w: ops.permute(ops.linear(x, w), [1, 0]), inputs)
    (output,) = fd.execute(inputs)
    assert isinstance(output, df.DistributedTensor)
    assert_matches([output.to_dtensor().contiguous().full_tensor()], w.double() @ x.double().T)
    assert "distribute(" in fd.repro_script_for(inputs)


def test_an_unnamed_mesh_matches_a_named_one(line, communicator):
    mesh = df.DeviceMesh(range(communicator.size()), names=["ours"])  # which PyTorch has not seen
    with df.FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1], sharding=mesh.sharding("ours")))
    x = scattered(torch.randn(9), line, Shard(0))
    (output,) = fd.execute([x])
    assert not (output.to_dtensor() + x).full_tensor().any()


def test_two_mesh_axes_on_one_tensor_axis(communicator):
    mesh = df.DeviceMesh(torch.arange(communicator.size()).view(-1, 2), names=("dp", "tp"))
    theirs, whole = mesh.to_torch(), torch.randn(7, 3).to(communicator.device)
    assert theirs is mesh.to_torch()
    assert df.DeviceMesh.from_torch(theirs) == mesh
    x = df.from_dtensor(scattered(whole, theirs, Shard(0), Shard(0)))
    assert x.sharding == mesh.sharding(("dp", "tp"), None)
    assert torch.equal(x.full_tensor(), whole)
    assert torch.equal(df.distribute(whole, x.sharding).to_dtensor().full_tensor(), whole)
    if communicator.size() > 2:
        with pytest.raises(df.DistfuseError, match="their own order"):
            df.distribute(whole, mesh.sharding(("tp", "dp"), None)).to_dtensor()


def test_a_rank_outside_the_mesh(line, communicator):
    whole = torch.randn(3, 2).to(communicator.device)
    x = df.distribute(whole, df.DeviceMesh([1]).sharding("x", None))
    back = df.from_dtensor(x.to_dtensor())
    assert (back.sharding, back.shape) == (x.sharding, x.shape)
    assert torch.equal(back.local, x.local)


def test_what_has_no_equal_is_refused(line, communicator):
    local = torch.ones(4, device=communicator.device)
    for placement in (Partial(), _StridedShard(0, split_factor=2)):
        with pytest.raises(df.DistfuseError, match="redistribute"):
            define(lambda ops, x: -x, [DTensor.from_local(local, line, [placement])])
    backwards = list(reversed(range(communicator.size())))
    with pytest.raises(df.DistfuseError, match="sort their ranks"):
        df.from_local(local, df.DeviceMesh(backwards).sharding("x")).to_dtensor()
    with pytest.raises(df.DistfuseError, match="sort their ranks"):
        df.from_dtensor(
            DTensor.from_local(local, TorchMesh(line.device_type, backwards), [Shard(0)])
        )
    with pytest.raises(df.DistfuseError, match="is not on"):
        df.distribute(local, df.DeviceMesh([0]).sharding(None)).to_dtensor(line)


def test_gradients_of_dtensors(communicator):
    mesh = df.DeviceMesh(range(communicator.size()), ["tp"])
    wholes = [torch.randn(s, device=communicator.device) for s in [(6, 8), (12, 8)]]
    shardings = mesh.sharding(None, None), mesh.sharding("tp", None)
    x, w = (df.distribute(*pair).to_dtensor().requires_grad_() for pair in zip(wholes, shardings))
    y, _ = define(lambda ops, x, w: [ops.tanh(ops.linear(x, w)), w * 2], [x, w])(x, w)
    assert isinstance(y, DTensor) and y.placements == (Shard(1),)
    y.redistribute(placements=[Shard(0)]).t().full_tensor().square().sum().backward()

    wide = [z.double().requires_grad_() for z in wholes]
    (wide[0] @ wide[1].T).tanh().square().sum().backward()
    assert (x.grad.placements, w.grad.placements) == ((Replicate(),), (Shard(0),))
    assert_matches([x.grad.full_tensor(), w.grad.full_tensor()], [z.grad for z in wide], scale=1)
