"""Reductions whose first step runs in a matmul's epilogue."""

import re
from dataclasses import replace

import pytest
import torch

import distfuse as df
from distfuse.codegen.schedulers.matmul import TileParams
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.codegen.test_matmul import arch, backend, forced, integers, use  # noqa: F401
from tests.support import assert_matches, check, define, launches, widened, work

pytestmark = pytest.mark.usefixtures("forced")
F32 = df.DataType.Float


def stored_by_matmul(fd, inputs):
    """Returns the shapes of the matmul kernel's outputs."""
    (launch,) = (x for x in launches(fd, inputs) if x.kernel.schedule.scheduler == "matmul")
    return sorted((x.shape for x in launch.segment.outputs), key=str)


def every_way(ops, x, w, scale):
    y = ops.cast(ops.linear(x, w), F32) * scale - 100.0  # so that no edge may count as zero
    return ops.sum(y, [0, 1]), ops.max(y, [2]), ops.min(ops.neg(y), [0, 1, 2]), ops.sum(y, [2])


def every_way_in_torch(x, w, scale):
    y = x @ w.T * scale - 100
    return y.sum([0, 1]), y.amax(2), (-y).min(), y.sum(2)


def operands(device, batch=2, rows=135, columns=203):
    shapes = (batch, rows, 136), (columns, 136), (batch, rows, columns)
    return [integers(*shape, device=device) for shape in shapes]


def test_rows_columns_and_all_with_ragged_edges(arch, device):  # noqa: F811
    inputs = operands(device)
    fd = check(every_way, every_way_in_torch, inputs)
    assert stored_by_matmul(fd, inputs) == [(3, 203), (3, 203), (4, 270), (4, 270)]


@pytest.mark.parametrize(
    "params",
    [
        pytest.param(TileParams(128, 192, 2, (2, 1)), id="threads of a row in two warps"),
        pytest.param(TileParams(128, 256, 2), id="more columns than threads"),
        pytest.param(TileParams(128, 64, 2, split_k=2, persistent=False), id="split-K"),
    ],
)
def test_any_tile_repeats_bit_for_bit(device, monkeypatch, params):
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(H100, multiprocessors=2))
    use(monkeypatch, params)
    inputs = operands(device)
    inputs[2] = torch.randn(inputs[2].shape, device=device)
    fd = define(every_way, inputs)
    results = fd.execute(inputs)
    assert_matches(results, every_way_in_torch(*map(widened, inputs)))
    monkeypatch.setenv("DISTFUSE_EMULATOR_SEED", "1")
    assert all(map(torch.equal, results, fd.execute(inputs)))


def test_sizes_may_change(device):
    fd = define(every_way, operands(device))
    for sizes in (2, 8, 16), (3, 50, 72), (2, 130, 136):
        inputs = operands(device, *sizes)
        assert_matches(fd.execute(inputs), every_way_in_torch(*map(widened, inputs)))
        assert len(stored_by_matmul(fd, inputs)) == 4


