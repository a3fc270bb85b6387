"""Dynamo's capture of a parallelised model: few graphs, and shards that survive graph breaks."""

import copy
import gc
import logging
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import distfuse as df
from benchmarks.traffic import group_calls
from distfuse.runtime.jit.fusion import Fusion
from tests.pytorch import models
from tests.pytorch.models import (
    assert_same_gradients,
    batch_for,
    column_then_row,
    mlp,
    tensor_parallel,
    whole,
)
from tests.pytorch.modules import Function, check_step, rows, with_reference
from tests.support import assert_matches, widened

pytestmark = pytest.mark.mpi


@pytest.fixture
def device(communicator):
    return communicator.device


@pytest.fixture
def captures():
    first = counters["stats"]["unique_graphs"]
    return lambda: counters["stats"]["unique_graphs"] - first


class Net(nn.Module):
    """Two layers, and `step(self, x)` as its `forward`."""

    def __init__(self, step):
        super().__init__()
        self.step, self.a, self.b = step, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.step(self, x)


def by_row(step, mesh, device, **options):
    model, reference = with_reference(Net(step), device)
    return df.parallelize(model, inputs={"x": mesh.sharding("dp", None)}, **options), reference


def test_padded_batches_of_any_length_take_two_captures(captures, mesh_of, device):
    mesh, model = mesh_of(dp=2), models.llama(num_hidden_layers=1).to(device)
    reference, by_batch = copy.deepcopy(model).cpu().double(), mesh.sharding("dp", None)
    df.parallelize(model, inputs={"*_ids": by_batch, "labels": by_batch}, fully_shard="dp")
    for length in (9, 13, 16, 21):
        batch = batch_for(model, device, length=length, masked=True)
        ours, theirs = model(**batch).loss, reference(**{k: x.cpu() for k, x in batch.items()}).loss
        assert_matches([ours.detach()], theirs.detach().double())
        ours.backward(), theirs.backward()
    assert_same_gradients(model, reference)
    assert captures() <= 2 + (device.type == "cuda")  # where attention pads its mask


def test_generate_takes_two_captures_for_single_prompts_and_two_for_batches(
    captures, mesh_of, device
):
    mesh, model = mesh_of(tp=2), models.llama(num_hidden_layers=1).to(device).eval()
    reference = copy.deepcopy(model)
    df.parallelize(model, tensor_parallel(model, mesh))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    for count, length, padding in [(1, 5, 0), (1, 8, 0), (2, 4, 1), (3, 16, 2), (1, 2, 0)]:
        prompt = batch_for(model, device, count, length)["input_ids"]
        options["attention_mask"] = torch.ones_like(prompt)
        options["attention_mask"][0, :padding] = 0
        assert torch.equal(model.generate(prompt, **options), reference.generate(prompt, **options))
    assert captures() <= 4


def test_a_static_cache_is_written_in_place(mesh_of, device):
    class Caching(nn.Linear):
        def forward(self, x, cache, position):
            return cache.index_copy_(0, position, super().forward(x)).sum()

    model, reference = with_reference(Caching(8, 8), device)
    df.parallelize(model, {"weight": mesh_of(tp=2).sharding("tp", None)})
    ours, theirs = torch.zeros(512, 8, device=device), torch.zeros(512, 8).double()
    for position in torch.arange(3, device=device)[:, None]:
        x = torch.randn(1, 8, device=device)
        with torch.no_grad(), group_calls() as calls:
            model(x, ours, position), reference(widened(x), theirs, position.cpu())
    assert_matches([ours], theirs)
    assert sum(size for _, size in calls) < ours.nbytes / 16


def test_layerdrop_keeps_weights_and_activations_sharded(mesh_of, device):
    sizes = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 64, "num_attention_heads": 4}
    config = hf.OPTConfig(**sizes, vocab_size=101, num_hidden_layers=3, layerdrop=0.4, dropout=0.0)
    mesh, (model, reference) = mesh_of(dp=2), with_reference(hf.OPTForCausalLM(config), device)
    batch = batch_for(model, device, rows=6)
    df.parallelize(model, inputs=dict.fromkeys(batch, mesh.sharding("dp", None)), fully_shard="dp")
    for seed in (1, 0):
        torch.manual_seed(seed + 100 * mesh.coordinate("dp"))  # The first rank's coins count.
        ours = model(**batch).loss
        torch.manual_seed(seed)
        theirs = reference(**{name: x.cpu() for name, x in batch.items()}).loss
        assert_matches([ours.detach()], theirs.detach().double())
        ours.backward(), theirs.backward()
    assert_same_gradients(model, reference)
    plans = model.explain()
    assert "gathers tensors" not in plans and "[3, 10, 32]" in plans and "[60, 64]" not in plans


