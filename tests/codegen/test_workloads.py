"""The benchmarks' workloads, at small sizes that reach every kind of schedule."""

import re
from dataclasses import replace

import pytest
import torch

from benchmarks.training_kernels import TRAINING, adamw_inputs, define_adamw, eager_adamw
from benchmarks.workloads import WORKLOADS
from distfuse import DataType
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.support import assert_matches, check, define, launches, widened

pytestmark = pytest.mark.usefixtures("empty_cache")

# With two SMs, small tensors get the schedules of large ones.
SMALL = replace(H100, multiprocessors=2)
ALL = WORKLOADS | {name: workload for name, (workload, _) in TRAINING.items()}
CLUSTER, PREFETCH, SHIFT, REALIGN = (
    "dsmem_mbarrier_wait",
    "cp_async_wait<2>",
    "lanes_between",
    "load_realigned",
)

CASES = [
    ("bias_gelu", (37, 1001), ["tiles"], [REALIGN]),
    ("rope", (64, 768), ["tiles"], []),
    ("add_transposed", (200, 131), ["transpose"], [REALIGN]),
    ("row_sums", (5, 20001), ["rows"], [SHIFT]),
    ("column_sums", (1030, 50), ["columns"] * 2, []),
    ("column_sums", (100, 72), ["columns"], []),
    ("column_sums", (1093, 520), ["columns"], []),
    ("column_sums", (4100, 512), ["columns"] * 2, []),
    ("gelu_backward", (1093, 520), ["columns"] * 2, []),
    ("gelu_backward", (1025, 131), ["columns"] * 2, [REALIGN]),
    ("sum_of_squares", (601, 501), ["rows"] * 2, []),
    ("softmax", (3, 40001), ["rows"], [CLUSTER, SHIFT]),
    ("softmax", (2, 270_000), ["rows"] * 4 + ["pointwise"], []),
    ("softmax_backward", (3, 16384), ["rows"], [CLUSTER]),
    ("residual_rms_norm", (9, 2003), ["rows"], [SHIFT, REALIGN]),
    ("layer_norm", (19, 20003), ["rows"], [CLUSTER, REALIGN]),
    ("layer_norm", (35, 20003), ["rows"], [CLUSTER, "cp_async_wait<1>"]),
    ("layer_norm", (70, 64), ["rows"], []),
    ("rms_norm_backward", (1027, 64), ["rows", "columns"], [PREFETCH]),
    ("layer_norm_backward", (1025, 301), ["rows", "columns"], [PREFETCH, SHIFT]),
    ("layer_norm_backward", (67, 9001), ["rows", "columns"], [PREFETCH, CLUSTER]),
    ("batch_norm_relu", (1100, 515), ["columns"] * 3 + ["tiles"], []),
    ("batch_norm_relu", (50, 40), ["columns"], []),
    ("cross_entropy", (3, 50257), ["rows"], []),
    ("cross_entropy_backward", (5, 9001), None, []),
    ("dropout_residual_norm", (9, 768), ["rows"], []),
    ("group_norm", (1, 100), ["rows"], []),
]


def run(name, size, dtype, device):
    workload = ALL[name]
    inputs = workload.make_inputs(*size, dtype, device)
    fd = workload.define(inputs)
    results = fd.execute(inputs)
    reference = workload.given_mask or workload.pytorch
    mask = [results[-1].cpu()] if workload.given_mask else []
    assert_matches(results, reference(*map(widened, inputs), *mask))
    return fd, inputs, results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(800, 67), (800, 2048), (70, 16384), (70, 50257)])
def test_persistent_kernels_compile_at_any_width(size, dtype):
    inputs = ALL["layer_norm_backward"].make_inputs(*size, dtype, "meta")
    first, *_ = launches(ALL["layer_norm_backward"].define(inputs), inputs)
    assert nvrtc.compile_cubin(first.kernel.source, "sm_90").registers


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("start", [0, 1])
def test_every_length_of_a_last_vector(start, dtype, device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: SMALL)
    for length in range(2048 + 1, 2048 + 16, 1 if dtype is torch.int8 else 3):
        x, w = (
            torch.randint(-9, 9, [start + n]).to(device, dtype)[start:]
            for n in (41 * length, length)
        )
        inputs = [x.view(41, length), w]
        check(
            lambda ops, x, w: ops.cast(x + w, DataType.Float), lambda x, w: (x + w).float(), inputs
        )


def test_ragged_short_rows_reduced_both_ways(device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: SMALL)

    def function(t, x):
        return [x - t.sum(x, [1], True), t.sum(x, [0])]

    check(function, lambda x: function(torch, x), [torch.randn(300, 67, device=device)])


@pytest.mark.parametrize("columns", [300, 20001])
def test_a_row_that_a_gather_reads_too_is_buffered_in_its_own_type(columns, device):
    fd, inputs, _ = run("cross_entropy", (5, columns), torch.bfloat16, device)
    ((buffered,),) = (step.kernel.schedule.stages[0].targets for step in launches(fd, inputs))
    assert buffered.value.dtype.torch is torch.bfloat16


