"""CUDA's rules that hold on GPUs, and in threads, which the other tests do not meet."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.training_kernels import TRAINING
from benchmarks.workloads import WORKLOADS
from distfuse import _torch
from distfuse.codegen.source import KernelSource
from distfuse.runtime.backends import choice, cuda, nvrtc
from distfuse.runtime.jit import planning
from tests.support import define, launches

pytestmark = pytest.mark.usefixtures("empty_cache")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # per block


@pytest.fixture(params=SHARED_KIB, ids="sm_{}".format)
def capability(request, monkeypatch):
    properties = SimpleNamespace(
        major=request.param // 10,
        multi_processor_count=128,
        shared_memory_per_block_optin=SHARED_KIB[request.param] << 10,
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        gpu = choice.gpu_for(torch.device("cuda", 0))
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    return request.param


def assert_launchable(kernel, capability):
    source, (x, y, z) = kernel.source, kernel.grid
    assert x < 2**31 and max(y, z) < 2**16
    assert source.shared_bytes <= SHARED_KIB[capability] << 10
    assert source.cluster <= (8 if capability >= 90 else 1) and x % source.cluster == 0
    assert capability == 90 or not source.needs_wgmma
    cubin = nvrtc.compile_cubin(source, f"sm_{capability}" + "a" * source.needs_wgmma)
    assert cubin.registers * source.block[0] * source.block[1] * source.block[2] <= 2**16


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("softmax", (4096, 65536)),
        ("layer_norm_backward", (4096, 12288)),
        ("column_sums", (1 << 27, 24)),
    ],
)
def test_large_reductions_fit_each_architecture(name, size, capability):
    workload = WORKLOADS.get(name) or TRAINING[name][0]
    inputs = workload.make_inputs(*size, torch.bfloat16, "meta")
    steps = launches(workload.define(inputs), inputs)
    assert steps
    for step in steps:
        assert_launchable(step.kernel, capability)


def test_a_large_matmul_fits_each_architecture(capability, monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
    inputs = [torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta") for _ in range(2)]
    (step,) = launches(define(lambda ops, x, w: ops.tanh(ops.linear(x, w)), inputs), inputs)
    assert step.kernel.schedule.scheduler == "matmul"
    assert_launchable(step.kernel, capability)


@pytest.mark.parametrize(
    ("before", "current_device", "after"),
    [([], 0, ["primary"]), ([], 1, []), (["own"], 0, ["own"]), (["own"], 1, ["own"])],
)
def test_only_a_thread_without_a_context_keeps_ours(before, current_device, after, monkeypatch):
    handles = {"primary": 1, "own": 2}
    stack, launched_in = [handles[name] for name in before], []

    def succeeding(action):
        return lambda *arguments: (action(*arguments), (0,))[1]

    def replace_top(context):
        stack[-1:] = [context]

    driver = SimpleNamespace(
        cuCtxGetCurrent=lambda: (0, stack[-1] if stack else 0),
        cuCtxSetCurrent=succeeding(replace_top),
        cuCtxPushCurrent=succeeding(stack.append),
        cuCtxPopCurrent=succeeding(stack.pop),
        cuLaunchKernel=succeeding(lambda *_: launched_in.append(stack[-1])),
    )
    key = cuda._LoadKey(b"", 0, 0)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(cuda, "_loaded", {key: (handles["primary"], None)})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_device)
    monkeypatch.setitem(vars(_torch), "current_raw_stream", lambda device: 0)
    cuda._kernel_callable.__wrapped__(KernelSource("probe", "", "i", (1, 1, 1), 0), key)(1, 1, 1, 7)
    assert launched_in == [handles["primary"]]
    assert stack == [handles[name] for name in after]