@pytest.mark.parametrize("width", [64, 128])
def test_each_head_has_its_own_sum(device, width):
    def function(ops, x, w, other):
        heads = ops.permute(ops.reshape(ops.linear(x, w), [2, 9, 3, width]), [0, 2, 1, 3])
        products = ops.cast(heads, F32) * other
        return ops.sum(products, [3]), ops.sum(products, [0, 1, 2])

    def reference(x, w, other):
        products = (x @ w.T).view(2, 9, 3, width).transpose(1, 2) * other
        return products.sum(3), products.sum([0, 1, 2])

    shapes = (18, 16), (3 * width, 16), (2, 3, 9, width)
    inputs = [integers(*shape, device=device) for shape in shapes]
    fd = check(function, reference, inputs)
    assert stored_by_matmul(fd, inputs) == [(1, 3 * width), (3 * width // 64, 18)]


def test_log_sum_exp_stores_no_logits(device):
    def function(x, w, shift):
        return ((x @ w.T).float() * 30 + shift).logsumexp(1)

    shift = torch.zeros(9, 200, device=device)
    shift[1, :150], shift[2], shift[3, 70], shift[4, 199] = -torch.inf, -torch.inf, torch.inf, 1e30
    shift[5], shift[6, 3] = -1e4, torch.nan
    inputs, plans = [integers(9, 16, device=device), integers(200, 16, device=device), shift], []
    compiled = torch.compile(function, backend="distfuse", options={"explain": plans.append})
    x, w, shift = map(widened, inputs)
    assert_matches([compiled(*inputs)], (x @ w.T * 30 + shift).logsumexp(1), scale=1)
    assert "Launch[matmul_" in plans[0]
    assert not re.search(r"200\] = Launch|200\], %", plans[0])


@pytest.mark.parametrize("rows", [130, 300])
def test_a_variance_far_from_zero_stores_no_product(device, rows):
    def function(ops, x, w):
        return ops.var_mean(ops.cast(ops.linear(x, w), F32) + 256.0, [0], 0)

    inputs = [integers(rows, 16, device=device), integers(72, 16, device=device)]
    fd = check(function, lambda x, w: torch.var_mean(x @ w.T + 256, 0, correction=0), inputs)
    assert stored_by_matmul(fd, inputs) == [(-(-rows // 128), 72)] * 2


def test_what_no_epilogue_can_read_is_reduced_as_usual(device):
    def function(ops, a, b):
        h = ops.cast(ops.matmul(a, b), F32)
        return ops.sum(h * ops.permute(h, [1, 0]), [0])

    inputs = [integers(16, 16, device=device) for _ in range(2)]
    fd = check(function, lambda a, b: ((a @ b) * (a @ b).T).sum(0), inputs)
    assert stored_by_matmul(fd, inputs) == [(16, 16)]


def bias_gradient(ops, grad, w, h):
    y = ops.cast(ops.matmul(grad, w) * ops.sigmoid(h), df.DataType.BFloat16)
    return y, ops.sum(ops.cast(y, F32), [0])


def normalised(ops, grad, w, h):
    y = ops.cast(ops.matmul(grad, w), F32) + h
    return y * ops.rsqrt(ops.sum(y * y, [1], keepdim=True)), ops.sum(y, [0])


@pytest.mark.parametrize(
    ("function", "depth", "expected"),
    [
        pytest.param(bias_gradient, 768, ["Launch", "Launch"], id="it saves a pass"),
        pytest.param(bias_gradient, 1 << 17, ["Matmul", "Launch", "Launch"], id="a small share"),
        pytest.param(normalised, 2048, ["Matmul", "Launch", "Launch"], id="a norm reads it anyway"),
    ],
)
def test_the_default_takes_a_reduction_where_it_gains(monkeypatch, function, depth, expected):
    monkeypatch.delenv("DISTFUSE_MATMUL")
    shapes = (16384, depth), (depth, 3072), (16384, 3072)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    fd = define(function, inputs)
    assert work(fd, inputs) == expected
    assert nvrtc.compile_cubin(launches(fd, inputs)[0].kernel.source, "sm_90a").spill_bytes == 0


def test_sums_that_shared_memory_has_no_room_for_stay_apart(monkeypatch):
    def moments(ops, x, w, v):
        y = ops.cast(ops.linear(x, w), F32) * ops.cast(ops.linear(x, v), F32)
        return ops.sum(y, [0]), ops.max(y, [1]), ops.var(y, [0], 0)

    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(A100, shared_bytes=99 << 10))
    inputs = [integers(256, 64, device="cpu") for _ in range(3)]
    kernels = [x.kernel for x in launches(define(moments, inputs), inputs)]
    assert kernels[0].schedule.scheduler == "matmul"
    assert max(x.source.shared_bytes for x in kernels) <= 99 << 10
