"""A model that is cut into stages acts as the whole one does in eager PyTorch."""

import copy
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import distfuse as df
from distfuse.ir.errors import DistfuseError, ShardingError
from distfuse.pytorch.parallel.pipeline.execution import Execution
from tests.pytorch.pipelines import (
    assert_same_gradients,
    assert_same_step,
    device,
    held,
    meshes,
    tokens,
    with_reference,
)

slow, mpi = pytest.mark.slow, pytest.mark.mpi(min_size=2)
ON_TWO, ON_FOUR = pytest.mark.slow(ranks=4), pytest.mark.slow(ranks=2)


class Net(nn.Module):
    """It has tied weights, a skip connection over all layers, and a layer that is not called."""

    def __init__(self, layers=4, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(64, 6)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(layers))
        self.unused, self.dropout = nn.Linear(6, 6), dropout
        self.head = nn.Linear(6, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels=None):
        x = first = self.embed(input_ids)
        for layer in self.layers:
            x = x + F.dropout(layer(x), self.dropout).tanh()
        logits = self.head(x * first)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def halves():
    first, second = meshes(2)
    return {"embed": first, "layers.[01]": first, "*": second}


def pipelined(model=None, stages=None, **options):
    stages = stages or halves()
    rows = next(iter(stages.values())).sharding("dp")
    options = {"inputs": {"*": rows}, "microbatches": 3} | options
    return with_reference((model or Net()).double(), stages=stages, **options)


def assert_same_state(model, reference):
    assert_close(df.full_state_dict(model), reference.state_dict(), check_device=False)


def train(model, reference, optimizers, steps=2):
    for _ in range(steps):
        assert_same_step(model, reference, **tokens(6))
        norms = [nn.utils.clip_grad_norm_(x.parameters(), 0.5) for x in (model, reference)]
        assert norms[0].item() == pytest.approx(norms[1].item()) and norms[1] > 0.5
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, reference)


@mpi
@ON_FOUR
def test_training_and_checkpoints(communicator, mpi_tmp_path):
    """On four ranks, each stage is also fully sharded."""
    model, reference = pipelined(fully_shard="dp")
    is_first = communicator.rank() < communicator.size() // 2
    own = ("embed", "layers.0", "layers.1") if is_first else ("layers.2", "layers.3", "unused")
    assert {name.rpartition(".")[0] for name in held(model)} == {*own}
    optimizers = [torch.optim.AdamW(x.parameters(), 0.1) for x in (model, reference)]
    train(model, reference, optimizers)
    assert model.unused.weight.grad is None
    assert "mesh 0 sends embed.weight to the meshes [1]" in model.explain()
    state = df.full_state_dict(model)
    assert state["head.weight"] is state["embed.weight"]

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    def restore(model, optimizer, folder):
        dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
        named = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **named)

    (everyone,) = meshes(1)
    inputs = {"*": everyone.sharding("dp")}
    flat = df.parallelize(Net().double().to(device()), inputs=inputs, fully_shard="dp")
    for x in (model, flat, reference):
        x.unused.requires_grad_(False)
    flat_optimizer = torch.optim.AdamW(flat.parameters(), 0.1)
    dcp.save(state_of(model, optimizers[0]), checkpoint_id=mpi_tmp_path / "stages")
    restore(flat, flat_optimizer, mpi_tmp_path / "stages")
    assert_same_state(flat, reference)
    dcp.save(state_of(flat, flat_optimizer), checkpoint_id=mpi_tmp_path / "flat")
    for x in model.parameters():
        nn.init.zeros_(x)
    optimizers[0] = torch.optim.AdamW(model.parameters(), 0.1)
    restore(model, optimizers[0], mpi_tmp_path / "flat")
    train(model, reference, optimizers, steps=1)


@mpi
@ON_TWO
def test_interleaved_stages_with_few_and_uneven_microbatches(communicator):
    own = meshes(communicator.size())
    stages = {f"layers.{k}": own[k % len(own)] for k in range(4)} | {"*": own[0]}
    model, reference = pipelined(stages=stages, microbatches=3)
    for shape in [(7, 8), (2, 5)]:
        assert_same_step(model, reference, **tokens(*shape))


