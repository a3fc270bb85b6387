"""Matmuls of up to 16 rows as generated kernels, with the norm before them and the work after."""

import copy
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

import distfuse as df
from distfuse.hardware import A100, H100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.support import assert_matches, backends_with_kernels, define, launches, widened, work

BF16, F32 = df.DataType.BFloat16, df.DataType.Float


backend = backends_with_kernels(needs_hopper=True)


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch, new_plans):
    """It has few SMs, so that a block takes several tiles even of a small weight."""
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(H100, multiprocessors=3))


def integers(*shape, device, dtype=torch.bfloat16, margin=0):
    """Their sums are exact in any order. With a `margin`, NaNs lie behind each row."""
    x = torch.full((*shape[:-1], shape[-1] + margin), torch.nan, dtype=dtype, device=device)
    return x[..., : shape[-1]].random_(-3, 4)


def on_meta(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]


def schedulers(fd, inputs):
    return [step.kernel.schedule.scheduler for step in launches(fd, inputs)]


def norm(ops, x, weight):
    x = ops.cast(x, F32)
    scale = ops.rsqrt(ops.sum(x * x, [1], keepdim=True) / x.size(1) + 1e-5)
    return ops.cast(x * scale * weight, BF16)


def swiglu(ops, x, gate, up):
    return ops.cast(ops.silu(ops.linear(x, gate)) * ops.linear(x, up), BF16)


def rounded_linear(x, w):
    return F.linear(widened(x), widened(w)).bfloat16().double()


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype"),
    [
        (1, 257, 2312, torch.bfloat16),
        (3, 256, 256, torch.float16),
        (8, 300, 264, torch.bfloat16),
        (13, 275, 1096, torch.float16),
        (16, 256, 512, torch.bfloat16),
    ],
)
def test_ragged_and_strided_operands_give_the_exact_sum(device, rows, columns, depth, dtype):
    x, w = (integers(n, depth, device=device, dtype=dtype, margin=8) for n in (rows, columns))
    inputs = [x, w, integers(columns, device=device, dtype=dtype)]
    fd = define(lambda ops, *args: ops.linear(*args), inputs)
    (result,) = fd.execute(inputs)
    assert schedulers(fd, inputs) == ["skinny"]
    assert torch.equal(result.cpu(), F.linear(*map(widened, inputs)).to(dtype))


def test_the_number_of_rows_may_change_and_pass_the_limit(device):
    w = integers(256, 256, device=device)
    fd = define(lambda ops, x, w, y: ops.linear(x, w) + y, [w[:2], w, w[:2]])
    for rows in (2, 5, 16, 17, 1):
        inputs = [integers(rows, 256, device=device), w, integers(rows, 256, device=device)]
        assert_matches(fd.execute(inputs), rounded_linear(*inputs[:2]) + widened(inputs[2]))
        assert (schedulers(fd, inputs) == ["skinny"]) == (rows <= 16)


@pytest.mark.parametrize(("rows", "depth"), [(1, 2312), (3, 264), (6, 256)])
def test_a_norm_and_all_matmuls_of_its_result_share_a_kernel(device, rows, depth):
    def layer(ops, x, y, weight, q, k, gate, up):
        total = ops.cast(x + y, BF16)
        x = norm(ops, total, weight)
        return total, x, ops.linear(x, q), ops.tanh(ops.linear(x, k)), swiglu(ops, x, gate, up)

    shapes = (rows, depth), (rows, depth), (depth,), *((n, depth) for n in (328, 257, 264, 264))
    inputs = [(torch.randn(shape, device=device) / 16).bfloat16() for shape in shapes]
    fd = define(layer, inputs)
    results = fd.execute(inputs)
    total = (widened(inputs[0]) + widened(inputs[1])).bfloat16().double()
    x = F.rms_norm(total, (depth,), widened(inputs[2]), 1e-5)
    q, k, gate, up = (F.linear(widened(results[1]), widened(w)) for w in inputs[3:])
    gate, up, k = (y.bfloat16().double() for y in (gate, up, k))
    assert_matches(results, [total, x, q, k.tanh(), F.silu(gate) * up])
    assert schedulers(fd, inputs) == (["skinny"] if rows <= 4 else ["rows", "skinny"])


def test_an_epilogue_may_read_the_norm_and_a_matmul_its_sibling(device):
    def layer(ops, x, weight, a, b):
        x = norm(ops, x, weight)
        first = ops.linear(x, a)
        return x, first, ops.linear(x, b) + ops.sum(first, [1], keepdim=True) + x

    shapes = (2, 256), (256,), (264, 256), (256, 256)
    inputs = [(torch.randn(shape, device=device) / 4).bfloat16() for shape in shapes]
    x, first, second = define(layer, inputs).execute(inputs)
    expected = rounded_linear(x, inputs[3]) + widened(first).sum(1, keepdim=True) + widened(x)
    assert_matches([first, second.bfloat16()], [rounded_linear(x, inputs[2]), expected])


def test_a_matmul_may_overwrite_the_input_of_its_norm(device):
    def step(x, w):
        x.copy_(F.linear(x - x.amax(-1, keepdim=True), w))

    x, w = integers(1, 256, device=device), integers(256, 256, device=device)
    expected = rounded_linear(x - x.max(), w)
    torch.compile(step, backend="distfuse")(x, w)
    assert torch.equal(widened(x), expected)


