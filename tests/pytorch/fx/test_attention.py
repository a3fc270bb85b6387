"""What becomes of a PyTorch program's attention: its kernel, its mask, and what it saves."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from tests.pytorch import models
from tests.pytorch.attention_kernels import mocks_of_cuda
from tests.pytorch.steps import check_step, step
from tests.support import assert_matches, widened

pytestmark = pytest.mark.usefixtures("library_attention")

LENGTH = 11  # No other axis is as long, so a tensor with two of these is S x S.


def calls(compiled):
    """Returns the options of each attention call, without the name of a library's kernel."""
    found = re.findall(r"= Attention\w*\[(.*?)\]\(", "".join(compiled.plans))
    return [re.sub(r"^(CPU flash|cuDNN|flash|efficient)(, )?", "", x) for x in found]


def saved(compiled):
    return re.findall(r": \w+(\[.*\]) = argument", compiled.plans[1])


def operands(device, key_heads=2):
    return [torch.randn(2, n, LENGTH, 8, device=device) for n in (4, key_heads, key_heads)]


def test_transformers_own_causal_mask_is_a_flag_for_every_length(compile, real_device):
    model = models.llama(use_cache=False, num_hidden_layers=1).to(real_device)
    compiled = compile(model)
    for length in (LENGTH, 13):
        batch = models.batch_for(model, real_device, rows=3, length=length)
        torch._dynamo.mark_dynamic(batch["input_ids"], 1)
        model.zero_grad()
        reference, expected = models.in_float64(model, batch)
        (loss := compiled(**batch).loss).backward()
        assert_matches([loss.detach()], [expected])
        models.assert_same_gradients(model, reference)
    assert len(compiled.plans) == 2 and calls(compiled) == ["causal"] * 2


def test_masks_are_simplified_and_never_saved(compile, real_device):
    def attend(q, k, v, ids):
        j = torch.arange(LENGTH, device=q.device)
        i, ones = j[:, None], q.new_ones(LENGTH, LENGTH)
        huge, same = torch.finfo(torch.float32).min, ids[:, None, :, None] == ids[:, None, None]
        masks = [
            ones.tril().bool(),
            (1 - (j <= i).to(q.dtype)) * huge,
            torch.full_like(ones, -torch.inf).triu(1),
            (i - j).abs() < LENGTH,
            (j <= i) & (i - j < 3),
            (j <= i) & (ids > 0)[:, None, None],  # The first rows have no key.
            torch.where((j <= i) & same, 0, huge).to(q.dtype),
        ]
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return [F.scaled_dot_product_attention(q * (1 + n), k, v, x) for n, x in enumerate(masks)]

    ids = (torch.arange(LENGTH) // torch.tensor([[3], [4]])).to(real_device)
    check_step(compiled := compile(attend), attend, [*operands(real_device), ids], scale=16)
    forward = sorted(calls(compiled)[:7])
    assert [x for x in forward if "bias" not in x] == ["", "causal", "causal", "causal"]
    assert not any(f"{LENGTH}, {LENGTH}" in x for x in saved(compiled))


def test_a_huge_bias_on_a_whole_row_is_no_mask(compile, real_device):
    def attend(q, k, v):
        j = torch.arange(LENGTH, device=q.device)
        return F.scaled_dot_product_attention(q, k, v, torch.where(j < j[:, None], 0, -1e30))

    inputs = operands(real_device, 4)
    assert_matches([compile(attend)(*inputs)], attend(*inputs), scale=1)


def by_expanding(x):
    return x[:, :, None].expand(-1, -1, 4 // x.shape[1], -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("repeat", "key_heads", "read"),
    [
        (lambda x: by_expanding(x).double(), 2, 2),
        (lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2).double(), 2, 2),
        (lambda x: x.expand(-1, 4, -1, -1).double(), 1, 1),
        (lambda x: x.repeat(1, 2, 1, 1).double(), 2, 4),  # which puts the copies in another order
    ],
)
def test_repeated_heads_are_read_once(repeat, key_heads, read, compile):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.double(), repeat(k), repeat(v)).to(q.dtype)

    check_step(compiled := compile(attend), attend, operands("cpu", key_heads), scale=1)
    (line,) = (x for x in compiled.plans[1].splitlines() if "= AttentionBackward" in x)
    assert re.findall(r"f64\[2, (\d)", line) == ["4", str(read), str(read)]


