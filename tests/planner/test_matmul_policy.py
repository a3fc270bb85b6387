"""The choice between our matmul kernels and cuBLAS."""

import pytest
import torch

import distfuse as df
from distfuse.hardware import A100
from distfuse.runtime.jit import planning
from tests.support import assert_matches, define, launches, widened, work


@pytest.fixture(autouse=True)
def no_plans(monkeypatch, new_plans):
    monkeypatch.delenv("DISTFUSE_MATMUL", raising=False)


def activated(ops, x, w):
    return ops.cast(ops.relu(ops.linear(x, w)), df.DataType.BFloat16)


def plan(function, *shapes, dtype=torch.bfloat16):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return work(define(function, inputs), inputs)


def test_a_large_matmul_takes_its_activation():
    assert plan(activated, (8192, 768), (3072, 768)) == ["Launch"]


def test_a_gate_takes_both_its_matmuls():
    def swiglu(ops, x, gate, up):
        return ops.cast(ops.silu(ops.linear(x, gate)) * ops.linear(x, up), df.DataType.BFloat16)

    assert plan(swiglu, (8192, 2048), (8192, 2048), (8192, 2048)) == ["Launch"]


@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [
        pytest.param((8192, 768), (3072, 768), torch.float32, id="float32"),
        pytest.param((512, 512), (512, 512), torch.bfloat16, id="small"),
        pytest.param((32, 8192), (28672, 8192), torch.bfloat16, id="few rows"),
        pytest.param((1152, 65536), (2048, 65536), torch.bfloat16, id="idle multiprocessors"),
    ],
)
def test_other_matmuls_stay_with_the_library(x, w, dtype):
    assert plan(activated, x, w, dtype=dtype) == ["Linear", "Launch"]


def test_a_long_sum_alone_stays_with_the_library():
    assert plan(lambda ops, x, w: ops.linear(x, w), (8192, 4096), (4096, 4096)) == ["Linear"]


def test_work_that_would_scatter_its_accesses_is_left_apart():
    def function(ops, x, w, other):
        return ops.linear(x, w) + ops.permute(other, [1, 0])

    assert plan(function, (8192, 2048), (3072, 2048), (3072, 8192)) == ["Linear", "Launch"]


def test_an_older_gpu_keeps_the_library(monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: A100)
    assert plan(activated, (8192, 768), (3072, 768)) == ["Linear", "Launch"]


def test_the_library_can_be_forced(monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", "library")
    assert plan(activated, (8192, 768), (3072, 768)) == ["Linear", "Launch"]


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", "cublas")
    with pytest.raises(df.DistfuseError, match="'cublas'. Set it to auto, fused or library"):
        plan(activated, (8, 8), (8, 8))


@pytest.mark.gpu
def test_the_choice_follows_sizes_that_change():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    w = torch.randn(3072, 768, device="cuda").bfloat16()
    fd = define(activated, [w, w])
    for rows, is_ours in ((8192, True), (6001, True), (3, False), (9000, True), (0, False)):
        inputs = [torch.randn(rows, 768, device="cuda").bfloat16(), w]
        assert_matches(fd.execute(inputs), (widened(inputs[0]) @ widened(w).T).relu())
        kinds = [step.kernel.schedule.scheduler for step in launches(fd, inputs)]
        assert (kinds == ["matmul"]) == is_ours


def test_a_plan_serves_only_similar_sizes():
    def tile(rows):
        inputs = [torch.empty(rows, 2048, dtype=torch.bfloat16), w]
        fd._built().fusion.prepare(inputs, None)
        stage = launches(fd, inputs)[0].kernel.schedule.stages[0]
        return (
            stage.mainloop and stage.nest.loops[-2].axis.extent * stage.nest.loops[-1].axis.extent
        )

    w = torch.empty(3072, 2048, dtype=torch.bfloat16)
    fd = define(activated, [w, w])
    *_, small, large, again = map(tile, (300, 264, 32000, 272))
    assert small is again is None
    assert large >= 128 * 192


def test_a_matmul_keeps_its_epilogue_beside_a_collective():
    mesh = df.DeviceMesh(range(8), names=["tp"])
    shapes = [(8192, 768), (3072, 768), (768, 3072)]
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]

    def steps(gathers):
        with df.FusionDefinition() as fd:
            x, w, v = (
                fd.define_tensor(s, dtype=df.DataType.BFloat16, sharding=mesh.sharding(a, None))
                for s, a in zip(shapes, [None, None, "tp" if gathers else None])
            )
            fd.add_output(activated(fd.ops, x, w))
            fd.add_output(fd.ops.reshard(v, mesh.sharding(None, None)))
        return work(fd, inputs)

    assert steps(gathers=False) == ["Launch"]
    assert steps(gathers=True) == ["AllGather", "Launch"]


def test_a_forced_matmul_keeps_its_epilogue_at_ragged_sizes(monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
    assert plan(activated, (512, 512), (515, 512)) == ["Launch"]
    assert plan(activated, (512,), (515, 512)) == ["Launch"]


def test_a_definition_is_cut_between_fused_matmuls(monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
    inputs = [torch.randint(-1, 2, s).bfloat16() for s in [(70, 16), (40, 16), (40, 16)]]
    fd = define(lambda ops, x, a, b: ops.matmul(activated(ops, x, a), b), inputs)
    assert len(fd.segment(inputs)) == 2
    x, a, b = map(widened, inputs)
    assert_matches(fd.execute(inputs), (x @ a.T).relu() @ b)
