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


def ragged(counts, lengths):
    pairs = enumerate(zip(counts, lengths))
    return [100 * k + torch.arange(rows * length).view(rows, length) for k, (rows, length) in pairs]


def concatenated(parts):
    rows = [row for part in parts for row in part]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


@pytest.mark.parametrize("counts", [(2, 2, 2, 2), (2, 2, 1, 0), (0, 1, 0, 6), (3, 0, 1, 1)])
@pytest.mark.parametrize("axes", ["x", "y", ("y", "x")])
def test_padded_rows_are_concatenated_whatever_their_counts(counts, axes):
    mesh = df.DeviceMesh([[3, 0], [1, 2]])
    parts = ragged(counts, (9, 5, 2, 3))[: 2 * len(axes)]

    def script():
        place = sum(2**k * mesh.coordinate(name) for k, name in enumerate(reversed(axes)))
        x = df.from_local(parts[place], mesh.sharding(axes, None), pad=-1)
        whole = concatenated(parts)
        assert x.shape == whole.shape
        assert torch.equal(x.local, df.distribute(whole, x.sharding).local)

    df.simulate(script, 4)


@pytest.mark.mpi
def test_ranks_pad_and_move_their_own_rows(communicator):
    size, device = communicator.size(), communicator.device
    parts = ragged(range(size), range(3, 3 + size))[::-1]
    parts[-1] = torch.arange(14).view(7, 2)
    sharding = df.DeviceMesh(range(size)).sharding("x", None)
    x = df.from_local(parts[communicator.rank()].to(device), sharding, pad=-1)
    assert torch.equal(x.full_tensor().cpu(), concatenated(parts))


def test_padding_to_a_given_shape_keeps_the_gradient_and_never_cuts():
    sharding, own = df.DeviceMesh([0]).sharding("x", None), torch.ones(1, 2, requires_grad=True)
    x = df.from_local(own, sharding, (1, 3), pad=7)
    assert x.local.tolist() == [[1, 1, 7]]
    x.local.sum().backward()
    assert own.grad.tolist() == [[1, 1]]
    for shape in [(1, 1), (2, 3)]:
        with pytest.raises(ShardingError, match=r"not \[1, 2\]"):
            df.from_local(own, sharding, shape, pad=7)


@pytest.mark.parametrize(
    ("axis", "requires_grad", "message"),
    [
        (None, False, r"ranks 0 and 1 hold the same part.*\[1, 2\] and \[3, 2\]"),
        ("x", True, "gradient"),
    ],
)
def test_rows_that_cannot_be_joined_are_refused_on_every_rank(axis, requires_grad, message):
    def script():
        own = torch.ones(1 + 2 * df.Communicator.instance().rank(), 2, requires_grad=requires_grad)
        with pytest.raises(ShardingError, match=message):
            df.from_local(own, df.DeviceMesh([0, 1]).sharding(axis, None), pad=0)

    df.simulate(script, 2)