def test_a_mask_that_changes_before_the_backward_pass(compile):
    def attend(q, kept):
        return F.scaled_dot_product_attention(q, q, q, kept[:, None, None])

    q, gradients = operands("cpu")[0].requires_grad_(), []
    for function in (compile(attend), attend):
        y = function(q, kept := torch.arange(LENGTH).expand(2, -1) < 5)
        kept.fill_(True)
        gradients += torch.autograd.grad(y.square().sum(), q)
    assert_matches(gradients[:1], gradients[1:], scale=4)


def test_eager_attention_with_a_row_that_is_all_padding(compile):
    """Such a row averages the values, and its gradient reaches the queries and the keys."""
    model = models.llama(attn_implementation="eager", num_hidden_layers=1)
    batch = models.batch_for(model, "cpu", length=LENGTH, masked=True)
    batch["attention_mask"] = batch["attention_mask"].flip(1)
    # In float64, the softmax's float32 would turn the mask into -inf, and such a row into NaN.
    reference = copy.deepcopy(model)
    (loss := (compiled := compile(model))(**batch).loss).backward()
    (expected := reference(**batch).loss).backward()
    assert_matches([loss.detach()], [expected.detach()])
    models.assert_same_gradients(model, reference)
    assert len(calls(compiled)) == 2
    assert not any(f"{LENGTH}, {LENGTH}" in x for x in saved(compiled))


def test_the_last_of_two_huge_fills_counts(compile):
    """The first rows have no key, and average all of the values."""

    def attend(q, k, v):
        j, huge = torch.arange(LENGTH), torch.finfo(torch.float32).min
        scores = (q @ k.mT).masked_fill(j > j[:, None], huge).masked_fill(j < 3, huge)
        return scores.softmax(-1) @ v

    check_step(compiled := compile(attend), attend, operands("cpu", 4), scale=4)
    assert len(calls(compiled)) == 2


def test_a_learned_bias_may_be_added_to_the_mask_first(compile):
    def attend(q, k, v, by_key):
        mask = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
        return (q @ k.mT + (mask + by_key).expand(2, 4, -1, -1)).softmax(-1) @ v

    inputs = [*operands("cpu", 4), torch.randn(1, 4, 1, LENGTH)]
    check_step(compiled := compile(attend), attend, inputs, scale=4)
    assert len(calls(compiled)) == 2


def test_a_bias_that_all_samples_share_is_searched_for_huge_rows_once(compile):
    def attend(q, k, v, table):
        j, huge = torch.arange(LENGTH), torch.finfo(torch.float32).min
        kept = (j < j[:, None]).expand(len(q), 1, -1, -1)
        return (q @ k.mT + torch.where(kept, table, huge)).softmax(-1) @ v

    inputs = [*operands("cpu", 4), torch.randn(4, LENGTH, LENGTH)]
    check_step(compiled := compile(attend), attend, inputs, scale=4)
    assert len(calls(compiled)) == 2
    (shift,) = re.findall(r": f32(\[.*\]) = Launch\[\w*max", compiled.plans[0])
    assert shift == f"[1, 4, {LENGTH}, 1]"


def test_a_boolean_mask_stays_one_through_cudnn(compile, real_device):
    @torch.compiler.allow_in_graph
    def by_cudnn(q, k, v, mask):
        if q.is_cuda:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return F.scaled_dot_product_attention(q, k, v, mask)
        bias = torch.where(mask, 0, torch.scalar_tensor(-65504, dtype=q.dtype))  # as that call does
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True)[0]

    def attend(q, k, v, function=by_cudnn):
        j = torch.arange(LENGTH, device=q.device)
        return function(q, k, v, ((j <= j[:, None]) & (j > 2))[None, None])

    inputs = [x.half() for x in operands(real_device, 4)]
    with mocks_of_cuda():
        check_step(
            compile(attend), lambda *xs: attend(*xs, F.scaled_dot_product_attention), inputs, 4
        )


