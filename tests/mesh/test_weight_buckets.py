"""FSDP's buckets: what they hold, when they start, and how much memory they take."""

import itertools

import pytest
import torch

import distfuse as df
from distfuse.planner import host_ir as h
from distfuse.planner.inspect.estimates import Estimates
from distfuse.planner.inspect.verify import verify
from tests.mesh.support import shard
from tests.support import assert_matches, define, widened

MESH = df.DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"])
WIDTH, MLP = 1024, 4096
LAYER_BYTES = 3 * WIDTH * MLP * 2 // 2  # three bfloat16 weights, split over tp
BF16, F32 = df.DataType.BFloat16, df.DataType.Float


def backward_pass(layers):
    """Each tensor-parallel layer gathers three weights, and scatters a gradient for each."""
    up, down = ((MLP, WIDTH), ("tp", "dp")), ((WIDTH, MLP), ("dp", "tp"))
    inputs = [torch.empty(64, WIDTH, dtype=torch.bfloat16, device="meta")]
    with df.FusionDefinition() as fd:
        ops, x = (
            fd.ops,
            fd.define_tensor([-1, WIDTH], dtype=BF16, sharding=MESH.sharding("dp", None)),
        )

        def linear(x, shape, stored):
            inputs.append(torch.empty(shape, device="meta"))
            weight = fd.define_tensor(shape, sharding=MESH.sharding(*stored))
            in_use = MESH.sharding(*(None if axis == "dp" else axis for axis in stored))
            y = ops.linear(x, ops.cast(ops.reshard(weight, in_use), BF16))
            fd.add_output(
                ops.reshard(ops.matmul(ops.permute(y, [1, 0]), x), MESH.sharding(*stored))
            )
            return y

        for _ in range(layers):
            hidden = ops.cast(linear(x, *up) * linear(x, *up), BF16)
            x = linear(hidden, *down)
    return fd._built().fusion.specialiser.for_ranks(inputs, range(4))


def starts(program, kind):
    steps = enumerate(program.steps)
    return [
        (k, x.node) for k, x in steps if type(x) is h.Communicate and f"{kind}[dp" in str(x.node.op)
    ]


@pytest.fixture(scope="module")
def plans():
    return {layers: [*backward_pass(layers)] for layers in (4, 8)}


def test_a_layer_takes_one_gather_in_the_narrow_type_and_one_scatter(plans):
    verify({p.rank: (p.program, p.evaluate) for p in plans[4]})
    for kind in ("AllGather", "ReduceScatter"):
        nodes = [node for _, node in starts(plans[8][0].program, kind)]
        assert [len(node.args) for node in nodes] == [3] * 8
        assert {x.dtype.torch for node in nodes for x in node.args} == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["AllGather", "ReduceScatter"])
def test_a_layers_matmuls_hide_each_bucket(kind, plans):
    steps = (program := plans[8][0].program).steps
    for start, node in starts(program, kind)[1:-1]:
        beside = steps[start : steps.index(h.Wait(node))]
        assert sum(type(x) is h.LibraryCall for x in beside) >= 5


def test_a_bucket_stays_in_flight_during_a_loop_over_chunks():
    def function(ops, x, *weights):
        for weight in weights:
            rows = ops.reshard(ops.in_chunks(x, 0, 2), MESH.sharding("dp", None))
            y = ops.linear(rows, ops.reshard(weight, MESH.sharding(None, "tp")))
            x = ops.reshard(y, MESH.sharding(("dp", "tp"), None))
            x = ops.sub(x, ops.max(x, [0]))  # which ends the loop
        return x

    torch.manual_seed(0)
    x, *weights = torch.randn(16, 1536), *(torch.randn(3, 1536, 1536) / 40)
    expected = x.double()
    for weight in weights:
        expected = (y := expected @ weight.double().T) - y.amax(0)

    def script():
        inputs = shard(x, MESH, ("dp", "tp"), None), *(shard(w, MESH, "dp", "tp") for w in weights)
        fd = define(function, inputs, static_sizes=True)
        assert_matches(fd.execute(inputs), [expected])
        return fd._built().fusion.last_program

    program = df.simulate(script, 4)[0]
    loops = [k for k, step in enumerate(program.steps) if type(step) is h.ChunkLoop]
    flights = [(k, program.steps.index(h.Wait(x))) for k, x in starts(program, "AllGather")]
    assert any(start < loop < end for start, end in flights for loop in loops)


def test_memory_does_not_grow_with_depth(plans):
    def beyond_outputs(plan):
        estimates = Estimates(plan.program, plan.evaluate, plan.rank)
        peak, kept = estimates.memory(())
        return peak - kept

    shallow, deep = (beyond_outputs(ranks[0]) for ranks in plans.values())
    assert deep == shallow < 4 * LAYER_BYTES
    steps = (program := plans[8][0].program).steps
    for (_, node), (later, _) in itertools.pairwise(starts(program, "ReduceScatter")):
        assert steps.index(h.Wait(node)) < later


@pytest.mark.mpi
def test_buckets_of_uneven_empty_and_mixed_shards(communicator):
    mesh = df.DeviceMesh(range(communicator.size()), ["dp"])
    kinds = [
        ((5, 3), ("dp", None), torch.float32),
        ((3, 7), (None, "dp"), torch.bfloat16),
        ((1,), ("dp",), torch.float64),
        ((8, 0), ("dp", None), torch.float32),
        ((2, 4, 3), (None, "dp", None), torch.int32),
    ]
    torch.manual_seed(0)
    weights = [shard(torch.randint(9, shape).to(dtype), mesh, *s) for shape, s, dtype in kinds]
    rows = [torch.randint(9, (8, *shape)).to(dtype) for shape, _, dtype in kinds]
    inputs = [*weights, *(shard(x, mesh, "dp", *[None] * (x.ndim - 1)) for x in rows)]

    def function(ops, *xs):
        gathered = [ops.reshard(x, mesh.sharding(*[None] * x.ndim)) for x in xs[: len(kinds)]]
        terms = zip(xs[len(kinds) :], kinds)
        return gathered + [ops.reshard(ops.sum(x, [0]), mesh.sharding(*k[1])) for x, k in terms]

    fd = define(function, inputs, static_sizes=True)
    assert_matches(fd.execute(inputs), [*map(widened, weights), *(widened(x).sum(0) for x in rows)])
    assert "x AllGather[dp]]" in fd.explain(inputs) and "x ReduceScatter[dp" in fd.explain(inputs)
