"""The programs of `examples/`, on every backend and mesh."""

import pytest
import torch

import distfuse as df
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from examples import pipeline
from examples import transformer_block as block
from tests.support import launches, work, work_in

DTYPES = [torch.float32, torch.bfloat16]


def small(dtype, **changes):
    sizes = {"length": 16, "heads": 4, "head_width": 16, "mlp_width": 96} | changes
    return block.Config(dtype=dtype, **sizes)


def mesh_of(ranks, dp=1):
    return df.DeviceMesh(torch.arange(ranks).reshape(dp, -1), ("dp", "tp"))


def meta_inputs(config):
    return [x.to("meta") for x in block.make_inputs(config).values()]


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_rank(dtype, device, library_attention):
    plan, error = block.run(small(dtype), mesh_of(1), device)
    assert error <= block.TOLERANCES[dtype]
    assert set(work_in(plan)) == {"Launch", "Linear", "Attention"}


@pytest.mark.mpi
@pytest.mark.parametrize("dp", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_several_ranks(dtype, dp, device, communicator):
    _, error = block.run(small(dtype), mesh_of(communicator.size(), dp), device)
    assert error <= block.TOLERANCES[dtype]


@pytest.mark.mpi
def test_sizes_that_the_ranks_do_not_divide(device, communicator):
    config = small(torch.float32, batch=3, length=7, heads=3, mlp_width=37)
    _, error = block.run(config, mesh_of(communicator.size()), device)
    assert error <= block.TOLERANCES[torch.float32]


@pytest.mark.parametrize(("ranks", "dp"), [(2, 1), (4, 1), (4, 2), (64, 8)])
def test_the_plan_gathers_twice_and_scatters_twice(ranks, dp):
    config = block.Config(batch=8)
    steps = work(block.define_block(config, mesh_of(ranks, dp)), meta_inputs(config))
    assert [step for step in steps if step != "Launch"] == [
        *("AllGather", "Linear", "Linear", "Linear", "Attention", "Linear", "ReduceScatter"),
        *("AllGather", "Linear", "Linear", "Linear", "ReduceScatter"),
    ]


@pytest.mark.parametrize(("gpu", "arch"), [(A100, "sm_80"), (H100, "sm_90a")], ids=["A100", "H100"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_its_kernels_compile_for_gpus(dtype, gpu, arch, monkeypatch, empty_cache):
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    config = block.Config(dtype=dtype)
    steps = launches(block.define_block(config, mesh_of(2)), meta_inputs(config))
    assert len(steps) >= 5
    for source in {step.kernel.source for step in steps}:
        assert nvrtc.compile_cubin(source, arch).spill_bytes == 0


@pytest.mark.mpi
@pytest.mark.parametrize("dp", [1, 2])
def test_the_block_in_chunks(dp, device, communicator):
    mesh = mesh_of(communicator.size(), dp)
    plan, error = block.run(small(torch.float32, batch=4, chunks=2), mesh, device)
    assert error <= block.TOLERANCES[torch.float32]
    assert ("for tick" in plan) == (mesh.shape[1] > 1)


@pytest.mark.mpi
@pytest.mark.parametrize(("tp", "microbatches"), [(1, 1), (1, 4), (2, 4)])
def test_the_pipeline(tp, microbatches, device, communicator):
    _, error = pipeline.run(pipeline.make_stages(communicator.size(), tp), microbatches, device)
    assert error <= pipeline.TOLERANCE
