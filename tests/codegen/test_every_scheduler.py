"""Each scheduler's kernels compile with whichever NVRTC is installed, for Ampere and Hopper."""

import pytest
import torch

import distfuse as df
from benchmarks.workloads import WORKLOADS
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.support import define, launches

pytestmark = pytest.mark.usefixtures("empty_cache")


def workload(name, *size):
    inputs = WORKLOADS[name].make_inputs(*size, torch.bfloat16, "meta")
    return launches(WORKLOADS[name].define(inputs), inputs)


def function(body, *shapes, index=()):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    inputs += [torch.empty(shape, dtype=torch.int64, device="meta") for shape in index]
    return launches(define(body, inputs), inputs)


CASES = {
    "pointwise": lambda: function(lambda ops, x: ops.tanh(x), [1 << 20]),
    "tiles": lambda: workload("bias_gelu", 4096, 1001),
    "transpose": lambda: workload("add_transposed", 4096, 4096),
    "rows": lambda: workload("softmax", 4096, 40001),
    "columns": lambda: workload("column_sums", 4096, 4096),
    "scatter": lambda: function(
        lambda ops, x, y, at: ops.scatter(x, at, y, 0), [64, 8], [8, 8], index=[[8, 8]]
    ),
    "scan": lambda: function(lambda ops, x: ops.cumsum(x, 0), [1 << 16]),
    "counting_sort": lambda: function(
        lambda ops, x: ops.argsort(ops.reshape(ops.topk(x, 8)[1], [1 << 16]), 0), [1 << 13, 64]
    ),
    "matmul": lambda: function(lambda ops, x, w: ops.linear(x, w), [4096, 4096], [4096, 4096]),
}


@pytest.mark.parametrize(("gpu", "arch"), [(A100, "sm_80"), (H100, "sm_90a")])
@pytest.mark.parametrize("scheduler", CASES)
def test_it_compiles(scheduler, gpu, arch, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
    kernels = [step.kernel for step in CASES[scheduler]()]
    assert scheduler in [kernel.schedule.scheduler for kernel in kernels]
    assert all(nvrtc.compile_cubin(kernel.source, arch).image for kernel in kernels)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_write_to_rows_of_an_input_compiles_with_vector_stores(arch):
    cache, rows = (torch.empty(n, 4096, dtype=torch.bfloat16, device="meta") for n in (512, 128))
    inputs = [cache, rows, torch.empty(128, dtype=torch.int64, device="meta")]
    with df.FusionDefinition() as fd:
        x, y, at = (fd.from_pytorch(x, True) for x in inputs)
        index = fd.ops.broadcast_in_dim(at, rows.shape, [0])
        fd.add_output(fd.ops.scatter(x, index, fd.ops.cast(-y, df.DataType.BFloat16), 0), x)
    (launch,) = launches(fd, inputs)
    assert "store_pack<16>" in fd.cuda_code_for(inputs)
    assert nvrtc.compile_cubin(launch.kernel.source, arch).image
