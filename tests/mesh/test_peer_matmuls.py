"""All-gathers and reduce-scatters that run inside their matmul's kernel."""

import functools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.codegen.schedulers import matmul_times
from distfuse.codegen.schedulers.matmul import TileParams
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.mesh.support import on_meta, shard
from tests.support import assert_matches, backends_with_kernels, define, launches, widened, work

pytestmark = pytest.mark.usefixtures("peer_memory")


backend = backends_with_kernels()


@pytest.fixture
def simulate(backend, monkeypatch):
    """Fuses even tiny matmuls, on a GPU so small that each block takes several tiles."""
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")

    def simulate(script, ranks, params=None, gpu=H100):
        if backend == "cuda" and torch.cuda.get_device_capability()[0] != 9:
            gpu, params = A100, params and replace(params, cluster=(1, 1))
        monkeypatch.setattr(planning, "gpu_for", lambda device: replace(gpu, multiprocessors=2))
        if params:
            monkeypatch.setattr(
                matmul_times, "fastest", lambda *_: matmul_times.Estimate(0, params)
            )
        mesh, device = df.DeviceMesh(range(ranks), ["tp"]), "cuda" if backend == "cuda" else "cpu"
        return df.simulate(lambda: script(mesh), ranks, device)

    return simulate


def integers(*shape):
    """Their matmuls and partial sums are exact."""
    return torch.randint(-1, 2, shape).bfloat16()


def check(function, reference, *inputs):
    fd = define(function, inputs)
    fd.verify(inputs)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs)))
    return [step.kernel.source.name for step in launches(fd, inputs)]


def gathered(ops, mesh, x):
    return ops.reshard(x, mesh.sharding(*[None] * x.ndim))


def mlp(ops, x, gate, up, down, mesh):
    rows = gathered(ops, mesh, ops.cast(ops.neg(x), df.DataType.BFloat16))
    h = ops.mul(ops.relu(ops.linear(rows, gate)), ops.linear(rows, up))
    partial = ops.linear(ops.cast(h, df.DataType.BFloat16), down)
    return ops.add(ops.reshard(partial, mesh.sharding(*[None] * (x.ndim - 2), "tp", None)), x)


def eager_mlp(x, gate, up, down):
    return F.linear(F.linear(-x, gate).relu() * F.linear(-x, up), down) + x


def mlp_inputs(mesh, *rows, hidden=16, width=48):
    x = shard(integers(*rows, hidden), mesh, *[None] * (len(rows) - 1), "tp", None)
    weights = (shard(integers(width, hidden), mesh, "tp", None) for _ in range(2))
    return x, *weights, shard(integers(hidden, width), mesh, None, "tp")


@pytest.mark.parametrize(
    ("params", "gpu"),
    [
        (TileParams(64, 32, 2), H100),
        (TileParams(64, 32, 2, (2, 1)), H100),
        (TileParams(64, 32, 2, split_k=2, persistent=False), A100),
    ],
    ids=["tiles", "clusters", "split-K without TMA"],
)
def test_a_sequence_parallel_mlp_has_one_kernel_for_each_matmul_and_its_collective(
    simulate, monkeypatch, params, gpu
):
    """A rank's 50 rows are no whole number of tiles.

    In reverse order, the producer runs before the warp that pulls, and so must really wait.
    """
    monkeypatch.setenv("DISTFUSE_EMULATOR_ORDER", "reverse")

    def script(mesh):
        return check(functools.partial(mlp, mesh=mesh), eager_mlp, *mlp_inputs(mesh, 150))

    for names in simulate(script, 3, params, gpu):
        assert names == [
            "pointwise_neg_send",
            "matmul_pull_relu_mul",
            "matmul_send",
            "pointwise_receive_add",
        ]


def test_a_batch_of_sequences_whose_length_changes(simulate):
    def script(mesh):
        function = functools.partial(mlp, mesh=mesh)
        fd = define(function, mlp_inputs(mesh, 2, 8))
        for length in 8, 72, 40:
            inputs = mlp_inputs(mesh, 2, length)
            assert_matches(fd.execute(inputs), eager_mlp(*map(widened, inputs)))
            names = " ".join(step.kernel.source.name for step in launches(fd, inputs))
            assert "matmul_pull" in names

    simulate(script, 2)


def test_later_readers_get_the_gathered_rows_and_a_rank_may_have_no_weights(simulate):
    def function(ops, x, w, v, mesh):
        rows = gathered(ops, mesh, x)
        return ops.linear(rows, w), ops.matmul(rows, v), rows

    def script(mesh):
        inputs = [shard(integers(*shape), mesh, "tp", None) for shape in ((12, 16), (2, 16))]
        inputs.append(shard(integers(16, 2), mesh, None, "tp"))
        return check(
            functools.partial(function, mesh=mesh), lambda x, w, v: (x @ w.T, x @ v, x), *inputs
        )

    first, _, last = simulate(script, 3)
    assert [name for name in first if "matmul" in name] == ["matmul_pull", "matmul_alone"]
    assert last == ["pointwise_send", "pull_copy"]


