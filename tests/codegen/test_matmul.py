"""Matmuls as generated kernels, for Hopper and for sm_80."""

import itertools
import random
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.codegen.schedulers import matmul_times
from distfuse.codegen.schedulers.matmul import TileParams, candidates, tile_limits
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.mesh.support import on_meta
from tests.support import (
    assert_matches,
    backends_with_kernels,
    check,
    define,
    launches,
    widened,
    work,
)

pytestmark = pytest.mark.usefixtures("forced")


@pytest.fixture
def forced(monkeypatch, new_plans):
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")


backend = backends_with_kernels()


@pytest.fixture(params=["sm_90", "sm_80"])
def arch(request, backend, monkeypatch):
    """A newer GPU runs sm_80's kernels too."""
    if request.param == "sm_80":
        monkeypatch.setattr(planning, "gpu_for", lambda device: A100)
    elif backend == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return request.param


def use(monkeypatch, params):
    monkeypatch.setattr(matmul_times, "fastest", lambda *_: matmul_times.Estimate(0, params))


def normal(*shape, device, dtype=torch.bfloat16, transposed=False, margin=0):
    """With a `margin`, NaNs lie behind each row."""
    *batch, rows, columns = shape
    rows, columns = (columns, rows) if transposed else (rows, columns)
    x = torch.full((*batch, rows, columns + margin), torch.nan, dtype=dtype, device=device)
    x = x[..., :columns].normal_()
    return x.mT if transposed else x


def integers(*shape, device):
    """Returns small integers. Their matmuls are exact, so an epilogue can be compared closely."""
    return torch.randint(-1, 2, shape, device=device).bfloat16()


def check_alone(function, reference, inputs):
    fd = check(function, reference, inputs)
    assert work(fd, inputs) == ["Launch"]
    return launches(fd, inputs)[0].kernel


def matmul(ops, a, b):
    return ops.matmul(a, b)


@pytest.mark.parametrize(("left", "right"), [*itertools.product([False, True], repeat=2)])
def test_each_layout_with_ragged_edges(arch, device, left, right):
    dtype = torch.float16 if left == right else torch.bfloat16
    a = normal(133, 133, device=device, dtype=dtype, transposed=left, margin=3)
    b = normal(133, 69, device=device, dtype=dtype, transposed=right, margin=3)
    check_alone(matmul, torch.matmul, [a, b])


@pytest.mark.parametrize("shared", ["neither", "left", "right"])
def test_batches(arch, device, shared):
    a = normal(*[2, 3] * (shared != "left"), 24, 72, device=device, transposed=shared == "right")
    b = normal(*[2, 3] * (shared != "right"), 72, 40, device=device)
    check(matmul, torch.matmul, [a, b])


@pytest.mark.parametrize(("m", "k", "n"), [(1, 70, 33), (5, 1, 3), (7, 13, 1)])
def test_unaligned_operands_are_copied_first(arch, device, m, k, n):
    inputs = [normal(m, k, device=device), normal(k, n, device=device)]
    fd = check(matmul, torch.matmul, inputs)
    assert set(work(fd, inputs)) == {"Launch"}


def test_the_bias_is_added_before_rounding(arch, device):
    x, w = torch.full((8, 8), 200.0), torch.full((72, 8), 50.0)
    inputs = [t.half().to(device) for t in (x, w, -torch.linspace(20000, 60000, 72))]
    check_alone(lambda ops, *args: ops.linear(*args), F.linear, inputs)


def test_any_pointwise_epilogue_runs_in_the_same_kernel(arch, device):
    def function(ops, x, w, bias, residual, scale, gain):
        h = ops.linear(x, w, bias)
        y = ops.tanh(h * scale) * ops.broadcast(gain, [True, False, True]) + residual
        heads = ops.permute(ops.reshape(y, [2, 35, 5, 16]), [0, 2, 1, 3])
        return h, y, ops.gt(y, 100.0), ops.cast(ops.neg(heads), df.DataType.BFloat16)

    def reference(x, w, bias, residual, scale, gain):
        h = F.linear(x, w, bias)
        y = torch.tanh(h * scale) * gain[:, None] + residual
        return h, y, y > 100, -y.view(2, 35, 5, 16).transpose(1, 2)

    inputs = [integers(*shape, device=device) for shape in ((2, 35, 96), (80, 96), (80,))]
    inputs += [normal(2, 35, 80, device=device), 0.125, torch.randn(35, device=device)]
    check_alone(function, reference, inputs)