@pytest.mark.parametrize(("before", "after"), [(0, 3), (11, 0), (9, 10)])
def test_lanes_share_a_load_beneath_padding(before, after, device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: SMALL)
    inputs = [torch.randn(shape, device=device).bfloat16() for shape in [(67, 1021), (67, 1)]]
    fd = check(
        lambda ops, x, y: ops.pad(ops.cast(x * y, DataType.BFloat16), [before, after]),
        lambda x, y: torch.nn.functional.pad(x * y, [before, after]),
        inputs,
    )
    assert "in1_r0[v0]" not in fd.last_cuda_code()


def test_a_histogram_of_each_column(device):
    def function(t, x):
        return [t.sum(t.eq(x, k), [0]) for k in range(32)]

    x = torch.randint(32, (1024, 64), dtype=torch.int8, device=device)
    check(function, lambda x: function(torch, x), [x])


def test_no_variable_hides_the_name_of_a_type(device):
    inputs = [torch.randint(9, [n], dtype=torch.int8, device=device) for n in range(2, 42)]
    fd = check(lambda ops, *xs: [x + x for x in xs], lambda *xs: [x + x for x in xs], inputs)
    assert not re.search(r"index_t i(8|16|32|64)\b", launches(fd, inputs)[0].kernel.source.text)


@pytest.mark.parametrize(("name", "size", "schedulers", "features"), CASES)
def test_each_kind_of_schedule(name, size, schedulers, features, device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: SMALL)
    fd, inputs, _ = run(name, size, torch.bfloat16, device)
    kernels = [step.kernel for step in launches(fd, inputs)]
    assert schedulers in (None, [kernel.schedule.scheduler for kernel in kernels])
    for feature in features:
        assert any(feature in kernel.source.text for kernel in kernels), feature


@pytest.mark.parametrize(("name", "size"), [case[:2] for case in CASES[2:-3:2]])
def test_symbolic_sizes_in_float32_repeat_bit_for_bit(name, size, device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: SMALL)
    workload = ALL[name]
    first = workload.make_inputs(4, 6, torch.float32, device)
    workload.define(first).execute(first)
    fd, inputs, results = run(name, size, torch.float32, device)
    monkeypatch.setenv("DISTFUSE_EMULATOR_ORDER", "reverse")
    runner = fd._built().fusion
    runner._executables.clear()  # so that the kernels are loaded again
    runner._calls.clear()
    assert all(map(torch.equal, results, fd.execute(inputs)))


@pytest.mark.parametrize(
    ("name", "size"), [("softmax", (3, 40001)), ("layer_norm_backward", (67, 9001))]
)
def test_a_gpu_without_clusters(name, size, device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(A100, multiprocessors=2))
    fd, inputs, _ = run(name, size, torch.bfloat16, device)
    for step in launches(fd, inputs):
        assert step.kernel.source.cluster == 1
        assert nvrtc.compile_cubin(step.kernel.source, "sm_80").registers


def test_prefetched_rows_fit_in_a_small_gpus_shared_memory(monkeypatch):
    gpu = replace(A100, multiprocessors=2, shared_bytes=99 << 10)
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    fd, inputs, _ = run("layer_norm_backward", (67, 8191), torch.bfloat16, torch.device("cpu"))
    assert any("cp_async_wait<1>" in x.kernel.source.text for x in launches(fd, inputs))


def test_an_optimiser_step_takes_few_launches(device):
    inputs = adamw_inputs(23, device, width=9)
    expected = [widened(x) for x in inputs]
    eager_adamw(*expected)
    fd = define_adamw(inputs)
    fd.execute(inputs)
    assert_matches(inputs, expected)
    assert len(launches(fd, inputs)) <= 2


def test_large_and_small_tensors_share_a_launch(device):
    inputs = [torch.randn(n, device=device) for n in (1_200_000, 7)]
    fd = check(lambda ops, x, y: [x + 1, y * 2], lambda x, y: [x + 1, y * 2], inputs)
    assert len(launches(fd, inputs)) == 1


@pytest.mark.parametrize("outlier", [0, 1e6])
def test_a_variance_in_one_pass_does_not_cancel(outlier, device):
    x = torch.randn(4096, 32, device=device) + 10000
    x[0] += outlier
    fd = define(lambda ops, x: ops.var_mean(x, [0]), [x])
    assert_matches(fd.execute([x]), torch.var_mean(widened(x), 0))
    assert fd.execute([x.index_fill(0, torch.tensor(0, device=device), 1e22)])[0].isposinf().all()
    assert (
        sum(any(v.shape == x.shape for v in step.segment.inputs) for step in launches(fd, [x])) == 2
    )


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 2.0**60), (torch.float32, 2.0**-60), (torch.float64, 2.0**508)],
)
@pytest.mark.parametrize("sample_stands_out", [True, False])
def test_a_variance_in_one_pass_has_the_range_of_two(dtype, size, sample_stands_out, device):
    rows = torch.arange(4096, device=device)[:, None].expand(-1, 32)
    x = ((rows < 64) == sample_stands_out).to(dtype) * size
    fd = define(lambda ops, x: [ops.var(x, [0], 0), ops.welford(x, [0])[1]], [x])
    variance = (widened(x) / size).var(0, correction=0) * size**2
    assert_matches(fd.execute([x]), [variance, variance * 4096], scale=variance[0].item())
    x[-1] = torch.inf
    assert fd.execute([x])[0].isnan().all()
