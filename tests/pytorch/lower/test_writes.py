"""Writes to a part of an input, such as a KV cache: right, and without a copy of the input."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import distfuse as df
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS
from distfuse.pytorch.lower.program import FxProgram
from tests.support import work_in

SHAPE = B, H, S, D = 2, 4, 64, 8


def arguments(device="cpu", dtype=torch.float32):
    cache, k = (torch.randn(B, H, n, D, dtype=dtype, device=device) for n in (S, 2))
    return cache, k, torch.tensor([41, 5], device=device)


def peak_bytes(plan):
    return int(re.search(r"peak memory ([\d,]+)", plan)[1].replace(",", ""))


def matches_eager(compiled, function, given):
    copies = [x.clone() if torch.is_tensor(x) else x for x in given]
    assert_close(compiled(*given), function(*copies), atol=1e-4, rtol=1e-4)
    assert_close(given, type(given)(copies))


def rotated(k):
    angle = torch.arange(D, device=k.device) * 0.3
    return k * angle.cos() + torch.cat([-k[..., D // 2 :], k[..., : D // 2]], -1) * angle.sin()


def static_cache(c, k, pos):
    c.index_copy_(2, pos, rotated(k))
    return F.scaled_dot_product_attention(k, c, c)


def by_index(c, k, pos):
    c[:, :, pos - S] = rotated(k)
    return c.sum(2)


def by_slice(c, k, pos):
    c[:1, :, 31:33] = k[:1]
    c[..., 3:9:4, 1::2] += k[..., ::2]
    return c[:, :, :40].sum(2)


def layer_by_layer(c, k, pos):
    totals = []
    for layer, new in zip(c.unbind(), k):
        layer[:, pos] += new
        totals.append(c.sum(2))
    return totals


def through_views(c, k, pos):
    c.transpose(1, 2)[:, pos] = k.transpose(1, 2)
    c[1].view(-1, D)[pos * 3] = 7.0
    c[:, :, 10:][:, :, ::2].index_fill_(2, pos // 2, 3)
    c.view(B, H, 8, 8, D)[:, :, pos % 8, 1:3] = k[:, :, :, None]


def in_halves(c, k, pos):
    for half, new in zip(c.chunk(2, -1), k.chunk(2, -1)):
        half[:, :, pos] = new


def by_sequence(c, k, pos):
    c[torch.arange(B, device=c.device), :, pos] = k[:, :, 0]
    c[:, :, 7].zero_()


def scatters(c, k, pos):
    index = (pos[:, None] + torch.arange(D, device=c.device)).expand(k.shape)
    c.scatter_(2, index, k)
    c.scatter_add_(2, index[:1] // 2, k)
    c.index_add_(2, pos * 0, k)


def reads_the_old_rows_late(c, k, pos):
    old, doubled = c[:, :, 5].clone(), c[:, :, 41] * 2
    c[:, :, pos] = k
    return old, doubled + c[:, :, 41]


def moves_rows(c, k, pos):
    c[:, :, 1:5] = c[:, :, :4].clone()
    c[:, :, pos] = c[:, :, pos.flip(0)]
    c[:, :, 9] = c[:, :, 9].flip(-1) + c[:, :, 9].roll(1, 1)


def swaps_with_another_input(c, k, pos):
    old = c[:, :, 4:6].clone()
    c[:, :, pos] = k
    k.copy_(old)
    pos.add_(1)


def returns_a_view(c, k, pos):
    c[:, :, pos] = k
    return c[:, :, :50]


def keeps_the_old_cache(c, k, pos):
    old = c.clone()
    c[:, :, pos] = k
    return old, (old - c).sum(2), c.clone()


def writes_whole_and_part(c, k, pos):
    c[:, :, pos] = k
    c.copy_(c.roll(-1, 2))
    c[:, :, -1] = k[:, :, 0]
    return c.index_copy(2, pos, k * 2)


IN_PLACE = [
    *(static_cache, by_index, by_slice, layer_by_layer, through_views, by_sequence, scatters),
    *(reads_the_old_rows_late, moves_rows, swaps_with_another_input, returns_a_view, in_halves),
]
COPYING = [keeps_the_old_cache, writes_whole_and_part]


@pytest.mark.parametrize("function", IN_PLACE + COPYING)
def test_a_write_matches_eager_and_copies_no_cache(compile, device, function):
    compiled, given = compile(function, fullgraph=True), arguments(device)
    matches_eager(compiled, function, given)
    (plan,) = compiled.plans
    assert function in COPYING or peak_bytes(plan) < given[0].nbytes / 4, plan


def test_rope_and_the_writes_of_keys_and_values_are_one_kernel(compile, device):
    def step(keys, values, k, v, start):
        keys[:, :, start : start + k.shape[2]] = rotated(k)
        values[:, :, start : start + k.shape[2]] = v

    compiled, (keys, k, _), (values, v, _) = compile(step), arguments(device), arguments(device)
    for start in (3, 8, 13, 0, 21, 62, 37):
        matches_eager(compiled, step, (keys, values, k, v, start))
    assert len(compiled.plans) <= 4
    assert all(work_in(plan) == ["Launch"] and peak_bytes(plan) == 0 for plan in compiled.plans)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.complex64])
def test_a_strided_cache_of_any_type(compile, device, dtype):
    def write(c, k, pos):
        c[:, :, pos] = k
        c[:, :, 1:3] += k
        c.index_add_(2, pos * 0, k)

    whole, k = (torch.randint(9, (B, H, n, 2 * D), device=device).to(dtype) for n in (S, 2))
    expected, pos = whole.clone(), torch.tensor([3, 0], device=device)
    write(expected[..., 1 : D + 1], k[..., :D], pos)
    (compiled := compile(write))(whole[..., 1 : D + 1], k[..., :D], pos)
    assert torch.equal(whole, expected)
    assert peak_bytes(compiled.plans[0]) < whole.nbytes / 4, compiled.plans[0]


def transposed(c, x, pos):
    c[1:, 3:-2] = x.T
    c[pos, 1:-4] += x.T[: len(pos)]
    c[:, pos * 2] = x[: len(pos), :1].T


def with_a_bias(c, x, pos):
    c[1:, 3:-2] = x.view(len(c) - 1, -1) + x.view(-1)[: len(x)].cos()
    c[pos, 5:] = x.view(len(c) - 1, -1) * x.view(-1)[: len(x)].sin()


@pytest.mark.parametrize(
    ("function", "rows", "scheduler"),
    [(transposed, 130, "transpose"), (with_a_bias, 1100, "tiles")],
)
def test_large_writes_at_misaligned_places(compile, device, function, rows, scheduler):
    cache, x = torch.randn(rows + 1, 1029, device=device), torch.randn(1024, rows, device=device)
    pos = torch.randperm(rows, device=device)
    matches_eager(compiled := compile(function), function, (cache, x, pos))
    assert f"Launch[{scheduler}" in compiled.plans[0]


def test_a_source_may_be_another_argument_on_the_same_memory(compile, device):
    def shift(c, source):
        c[1:] = source * 2

    compiled, x = compile(shift), torch.arange(3000.0, device=device)
    compiled(x.clone(), x[:-1].clone())
    expected = torch.cat([x[:1], x[:-1] * 2])
    compiled(x, x[:-1])
    assert torch.equal(x, expected)


@pytest.mark.parametrize("function", [static_cache, by_sequence, through_views, scatters])
def test_an_index_out_of_range_is_an_error_before_any_write(compile, function):
    cache, k, pos = arguments()
    before = cache.clone()
    with pytest.raises(RuntimeError, match="an index is out of range"):
        compile(function)(cache, k, pos + S)
    assert torch.equal(cache, before)


def test_the_backward_pass_sees_the_values_that_the_forward_pass_read(compile):
    def step(c, k, pos, w):
        before = (c.clone() * w).sum()
        c[:, :, pos] = k
        return before + (c.clone() * w).square().sum()

    def gradient(function):
        torch.manual_seed(0)
        given, w = arguments(), torch.randn(D, requires_grad=True)
        loss = function(*given, w)
        written = given[0].clone()
        given[0].zero_()
        return written, torch.autograd.grad(loss, w)

    assert_close(gradient(compile(step)), gradient(step), rtol=1e-4, atol=1e-4)


def test_a_static_cache_of_transformers(compile):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2,
    )  # fmt: skip
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (1, 6))
    cache, compiled = transformers.StaticCache(config, max_cache_len=512), compile(model)
    with torch.no_grad():
        model(tokens[:, :3], past_key_values=cache)
        logits = [compiled(tokens[:, [n]], past_key_values=cache).logits for n in (3, 4, 5)]
        assert_close(torch.cat(logits, 1), model(tokens).logits[:, 3:])
    assert all(peak_bytes(plan) < cache.layers[0].keys.nbytes / 4 for plan in compiled.plans)


def on_a_mesh(function, ranks, cache_axis, k_axis):
    """Returns each rank's plan, once its results have matched. The axis "plain" has no sharding."""
    given = arguments()
    expected = [x.clone() for x in given]
    module = make_fx(torch.func.functionalize(function), DECOMPOSITIONS, "fake")(*given)
    module.graph.eliminate_dead_code()
    results = module.graph.output_node().all_input_nodes
    outputs = function(*expected)

    def script():
        mesh = df.DeviceMesh(range(ranks), ["tp"])

        def placed(x, axis):
            entries = ("tp" if d == axis else None for d in range(x.ndim))
            return (
                x.clone() if axis == "plain" else df.distribute(x.clone(), mesh.sharding(*entries))
            )

        inputs = [*map(placed, given, (cache_axis, k_axis, "plain"))]
        program = FxProgram(module, results, {})
        got = [x.full_tensor() for x in program([*inputs])]
        wanted = [outputs] if torch.is_tensor(outputs) else [*(outputs or ())]
        assert_close(got, wanted, atol=1e-4, rtol=1e-4)
        assert_close([x if torch.is_tensor(x) else x.full_tensor() for x in inputs], expected)
        return program.explain()

    return df.simulate(script, ranks=ranks)