@mpi
@ON_TWO
def test_plain_calls(communicator):
    model, reference = pipelined()
    given = tokens(4)
    for x in (model, reference):
        x(given["input_ids"]).square().mean().backward()
    assert_same_gradients(model, reference)
    with torch.no_grad():
        loss = model(**given)
        if communicator.rank() == 0:  # A scalar needs no other rank.
            assert_close(loss, reference(**given))
    with torch.inference_mode():
        x = torch.randn(2, 6, dtype=torch.float64, device=device())
        for k in (0, 3):
            assert_close(model.layers[k](x).clone(), reference.layers[k](x))
    with pytest.raises(DistfuseError, match="one backward pass"):
        torch.autograd.grad(model.layers[0](x := x.clone().requires_grad_()).sum(), x)


@pytest.mark.mpi(min_size=4)
@slow
def test_accumulation_sums_the_gradients_once(communicator):
    model, reference = pipelined()
    given = tokens(12)
    rows = df.DeviceMesh([[0, 1], [2, 3]], ("pp", "dp")).sharding("dp", None)
    own = df.from_local(given["input_ids"].chunk(2)[communicator.rank() % 2], rows)

    def bytes_sent():
        return int(re.search(r"collectives: \d+ on ([\d,]+)", model.explain())[1].replace(",", ""))

    with model.no_sync():
        model.forward_backward(own, labels=given["labels"])
    without_sums = bytes_sent()
    reference(**given).backward()
    assert_same_step(model, reference, **given)
    layers = sum(x.nbytes for x in reference.layers[:2].parameters())
    tied = reference.embed.weight.nbytes  # It may be cheaper to gather the few tokens instead.
    assert bytes_sent() - without_sums in (layers, layers + tied)


