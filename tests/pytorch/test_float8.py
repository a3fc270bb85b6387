"""Float8 matmuls and their casts under `torch.compile`."""

import functools
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from distfuse.codegen.schedulers import matmul_times
from distfuse.codegen.schedulers.matmul import TileParams
from distfuse.hardware import A100
from distfuse.ir.dtypes import DType
from distfuse.ir.ops.scaled_matmul import ScaledMatmul
from distfuse.runtime.backends import emulator, nvrtc
from distfuse.runtime.jit import planning
from tests.pytorch.float8_layers import E4M3, E5M2, Block, assert_near, scaled_mm
from tests.pytorch.steps import step
from tests.support import assert_matches, backends_with_kernels, work_in

BF16 = torch.bfloat16


backend = backends_with_kernels(needs_hopper=True)


@pytest.fixture
def fused(monkeypatch):
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")


def operands(m, n, k, device, dtypes=(E4M3, E4M3), by_rows=False):
    """Returns small integers, whose sums the tensor cores hold exactly, and their scales."""
    x, y = (torch.randint(-2, 3, (rows, k)).to(dtype) for rows, dtype in zip((m, n), dtypes))
    scales = (torch.rand(shape if by_rows else ()) + 0.5 for shape in ((m, 1), (1, n)))
    return [z.to(device) for z in (x, y.t(), *scales)]


def on_cpu(function, inputs):
    return function(*(x.cpu() for x in inputs)).double()


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(
    ("dtypes", "by_rows", "fast", "out_dtype", "params"),
    [
        ((E4M3, E4M3), False, True, BF16, TileParams(128, 160, 3, (2, 1))),
        ((E5M2, E4M3), False, False, torch.float32, TileParams(64, 32, 2, (1, 2))),
        ((E4M3, E5M2), True, False, BF16, TileParams(128, 96, 2, split_k=2, persistent=False)),
    ],
)
def test_our_kernel(dtypes, by_rows, fast, out_dtype, params, device, compile, monkeypatch):
    def function(*args):
        return scaled_mm(*args, out_dtype=out_dtype, use_fast_accum=fast).relu()

    monkeypatch.setattr(matmul_times, "fastest", lambda *_: matmul_times.Estimate(0, params))
    inputs = operands(139, 176, 272, device, dtypes, by_rows)
    inputs += [torch.randn(176, dtype=BF16, device=device)] if out_dtype is BF16 else []
    compiled = compile(function)
    assert_matches([compiled(*inputs)], on_cpu(function, inputs))
    assert work_in(compiled.plans[0]) == ["Launch"]


@pytest.mark.usefixtures("fused")
def test_two_matmuls_of_one_input_share_a_kernel_and_keep_their_scales(device, compile):
    def function(x, a, x_scale, a_scale, b, b_scale):
        pairs = (a, a_scale), (b, b_scale)
        first, second = (scaled_mm(x, y, x_scale, z, out_dtype=BF16) for y, z in pairs)
        return first.float() - second.float()

    inputs = operands(70, 48, 144, device, by_rows=True)
    inputs += operands(70, 48, 144, device, by_rows=True)[1::2]
    compiled = compile(function)
    assert_matches([compiled(*inputs).to(BF16)], on_cpu(function, inputs))
    assert work_in(compiled.plans[0]) == ["Launch"]


@pytest.mark.usefixtures("fused")
def test_only_fast_accumulation_loses_small_terms(device, compile):
    def function(x, one):
        options = ({"out_dtype": torch.float32, "use_fast_accum": fast} for fast in (False, True))
        return [scaled_mm(x, x.t(), one, one, **each) for each in options]

    x = torch.zeros(16, 1024)
    x[:, 0], x[:, 128:] = 256, 0.25
    exact, fast = compile(function)(x.to(device, E4M3), torch.ones((), device=device))
    assert (exact == 256**2 + 896 / 16).all()
    assert (fast == 256**2).all()


@pytest.mark.usefixtures("fused")
def test_a_gpu_without_wgmma_calls_the_library(compile, monkeypatch):
    def function(*args):
        return scaled_mm(*args, out_dtype=BF16)

    monkeypatch.setattr(planning, "gpu_for", lambda device: A100)
    inputs, compiled = operands(5, 16, 32, "cpu", by_rows=True), compile(function)
    assert_matches([compiled(*inputs)], on_cpu(function, inputs))
    assert work_in(compiled.plans[0]) == ["ScaledMatmul"]


