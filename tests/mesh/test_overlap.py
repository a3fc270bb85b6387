"""Chunks and streams: that an overlap happens or is explained, and that its buffers are safe."""

import re

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from tests.mesh.support import communications, here, on_meta, shard
from tests.support import assert_matches, define, widened, work

MESH = df.DeviceMesh(range(8), ["tp"])
ROWS, COLUMNS = ("tp", None), (None, "tp")


def mlp(mesh, chunks=None, saved=False, dtype=df.DataType.Float):
    def function(ops, x, up, down):
        x = ops.in_chunks(x, 0, chunks) if chunks else x
        hidden = ops.relu(ops.linear(ops.reshard(x, mesh.sharding(None, None)), up))
        y = ops.linear(ops.cast(hidden, dtype), down)
        return [ops.reshard(y, mesh.sharding(*ROWS)), *[hidden, y] * saved]

    return function


def reference(x, up, down):
    hidden = F.linear(x, up).relu()
    return [F.linear(hidden, down), hidden, F.linear(hidden, down)]


def mlp_inputs(mesh, rows=32):
    shapes = [((rows, 16), ROWS), ((24, 16), ROWS), ((16, 24), COLUMNS)]
    return [shard(torch.randn(shape), mesh, *entries) for shape, entries in shapes]


def explained(rows, width=8192, **options):
    shapes = [((rows, width), ROWS), ((4 * width, width), ROWS), ((width, 4 * width), COLUMNS)]
    fd, inputs = on_meta(mlp(MESH, dtype=df.DataType.BFloat16, **options), MESH, *shapes)
    return fd.explain(inputs)


