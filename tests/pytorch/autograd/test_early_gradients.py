"""A linear layer under a scalar loss, in chunks of rows, against eager PyTorch in float64."""

import copy
import io
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfuse as df
from distfuse.pytorch.fx.partition import early_gradients
from tests.pytorch.models import assert_same_gradients
from tests.pytorch.modules import with_reference
from tests.support import assert_matches

WORDS, FEATURES = 1003, 8


@pytest.fixture(autouse=True)
def chunked_at_any_size(monkeypatch):
    monkeypatch.setenv("DISTFUSE_LOGITS", "chunked")


def cross_entropy(logits, labels, **options):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), labels.flatten(), **options)


class LanguageModel(nn.Module):
    """`plain` has tied weights. The other has a bias, a soft cap, label smoothing and a z-loss."""

    def __init__(self, plain=True, words=WORDS):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, FEATURES), nn.Linear(FEATURES, words, not plain)
        self.plain = plain
        if plain:
            self.embed.weight = self.head.weight

    def forward(self, tokens, labels):
        logits = self.head((8 * self.embed(tokens)).tanh())
        if self.plain:
            return cross_entropy(logits, labels), logits
        logits = 2 * (logits / 2).tanh()
        loss = cross_entropy(logits, labels, label_smoothing=0.1)
        return loss + logits.logsumexp(-1).square().mean() / 64, logits


def batch(rows, length, device, words=WORDS):
    tokens, labels = torch.randint(words, (2, rows, length))
    labels[0, :3] = -100
    return tokens.to(device), labels.to(device)


def rows_of_logits(plan):
    """The most rows that the plan holds of anything with a column for each word."""
    shapes = re.findall(r"f\d\d\[([\d, ]+), (?:\d{3,}\]|min\()", plan)
    return max(torch.tensor([*map(int, x.split(","))]).prod().item() for x in shapes)


def both(compiled, reference, given):
    return zip(compiled(*given), reference(*(x.cpu() for x in given)))


@pytest.mark.parametrize(
    ("plain", "backend"),
    [
        (True, "emulator"),
        (False, "torch"),
        *(pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in (True, False)),
    ],
    indirect=["backend"],
)
def test_scaled_and_accumulated_steps_hold_a_quarter_of_the_logits(plain, compile, device):
    model, reference = with_reference(LanguageModel(plain), device)
    compiled = compile(model)
    for factor in (1, 0.3):
        losses, _ = both(compiled, reference, batch(3, 23, device))
        assert_matches([losses[0].detach()], losses[1].detach())
        for loss in losses:
            (factor * loss).backward(retain_graph=True)
            (1000 * loss).backward()
    assert_same_gradients(model, reference)
    assert len(compiled.plans) == 2
    assert max(map(rows_of_logits, compiled.plans)) == 18


def test_logits_are_those_of_the_call_and_have_gradients(compile, real_device):
    model, reference = with_reference(LanguageModel(plain=False), real_device)
    compiled = compile(model)
    losses, logits = both(compiled, reference, batch(4, 8, real_device))
    for loss, net in zip(losses, (model, reference)):
        loss.backward()
        torch.optim.SGD(net.parameters(), 10).step()
        net.zero_grad()
    assert_matches([logits[0].detach().clone()], logits[1].detach())
    for is_chunked in (True, False, False):  # The second read in a row ends the chunks.
        losses, logits = both(compiled, reference, batch(4, 8, real_device))
        assert (type(logits[0]) is not torch.Tensor) == is_chunked
        for loss, x in zip(losses, logits):
            (loss + x[:, 1].square().mean()).backward()
        assert_same_gradients(model, reference)