def bytes_sent(plan):
    return int(re.search(r"collectives: \d+ on ([\d,]+)", plan)[1].replace(",", ""))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("function", [static_cache, by_index, in_halves])
def test_a_cache_sharded_by_batch_or_heads_is_written_locally(function, axis):
    for plan in on_a_mesh(function, 2, axis, axis):
        assert bytes_sent(plan) == 0, plan
        assert peak_bytes(plan) < B * H * S * D * 4 / 8, plan


@pytest.mark.parametrize("axis", ["plain", None, 2])
@pytest.mark.parametrize("function", [static_cache, by_index, by_sequence, scatters])
def test_only_the_new_rows_are_sent_to_a_cache_that_is_sharded_otherwise(function, axis):
    for plan in on_a_mesh(function, 2, axis, 1):
        if (function, axis) != (static_cache, 2):  # Attention needs whole sequences.
            assert bytes_sent(plan) <= 2 * B * H * 2 * D * 4, plan
            assert peak_bytes(plan) < B * H * S * D * 4 / 4, plan


@pytest.mark.parametrize("function", IN_PLACE[2:] + COPYING)
def test_a_write_to_uneven_or_empty_shards(function, monkeypatch):
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator" if function is by_slice else "torch")
    for cache_axis, k_axis in ((0, 1), (2, 0)):
        on_a_mesh(function, 3, cache_axis, k_axis)
