"""Meshes, and tensors spread over them."""

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import ArgumentError, ShardingError


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: df.DeviceMesh([]), "rectangular"),
        (lambda: df.DeviceMesh([[0, 1], [2]]), "rectangular"),
        (lambda: df.DeviceMesh([0.0, 1.0]), "integer ranks"),
        (lambda: df.DeviceMesh([0, 0]), "distinct"),
        (lambda: df.DeviceMesh([[0, 1]], names=("a", "a")), "2 different strings"),
        (lambda: df.DeviceMesh([0], names=["tp"]).sharding("dp"), r"no axis 'dp'.*\['tp'\]"),
        (lambda: df.DeviceMesh([0]).sharding("x", "x"), "twice"),
        (lambda: df.DeviceMesh([0, 1]).coordinate("x"), "needs 2 ranks, but the job has 1"),
        (lambda: df.distribute(torch.ones(2), df.DeviceMesh([0]).sharding()), "has 1 axes"),
        (
            lambda: df.from_local(torch.ones(2), df.DeviceMesh([0]).sharding("x"), [3]),
            r"\[3\], not \[2\]",
        ),
    ],
)
def test_malformed_meshes_and_shards_are_refused(make, message):
    with pytest.raises(ShardingError, match=message):
        make()


@pytest.mark.mpi
def test_shards_follow_the_order_of_the_mesh(communicator):
    ranks = [*range(1, communicator.size()), 0]
    mesh = df.DeviceMesh(ranks)
    mine = torch.tensor([communicator.rank()], device=communicator.device)
    assert df.from_local(mine, mesh.sharding("x")).full_tensor().tolist() == ranks
    assert ranks[mesh.coordinate("x")] == communicator.rank()


@pytest.mark.mpi
@pytest.mark.parametrize("length", [0, 1, 5, 8])
def test_shards_are_torch_chunks(length, communicator):
    mesh = df.DeviceMesh(range(communicator.size()))
    whole = torch.randn(3, length).to(communicator.device)
    x = df.distribute(whole, mesh.sharding(None, "x"))
    chunks = [*whole.chunk(mesh.size, 1), *[whole[:, :0]] * mesh.size]
    assert torch.equal(x.local, chunks[communicator.rank()])
    assert torch.equal(df.from_local(x.local, x.sharding, whole.shape).full_tensor(), whole)


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_a_rank_outside_the_mesh_knows_only_the_shape(shape, communicator):
    sharding = df.DeviceMesh([1]).sharding(*[None] * len(shape))
    whole = torch.randn(shape).to(communicator.device)
    x = df.distribute(whole, sharding)
    assert x.shape == df.from_local(x.local, sharding, shape).shape == shape
    if communicator.rank() == 1:
        assert torch.equal(x.full_tensor(), whole)
        return
    assert x.local.shape == ((0, 0) if shape else (0,))
    with pytest.raises(ShardingError, match="none of this tensor"):
        x.full_tensor()
    with pytest.raises(ShardingError, match="an empty tensor and the global shape"):
        df.from_local(whole, sharding)
    with df.FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor(shape)))
    with pytest.raises(ArgumentError, match="a tensor that this rank has"):
        fd.execute([x])