def test_lazy_logits_work_as_a_tensor_does(compile):
    model = LanguageModel()
    compiled, given = compile(model), batch(4, 8, "cpu")

    def written(x):
        x.mul_(2)[0].zero_()
        return x.unsqueeze_(0).detach()

    def saved(x):
        torch.save(x, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def inferred(x):
        with torch.inference_mode():
            return x.softmax(-1)

    def assigned(x):
        x.data = x.data[1:] * 2
        return x.detach()

    def given_away(x):
        (other := torch.zeros(1)).data = x
        return other + 1

    def through_a_definition(x):
        with df.FusionDefinition() as fd:
            fd.add_output(fd.ops.sin(fd.from_pytorch(x)))
        return torch.autograd.grad(fd(x)[0].sum(), model.head.weight)[0]

    for use in (
        written,
        assigned,
        given_away,
        through_a_definition,
        lambda x: x.share_memory_().detach(),
        lambda x: torch.empty(0).set_(x.untyped_storage()),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
        lambda x: torch.compile(lambda y: -y, backend="aot_eager")(x.detach()),
        saved,
        inferred,
        lambda x: torch.from_numpy(x.detach().numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: torch.cat([x, x.data]),
        lambda x: torch.autograd.grad(x.square().sum(), model.head.weight)[0],
        torch.compile(lambda x: x.argmax(-1), backend="aot_eager", fullgraph=True),
        lambda x: torch.autograd.grad(compile(torch.sin)(x).sum(), model.head.weight)[0],
    ):
        compiled(*given)  # A read in every other call leaves the chunks on.
        logits = compiled(*given)[1]
        assert type(logits) is not torch.Tensor
        torch.testing.assert_close(use(logits), use(model(*given)[1]), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_around_the_call_gets_the_same_saved_tensors(compile):
    model, reference = with_reference(LanguageModel(), "cpu")
    compiled = compile(model)
    for _ in range(3):
        given = batch(4, 8, "cpu")
        for loss, logits in (checkpoint(compiled, *given, use_reentrant=False), reference(*given)):
            (loss + logits.square().mean()).backward()
    assert_same_gradients(model, reference)


def test_a_mean_over_only_ignored_labels_has_no_gradient(compile, device):
    def loss(x, weight, labels):
        return cross_entropy(x @ weight.T, labels, reduction="sum")

    leaves = [torch.randn(*s, FEATURES, device=device).requires_grad_() for s in ((4, 8), (WORDS,))]
    labels = torch.full((4, 8), -100, device=device)
    for f in (loss, compile(loss)):
        gradients = torch.autograd.grad(f(*leaves, labels) / (labels >= 0).sum(), leaves)
        assert not any(x.any() for x in gradients)


def test_autocast_with_changing_lengths(compile, real_device):
    model, reference = with_reference(LanguageModel(words=1024), real_device)
    compiled, eager = compile(model, dynamic=True), copy.deepcopy(model)
    for length in (40, 27, 2):
        given = batch(3, length, real_device, 1024)
        with torch.autocast(real_device.type, torch.bfloat16):
            (loss, logits), (eager_loss, eager_logits) = compiled(*given), eager(*given)
        for x in (loss, eager_loss, reference(*(x.cpu() for x in given))[0]):
            (x / 3).backward()
        ours, theirs = (
            x.head.weight.grad.cpu() - reference.head.weight.grad for x in (model, eager)
        )
        assert ours.norm() <= 1.5 * theirs.norm()
    torch.testing.assert_close(logits, eager_logits)
    assert "AddMatmul" in compiled.plans[0]


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


@pytest.mark.parametrize(
    ("change", "dtype", "factor"),
    [(Clipped.apply, torch.float32, 1000), (torch.clone, torch.float16, 2**15)],
    ids=["not_linear", "would_underflow"],
)
def test_gradients_that_cannot_be_scaled_afterwards(change, dtype, factor, compile):
    def loss(x, weight, labels):
        return cross_entropy(change(x @ weight.T), labels) / 2**10

    x, weight = (torch.randn(*s, FEATURES).to(dtype).requires_grad_() for s in ((4, 8), (WORDS,)))
    labels = batch(4, 8, "cpu")[1]
    ours, theirs = (
        torch.autograd.grad(f(x, weight, labels) * 2**10 * factor, (x, weight))
        for f in (compile(loss), loss)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-3 * theirs[1].abs().max().item())


def test_a_wrong_setting_is_named(compile, monkeypatch):
    monkeypatch.setenv("DISTFUSE_LOGITS", "yes")
    with pytest.raises(
        Exception, match="DISTFUSE_LOGITS is .yes.. Set it to auto, chunked or whole"
    ):
        compile(LanguageModel())(*batch(4, 8, "cpu"))


@pytest.mark.gpu
def test_large_logits_are_chunked_by_default(compile, monkeypatch):
    def loss(x, weight, labels):
        return cross_entropy(logits := F.linear(x, weight), labels), logits

    monkeypatch.delenv("DISTFUSE_LOGITS")
    x, weight = (torch.randn(*s, 256, device="cuda") / 4 for s in ((4, 2048), (128256,)))
    leaves = [y.bfloat16().requires_grad_() for y in (x, weight)]
    labels = batch(4, 2048, "cuda", len(weight))[1]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours, logits = compile(loss)(*leaves, labels)
    gradients = torch.autograd.grad(ours, leaves)
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 2
    wide = [y.detach().float().requires_grad_() for y in leaves]
    for got, wanted in zip(gradients, torch.autograd.grad(loss(*wide, labels)[0], wide)):
        assert (got - wanted).norm() < 2**-7 * wanted.norm()


@pytest.mark.gpu
def test_a_captured_step_renews_its_logits(compile):
    model, reference = with_reference(LanguageModel(), "cuda")
    compiled, given = compile(model), batch(4, 8, "cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compiled(*given)[0].backward()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss, logits = compiled(*given)
        loss.backward()
    for _ in range(2):
        given[0].random_(WORDS)
        graph.replay()
        assert_matches([logits.detach().clone()], reference(*(x.cpu() for x in given))[1].detach())


def test_a_parallelised_model_on_one_rank(real_device):
    model, reference = with_reference(LanguageModel(), real_device)
    rows = df.DeviceMesh([0], names=["dp"]).sharding("dp", None)
    df.parallelize(model, inputs={"tokens": rows, "labels": rows})
    losses, logits = both(model, reference, batch(4, 16, real_device))
    for loss in losses:
        (loss / 3).backward()
    assert_same_gradients(model, reference)
    assert rows_of_logits(model.explain()) == 16
    for net in (model, reference):
        torch.optim.SGD(net.parameters(), 10).step()
    assert_matches([logits[0].detach().clone()], logits[1].detach())


@pytest.mark.parametrize(
    ("weight", "fully_shard", "rows", "is_chunked"),
    [
        (("tp", None), None, 32, True),
        ((None, None), "dp", 32, True),
        (("tp", None), None, 4, False),  # All ranks' logits together are large, but not one's.
        ((None, None), None, 32, False),
        ((None, "tp"), None, 32, False),
    ],
)
def test_which_shardings_have_chunks_by_default(weight, fully_shard, rows, is_chunked, monkeypatch):
    monkeypatch.delenv("DISTFUSE_LOGITS")
    add = early_gradients.add
    monkeypatch.setattr(early_gradients, "add", lambda *x: sys.exit(add(*x) is not None))
    mesh = df.DeviceMesh([[0, 1], [2, 3]], names=["dp", "tp"])
    with torch.device("meta"):
        model, tokens = LanguageModel(words=2**16), torch.zeros(rows, 2048, dtype=torch.long)
    given, shardings = {"tokens": tokens, "labels": tokens}, {"*.weight": mesh.sharding(*weight)}
    inputs = dict.fromkeys(given, mesh.sharding("dp", None))
    with pytest.raises(SystemExit, match=str(is_chunked)):  # which spares the planning
        df.plan(model, given, shardings=shardings, inputs=inputs, fully_shard=fully_shard)


@pytest.mark.mpi
@pytest.mark.parametrize(("dp", "tp", "plain"), [(1, 2, False), (2, 2, True)])
def test_sharded_rows_and_words(dp, tp, plain, mesh_of, communicator):
    mesh, device = mesh_of(dp, tp), communicator.device
    model, reference = with_reference(LanguageModel(plain), device)
    rows, words = mesh.sharding("dp", None), {"*.weight": mesh.sharding("tp", None)}
    df.parallelize(
        model,
        words if plain else words | {"head.bias": mesh.sharding("tp")},
        inputs={"tokens": rows, "labels": rows},
        fully_shard="dp" if dp > 1 else None,
    )
    with model.no_sync():
        for loss in next(both(model, reference, batch(5, 32, device))):
            (loss / 3).backward()
    assert not re.search(r"ReduceScatter\[dp", model.explain())
    losses, logits = both(model, reference, batch(5, 32, device))
    for loss in losses:
        (loss / 3).backward()
    assert_matches([losses[0].detach()], losses[1].detach())
    assert_same_gradients(model, reference)
    assert rows_of_logits(model.explain()) == 40 // dp
    for net in (model, reference):
        torch.optim.SGD(net.parameters(), 10).step()
        net.zero_grad()
    assert_matches([logits[0].detach().clone()], logits[1].detach())
    for _ in range(2):  # The first has a gradient for lazy logits, and the second for whole ones.
        for loss, x in zip(*both(model, reference, batch(5, 32, device))):
            (loss + x[:, 1].square().mean()).backward()
    assert_same_gradients(model, reference)