@pytest.mark.usefixtures("fused")
def test_the_widest_promoted_tile_compiles_without_spills(compile, monkeypatch):
    sources, params = [], TileParams(128, 128, 4, (2, 1))
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    monkeypatch.setattr(emulator, "load", lambda source: lambda *_: sources.append(source))
    monkeypatch.setattr(matmul_times, "fastest", lambda *_: matmul_times.Estimate(0, params))
    function = compile(lambda *args: scaled_mm(*args, out_dtype=BF16).to(E5M2))
    function(*operands(256, 256, 1024, "cpu", by_rows=True))
    cubin = nvrtc.compile_cubin(*sources, "sm_90a")
    assert cubin.spill_bytes == 0


@pytest.mark.parametrize("sizes", [(5, 32, 48), (1, 16, 16), (5, 24, 40), (3, 16, 0), (0, 16, 16)])
@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("dtype", [DType.bf16, DType.f32])
def test_the_library_call_takes_shards_of_any_size(sizes, by_rows, dtype, real_device):
    x, y, *scales = inputs = operands(*sizes, real_device, by_rows=by_rows)
    expected = on_cpu(functools.partial(scaled_mm, out_dtype=dtype.torch), inputs)
    op, vectors = ScaledMatmul(dtype, False), [z.flatten() if by_rows else z for z in scales]
    out = torch.full(sizes[:2], torch.nan, dtype=dtype.torch, device=real_device)
    op.into(out, x, y, *vectors)
    assert_matches([op.of_matrices(x, y, *vectors), out], [expected, expected])


def test_a_cast_overflows_as_eager_does(device, compile):
    def function(x):
        return x.to(E4M3).float()

    x = torch.tensor([447, 464, 465, -1e3, torch.inf, torch.nan, 0.3], device=device)
    compiled = compile(function)
    torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0, equal_nan=True)
    assert work_in(compiled.plans[0]) == ["Launch"]


def test_one_pass_over_a_tensor_casts_it_in_both_layouts(device, compile):
    def function(x, weight, scale):
        y = (x * weight * scale).to(E5M2)
        return y, y.view(-1, 80).t().contiguous()

    inputs = [torch.randn(shape, device=device) for shape in ((3, 90, 80), (80,), ())]
    inputs[0][1, 7, :3] = torch.tensor([torch.nan, 1e30, -torch.inf])
    compiled = compile(function)
    for ours, expected in zip(compiled(*inputs), function(*inputs), strict=True):
        torch.testing.assert_close(ours.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert re.findall(r"Launch\[([a-z]+)", compiled.plans[0]) == ["transpose"]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "torchao"])
def test_a_training_step(recipe, real_device, compile):
    torch.manual_seed(0)
    model, x = Block(128, recipe).to(real_device), torch.randn(4, 192, 128, device=real_device)

    def function(x, *weights):
        names = (name for name, _ in model.named_parameters())
        return torch.func.functional_call(model, dict(zip(names, weights)), (x,))

    compiled, inputs = compile(function, fullgraph=True), [x, *model.parameters()]
    for ours, expected in zip(step(compiled, inputs), step(function, inputs), strict=True):
        assert_near(ours, expected)
    assert [work_in(plan).count("ScaledMatmul") for plan in compiled.plans] == [2, 4]
    if recipe != "rowwise":
        # The norm finds its rows' maxima, and the backward pass casts nothing but gradients.
        assert re.search(r"Launch\[rows\w*_rsqrt_abs", compiled.plans[0])
        assert not re.search(r"f8e4m3.* = Launch", compiled.plans[1])


def test_a_checkpoint_saves_no_cast(real_device, compile):
    model, x = Block(32, "tensorwise").to(real_device), torch.randn(2, 16, 32, device=real_device)
    compiled = compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)
    for ours, expected in zip(step(compiled, [x]), step(model, [x]), strict=True):
        assert_near(ours, expected)
    assert not re.search(r"f8\w+\[.*\] = argument", compiled.plans[1])