@pytest.mark.parametrize("saved", [False, True])
def test_chunks_that_were_asked_for_happen_even_if_values_between_are_kept(saved, tp):
    inputs = mlp_inputs(tp)
    fd = define(mlp(tp, 4, saved), inputs)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs))[: 1 + 2 * saved])
    assert communications(fd, inputs).count(("AllGather", 32 * 16 // tp.size // 4)) == 4
    assert "is not applied" not in fd.explain(inputs)


def test_a_sum_of_partial_terms_may_be_in_a_loop(tp):
    def function(ops, x, up, down):
        hidden = ops.linear(ops.reshard(ops.in_chunks(x, 0, 4), tp.sharding(None, None)), up)
        terms = (
            ops.linear(ops.cast(f(hidden), df.DataType.BFloat16), down)
            for f in (ops.relu, ops.tanh)
        )
        first, second = (ops.cast(y, df.DataType.Float) for y in terms)
        return ops.reshard(ops.add(first, second), tp.sharding(*ROWS))

    x, up, down = mlp_inputs(tp)
    inputs = [x, up, shard(down.full_tensor().bfloat16(), tp, *COLUMNS)]
    fd, (x, up, down) = define(function, inputs), map(widened, inputs)
    hidden = F.linear(x, up)
    expected = F.linear(hidden.relu() + hidden.tanh(), down)
    assert (widened(fd.execute(inputs)[0]) - expected).norm() < 2**-7 * expected.norm()
    assert communications(fd, inputs).count(("ReduceScatter", 32 * 16 // 4)) == 4


def test_one_plan_in_chunks_serves_other_sizes_or_gives_way(tp):
    fd = define(mlp(tp, 4), mlp_inputs(tp))
    for rows in (32, 64, 48, 8, 33, 1, 0, 96):
        inputs = mlp_inputs(tp, rows)
        assert_matches(fd.execute(inputs), reference(*map(widened, inputs))[0])


def test_a_large_matmul_overlaps_unasked(monkeypatch):
    assert re.search(r"for tick in .*AllGather.*Linear.*ReduceScatter", explained(32768), re.S)
    df.FusionCache.reset()
    monkeypatch.setenv("DISTFUSE_OVERLAP", "0")
    assert "for tick" not in explained(32768)
    assert "DISTFUSE_OVERLAP is 0" in explained(32768)
    df.FusionCache.reset()


def test_the_estimate_counts_what_chunks_hide():
    def waiting(plan):
        return float(re.search(r"of which ([\d,.]+) us", plan)[1].replace(",", ""))

    assert waiting(explained(32768, chunks=8)) < waiting(explained(32768, chunks=2)) / 2


@pytest.mark.parametrize(
    ("rows", "chunks", "note"),
    [
        (64, None, r"AllGather for reshard at test_overlap.py:\d+ .* too short to be worth hiding"),
        (32771, None, "no axis of the matmul divides into equal chunks"),
        (48, 4, "runs in 3 chunks, not 4"),
        (56, 4, "is not applied: the shards of axis 0 do not divide"),
    ],
)
def test_an_overlap_that_does_not_happen_has_a_reason(rows, chunks, note):
    assert re.search(f"note: .*{note}", explained(rows, chunks=chunks))


def test_a_request_names_the_op_in_its_way():
    def function(ops, x):
        return [ops.sum(ops.cumsum(ops.in_chunks(x, 0, 2), 0), [1])]

    fd, inputs = on_meta(function, MESH, ((8, 64), COLUMNS))
    assert re.search(r"cumsum at test_overlap.py:\d+ needs more than a chunk", fd.explain(inputs))
    fd = define(lambda ops, x: -ops.in_chunks(x, 0, 2), [torch.ones(4)])
    assert "nothing is sharded" in fd.explain([torch.ones(4)])


def test_a_collective_starts_before_independent_work_and_is_awaited_after_it():
    def function(ops, x, w):
        return [ops.linear(ops.linear(x, x), ops.reshard(w, MESH.sharding(None, None)))]

    fd, inputs = on_meta(function, MESH, ((64, 64), (None, None)), ((64, 64), ROWS))
    assert work(fd, inputs) == ["AllGather", "Linear", "Linear"]
    assert re.search(r"Linear.*Wait.*Linear", fd.explain(inputs), re.S)


def test_inputs_may_be_overwritten_and_outputs_kept(tp):
    fd, kept = define(mlp(tp, 4), mlp_inputs(tp)), []
    for _ in range(3):
        inputs = mlp_inputs(tp)
        expected = reference(*map(widened, inputs))[0]
        kept.append((fd.execute(inputs), expected))
        for x in inputs:
            x.local.fill_(torch.nan)
    for results, expected in kept:
        assert_matches(results, expected)


def test_an_update_waits_for_the_collective_that_reads_its_input(tp):
    x = shard(torch.arange(64.0), tp, "tp")
    with df.FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(fd.ops.reshard(t, tp.sharding(None)))
        fd.add_output(t * torch.nan, t)
    assert fd.execute([x])[0].local.tolist() == [*range(64)]
    assert x.local.isnan().all()


def test_branches_are_freed_as_they_are_folded():
    def function(ops, x, *weights):
        total = 0
        for k, w in enumerate(weights):
            total = ops.tanh(total + ops.linear(ops.tanh(x + k), w))
        return [total]

    x, w = ((4096, 1024), COLUMNS), ((1024, 1024), COLUMNS)
    fd, inputs = on_meta(function, MESH, x, *[w] * 12, dtype=torch.float32)
    peak = re.search(r"peak memory ([\d,]+)", fd.explain(inputs))[1]
    # Eager PyTorch holds 4 results at once, and one kernel for the whole fold would hold 13.
    assert int(peak.replace(",", "")) <= 6 * (4096 * 1024 * 4)


@pytest.mark.gpu
@pytest.mark.mpi
def test_memory_stays_flat_over_many_overlapped_steps(communicator):
    mesh = df.DeviceMesh(range(communicator.size()), ["tp"])
    inputs = mlp_inputs(mesh)
    fd, peaks = define(mlp(mesh, 2), inputs), []
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(500 if mesh.size == 2 else 25):  # ranks that share a GPU take long turns
            fd.execute(inputs)
        communicator.barrier()
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()))
    assert peaks[0] == peaks[1]


@pytest.mark.gpu
@pytest.mark.mpi
@pytest.mark.parametrize("chunks", [None, 4])
def test_collectives_follow_the_callers_stream_and_can_be_captured(chunks, communicator):
    mesh = df.DeviceMesh(range(communicator.size()), ["tp"])
    inputs = mlp_inputs(mesh)
    fd, whole = define(mlp(mesh, chunks), inputs), [*map(widened, inputs)]
    fd.execute(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        inputs[0].local.mul_(here(2.0))
        assert_matches(fd.execute(inputs), reference(whole[0] * 2, *whole[1:])[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fd.execute(inputs)
    for scale in (-2, 2):
        inputs[0].local.neg_()
        graph.replay()
        assert_matches(results, reference(whole[0] * scale, *whole[1:])[0])


@pytest.mark.parametrize(("dim", "count"), [(0, 8), (1, 2), (0, 2)])
def test_a_request_inside_another_loop_says_if_it_gives_way(dim, count):
    def function(ops, x):
        x = ops.in_chunks(ops.in_chunks(x, 0, 2) * 2, dim, count)
        return [ops.reshard(x, MESH.sharding(None, None))]

    fd, inputs = on_meta(function, MESH, ((256, 64), ROWS))
    gives_way = "runs in 2 chunks along axis 0, not as it asks" in fd.explain(inputs)
    assert gives_way == ((dim, count) != (0, 2))


def test_a_loop_that_ends_before_some_communication_says_where():
    def function(ops, x):
        x = ops.reshard(ops.in_chunks(x, 0, 4), MESH.sharding(None, None))
        return [ops.reshard(ops.cumsum(x, 0), df.DeviceMesh([8]).sharding(None, None))]

    fd, inputs = on_meta(function, MESH, ((256, 64), ROWS))
    assert re.search(r"in_chunks at \S+ ends at cumsum at test_overlap.py", fd.explain(inputs))