@pytest.mark.parametrize("transposed", [False, True])
def test_two_matmuls_feed_one_gate(arch, device, transposed):
    def function(ops, x, gate, up, bias):
        g = ops.linear(x, gate)
        return g, ops.silu(ops.cast(g, df.DataType.Float)) * ops.linear(x, up, bias)

    def reference(x, gate, up, bias):
        return (g := F.linear(x, gate)), F.silu(g) * F.linear(x, up, bias)

    weights = [integers(72, 72, device=device) for _ in range(2)]
    weights = [w.T if transposed else w for w in weights]
    inputs = [integers(70, 72, device=device), *weights, integers(72, device=device)]
    check_alone(function, reference, inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda h, ops: h + ops.permute(h, [1, 0]),
        lambda h, ops: ops.exp(ops.slice(h, [0, 8], [16, 16])),
    ],
)
def test_what_reads_another_element_gets_its_own_kernel(function):
    inputs = [integers(16, 16, device="cpu") for _ in range(2)]
    fd = define(lambda ops, a, b: function(ops.matmul(a, b), ops), inputs)
    schedulers = [step.kernel.schedule.scheduler for step in launches(fd, inputs)]
    assert len(schedulers) == 2
    assert schedulers[0] == "matmul"


@pytest.mark.parametrize("weight", [(24, 16), (2, 24, 16)])
@pytest.mark.parametrize("shape", [(2, 16, 65), (2, 5, 208), (13, 2, 80), (32, 65)])
def test_any_reshape_may_follow_a_matmul(device, weight, shape):
    inputs = [integers(2, 65, 24, device=device), integers(*weight, device=device)]
    check(
        lambda ops, a, b: ops.reshape(ops.abs(ops.matmul(a, b)), shape),
        lambda a, b: (a @ b).abs().reshape(shape),
        inputs,
    )


@pytest.mark.parametrize("split_k", [2, 4])
def test_split_k_repeats_bit_for_bit(arch, device, monkeypatch, split_k):
    use(monkeypatch, TileParams(64, 32, 2, split_k=split_k, persistent=False))
    inputs = [normal(*shape, device=device) for shape in ((70, 328), (40, 328))]
    inputs.append(normal(1, 40, device=device)[0])
    fd = check(lambda ops, *args: ops.linear(*args), F.linear, inputs)
    assert launches(fd, inputs)[0].kernel.grid == (4, split_k, 1)
    assert torch.equal(fd.execute(inputs)[0], fd.execute(inputs)[0])


def test_the_compiler_is_not_told_that_a_block_owns_the_scratch_of_split_k(monkeypatch):
    use(monkeypatch, TileParams(64, 32, 2, split_k=2, persistent=False))
    inputs = [torch.empty(n, 328, dtype=torch.bfloat16, device="meta") for n in (70, 40)]
    (launch,) = launches(define(lambda ops, x, w: ops.linear(x, w), inputs), inputs)
    source = launch.kernel.source
    restricted = re.findall(r"__restrict__ (\w+)", source.text)
    assert len(launch.kernel.scratch) == 2
    assert sorted(restricted) == ["in0", "in1", "out0"]


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)])
def test_a_few_blocks_take_many_tiles_each(device, monkeypatch, cluster):
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(H100, multiprocessors=4))
    use(monkeypatch, TileParams(64, 64, 3, cluster, band=128))
    transposed = cluster == (1, 2)
    inputs = [normal(264, 72, device=device, transposed=transposed), normal(72, 136, device=device)]
    assert check_alone(matmul, torch.matmul, inputs).grid[0] <= 4


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
def test_the_producer_may_be_many_short_tiles_ahead(arch, device, monkeypatch, cluster):
    gpu = replace(H100 if arch == "sm_90" else A100, multiprocessors=2)
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    use(monkeypatch, TileParams(64, 32, 3, cluster if gpu.has_wgmma else (1, 1), band=256))
    inputs = [integers(*shape, device=device) for shape in ((330, 16), (72, 16), (72,))]
    assert check_alone(lambda ops, *args: ops.linear(*args), F.linear, inputs).source.claims_tiles


def test_the_last_band_of_tiles_may_have_any_width(device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(H100, multiprocessors=3))
    use(monkeypatch, TileParams(64, 64, 2, band=192))
    fd = define(matmul, [integers(2, 8, 8, device=device)] * 2)
    for rows, columns in (200, 72), (250, 72), (300, 136), (350, 80), (24, 24):
        inputs = [integers(2, rows, 16, device=device), integers(2, 16, columns, device=device)]
        assert torch.equal(fd.execute(inputs)[0], torch.matmul(*inputs))