@mpi
@ON_TWO
def test_a_rank_holds_the_activations_of_few_microbatches(communicator, monkeypatch):
    own = meshes(communicator.size())
    stages = {f"layers.{k}": own[k * len(own) // 4] for k in range(4)}
    model, _ = pipelined(stages={"embed": own[0], **stages, "*": own[-1]}, microbatches=12)
    most, forward = [], Execution._forward

    def counting(self, *action):
        forward(self, *action)
        most.append(len(self._passes))

    monkeypatch.setattr(Execution, "_forward", counting)
    model.forward_backward(**tokens(12))
    assert len(most) == 12 and max(most) == communicator.size() - communicator.rank()


class Irregular(nn.Module):
    """Its second stage starts with a write, and gets a transposed tensor and one of integers."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.second = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6))
        self.last, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)

    def forward(self, x):
        h = self.first(self.frozen(x))
        turned, best = (2 * h).T, h.argmax(1)
        y = self.norm(checkpoint(self.last, self.second(h), use_reentrant=False))
        return (y * h).mean() + turned.T.view(-1).sin().sum() + F.cross_entropy(y, best)


@mpi
@ON_TWO
def test_writes_buffers_and_the_gradient_of_an_argument(monkeypatch):
    # Its checkpoint is in one stage, whose ranks must not change how Dynamo chooses its graphs.
    monkeypatch.delattr("distfuse._dynamo.prefer_oldest_captures")
    a, b = meshes(2)
    stages = {"first": a, "frozen": a, "last": a, "*": b}
    model, reference = pipelined(Irregular(), stages, microbatches=1)
    x = torch.randn(4, 6, dtype=torch.float64, device=device())
    ours, theirs = (x.clone().requires_grad_() for _ in range(2))
    assert_close(model.forward_backward(ours), expected := reference(theirs))
    expected.backward()
    assert_close(ours.grad, theirs.grad)
    assert_same_gradients(model, reference)
    assert_same_state(model, reference)


class Mapped(nn.Module):
    """`flex_attention` makes its mask under `vmap`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, *, is_across=False):
        if is_across:
            return torch.vmap(lambda row: self.second(self.first(row)))(x).mean()
        h = torch.vmap(self.second)(torch.vmap(self.first)(x))
        return (flex_attention(*[h.detach()] * 3) * h).mean()  # CPUs have no backward for it.


@mpi
@slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_vmap_within_a_stage():
    a, b = meshes(2)
    model, reference = with_reference(Mapped(), stages={"first": a, "*": b})
    assert_same_step(model, reference, x := torch.randn(2, 1, 4, 16, device=device()))
    with pytest.raises(DistfuseError, match="A stage ends inside vmap"):
        model.forward_backward(x, is_across=True)


@mpi
@slow
def test_dropout_leaves_the_ranks_generators_in_step(communicator):
    model, _ = pipelined(Net(dropout=0.5))
    given = tokens(6)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses += [model.forward_backward(**given).item() for _ in range(2)]
    assert losses[:2] == losses[4:] and len({*losses}) == 4
    model.forward_backward(**tokens(6))  # which checks that all ranks have drawn the same batch


@mpi
@pytest.mark.gpu
def test_cuda_graphs_serve_several_microbatches_in_flight():
    model, reference = pipelined(cuda_graphs=True, microbatches=6)
    train(model, reference, [torch.optim.AdamW(x.parameters(), 0.1) for x in (model, reference)], 5)


OPTIMIZERS = {
    "foreach": lambda xs: torch.optim.AdamW(xs, 0.1, foreach=True),
    "fused": lambda xs: torch.optim.AdamW(xs, 0.1, fused=True),
    "sgd": lambda xs: torch.optim.SGD(xs, 0.1, momentum=0.9, foreach=True),
    "adafactor": lambda xs: torch.optim.Adafactor(xs, 0.1),
    "rmsprop": lambda xs: torch.optim.RMSprop(xs, 0.01),
}


@mpi
@ON_TWO
def test_optimisers_and_what_scripts_do_between_steps():
    model, reference = pipelined()
    for make in OPTIMIZERS.values():
        train(model, reference, [make(x.parameters()) for x in (model, reference)])
    found = []
    for x in (model, reference):
        x.forward_backward(**tokens(6)) if x is model else None
        torch.manual_seed(1)
        first, last = x.layers[0], x.layers[3]
        nn.init.normal_(first.weight)
        with torch.no_grad():
            last.weight.copy_(first.weight.T * 2)
            last.bias[1:3] = 7
            first.bias.data = torch.ones_like(last.bias) + torch.arange(6, device=device())
        norms = [y.norm().item() for y in x.parameters()]
        found.append((norms, first.weight[1, 2].item(), torch.equal(first.bias, last.bias)))
    assert_close(*found)
    assert_same_state(model, reference)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_close(whole, reference.state_dict())
    for x in (model, reference):
        x.zero_grad()
        weight = x.layers[1].weight
        penalty = (weight.full_tensor() if x is model else weight).sin().sum()
        (penalty + sum(y.square().sum() for y in x.parameters())).backward()
    assert_same_gradients(model, reference)
    assert_same_state(copy.deepcopy(model), reference)
    model.load_state_dict((fresh := Net().double()).state_dict())
    assert_same_state(model, fresh)


@mpi
@slow
def test_a_compiled_step_and_the_gradient_scaler():
    model, reference = pipelined()
    ours, theirs = (torch.optim.AdamW(x.parameters(), 0.1) for x in (model, reference))
    ours.step = torch.compile(ours.step, backend="distfuse")
    train(model, reference, [ours, theirs])
    scaler = torch.amp.GradScaler(device().type)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(model(**tokens(6))).backward()
    model.layers[3].bias.grad.fill_(torch.inf)
    scaler.step(optimizer)  # Every stage must skip it.
    assert_same_state(model, reference)


@mpi
@ON_TWO
def test_a_meta_model_is_never_whole():
    with torch.device("meta"):
        model = Net()
    torch.manual_seed(0)
    df.parallelize(model, stages=halves())
    torch.manual_seed(0)
    with torch.device(device()):
        assert_same_state(model, Net())
    assert len(held(model)) < 7


@mpi
def test_bad_stages_are_errors_on_every_rank(communicator):
    a, b = meshes(2)
    (whole,) = meshes(1)
    beyond = df.DeviceMesh([rank + communicator.size() for rank in a.ranks], ["dp"])
    for stages, message in [
        ({"layer.0": a, "*": b}, "'layer.0' matches no submodule.*layers"),
        ({"embed": a, "layers": b}, r'no mesh for unused.weight, .* End it with "\*"'),
        ({"*": b, "embed": a}, "'embed' gets no parameter"),
        ({"embed": whole, "*": b}, "same axes on different ranks"),
        ({"embed": a, "*": meshes(2, "tp")[1]}, "same axes on different ranks"),
        ({"embed": a, "*": beyond}, "must have the job's"),
        ({"*": a}, "must have the job's"),
        ({}, "no mesh for"),
    ]:
        with pytest.raises(ShardingError, match=message):
            df.parallelize(Net(), stages=stages)
    for options, kind, message in [
        ({"stages": {"*": 0}}, TypeError, "patterns to DeviceMeshes"),
        ({"microbatches": 0}, ValueError, "positive integer"),
        ({"fully_shard": "pp"}, ShardingError, "no axis of the stages"),
        ({"inputs": {"labels": whole.sharding("dp")}}, ShardingError, "'labels' is sharded over"),
    ]:
        with pytest.raises(kind, match=message):
            df.parallelize(Net(), **{"stages": halves()} | options)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.scale = nn.Linear(3, 3), nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return (self.first(x) * self.scale).square().mean()


def tempered(*shardings):
    """Returns a small pipeline, its reference, and a batch."""
    first, second = meshes(2)
    stages = {"first": first, "*": second}
    model, reference = with_reference(Tempered().double(), *shardings, stages=stages)
    return model, reference, torch.randn(4, 3, dtype=torch.float64, device=device())


@mpi
@ON_TWO
def test_a_scalar_parameter():
    model, reference, x = tempered()
    assert model.scale.shape == ()
    assert_same_step(model, reference, x)
    assert_same_state(model, reference)


@mpi
@ON_TWO
def test_a_pass_for_some_weights_is_refused():
    model, reference, x = tempered()
    accumulated = []
    for each in (model, reference):
        each.first.weight.register_hook(lambda gradient: 2 * gradient)
    model.first.weight.register_post_accumulate_grad_hook(accumulated.append)
    for chosen in model.first.parameters():
        with pytest.raises(DistfuseError, match="one backward pass"):
            model(x).backward(inputs=[chosen])
    with pytest.raises(DistfuseError, match="one backward pass"):
        torch.autograd.grad(model(x), model.scale, allow_unused=True)
    for each in (model, reference) * 2:
        each(x).backward()
    assert_same_gradients(model, reference)
    assert len(accumulated) == (2 if model.first.weight.to_local().numel() else 0)


@mpi
@ON_TWO
def test_compiled_clipping_sees_all_stages():
    model, reference, x = tempered()
    assert_same_step(model, reference, x)
    clip = torch.compile(nn.utils.clip_grad_norm_, backend="distfuse")
    norm = clip([*model.parameters()], 0.01)
    assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.01))
    assert_same_gradients(model, reference)


