"""Each scheduler's kernels, at the sizes where their choices change."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads import WORKLOADS
from distfuse import DataType, DeviceMesh, distribute
from tests.support import assert_matches, check, define, launches, widened


@pytest.mark.parametrize("shape", [(5, 24), (3, 768), (2, 4096), (3, 1001), (2, 20000)])
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "residual_rms_norm"])
def test_normalisations_are_one_kernel(name, shape, device):
    check_workload(name, shape, device)


@pytest.mark.parametrize("shape", [(1, 1), (7, 40), (5, 1001)])
@pytest.mark.parametrize("name", ["bias_gelu", "swiglu"])
def test_activations_are_one_kernel(name, shape, device):
    check_workload(name, shape, device)


def check_workload(name, shape, device):
    workload = WORKLOADS[name]
    inputs = workload.make_inputs(*shape, torch.bfloat16, device)
    fd = workload.define(inputs)
    assert len(launches(fd, inputs)) == 1
    assert_matches(fd.execute(inputs), workload.pytorch(*map(widened, inputs)))


@pytest.mark.parametrize(
    "name", ["bias_gelu", "swiglu", "softmax", "layer_norm", "add_transposed", "column_sums"]
)
def test_aligned_rows_move_sixteen_bytes_at_a_time(name):
    inputs = WORKLOADS[name].make_inputs(16384, 4096, torch.bfloat16, "meta")
    for launch in launches(WORKLOADS[name].define(inputs), inputs):
        text = launch.kernel.source.text
        assert text.count("load_pack<16>") == text.count("load_pack<") >= 1
        assert "load(in" not in text


@pytest.mark.parametrize(
    "dims", [d for n in (1, 2, 3) for d in itertools.combinations(range(3), n)]
)
def test_any_axes_reduce(dims, device):
    x = torch.randn(19, 6, 37, device=device)
    check(
        lambda ops, x: [ops.sum(x, dims), ops.max(x, dims)],
        lambda x: [x.sum(dims), x.amax(dims)],
        [x],
    )


def test_variance_does_not_cancel_under_a_large_mean(device):
    x = torch.tensor([[10000.0, 10001, 10002, 10003]], device=device)
    variance, mean = define(lambda ops, x: ops.var_mean(x, [1], 0), [x]).execute([x])
    assert (variance.item(), mean.item()) == (1.25, 10001.5)


def test_softmax_with_masked_entries(device):
    x = torch.zeros(3, 300, device=device)
    x[0, :298] = x[1] = -torch.inf
    x[2, 7] = torch.nan
    assert_matches(WORKLOADS["softmax"].define([x]).execute([x]), F.softmax(widened(x), 1))


def test_a_summed_exp_keeps_its_documented_accuracy(device):
    x = torch.cat(
        [torch.linspace(-87, 87, 20000), torch.tensor([torch.inf, -torch.inf, torch.nan])]
    )
    pairs = torch.stack([x, torch.full_like(x, -torch.inf)], 1).to(device)
    fd = define(lambda ops, x: ops.sum(ops.exp(x), [1]), [pairs])
    (result,) = fd.execute([pairs])
    assert "fast_exp" in fd.last_cuda_code()
    torch.testing.assert_close(
        result.double().cpu(), x.double().exp(), rtol=8e-6, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("name", "bound"), [("exp", 3e-7), ("sigmoid", 8e-6), ("tanh", 2e-6)])
def test_fast_functions_keep_their_documented_accuracy(name, bound, device):
    magnitudes = torch.cat([torch.logspace(-30, 0, 2000), torch.linspace(0, 87, 20000)])
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e30, -1e30])
    x = torch.cat([magnitudes, -magnitudes, special]).to(device)
    (result,) = define(lambda ops, x: getattr(ops, name)(x), [x]).execute([x])
    expected = getattr(torch, name)(widened(x))
    torch.testing.assert_close(widened(result), expected, rtol=bound, atol=0, equal_nan=True)


def test_one_plus_erf_is_close_where_its_last_bits_are_hidden(backend, device):
    far = torch.logspace(1, 38, 38)
    x = torch.cat([torch.linspace(-6, 6, 4001), far, -far, torch.tensor([1, -1, 0]) / 0])
    inputs = [torch.stack([x, torch.full_like(x, -torch.inf)], 1).to(device)]
    fd = define(lambda ops, x: ops.sum(1.0 + ops.erf(x), [1]), inputs)
    result = fd.execute(inputs)[0].cpu().double()
    torch.testing.assert_close(result, (-x.double()).erfc(), rtol=0, atol=3e-7, equal_nan=True)
    assert not result[x <= -10].any()
    assert "one_plus_erf" in fd.cuda_code_for(inputs)


def test_one_plus_tanh_does_not_cancel(backend, device):
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e30, -1e30])
    x = torch.cat([torch.linspace(-43, 43, 20001), special]).to(device)
    (result,) = define(lambda ops, x: 1 + ops.tanh(x), [x]).execute([x])
    close = {"rtol": 8e-6, "atol": 0} if backend != "torch" else {"rtol": 0, "atol": 2e-7}
    torch.testing.assert_close(
        widened(result), 2 * torch.sigmoid(2 * widened(x)), **close, equal_nan=True
    )


@pytest.mark.parametrize("between", ["nothing", "segment_set", "sum", "copy"])
@pytest.mark.parametrize("narrow", [DataType.BFloat16, DataType.Half])
def test_a_rounding_is_kept_wherever_the_boundaries_fall(between, narrow, device):
    def function(ops, x):
        x = ops.sum(x, [1], True) if between == "sum" else x
        rounded = ops.cast(x, narrow)
        rounded = {"segment_set": ops.segment_set, "copy": ops.set}.get(between, lambda x: x)(
            rounded
        )
        return ops.cast(rounded, DataType.Float) - 1.0

    x = torch.tensor([[1.0001]], device=device)
    assert define(function, [x]).execute([x])[0].item() == 0


@pytest.mark.mpi
def test_a_rounding_after_an_all_reduce_is_kept(device, communicator):
    mesh = DeviceMesh(range(communicator.size()))
    x = distribute(torch.full([4], 1.001 / 4, device=device), mesh.sharding("x"))
    fd = define(lambda ops, x: ops.cast(ops.sum(x), DataType.BFloat16) + 1.0, [x])
    assert fd.execute([x])[0].local.item() == 2


@pytest.mark.parametrize("name", ["sum", "max", "prod"])
def test_a_reduction_over_broadcast_axes(name, device):
    def function(ops, x):
        return getattr(ops, name)(ops.broadcast_in_dim(x, [3, 2, 5, 4], [2]), [0, 3])

    def reference(x):
        return getattr(torch, name.replace("max", "amax"))(x.expand(12, 2, 5), 0)

    check(function, reference, [torch.randn(5, device=device)])


def test_one_buffer_stands_for_the_terms_of_a_rotated_gradient(device):
    def function(ops, g, x, sines):
        scaled = ops.cast(g * sines, DataType.BFloat16)
        low, high = (ops.slice(scaled, [0, n], [140, n + 32]) for n in (0, 32))
        total = ops.pad(high, [0, 32]) - ops.pad(low, [32, 0])
        total = ops.cast(total + x * sines, DataType.BFloat16)
        return total - ops.sum(total * x, [1], True), ops.sum(total, [0])

    def reference(g, x, sines):
        total = (g * sines).roll(32, 1) * torch.tensor([1] * 32 + [-1] * 32) + x * sines
        return total - (total * x).sum(1, True), total.sum(0)

    inputs = [
        torch.randint(-3, 4, s, device=device).bfloat16() for s in [(140, 64), (140, 64), (64,)]
    ]
    fd = define(function, inputs, static_sizes=True)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs)))
    first, *_ = launches(fd, inputs)
    assert [x.value.dtype.itemsize for x in first.kernel.schedule.stages[0].targets] == [2, 2]
