"""A segmented definition computes what the whole does."""

import os
import random

import pytest
import torch

import distfuse as df
from distfuse import DataType, FusionDefinition
from tests.programs import Program, random_shape, random_tensor
from tests.support import assert_matches, define, widened


def segmented(fd, inputs):
    df.clone(fd, cloned := FusionDefinition())
    assert cloned.segment(inputs) is cloned.segments
    return cloned


def test_each_step_becomes_a_definition_that_serves_other_sizes(device):
    def layer(ops, x, w, rate):
        scaled = ops.tanh(x * rate)
        return [scaled, ops.reshape(ops.matmul(scaled, w) + rate, [x.size(0), 2, 2])]

    w = torch.randn(6, 4).to(device)
    inputs = [torch.randn(3, 6).to(device), w, 0.5]
    fd = segmented(define(layer, inputs), inputs)
    assert ["tanh" in repr(segment) for segment in fd.segments] == [True, False, False]
    assert ["matmul" in repr(segment) for segment in fd.segments] == [False, True, False]
    for rows in (3, 1):
        x = torch.randn(rows, 6).to(device)
        scaled = (x.double() * 2).tanh()
        expected = [scaled, (scaled @ w.double() + 2).view(rows, 2, 2)]
        assert_matches(fd.execute([x, w, 2.0]), expected)
    assert_matches(fd.segments[0].execute([x, 2.0]), scaled)
    assert fd.last_cuda_code().count("__global__") == 2
    with pytest.raises(RuntimeError, match="Argument 1 .* expected dtype"):
        fd.execute([x, w.double(), 2.0])


def test_one_step_gives_no_segments():
    inputs = [torch.ones(3)]
    fd = segmented(define(lambda ops, x: -x, inputs), inputs)
    assert (fd.segments, fd.execute(inputs)[0].tolist()) == ([], [-1, -1, -1])


def full_reduction_keeps_its_rank_in_promotion(ops, x, n):
    wide = ops.sum(ops.cast(x, DataType.Double))
    return ops.segment_set(x) * wide


def computed_extent_of_one_broadcasts(ops, x, n):
    row = ops.segment_set(-ops.reshape(x, [n, -1]))
    return row * ops.full([3, 1], 2, DataType.Float)


def composite_that_spans_steps(ops, x, n):
    variance, mean = ops.var_mean(x, [0], keepdim=True)
    return ops.sum((x - mean) / variance, [1])


@pytest.mark.parametrize(
    "function",
    [
        full_reduction_keeps_its_rank_in_promotion,
        computed_extent_of_one_broadcasts,
        composite_that_spans_steps,
    ],
)
def test_segmenting_changes_no_meaning(function):
    inputs = [torch.randn(64, 48), 1]
    whole = define(function, inputs)
    fd = segmented(whole, inputs)
    assert len(fd.segments) > 1
    torch.testing.assert_close(fd.execute(inputs), whole.execute(inputs))


def test_earlier_segments_read_an_input_before_it_is_updated():
    x = torch.arange(4.0)
    with FusionDefinition() as whole:
        t = whole.from_pytorch(x)
        doubled = whole.ops.segment_set(t * 2)
        whole.add_output(t + 1, t)
        whole.add_output(whole.ops.segment_set(t * 3) + doubled)
    fd = segmented(whole, [x])
    assert len(fd.segments) == 2
    assert (fd.execute([x])[0].tolist(), x.tolist()) == ([0, 5, 10, 15], [1, 2, 3, 4])


def test_a_sharded_definition_is_refused():
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([4], sharding=df.DeviceMesh([0]).sharding(None)))
    with pytest.raises(RuntimeError, match="cannot split a sharded definition"):
        fd.segment([torch.ones(4)])


def test_random_draws_keep_their_order():
    def noisy(ops, x):
        stored = ops.segment_set(-x)
        return [ops.rand_like(stored), ops.segment_set(ops.randn_like(x)) + stored]

    inputs = [torch.ones(8)]
    whole, results = define(noisy, inputs), []
    for fd in (whole, segmented(whole, inputs)):
        torch.manual_seed(1)
        results.append(fd.execute(inputs))
    assert len(fd.segments) == 2
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", 6))))
def test_random_programs(seed):
    choose, program = random.Random(seed), Program(seed, length=10)
    shape = random_shape(choose)
    inputs = [random_tensor(choose, shape, "cpu") for _ in range(2)]
    with FusionDefinition() as fd:
        for output in program.define(
            fd.ops, *(fd.define_tensor([-1] * len(shape)) for _ in inputs)
        ):
            fd.add_output(output)
    fd.segment(inputs)
    assert_matches(fd.execute(inputs), program.reference(*map(widened, inputs)), scale=1)