def test_explain_tells_of_a_break_that_ends_no_graph(mesh_of, device):
    def step(self, x):
        for layer in (self.a, self.b):
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    model, reference = by_row(step, mesh_of(dp=2), device)
    check_step(model, reference, torch.randn(4, 8, device=device))
    assert "Python runs between this call's graphs" in model.explain()


def test_a_shape_from_data_gathers_only_its_operands(mesh_of, device):
    def step(m, x):
        h = m.a(x)
        return m.b(h) * h[:, 0][h[:, 1] > 0].sum()

    model, reference = by_row(step, mesh_of(dp=2), device)
    for x in torch.randn(2, 6, 8, device=device):
        check_step(model, reference, x)
    assert "gathers tensors of shapes" in model.explain() and "graph break at" in model.explain()


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()) < 0.5, lambda: random.random() < 0.5, lambda: np.random.rand() < 0.5],
    ids=["torch", "python", "numpy"],
)
def test_a_coin_falls_as_in_eager_on_the_first_rank(draw, mesh_of, device):
    mesh = mesh_of(dp=2)
    model, reference = by_row(lambda m, x: m.b(m.a(x) if draw() else x), mesh, device)
    for step, x in enumerate(torch.randn(5, 4, 8, device=device)):
        results = []
        for m, argument, seed in (
            (model, x, step + 9 * mesh.coordinate("dp")),
            (reference, widened(x), step),
        ):
            torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
            results.append(m(argument).detach())
        assert_matches(results[:1], results[1])


def test_a_python_number_is_the_first_ranks(mesh_of, device):
    mesh = mesh_of(dp=2)
    model, reference = by_row(lambda m, x: m.a(x) * random.random(), mesh, device)
    for step, x in enumerate(torch.randn(3, 4, 8, device=device)):
        random.seed(step + 9 * mesh.coordinate("dp"))
        ours = model(x)
        random.seed(step)
        assert_matches([ours.detach()], reference(widened(x)).detach())


def test_numbers_that_change_cost_no_capture_and_no_plan(captures, mesh_of, device, monkeypatch):
    def step(m, x):
        m.calls += 1
        return m.a(x) * min(1.0, m.calls / 50) / m.temperature

    (model, reference), plans = by_row(step, mesh_of(dp=2), device), []
    model.calls = reference.calls = 10
    for number, x in enumerate(torch.randn(7, 4, 8, device=device)):
        if number == 4:
            monkeypatch.setattr(Fusion, "_compile", plans.append)
        model.temperature = reference.temperature = 0.9**number
        check_step(model, reference, x)
    assert captures() == 2 and not plans


def test_a_plain_attribute_that_differs_is_named(mesh_of, device):
    mesh = mesh_of(dp=2)
    model, _ = by_row(lambda m, x: m.a(x) + m.noise, mesh, device)
    model.noise = torch.full((8,), 1.0 * mesh.coordinate("dp"), device=device)
    with pytest.raises(df.DistfuseError, match=r"different values for module\.noise"):
        model(torch.ones(4, 8, device=device))


def test_a_skipped_layers_partial_gradient_is_summed(mesh_of, device):
    def step(m, x):
        return m.b(m.a(x) if x.sum() > 0 else x)

    model, reference = by_row(step, mesh_of(dp=2), device)
    x = torch.rand(4, 8, device=device)
    with model.no_sync():
        model(x).square().sum().backward()
    reference(widened(x)).square().sum().backward()
    check_step(model, reference, -x)