def test_a_kernel_that_moves_to_the_front_waits_for_earlier_calls():
    mesh = df.DeviceMesh([0, 1], ["tp"])

    def program(ops, y, x, w):
        return ops.sum(y * y, [0]), ops.reshard(ops.linear(x, w), mesh.sharding(None, None))

    def script():
        whole, halves = mesh.sharding(None, None), mesh.sharding(None, "tp")
        shardings, shapes = (whole, halves, halves), ((64, 64), (1, 512), (256, 512))
        inputs = [df.distribute(torch.ones(n).bfloat16(), s) for n, s in zip(shapes, shardings)]
        return [step.kernel.source for step in launches(define(program, inputs), inputs)]

    for first, *_ in df.simulate(script, 2):
        assert "skinny" in first.name and not first.uses_pdl


def test_a_weight_that_the_kernel_before_writes_is_read_after_it(device):
    def scaled(ops, x, y, w):
        return ops.linear(ops.cast(-x, BF16), w), ops.linear(y, ops.cast(w * 2, BF16))

    def loads_before_waiting(source):
        return source.text.index("::fill") < source.text.index("pdl_wait")

    inputs = x, y, w = [integers(n, 512, device=device) for n in (1, 1, 256)]
    fd = define(scaled, inputs)
    sources = [x.kernel.source for x in launches(fd, inputs) if "skinny" in x.kernel.source.name]
    assert [*map(loads_before_waiting, sources)] == [True, False]
    for _ in range(20 if x.is_cuda else 1):
        w.random_(-3, 4)
        results = [*map(widened, fd.execute(inputs))]
        assert all(map(torch.equal, results, [rounded_linear(-x, w), rounded_linear(y, 2 * w)]))


@pytest.mark.parametrize("axis", [None, "tp"], ids=["all-reduce", "reduce-scatter"])
def test_a_tensor_parallel_matmul_sends_its_result_from_its_epilogue(device, monkeypatch, axis):
    monkeypatch.setenv("DISTFUSE_PEER", "1")
    mesh = df.DeviceMesh([0, 1], ["tp"])
    x, up, down = (
        torch.randint(-1, 2, (n, m)).bfloat16() for n, m in ((4, 256), (512, 256), (256, 512))
    )

    def layer(ops, x, up, down):
        hidden = ops.cast(ops.sign(ops.linear(ops.reshard(x, mesh.sharding(None, None)), up)), BF16)
        return ops.reshard(ops.linear(hidden, down), mesh.sharding(axis, None))

    def script():
        axes = (axis, None), ("tp", None), (None, "tp")
        inputs = [
            df.distribute(y.to(device), mesh.sharding(*a)) for y, a in zip((x, up, down), axes)
        ]
        fd = define(layer, inputs)
        assert torch.equal(widened(fd.execute(inputs)[0]), rounded_linear((x @ up.T).sign(), down))
        return [step.kernel.source for step in launches(fd, inputs)]

    for sources in df.simulate(script, 2, device.type):
        assert [x.name for x in sources if "skinny" in x.name] == ["skinny_sign", "skinny_send"]


def test_a_layer_of_a_decoder_takes_seven_kernels(device, monkeypatch):
    monkeypatch.setenv("DISTFUSE_ATTENTION", "fused")
    monkeypatch.delenv("DISTFUSE_BACKEND")  # The other tests emulate such kernels.
    monkeypatch.setattr(planning, "gpu_for", lambda device: H100)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=300)
    model, plans = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16), []
    compiled = torch.compile(model, backend="distfuse", options={"explain": plans.append})
    tokens = torch.randint(300, (1, 512), device=device)
    cache = transformers.StaticCache(config, max_cache_len=512)
    with torch.no_grad():
        expected = copy.deepcopy(model).float()(tokens).logits[:, -3:]
        model(tokens[:, :-3], past_key_values=cache)
        logits = [
            compiled(x.clone(), past_key_values=cache).logits for x in tokens[:, -3:].split(1, 1)
        ]
        assert (torch.cat(logits, 1) - expected).norm() < 0.02 * expected.norm()
        if device.type == "cpu":  # On a GPU, the error would end the process's use of it.
            with pytest.raises(RuntimeError, match="out of range"):
                compiled(tokens[:, :1].clone(), past_key_values=cache)
    work = re.findall(r" = (?:Launch\[([a-z]+)|(?!Alias)[A-Z])", plans[0])
    layer = ["skinny", "horizontal", "attention", "columns", "skinny", "skinny", "skinny"]
    assert work[-16:] == [*layer * 2, "skinny", "horizontal"]


def test_other_matmuls_of_few_rows_stay_with_cublas(monkeypatch):
    def calls(function, *shapes):
        df.FusionCache.reset()
        return work(define(function, inputs := on_meta(*shapes)), inputs)

    assert calls(lambda ops, x, w: ops.matmul(x, w), (1, 512), (512, 512)) == ["Matmul"]
    for shapes in ((1, 516), (512, 516)), ((1, 512), (64, 512)), ((1, 8192), (256, 8192)):
        assert calls(lambda ops, x, w: ops.linear(x, w), *shapes) == ["Linear"]
    monkeypatch.setattr(planning, "gpu_for", lambda device: A100)
    assert calls(lambda ops, x, w: ops.linear(x, w), (1, 512), (512, 512)) == ["Linear"]


@pytest.mark.parametrize(("rows", "depth"), [(1, 2048), (1, 8192), (4, 2048), (16, 2048)])
def test_the_blocks_of_a_large_layer_fit_the_gpu_at_once_without_spills(rows, depth):
    inputs = on_meta((rows, depth), (depth,), (8192, depth), (8192, depth))
    fd = define(lambda ops, x, weight, *ws: swiglu(ops, norm(ops, x, weight), *ws), inputs)
    kernel = launches(fd, inputs)[-1].kernel
    assert nvrtc.compile_cubin(kernel.source, "sm_90a").spill_bytes == 0
    per_sm = (H100.shared_bytes + 1024) // (kernel.source.shared_bytes + 1024)
    assert kernel.grid[0] <= H100.multiprocessors * min(per_sm, kernel.schedule.resident)
