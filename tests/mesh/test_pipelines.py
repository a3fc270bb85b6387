"""Definitions over several meshes."""

import contextlib

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import ShardingError
from tests.mesh.support import check_shards, here, rank, run, shard
from tests.support import assert_matches, define, work_in


def test_two_stages_swap_tensors_of_different_lengths(tp):
    first, last = (df.DeviceMesh([k]).sharding(None) for k in (0, tp.size - 1))
    inputs = [df.distribute(here(torch.arange(n)), s) for n, s in ((300_000, first), (7, last))]
    there, back = run(lambda ops, x, y: [ops.reshard(x, last), ops.reshard(y, first)], *inputs)
    assert there.local.tolist() == [*range(300_000 * (rank() == tp.size - 1))]
    assert back.local.tolist() == [*range(7 * (rank() == 0))]


@pytest.mark.parametrize("microbatches", [1, 2, 6])
def test_microbatches_pass_through_every_stage_and_back(microbatches, tp):
    stages = [df.DeviceMesh([k]).sharding(None, None) for k in (*tp.ranks, 0)]

    def function(ops, x):
        x = ops.in_chunks(x, 0, microbatches)
        for k, stage in enumerate(stages):
            x = ops.reshard(x, stage) * 2 + k
        return x

    expected = whole = torch.arange(18).view(6, 3)
    for k in range(len(stages)):
        expected = expected * 2 + k
    (y,) = run(function, df.distribute(here(whole), stages[0]))
    assert y.local.tolist() == (expected.tolist() if rank() == 0 else [])


def test_collectives_on_two_mesh_axes_do_not_cross(tp):
    mesh = df.DeviceMesh(torch.arange(tp.size).view(2, -1))
    inputs = [shard(torch.randn(6, n), mesh, axis, None) for n, axis in ((5, "x"), (9, "y"))]
    check_shards(
        lambda ops, x, y: [ops.sum(y, [0]), ops.sum(x, [0])],
        lambda x, y: [y.sum(0), x.sum(0)],
        *inputs,
    )


@pytest.mark.parametrize(
    ("kind", "source", "target", "function"),
    [
        ("Scatter", "one", "cut", lambda x: x),
        ("Gather", "cut", "one", lambda x: x),
        ("BroadcastFrom", "one", "whole", lambda x: x),
        ("ReduceTo", "cut", "one", lambda x: x.sum(0)),
    ],
)
def test_a_single_rank_is_the_root_of_a_collective(kind, source, target, function, tp):
    places = {"cut": tp.sharding("tp", None), "whole": tp.sharding(None, None)}
    whole = torch.randn(9, 4)
    places["one"] = df.DeviceMesh([1]).sharding(*[None] * function(whole).ndim)
    x = df.distribute(here(whole), places[source])

    def moved(ops, x):
        return ops.reshard(ops.sum(x, [0]) if kind == "ReduceTo" else x, places[target])

    fd = define(moved, [x])
    (y,) = fd.execute([x])
    assert_matches([y.local], df.distribute(function(whole.double()), places[target]).local)
    if tp.size > 2:
        assert kind in work_in(fd.explain([x], rank=1))


def test_a_rank_runs_only_its_own_stage():
    first, second = (df.DeviceMesh([k]).sharding(None, None) for k in range(2))
    with df.FusionDefinition() as fd:
        x, w = fd.define_tensor([4, 4], sharding=first), fd.define_tensor([4, 4], sharding=second)
        fd.add_output(fd.ops.linear(fd.ops.tanh(x), w))
    inputs = [torch.empty(4, 4, device="meta")] * 2
    assert work_in(fd.explain(inputs, rank=0))[:2] == ["Launch", "SendReceive"]
    assert "Linear" not in work_in(fd.explain(inputs, rank=0))
    assert work_in(fd.explain(inputs, rank=1)) == ["SendReceive", "Linear"]
    with pytest.raises(ValueError, match="rank 2 is in none"):
        fd.explain(inputs, rank=2)


def test_an_updated_input_must_say_which_mesh_it_is_on():
    first, second = (df.DeviceMesh([k]).sharding(None) for k in range(2))
    with pytest.raises(ShardingError, match="needs a sharding"), df.FusionDefinition() as fd:
        x = fd.ops.reshard(fd.define_tensor([4], sharding=first), second)
        fd.add_output(x, fd.define_tensor([4]))


def test_each_rank_validates_the_outputs_that_it_has(tp):
    x = shard(torch.arange(8.0), tp, "tp")
    fd = define(lambda ops, x: ops.reshard(-x, df.DeviceMesh([1]).sharding(None)), [x])
    fd.validate([x], [-torch.arange(8.0)])
    with pytest.raises(AssertionError) if rank() == 1 else contextlib.nullcontext():
        fd.validate([x], [torch.arange(8.0)])