@pytest.mark.parametrize(
    "watch",
    [
        lambda loss, h: torch.autograd.grad(loss, h),
        lambda loss, h: loss.backward(inputs=[h]),
        lambda loss, h: h.retain_grad(),
        lambda loss, h: h.register_hook(print),
    ],
    ids=["grad", "inputs", "retain_grad", "hook"],
)
def test_a_gradient_that_the_graph_hides_is_refused(watch, mesh_of, device):
    model, _ = by_row(lambda m, x: (m.b(h := m.a(x).tanh()).sum(), h), mesh_of(dp=2), device)
    with pytest.raises(df.DistfuseError, match="graph_break"):
        watch(*model(torch.randn(4, 8, device=device)))


def test_a_graph_break_shows_that_gradient(mesh_of, device):
    def step(m, x):
        h = m.a(x).tanh()
        torch._dynamo.graph_break()
        return m.b(h).sum(), h

    x, found = torch.randn(4, 8, device=device), []
    for m, argument in zip(by_row(step, mesh_of(dp=2), device), (x, widened(x))):
        loss, h = m(argument)
        found += torch.autograd.grad(loss + h.square().sum(), h)
    assert_matches([found[0].clone()], found[1])


def test_a_penalty_on_a_parameter_itself(mesh_of, device):
    model, reference = by_row(lambda m, x: m.a(x).sum(), mesh_of(dp=2), device, fully_shard="dp")
    x = torch.randn(4, 8, device=device)
    for m, argument in ((model, x), (reference, widened(x))):
        (m(argument) + 0.1 * m.a.weight.square().sum()).backward()
    assert_same_gradients(model, reference)


@pytest.mark.slow
def test_past_the_limit_of_captures_nothing_is_gathered(captures, mesh_of, device, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "level", logging.ERROR)

    def step(m, x):
        m.log += "."
        return m.b(m.a(x).relu()) * len(m.log)

    mesh, (model, reference) = mesh_of(tp=2), with_reference(Net(step), device)
    model.log = reference.log = ""
    df.parallelize(model, column_then_row(mesh, "a", "b"))
    x = torch.randn(4, 8, device=device)
    with torch.no_grad():
        for _ in range(140):
            assert_matches([model(x)], reference(widened(x)))
        before = captures()
        with group_calls() as calls:
            model(x)
    assert captures() == before and "gathers tensors" not in model.explain()
    assert "AllGather" not in model.explain() and ("all_reduce", x.nbytes) in calls


@pytest.mark.parametrize("breaks", [False, True])
def test_a_cast_after_a_call_frees_the_old_weights(breaks, mesh_of, device):
    def step(m, x):
        h = m.a(x)
        return m.b(h if not breaks or h.sum() > 0 else -h)

    model, reference = by_row(step, mesh_of(dp=2), device, fully_shard="dp")
    check_step(model, reference, x := torch.randn(4, 8, device=device))
    old = weakref.ref(model.a.weight.to_local().untyped_storage())
    model.double().zero_grad(), reference.zero_grad()
    gc.collect()
    assert old() is None
    check_step(model, reference, x.double())


def test_copies_of_a_part_and_a_pickled_model_run_alone(mesh_of, device):
    mesh, (model, reference) = mesh_of(tp=2), with_reference(mlp(), device)
    df.parallelize(model, column_then_row(mesh), activations={"0": mesh.sharding(None, "tp")})
    x = torch.randn(4, 8, device=device)
    for ours, theirs in [
        (copy.deepcopy(model[0]), reference[0]),
        (pickle.loads(pickle.dumps(model)), reference),
        (model.forward, reference),
        (model[0].forward, reference[0]),
        (torch.compile(model, backend="eager"), reference),
    ]:
        assert_matches([whole(ours(x)).detach()], theirs(widened(x)).detach())


def test_a_model_calls_another(mesh_of, device):
    mesh = mesh_of(dp=2)
    teachers = with_reference(mlp(), device)
    df.parallelize(teachers[0], inputs=rows(mesh), fully_shard="dp")
    model, reference = by_row(lambda m, x: m.a(x) - m.teacher[0](x), mesh, device)
    model.teacher, reference.teacher = ([x] for x in teachers)
    check_step(model, reference, torch.randn(4, 8, device=device))
    assert_same_gradients(*teachers)


