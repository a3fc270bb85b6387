"""`torch.compile(backend="distfuse")`, against eager PyTorch."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfuse as df
from tests.pytorch import models
from tests.pytorch.steps import check_step, check_step_is_as_accurate_as_eager, step
from tests.support import assert_matches, define, widened, work_in


def left_to_pytorch(compiled):
    return set(re.findall(r"PyTorch\[(\w+)", "".join(compiled.plans)))


@pytest.mark.parametrize(
    ("make", "masked"),
    [
        (models.gpt2, False),
        (models.llama, False),
        (models.llama, True),
        (models.bert, True),
        (models.resnet, False),
    ],
)
def test_unmodified_models(make, masked, compile, real_device):
    model = make().to(real_device)
    batch = models.batch_for(model, real_device, masked=masked)
    reference, expected = models.in_float64(model, batch)
    compiled = compile(model)
    loss = compiled(**batch).loss
    loss.backward()
    assert_matches([loss.detach()], [expected])
    models.assert_same_gradients(model, reference)
    assert_matches([*model.buffers()], [*reference.buffers()])
    expected = "convolution|pool" + "|attention" * (real_device.type == "cuda")
    assert all(re.search(expected, name) for name in left_to_pytorch(compiled))


def test_a_layer_and_its_loss(compile, device):
    def function(table, weight, tokens):
        x = F.layer_norm(F.embedding(tokens, table, padding_idx=3), [8])
        return F.cross_entropy(F.linear(F.gelu(x), weight), tokens.flip(0), ignore_index=1)

    inputs = [torch.randn(40, 8), torch.randn(40, 8), torch.tensor([3, 1, 39, 7, 7, 0, 7])]
    check_step(compile(function), function, [x.to(device) for x in inputs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["plain", "causal", "masked", "biased", "grouped"])
def test_attention_stays_whole(form, dtype, compile, real_device, library_attention):
    def attend(packed, bias):
        q, k, v = (x.unflatten(2, (4, 16)).transpose(1, 2) for x in packed.chunk(3, 2))
        if form == "grouped":
            return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)
        mask = {"masked": bias > -1, "biased": bias.detach()}.get(form)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=form == "causal")

    inputs = [
        torch.randn(s, device=real_device, dtype=dtype) for s in [(2, 13, 192), (2, 1, 13, 13)]
    ]
    compiled = compile(attend)
    if dtype is torch.float32:
        check_step(compiled, attend, inputs, scale=1)
    else:
        check_step_is_as_accurate_as_eager(compiled, attend, inputs)
    # PyTorch itself has no fused kernel for grouped heads in float32 on a GPU.
    if not (form == "grouped" and dtype is torch.float32 and real_device.type == "cuda"):
        assert ["Attention" in x for x in compiled.plans] == [True, True]
        assert not left_to_pytorch(compiled)


@torch.library.custom_op("distfuse_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return x**3


cubed.register_fake(torch.empty_like)
cubed.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("distfuse_tests::doubled_", mutates_args=["x"])
def doubled_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("distfuse_tests::shorter_than_promised", mutates_args=())
def shorter_than_promised(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


shorter_than_promised.register_fake(torch.empty_like)


def test_other_operators_are_fallback_ops_in_the_plan(compile, device):
    def function(x):
        return cubed(x.tanh()).diagonal().median(0).values + x.unfold(1, 2, 2).sum()

    compiled = compile(function, fullgraph=True)
    check_step(compiled, function, [torch.randn(6, 6, device=device)])
    assert {"cubed", "diagonal", "median", "unfold"} <= left_to_pytorch(compiled)


def test_a_custom_operator_that_writes(compile, device):
    def function(x):
        doubled_(y := x + 1)
        doubled_(x)
        return x + y

    x = torch.ones(5, device=device)
    assert compile(function, fullgraph=True)(x).tolist() == [6] * 5
    assert x.tolist() == [2] * 5


def test_an_operator_that_breaks_its_promise_is_named(compile):
    with pytest.raises(RuntimeError, match=r"shorter_than_promised returned torch.float32\[4\]"):
        compile(lambda x: shorter_than_promised(x) + 1)(torch.ones(5))


def test_sizes_that_change_share_a_plan(compile, device):
    def function(x, w):
        y = F.layer_norm(x @ w, [w.shape[1]]).flatten(0, 1)
        return torch.cat([y[1:], y[:1] * x.shape[1]]).softmax(0), y.view(x.shape[0], -1)[:, 2:]

    compiled = compile(function, dynamic=True)
    for n in range(9, 15):
        inputs = [torch.randn(s, device=device) for s in [(n, 2 * n - 1, 8), (8, 16)]]
        check_step(compiled, function, inputs, scale=1)
    assert len(compiled.plans) <= 6


def test_autocast(compile, real_device):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))
    model, x = model.to(real_device), torch.randn(8, 16, device=real_device)
    eager = copy.deepcopy(model)
    with torch.autocast(real_device.type, torch.bfloat16):
        ours, theirs = compile(model)(x), eager(x)
    assert ours.dtype is theirs.dtype is torch.bfloat16
    for y in (ours, theirs):
        y.float().square().sum().backward()
    for p, q in zip(model.parameters(), eager.parameters()):
        assert p.grad.dtype is torch.float32
        assert (p.grad - q.grad).norm() < 0.02 * q.grad.norm()


def test_a_float32_region_stays_so_in_the_backward_pass(compile, real_device):
    def function(x, w):
        y = x @ x.T
        with torch.autocast(real_device.type, enabled=False):
            return y.float() @ w

    x, w = torch.ones(4, 4, device=real_device), torch.ones(4, 2, device=real_device)
    with torch.autocast(real_device.type, torch.half):
        y = compile(function)(x, w.requires_grad_())
    (y.sum() * 8192).backward()
    assert w.grad.unique().tolist() == [16 * 8192]  # beyond float16


def test_updates_in_place(compile, device):
    def function(x, total):
        old = total.clone()
        total[1:].add_(x[0, 1:])
        return x.mul_(2) + old, total[:2]

    ours = [torch.randn(3, 4, device=device), torch.randn(4, device=device)]
    theirs = [*map(widened, ours)]
    results = compile(function)(*ours)
    assert_matches([*results, *ours], [*function(*theirs), *theirs])
    assert results[1].data_ptr() == ours[1].data_ptr()


def test_a_lazily_conjugated_input(compile, device):
    z = torch.randn(3, 3, dtype=torch.complex64, device=device)
    torch.testing.assert_close(compile(lambda a: a @ a + a)(z.conj()), (z @ z + z).conj())
    with pytest.raises(df.DistfuseError, match="resolve_conj"):
        compile(lambda a: a.mul_(2j))(z.conj())


def test_outputs_have_eagers_strides_and_aliases(compile, device):
    def function(x):
        y = (x * 2).t()
        return y, y[1:], x * 2, x.clone(), x[:, 1], (x @ x.t()).view(-1), x.t().contiguous()

    x = torch.randn(3, 4, device=device)
    ours, theirs = compile(function)(x), function(x)
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    for group in (ours, theirs):
        owners = [y.untyped_storage().data_ptr() for y in (x, *group)]
        assert [*map(owners.index, owners)] == [0, 1, 1, 3, 4, 0, 6, 7]
    assert_matches(ours, theirs)


def test_no_zeros_are_made_for_an_output_that_the_loss_ignores(compile, device):
    x = torch.randn(6, 7, device=device, requires_grad=True)
    compiled = compile(lambda x: (x.sin().sum(), x.exp()))
    compiled(x)[0].backward()
    assert_matches([x.grad], [x.detach().double().cos()])
    x.grad = None
    sum(y.sum() for y in compiled(x)).backward()
    assert_matches([x.grad], [x.detach().double().cos() + x.detach().double().exp()], scale=1)
    ignoring, using = (plan.count("f32[6, 7] = argument") for plan in compiled.plans[1:])
    assert ignoring == using - 1


def test_an_output_can_be_written_to(compile):
    w = torch.ones(4, 4, requires_grad=True)
    y = compile(lambda w: (w @ w).view(2, 8).clone())(w)
    y.add_(1).sum().backward()
    assert w.grad.unique().tolist() == [8]


def test_checkpointing_saves_less_and_draws_the_same(compile, real_device):
    def block(x, w):
        return F.dropout((x @ w).sin() @ w, 0.5)

    def saved_and_results(function):
        saved = []
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            results = step(compile(function), inputs)
        return sum(x.numel() for x in saved), results

    inputs = [torch.randn(s, device=real_device) for s in [(64, 8), (8, 8)]]
    much, expected = saved_and_results(block)
    little, results = saved_and_results(lambda *xs: checkpoint(block, *xs, use_reentrant=False))
    assert little < much / 2
    assert_matches(results, expected)


def test_a_dropout_mask_is_recomputed_identically(compile, device):
    x, saved = torch.ones(33, 64, device=device).t().requires_grad_(), []
    compiled = compile(lambda x: F.dropout(x, 0.5))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0.9 < y.mean() < 1.1
    assert sum(x.numel() for x in saved) == 2
    assert not torch.equal(compiled(x), y)


def test_inference_mode(compile, real_device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.SiLU())
    model = model.to(real_device).eval()
    with torch.inference_mode():
        x = torch.randn(5, 4, device=real_device)
        compiled = compile(model)
        assert_matches([compiled(x)], [model(x)])
    assert work_in(*compiled.plans).count("Linear") == 1 and not left_to_pytorch(compiled)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x[:, -i - 1],
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: F.cross_entropy(x[:2], i),
    ],
)
def test_an_index_out_of_range_is_an_error(function, compile):
    with pytest.raises(RuntimeError, match=r"test_backend.py:\d+: an index is out of range"):
        compile(function)(torch.ones(4, 4), torch.tensor([1, 4]))


def test_sizes_from_data_are_left_to_pytorch_with_a_warning(compile):
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.warns(UserWarning, match="nonzero at test_backend.py"),
    ):
        assert compile(lambda x: x.nonzero() + 1)(torch.tensor([0, 5, 7])).tolist() == [[2], [3]]


def masked_assignment(x):
    y, mask = torch.zeros_like(x), x > 0
    y[mask] = x[mask].sin()
    return y


def doubled_until_large(x):
    return torch.while_loop(lambda y: y.abs().sum() < 100, lambda y: (y * 2,), (x,))[0]


@pytest.mark.parametrize(
    "function",
    [
        masked_assignment,
        lambda x: x[x > 0].exp().sum(),
        lambda x: x.sin() * (x > 0).sum().item(),
        lambda x: F.embedding(torch.tensor([2, 0, 2], device=x.device), x, sparse=True),
        doubled_until_large,
    ],
)
def test_a_graph_left_to_pytorch_has_gradients(function, compile, real_device):
    x = torch.randn(3, 4, device=real_device)
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch"):
        results = step(compile(function, fullgraph=True), [x])
    torch.testing.assert_close(results, step(function, [x]))


def test_a_checkpoint_left_to_pytorch_draws_the_same(compile, real_device):
    def block(x):
        return F.dropout(x, 0.5)[x > 0]

    x = torch.ones(64, device=real_device, requires_grad=True)
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch"):
        y = compile(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_another_mode_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="ignores 'max-autotune'"):
        y = torch.compile(lambda x: x + 1, backend="distfuse", mode="max-autotune")(torch.ones(1))
    assert y.item() == 2


def test_a_definition_called_in_compiled_code(compile, device):
    x = torch.randn(7, device=device, requires_grad=True)
    fd = define(lambda ops, x: ops.tanh(x), [x])
    check_step(compile(lambda x: fd(x * 2)[0] + 1), lambda x: (x * 2).tanh() + 1, [x])


def test_an_unknown_option_is_refused():
    with pytest.raises(
        Exception, match="the options .explain. and .cuda_graphs., not .'max_autotune'"
    ):
        torch.compile(lambda x: x + 1, backend="distfuse", options={"max_autotune": True})(
            torch.ones(1)
        )


@pytest.mark.gpu
def test_tensors_on_two_devices(compile):
    def function(x, scale):
        return (x * scale).cpu() + 1, x + (scale * 2).cuda()

    check_step(
        compile(function),
        lambda x, s: (x * s + 1, x + s * 2),
        [torch.randn(5).cuda(), torch.tensor(3.0)],
    )


@pytest.mark.gpu
def test_the_backward_pass_frees_what_was_saved_as_it_goes(compile):
    model = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(2048, 2048), nn.Tanh()))).cuda()
    compiled, x = compile(model), torch.randn(2048, 2048, device="cuda")
    for _ in range(2):
        model.zero_grad()
        loss = compiled(x).sum()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 5 * x.nbytes  # the gradients alone take 8


def test_what_is_computed_twice_is_saved_once_but_returned_twice(compile, real_device):
    def function(x, a, b):
        return x.cumsum(0) @ a, x.cumsum(0) @ b, a.sin(), a.sin()

    inputs = [torch.randn(s, device=real_device) for s in [(7, 5), (5, 3), (5, 3)]]
    check_step(compile(function), function, inputs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        *_, first, second = compile(function)(*(x.detach().requires_grad_() for x in inputs))
    assert [x.numel() for x in saved].count(35) == 1
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x.amax(0),
        lambda x: x.min(),
        lambda x: x.median(),
        lambda x: torch.linalg.vector_norm(x, torch.inf, 0),
        lambda x: x[0].scatter_reduce(0, torch.zeros_like(x[1], dtype=torch.int64), x[1], "amax"),
    ],
)
def test_the_gradient_of_a_selection_finds_the_selected_element(
    pick, checkpointed, compile, device
):
    def function(x):
        terms = x.exp()
        return terms + x, pick(terms.sum(1))

    def run(x):
        return checkpoint(function, x, use_reentrant=False) if checkpointed else function(x)

    wide = torch.randn(3, 2, 33).double().requires_grad_()
    x = wide.detach().to(device, torch.float32).requires_grad_()
    assert_matches(
        torch.autograd.grad(compile(run)(x)[1].sum(), x),
        torch.autograd.grad(function(wide)[1].sum(), wide),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(0).values.max(),
        lambda x: x.sort(0).values.amax(1),
        lambda x: torch.var_mean(x, 0)[0].amin(),
    ],
)
def test_a_checkpoint_may_select_from_one_of_several_results(function, compile, device):
    wide = torch.randn(9, 33).double().requires_grad_()
    x = wide.detach().to(device, torch.float32).requires_grad_()
    result = compile(lambda x: checkpoint(function, x, use_reentrant=False))(x)
    assert_matches(
        torch.autograd.grad(result.sum(), x), torch.autograd.grad(function(wide).sum(), wide)
    )


@pytest.mark.parametrize(
    "activation", [lambda h: torch.maximum(h, 0.2 * h), lambda h: h * (h > h.mean())]
)
def test_a_checkpoint_saves_nothing_for_other_comparisons(activation, compile):
    def block(x, w):
        return activation(x @ w).sum()

    x, w, saved = torch.randn(16, 4), torch.randn(4, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compile(lambda x, w: checkpoint(block, x, w, use_reentrant=False))(x, w)
    assert {t.shape for t in saved} == {x.shape, w.shape}