def test_flash_attention_aligns_its_causal_mask_with_the_last_key(compile, real_device):
    """`causal_lower_right` calls it so."""

    def attend(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention(q[:, :, 4:], k, v, 0.0, True)[0]

    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, 4:]

    with mocks_of_cuda():
        check_step(compile(attend), reference, [x.half() for x in operands(real_device, 4)], 4)


@pytest.mark.gpu
def test_a_learned_bias_on_short_windows_runs_in_the_library(compile, monkeypatch):
    monkeypatch.delenv("DISTFUSE_ATTENTION")

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias)

    inputs = [
        x.bfloat16() for x in (*operands("cuda", 4), torch.randn(1, 4, LENGTH, LENGTH).cuda())
    ]
    results = step(compiled := compile(attend), inputs)
    assert_matches([x.bfloat16() for x in results], step(attend, [*map(widened, inputs)]), scale=2)
    assert len(calls(compiled)) == 2


@pytest.mark.gpu
def test_short_rows_of_padding_have_the_gradient_of_their_output_under_dropout(
    compile, monkeypatch
):
    """The output is linear in the values, whatever is dropped."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delenv("DISTFUSE_ATTENTION")

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p=0.25)

    q, k, v = (x.bfloat16().abs().requires_grad_() for x in operands("cuda", 4))
    bias = q.new_full((1, 4, LENGTH, LENGTH), torch.finfo(q.dtype).min).requires_grad_()
    (total := compile(attend)(q, k, v, bias).float().sum()).backward()
    assert total > 0
    torch.testing.assert_close((v.grad.float() * v).sum(), total, rtol=2**-7, atol=0)


def test_a_learned_bias_is_read_once_for_all_samples(compile, monkeypatch):
    """As in T5 under autocast, a float32 table gives the bias, and padding is `finfo.min`."""
    monkeypatch.setenv("DISTFUSE_ATTENTION", "fused")

    def attend(q, k, v, table, kept):
        j = torch.arange(LENGTH)
        bias = F.embedding((j - j[:, None]).clamp(-3, 3) + 3, table).permute(2, 0, 1)
        bias = torch.where(kept[:, None, None], bias, torch.finfo(torch.bfloat16).min)
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))

    kept = torch.arange(LENGTH) < torch.tensor([[0], [7]])
    inputs = [*(x.bfloat16() for x in operands("cpu", 4)), torch.randn(7, 4), kept]
    results = step(compiled := compile(attend), inputs)
    expected = step(attend, [*map(widened, inputs)])
    assert_matches([x.bfloat16() for x in results], expected, scale=2)
    assert "Launch[attention_forward]" in compiled.plans[0]
    assert "Launch[attention_dq]" in compiled.plans[1]
    assert f"[2, 4, {LENGTH}, {LENGTH}]" not in compiled.plans[0]


@pytest.mark.gpu
def test_two_masks_on_a_long_sequence_take_little_memory(compile, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delenv("DISTFUSE_ATTENTION")

    def attend(q, k, v, ids):
        j = torch.arange(q.shape[2], device=q.device)
        mask = (j <= j[:, None]) & (ids == ids[:, None])
        bias = torch.where(mask & (j[:, None] - j < 500), 0, -65504).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask), (q @ k.mT / 8 + bias).softmax(-1) @ v

    length, last = 100_003, 99_000  # where the last document starts
    q, k, v = (torch.randn(1, 2, length, 64, device="cuda").half() for _ in range(3))
    ids = torch.arange(length, device="cuda") // 3000
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), step(compile(attend), [q, k, v, ids])
    assert torch.cuda.max_memory_allocated() - before < length**2 / 8
    expected = attend(*(x[:, :, last:].double() for x in (q, k, v)), ids[last:])
    assert_matches([x[:, :, last:] for x in results[:2]], [x.cpu() for x in expected], scale=4)


def test_a_plain_softmax_gives_nan_for_a_row_without_a_key(compile):
    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    hidden = torch.arange(LENGTH) >= torch.tensor([0, 5]).view(2, 1, 1, 1)
    inputs = *operands("cpu", 4), hidden
    result = (compiled := compile(attend))(*inputs)
    assert calls(compiled) and result[0].isnan().all()
    torch.testing.assert_close(result, attend(*inputs), equal_nan=True)


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def test_what_is_only_like_attention_stays_as_it_is(compile):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return [
            weights @ v,
            weights,
            (k @ q.mT).softmax(-2) @ v,
            Halving.apply(q @ v.mT).softmax(-1) @ k,
            Halving.apply((v @ q.mT).softmax(-1)) @ k,
            (k @ v.mT).view(4, 2, LENGTH, LENGTH).softmax(-1) @ q.view(4, 2, LENGTH, 8),
        ]

    check_step(compiled := compile(attend), attend, operands("cpu", 4), scale=16)
    assert not calls(compiled)


def test_einsums_in_any_order_and_those_that_are_no_matmul(compile):
    def products(a, b):
        return [
            torch.einsum("hbdi,bjhd->jbih", a.permute(1, 0, 3, 2), b.transpose(1, 2)),
            torch.einsum("abid,abjd->abdj", a, b),
            torch.einsum("abid,cbjd->abij", a, b),
            torch.einsum("abid,abjd->abij", a[..., :1], b),
        ]

    check_step(compile(products), products, operands("cpu", 4)[:2], scale=16)


def test_dropout_is_drawn_again_in_the_backward_pass(compile):
    """The values are an identity matrix, so the output shows the weights that were kept."""
    compiled = compile(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.25))
    q, v = torch.randn(2, 4, 16, 16) / 4, torch.eye(16).repeat(2, 4, 1, 1)
    earlier, y = (compiled(q.requires_grad_(), v.requires_grad_()) for _ in range(2))
    kept, grad = y != 0, torch.randn_like(y)
    assert 0.7 < kept.float().mean() < 0.8 and not torch.equal(kept, earlier != 0)
    expected = ((q @ q.mT / 4).softmax(-1) * kept / 0.75) @ v
    found = [[x.detach(), *torch.autograd.grad(x, (q, v), grad)] for x in (y, expected)]
    assert_matches(*found, scale=1)
    assert ["dropout=0.25" in x for x in calls(compiled)] == [True, True]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention(compile, real_device, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It refuses to train on CPUs.
    j = torch.arange(LENGTH, device=real_device)
    ids, slopes, table = j // 4, j[:4] / 8, torch.randn(LENGTH, device=real_device)
    i, h, rows = j[:, None], j[:4, None, None], ids.repeat(2, 1)

    def mask(b, h, i, j):
        return (j <= i) & (rows[b][i] == ids[j])

    def score(s, b, h, i, j):
        return (s / 2).tanh().clamp(-0.5, 0.3) * 2 + slopes[h] * (j - i) + table[(i - j).abs()]

    def attend(q, k, v):
        causal = flex.flex_attention(q, k, v, block_mask=blocks[0], enable_gqa=True)
        return causal, flex.flex_attention(q, k, v, score, blocks[1], enable_gqa=True)

    def reference(q, k, v):
        k, v = (x.repeat_interleave(2, 1).to(real_device) for x in (k, v))
        s = q.to(real_device) @ k.mT / 8**0.5
        pairs = (s, j <= i), (score(s, 0, h, i, j), mask(0, 0, i, j))
        return [x.masked_fill(~kept, -torch.inf).softmax(-1) @ v for x, kept in pairs]

    masks = (lambda b, h, i, j: j <= i), mask
    blocks = [flex.create_block_mask(x, None, None, LENGTH, LENGTH, real_device) for x in masks]
    check_step(compiled := compile(attend), reference, operands(real_device), scale=2)
    assert calls(compiled)[0] == "causal" and len(calls(compiled)) == 4


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_that_stays_a_fallback_op(compile):
    """Only one of its functions reads a tensor, and `relu` is traced in the queries' type."""
    slopes = torch.arange(4.0)

    def attend(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s.relu().erf() * slopes[h])

    inputs = [x.half() for x in operands("cpu", 4)]
    assert_matches([(compiled := compile(attend))(*inputs)], attend(*map(widened, inputs)), scale=2)
    assert not calls(compiled)