@mpi
@ON_TWO
def test_a_pruning_mask_stays_with_its_weight():
    model, reference, x = tempered()
    for each in (model, reference):
        prune.l1_unstructured(each.first, "weight", 4)
    assert_same_step(model, reference, x)


@mpi
@ON_TWO
def test_a_change_of_shape_in_place_reaches_the_other_stages():
    model, reference, _ = tempered()
    ours, theirs = (x.first.weight.detach()[:2].clone() for x in (model, reference))
    assert_close(ours.quantile(0.3).full_tensor(), theirs.quantile(0.3))  # It calls `squeeze_`.
    assert_close(ours.t_().unsqueeze_(0).full_tensor(), theirs.t_().unsqueeze_(0))


@pytest.mark.mpi(min_size=4)
@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_tensor_made_from_one_stages_weight_is_read_by_another(is_buffer):
    """The ranks that lack the weight cannot tell how such a tensor is sharded."""
    first, _ = meshes(2)
    model, reference, x = tempered({"first.weight": first.sharding(None, "dp")})
    for each in (model, reference):
        made = each.first.weight.detach().sum(int(is_buffer))  # a partial sum, or in shards
        each.shift = nn.Buffer(made) if is_buffer else nn.Parameter(made)
        each.register_forward_hook(lambda m, _, y: (y * m.shift).cumsum(0).sum())
    assert_same_step(model, reference, x)