@pytest.mark.gpu
def test_streams_and_graphs_claim_their_own_tiles(monkeypatch):
    gpu = replace(planning.gpu_for(torch.device("cuda", 0)), multiprocessors=8)
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)  # so that several run at once
    inputs = [integers(2048, 256, device="cuda"), integers(256, 2048, device="cuda")]
    fd, expected = define(matmul, inputs), torch.matmul(*inputs)
    streams = [torch.cuda.Stream() for _ in range(4)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    fd.execute(inputs)
    for graph in graphs:
        with torch.cuda.graph(graph, stream=streams[0]):
            results += [*fd.execute(inputs), *fd.execute(inputs)]
    for _ in range(20):
        for result in results:
            result.fill_(torch.nan)
        torch.cuda.synchronize()
        del results[4:]
        for graph, capturing, replaying in zip(graphs, streams[:2], streams[2:]):
            with torch.cuda.stream(replaying):
                graph.replay()
            with torch.cuda.stream(capturing):
                results += fd.execute(inputs)
        torch.cuda.synchronize()
        assert all(torch.equal(result, expected) for result in results)


def test_sizes_that_change_share_a_kernel(arch, device):
    w, sources = normal(40, 72, device=device), set()
    fd = define(lambda ops, x, w: ops.linear(x, w), [w, w])
    for rows in (8, 130, 141, 3):
        inputs = [normal(rows, 72, device=device), w]
        assert_matches(fd.execute(inputs), F.linear(*map(widened, inputs)))
        sources.add(launches(fd, inputs)[0].kernel.source)
    assert len(sources) <= 2


def test_a_tile_is_located_once_when_sizes_change():
    """Under each access's predicate, a division would double the epilogue's time."""
    fd = define(matmul, [integers(8, 8, device="cpu")] * 2)
    for rows, columns in (5000, 4096), (6000, 3072):
        inputs = [torch.empty(s, dtype=torch.bfloat16) for s in ((rows, 64), (64, columns))]
        fd._built().fusion.prepare(inputs, None)
    lines = launches(fd, inputs)[0].kernel.source.text.splitlines()
    by_a_size = re.compile(r"(quot|rem)<index_t>\(at\d+, \D")
    divisions = [x.strip() for x in lines if by_a_size.search(x)]
    assert divisions
    assert all(x.startswith("const index_t") for x in divisions)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_sizes_and_tiles(monkeypatch, seed):
    draw = random.Random(seed)
    gpu = draw.choice([H100, H100, A100]) if torch.cuda.get_device_capability()[0] == 9 else A100
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)

    def any_candidate(domain, gpu):
        choices = candidates(tile_limits(domain.matmuls, gpu), gpu)
        params = draw.choice([x for x in choices if (x.split_k > 1) == (seed % 4 == 0)])
        return matmul_times.Estimate(0, params)

    monkeypatch.setattr(matmul_times, "fastest", any_candidate)
    m, k, n = (draw.choice([8 * draw.randint(1, 400), draw.randint(2, 3000)]) for _ in range(3))
    batch = [draw.randint(2, 3)] * draw.randint(0, 1)
    a, b = (
        normal(*batch, *shape, device="cuda", transposed=draw.random() < 0.5)
        for shape in ((m, k), (k, n))
    )
    fd = define(matmul, [a, b])
    assert_matches(fd.execute([a, b]), a.double() @ b.double())


@pytest.mark.parametrize(("gpu", "target"), [(H100, "sm_90a"), (A100, "sm_80")])
def test_large_tiles_compile_without_spills(monkeypatch, gpu, target):
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    shapes = (8192, 4096), (4096, 4096), (4096,)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    fd = define(lambda ops, *args: ops.tanh(ops.linear(*args)), inputs)
    (launch,) = launches(fd, inputs)
    assert nvrtc.compile_cubin(launch.kernel.source, target).spill_bytes == 0


@pytest.mark.parametrize(("gpu", "target"), [(H100, "sm_90a"), (A100, "sm_80")])
def test_float32_partial_sums_compile_without_spills(monkeypatch, gpu, target):
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    mesh, operands = df.DeviceMesh([0, 1], ["tp"]), [((4096, 4096), (None, "tp"))] * 2
    fd, inputs = on_meta(lambda ops, x, w: [ops.linear(x, w)], mesh, *operands, dtype=torch.half)
    source = launches(fd, inputs)[0].kernel.source
    assert source.name == "matmul_alone"
    assert nvrtc.compile_cubin(source, target).spill_bytes == 0


def test_two_matmuls_share_the_copy_of_an_unaligned_operand(device):
    inputs = [integers(9, 13, device=device), *(integers(13, 16, device=device) for _ in range(2))]
    fd = check(
        lambda ops, x, a, b: ops.matmul(x, a) * ops.matmul(x, b),
        lambda x, a, b: (x @ a) * (x @ b),
        inputs,
    )
    assert [x.kernel.schedule.scheduler for x in launches(fd, inputs)].count("matmul") == 1


def test_a_vector_is_one_row(device):
    inputs = [integers(72, device=device), integers(40, 72, device=device)]
    check_alone(lambda ops, x, w: ops.linear(x, w), F.linear, inputs)


def test_many_partial_sums_take_wide_indices(monkeypatch):
    use(monkeypatch, TileParams(128, 128, 3, split_k=2, persistent=False))
    shapes = (40960, 512), (28672, 512), (28672, 512)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    fd = define(lambda ops, x, a, b: ops.linear(x, a) * ops.linear(x, b), inputs)
    assert "using index_t = i64;" in launches(fd, inputs)[0].kernel.source.text