def test_a_mistake_in_the_model_is_eagers_error(mesh_of, device):
    model = Function(lambda x, w: x @ w, w=torch.ones(8, 8)).to(device)
    df.parallelize(model, {"w": mesh_of(tp=2).sharding("tp", None)})
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(4x7 and 8x8\)"):
        model(torch.ones(4, 7, device=device))
    assert model(torch.ones(4, 8, device=device)).eq(8).all()


def test_a_plain_tensor_takes_a_sharded_result_as_its_data(mesh_of, device):
    model, reference = by_row(lambda m, x: m.a(x), mesh_of(dp=2), device)
    x = torch.randn(4, 8, device=device)
    expected = reference(widened(x)).detach()
    x.data = model(x)
    assert_matches([x], expected)


@pytest.mark.filterwarnings("ignore:distfuse leaves a graph")
def test_a_sparse_gradient_is_refused(mesh_of, device):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)).to(device)
    df.parallelize(model, inputs=rows(mesh_of(dp=2)))
    with pytest.raises(df.DistfuseError, match="sparse=False"):
        model(torch.ones(4, 2, dtype=torch.long, device=device)).sum().backward()


def test_a_scripts_view_of_a_result_sees_a_later_write(mesh_of, device):
    def step(m, x):
        return m.a(x) if x.is_leaf else x.add_(m.b.bias).sum()

    x, views = torch.randn(4, 8, device=device), []
    for m, argument in zip(by_row(step, mesh_of(dp=2), device), (x, widened(x))):
        views.append((h := m(argument))[0].detach())
        m(h)
    assert_matches(views[:1], views[1])


def test_an_annotated_alias_is_written_after_a_break(mesh_of, device):
    def step(m, x):
        z = m.same(y := m.a(x))
        torch._dynamo.graph_break()
        z.mul_(2)
        return m.b(y)

    mesh, model = mesh_of(tp=2), Net(step)
    model.same = nn.Identity()
    model, reference = with_reference(model, device)
    df.parallelize(model, activations={"same": mesh.sharding("tp", None)})
    check_step(model, reference, torch.randn(4, 8, device=device))


def test_a_weight_split_over_two_axes_in_either_order(mesh_of, device):
    mesh, (model, reference) = mesh_of(2, 2), with_reference(mlp(), device)
    df.parallelize(model, {"0.weight": mesh.sharding(("tp", "dp"), None)})
    check_step(model, reference, torch.randn(4, 8, device=device))
    assert model[0].weight.to_local().shape == (4, 8)


def test_a_view_of_a_weight_after_a_break_in_inference_mode(mesh_of, device):
    def step(m, x):
        for row in range(2):
            x = x * m.a.weight[row] if x.sum() > -100 else x
        return x

    model, reference = by_row(step, mesh_of(dp=2), device, fully_shard="dp")
    x = torch.randn(4, 8, device=device)
    with torch.inference_mode():
        assert_matches([model(x)], reference(widened(x)))


def test_a_checkpoints_input_is_read_before_the_backward_pass(mesh_of, device):
    def block(m, h):
        m.calls += 1  # which keeps the checkpoint out of the graph
        return m.b(h).tanh() * h

    def step(m, x):
        h = m.a(x)
        return checkpoint(block, m, h, use_reentrant=False) + h

    def kept(m, x):
        m.kept = []
        with m.a.register_forward_hook(lambda _, args, h: m.kept.append(h)):
            return m(x)

    model, reference = with_reference(Net(step), device)
    model.calls = reference.calls = 0
    df.parallelize(model, {"a.weight": mesh_of(tp=2).sharding("tp", None)})
    x = torch.randn(4, 8, device=device)
    for m, argument in ((model, x), (reference, widened(x))):
        (kept(m, argument).sum() + m.kept[0].square().sum()).backward()
    assert_same_gradients(model, reference)
    assert model.calls == reference.calls == 2


def test_parameters_keep_the_meshs_names_beside_an_unnamed_mesh(communicator, device):
    ranks = torch.arange(communicator.size()).view(1, 1, -1)
    df.DeviceMesh(ranks).to_torch()
    mesh = df.DeviceMesh(ranks, ("pp", "tp", "dp"))
    model, reference = by_row(lambda m, x: m.b(m.a(x)), mesh, device, fully_shard="dp")
    check_step(model, reference, torch.randn(4, 8, device=device))
    assert df.from_dtensor(model.a.weight).mesh == mesh
