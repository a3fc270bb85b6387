"""Microbatches give the whole batch's loss and gradients, or an error. One rank shows that."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import distfuse as df
from distfuse.ir.errors import DefinitionError
from tests.pytorch.pipelines import assert_same_step, device, with_reference

slow = pytest.mark.slow


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.linear, self.norm, self.loss = nn.Linear(4, 5), nn.BatchNorm1d(5), loss
        self.register_buffer("weights", torch.rand(5))

    def forward(self, x, y):
        return self.loss(self, self.linear(x), y)


def step(loss, microbatches=3):
    mesh = df.DeviceMesh([0])
    options = {"inputs": {"x": mesh.sharding(None)}, "microbatches": microbatches}
    model, reference = with_reference(Head(loss).double(), **options)
    x = torch.randn(6, 4, dtype=torch.float64, device=device())
    assert_same_step(
        model, reference, x, torch.tensor([-100, -100, 1, -100, 4, 2], device=device())
    )


def several_terms(m, h, y):
    """Each term has another divisor, and one has no examples. The norm gets no gradient."""
    mask = (y > 1).to(h.dtype)
    total = torch.zeros((), dtype=h.dtype, device=h.device)
    total += F.cross_entropy(h, y, m.weights, label_smoothing=0.1)
    total += (h.square().sum(1) * mask).sum() / mask.sum().clamp(min=1)
    total += (
        h.type_as(m.norm.bias).logsumexp(1).mean() + h.tanh().sum() / len(h) + 0.1 * h.sin().sum()
    )
    return total + m.linear.weight.square().sum() + 1


def own_label(m, h, y):
    return (h[torch.arange(len(h), device=h.device), y.clamp(min=0)] * (y - y.max())).mean()


def sorted_and_restored(m, h, y):
    order = h.flatten().argsort()
    return (h[order // 5].sum(1).tanh()[order.argsort()].view(-1, 5) * h).mean()


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm(dim=ctx.dim, keepdim=True), None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, limit):
        ctx.limit = limit
        ctx.save_for_backward(weight)
        return weight.sign()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.limit:
            return gradient.clamp(-ctx.limit, ctx.limit), None
        return gradient.masked_fill(ctx.saved_tensors[0] > 0, 0), None


class WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


@torch.library.custom_op("pipeline_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, gradient: 2 * gradient)


def flexible(m, h, y):
    x = h.detach()[:, None, :, None].expand(-1, 1, 5, 16).contiguous()  # CPUs have no backward.
    return (flex_attention(x, x, x)[:, 0, :, 0] * h).mean()


EXACT = {
    "several terms": several_terms,
    "own label": own_label,
}
EXACT_TOO = {
    "sorted and restored": sorted_and_restored,
    "own backward": lambda m, h, y: Normalised.apply(h, 1).square().mean(),
    "straight through": lambda m, h, y: (h * Rounded.apply(m.linear.bias, 0)).mean(),
    "mapped weights": lambda m, h, y: (h * torch.vmap(torch.norm)(m.linear.weight)).mean(),
    "sum": lambda m, h, y: F.cross_entropy(h, y, reduction="sum"),
    "nll": lambda m, h, y: F.nll_loss(h.log_softmax(1), y),
    "probabilities": lambda m, h, y: F.cross_entropy(h, h.detach().cos().softmax(1)),
    "mse": lambda m, h, y: F.mse_loss(h, y[:, None].expand_as(h).to(h.dtype)),
    "bce": lambda m, h, y: F.binary_cross_entropy_with_logits(h[:, 0], (y > 0).to(h.dtype)),
    "batchmean": lambda m, h, y: F.kl_div(h, h.detach().softmax(1), reduction="batchmean"),
    "by axis": lambda m, h, y: (h.mean(0) * m.weights).sum(),
    "matmul": lambda m, h, y: (h.T @ h).mean(),
    "stacked": lambda m, h, y: torch.stack([h.mean(), h.square().sum()]).mean(),
    "checkpoint": lambda m, h, y: checkpoint(torch.tanh, h, use_reentrant=False).mean(),
    "batch second": lambda m, h, y: (h.T.reshape(-1).tanh().view(5, -1).T * h).mean(),
    "filled": lambda m, h, y: torch.zeros_like(h).index_add(1, m.weights.long(), h).square().mean(),
    "frozen norm": lambda m, h, y: F.batch_norm(h, m.norm.running_mean, m.weights).square().mean(),
    "number": lambda m, h, y: (h * h.shape[0] ** -0.5).square().mean(),
}
COUPLED = {
    "batch norm": (lambda m, h, y: m.norm(h).square().mean(), "writes to"),
    "centred": (lambda m, h, y: (h - h.mean(0)).square().mean(), "sub at .* gives that sum back"),
    "root": (lambda m, h, y: h.square().mean().sqrt(), "sqrt at .* not linear"),
    "product": (lambda m, h, y: h.mean() * h.sum(), "mul at .* not linear"),
    "contrastive": (lambda m, h, y: (h @ h.T).logsumexp(1).mean(), "matmul at .* combines"),
    "softmax": (lambda m, h, y: h.softmax(0).square().mean(), "softmax at .* combines"),
    "neighbours": (lambda m, h, y: (h * h.roll(1, 0)).mean(), "roll at .* combines"),
    "first": (lambda m, h, y: h[0].sum(), "getitem at .* combines"),
    "loop": (lambda m, h, y: sum(x.sum() for x in h), "loop over the examples"),
    "place": (lambda m, h, y: (h[:, 0] * torch.arange(len(h)).to(h)).mean(), "place in the batch"),
    "scrambled": (lambda m, h, y: (h.T.flatten() * h.flatten()).mean(), "mul at .* combines"),
    "two sorts": (lambda m, h, y: (h[:, 0].sort()[0] * h[:, 1].sort()[0]).mean(), "combines"),
    "clamped gradient": (
        lambda m, h, y: (h * Rounded.apply(m.linear.bias, 0.01)).mean(),
        "backward pass that",
    ),
    "by frequency": (
        lambda m, h, y: F.embedding(y % 5, m.linear.weight, scale_grad_by_freq=True).mean(),
        "embedding at .* combines",
    ),
    "custom": (lambda m, h, y: twice(h).mean(), "twice at .* not known"),
    "mapped": (
        lambda m, h, y: torch.vmap(torch.tanh)(h).mean(),
        "vmap at .* not known",
    ),
}
COUPLED_TOO = {
    "flex_attention": (flexible, "flex_attention at .* not known"),
    "hidden loss": (lambda m, h, y: WithLoss.apply(h, h.mean()).mean(), "backward pass that"),
    "statistics": (lambda m, h, y: F.batch_norm(h, None, None, training=True).sum(), "combines"),
    "backward": (lambda m, h, y: Normalised.apply(h, 0).square().mean(), "backward pass that"),
    "first row": (lambda m, h, y: h.scatter(1, m.weights.long()[None], 0.0).mean(), "combines"),
    "renorm": (lambda m, h, y: h.renorm(2, 1, 0.1).mean(), "renorm at .* not known"),
    "maximum": (lambda m, h, y: h.max(), "combines"),
    "variance": (lambda m, h, y: h.var(0).sum(), "combines"),
    "halves": (lambda m, h, y: torch.mul(*h.chunk(2)).mean(), "combines|exactly"),
    "shifted": (lambda m, h, y: (h[1:] - h[:-1]).square().mean(), "combines"),
    "flipped": (lambda m, h, y: (h * h.flip(0)).mean(), "combines"),
    "running": (lambda m, h, y: h.cumsum(0).mean(), "combines"),
    "looked up": (lambda m, h, y: (h[y.clamp(min=0)] * h).mean(), "combines"),
    "triangle": (lambda m, h, y: h.tril().mean(), "combines"),
    "attention": (
        lambda m, h, y: F.scaled_dot_product_attention(*[h[None, None]] * 3).mean(),
        "combines",
    ),
    "shared noise": (lambda m, h, y: (h * torch.rand_like(m.weights)).mean(), "all examples share"),
    "in a checkpoint": (
        lambda m, h, y: checkpoint(lambda h: h - h.mean(0), h, use_reentrant=False).square().mean(),
        "not linear",
    ),
    "written": (lambda m, h, y: h.clone().sub_(h.mean(0)).square().mean(), "not linear"),
    "pseudo-labels": (lambda m, h, y: F.cross_entropy(h, h.argmax(1), m.weights), "not linear"),
}


@pytest.mark.parametrize("name", [*EXACT, *(pytest.param(x, marks=slow) for x in EXACT_TOO)])
def test_the_loss_is_the_whole_batchs(name):
    step((EXACT | EXACT_TOO)[name])


@pytest.mark.parametrize("name", [*COUPLED, *(pytest.param(x, marks=slow) for x in COUPLED_TOO)])
def test_examples_that_meet_are_an_error(name):
    loss, message = (COUPLED | COUPLED_TOO)[name]
    with pytest.raises(DefinitionError, match=f"Microbatches would change the result.*({message})"):
        step(loss)


def test_a_microbatch_of_one_example_keeps_its_axis():
    step(lambda m, h, y: h[..., None].squeeze().squeeze(0).softmax(1).square().mean(), 6)


def test_a_hook_that_would_see_a_part_of_a_gradient_is_an_error():
    inputs = {"x": df.DeviceMesh([0]).sharding(None)}
    model = df.parallelize(Head(lambda m, h, y: h.mean()), inputs=inputs, microbatches=2)
    model.linear.bias.register_hook(torch.sign)
    with pytest.raises(DefinitionError, match=r"linear\.bias has a gradient hook"):
        model.forward_backward(torch.ones(4, 4), None)


def test_a_call_that_is_not_captured_is_an_error():
    with torch.compiler.set_stance("force_eager"), pytest.raises(DefinitionError, match="is off"):
        step(lambda m, h, y: h.mean())


def test_one_microbatch_takes_any_model():
    step(lambda m, h, y: m.norm(h).square().mean().sqrt(), microbatches=1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, h, y: None, "returns none"),
        (lambda m, h, y: h, "a tensor with axes"),
        (
            lambda m, h, y: h.sum() if h.sum() > 0 else h.mean(),
            "test_microbatches.py.*\n.*one graph",
        ),
        (lambda m, h, y: setattr(m, "kept", h) or h.sum(), "keeps a tensor"),
    ],
)
def test_what_forward_backward_refuses(loss, message):
    with pytest.raises(DefinitionError, match=message):
        step(loss)