def test_an_epilogue_that_reads_the_gathered_rows_waits_for_all_of_them(simulate):
    def function(ops, x, w, mesh):
        rows = gathered(ops, mesh, x)
        return ops.add(ops.linear(rows, w), rows)

    def script(mesh):
        x, w = shard(integers(12, 16), mesh, "tp", None), shard(integers(16, 16), mesh, None, None)
        return check(functools.partial(function, mesh=mesh), lambda x, w: x @ w.T + x, x, w)

    assert simulate(script, 2)[0] == ["pointwise_send", "matmul_pull", "pointwise_add"]


def test_partial_sums_of_float16_are_sent_in_float32(simulate):
    def script(mesh):
        x, w = torch.full((4, 16), 100.0), torch.tensor([[100.0] * 8 + [-99.0] * 8] * 8)
        return check(
            lambda ops, x, w: ops.reshard(ops.linear(x, w), mesh.sharding("tp", None)),
            F.linear,
            *(shard(y.half(), mesh, None, "tp") for y in (x, w)),
        )

    assert simulate(script, 2)[0][0] == "matmul_send"


def test_cpus_run_the_same_plan_with_ordinary_collectives(monkeypatch):
    monkeypatch.setenv("DISTFUSE_BACKEND", "torch")
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
    mesh = df.DeviceMesh(range(2), ["tp"])

    def script():
        return check(functools.partial(mlp, mesh=mesh), eager_mlp, *mlp_inputs(mesh, 2, 8))

    assert "matmul_send" in df.simulate(script, 2, "cpu")[0]


def large_mlp(tokens):
    mesh = df.DeviceMesh(range(8), ["tp"])
    weights = [((14336, 4096), ("tp", None))] * 2 + [((4096, 14336), (None, "tp"))]
    return on_meta(lambda *args: [mlp(*args, mesh)], mesh, ((tokens, 4096), ("tp", None)), *weights)


def test_large_matmuls_do_their_collectives_unasked_and_compile_without_spills():
    fd, inputs = large_mlp(4096)
    assert work(fd, inputs) == [
        "Launch",
        "PeerExchange",
        "Launch",
        "Launch",
        "PeerExchange",
        "Launch",
    ]
    assert float(re.search(r"of which ([\d.]+) us waiting", fd.explain(inputs))[1]) < 30
    for step in launches(fd, inputs)[1:3]:
        assert nvrtc.compile_cubin(step.kernel.source, "sm_90a").spill_bytes == 0


def test_unequal_shares_of_the_rows_take_nccl():
    assert "PeerExchange" not in work(*large_mlp(4090))


def test_a_result_that_overflows_the_arena_takes_nccl_and_explain_says_so():
    fd, inputs = large_mlp(8192)
    plan = fd.explain(inputs)
    assert "matmul_pull" in plan
    assert "= ReduceScatter[" in plan
    assert "would run inside its matmul with a larger DISTFUSE_PEER_MB" in plan


@pytest.mark.parametrize(
    "setting", ["DISTFUSE_PEER=0", "DISTFUSE_OVERLAP=0", "DISTFUSE_MATMUL=library"]
)
def test_each_setting_turns_it_off(monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    fd, inputs = large_mlp(4096)
    assert "PeerExchange" not in work(fd, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "tokens"), [(2, 4096), (4, 2200), (8, 4096)])
def test_large_matmuls_stay_right_as_the_data_changes(ranks, tokens):
    mesh = df.DeviceMesh(range(ranks), ["tp"])
    sizes = (tokens, 1024), (2048, 1024), (2048, 1024), (1024, 2048)
    calls = [[(torch.randn(s, device="cuda") / 8).bfloat16() for s in sizes] for _ in range(3)]

    def script():
        entries = ("tp", None), ("tp", None), ("tp", None), (None, "tp")
        for whole in calls:
            inputs = [df.distribute(x, mesh.sharding(*e)) for x, e in zip(whole, entries)]
            fd = define(functools.partial(mlp, mesh=mesh), inputs)
            (result,), (again,) = fd.execute(inputs), fd.execute(inputs)
            expected = eager_mlp(*(x.double() for x in whole))
            assert (result.full_tensor() - expected).norm() < 0.01 * expected.norm()
            assert torch.equal(result.local, again.local)
        return [step.kernel.source.name for step in launches(fd, inputs)]

    names = df.simulate(script, ranks, "cuda")[0]
    if torch.cuda.get_device_capability()[0] == 9:
        assert names[1].startswith("matmul_pull")
        assert "matmul_send" in names


@pytest.mark.gpu
def test_graph_replays_follow_the_data():
    """Each replay rolls a rank's rows by a third, so a stale read gives a wrong result."""
    mesh = df.DeviceMesh(range(2), ["tp"])

    def capture():
        inputs = mlp_inputs(mesh, 3072, hidden=1024, width=2048)
        fd, x, expected = define(functools.partial(mlp, mesh=mesh), inputs), inputs[0], []
        for _ in range(3):
            x.local.copy_(x.local.roll(512, 0))
            expected.append(fd.execute(inputs)[0].local)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            x.local.copy_(x.local.roll(512, 0))
            result = fd.execute(inputs)[0].local
        return graph, stream, result, expected, (df.Communicator.instance(), inputs)

    captured = df.simulate(capture, 2, "cuda")
    for replay in range(30):
        torch.cuda.synchronize()
        for graph, stream, *_ in captured:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for _, _, result, expected, _ in captured:
            assert torch.equal(result, expected[replay % 3])
