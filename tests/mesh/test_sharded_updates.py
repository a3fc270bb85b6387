"""Definitions that write to an input on a mesh, wholly or in part."""

import pytest
import torch

import distfuse as df
from tests.mesh.support import communications, here, shard
from tests.support import assert_matches, widened

TARGETS = ["plain", (None, None), ("tp", None), (None, "tp")]


def placed(x, tp, entries):
    return here(x).clone() if entries == "plain" else shard(x.clone(), tp, *entries)


def strided(x):
    """The same tensor, with gaps between the elements of its shard."""
    local = x if torch.is_tensor(x) else x.local
    local = torch.stack([local, local], -1)[..., 1]
    return local if torch.is_tensor(x) else df.DistributedTensor(local, x.sharding, x.shape)


def updating(function, inputs):
    with df.FusionDefinition() as fd:
        function(fd, *map(fd.from_pytorch, inputs))
    return fd


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("source", [("tp", None), (None, "tp")], ids=["sharded", "partial"])
def test_a_whole_update_of_an_input_that_is_also_resharded(tp, target, source):
    def step(fd, state, x, w):
        gathered = fd.ops.reshard(state, tp.sharding(None, None))
        fd.add_output(fd.ops.linear(x, w), state)
        fd.add_output(gathered)
        fd.add_output(fd.ops.reshard(state, tp.sharding(None, "tp")))
        fd.add_output(fd.ops.linear(gathered, gathered))

    old, x, w = torch.randn(5, 6), torch.randn(5, 8), torch.randn(6, 8)
    for layout in (lambda x: x, strided):
        state = layout(placed(old, tp, target))
        inputs = [state, shard(x, tp, *source), shard(w, tp, None, source[1])]
        assert_matches(updating(step, inputs).execute(inputs), [old, old, widened(old @ old.T)])
        assert_matches([state], widened(x) @ widened(w).T)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_scatter_into_an_input_sends_only_its_values(tp, target):
    def step(fd, cache, index, values):
        new = fd.ops.scatter(cache, index, fd.ops.tanh(values), 0)
        fd.add_output(new, cache)
        fd.add_output(new)

    old, values = torch.randn(63, 8), torch.randn(2, 8)
    index = torch.arange(16).view(2, 8) * 4
    for layout in (lambda x: x, strided):
        cache = layout(placed(old, tp, target))
        inputs = [cache, here(index), shard(values, tp, None, "tp")]
        fd = updating(step, inputs)
        (result,) = fd.execute(inputs)
        expected = old.scatter(0, index, values.tanh())
        assert_matches([result, cache], [expected, expected])
        sent = sum(count for _, count in communications(fd, inputs))
        assert sent <= (0 if target == (None, "tp") else values.numel())
        fd.verify(inputs)


def test_a_cache_that_is_read_again_in_another_sharding_keeps_its_old_values(tp):
    def step(fd, cache, index, values):
        fd.add_output(fd.ops.scatter(cache, index, values, 0), cache)
        fd.add_output(fd.ops.reshard(cache, tp.sharding(None, None)))

    old, index, values = torch.randn(8, 8), torch.full((1, 8), 5), torch.randn(1, 8)
    inputs = [placed(old, tp, (None, "tp")), here(index), here(values)]
    assert_matches(updating(step, inputs).execute(inputs), old)
    assert_matches(inputs[:1], old.scatter(0, index, values))
