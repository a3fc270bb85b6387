"""Scripts that treat a parallelised model and its results as they treat eager ones."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import distfuse as df
from distfuse.pytorch.stand_ins import eager
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.script import on_shards
from distfuse.pytorch.stand_ins.storage import Storage
from tests.pytorch.models import assert_same_gradients
from tests.pytorch.modules import check_step, with_reference
from tests.support import assert_matches, widened

pytestmark = pytest.mark.mpi


class Net(nn.Module):
    """Two layers and perhaps a third, and `step(self, x)` as its `forward`."""

    def __init__(self, step, extra):
        super().__init__()
        self.step, self.a, self.b, self.extra = step, nn.Linear(8, 8), nn.Linear(8, 8), extra

    def forward(self, x):
        return self.step(self, x)


def two_layers(net, x):
    return net.b(net.a(x).tanh())


@pytest.fixture
def device(communicator):
    return communicator.device


@pytest.fixture
def mesh(mesh_of):
    return mesh_of(dp=2)


@pytest.fixture
def pair(mesh, device):
    def make(step=two_layers, extra=None, **options):
        model, reference = with_reference(Net(step, extra), device)
        inputs = {"x": mesh.sharding("dp", None)}
        return df.parallelize(model, inputs=inputs, fully_shard="dp", **options), reference

    return make


@pytest.fixture
def check(pair, device):
    """Compares the tensors that `script(model, x)` returns, and the gradients that it leaves."""

    def run(script, *args, **options):
        (model, reference), x = pair(*args, **options), torch.randn(4, 8, device=device)
        for ours, theirs in zip(script(model, x), script(reference, widened(x)), strict=True):
            assert ours.shape == theirs.shape and ours.requires_grad == theirs.requires_grad
            assert_matches([ours.detach()], theirs.detach())
        assert_same_gradients(model, reference)

    return run


def test_backward_hooks_of_modules_run(check):
    def script(model, x):
        seen = []
        model.register_full_backward_pre_hook(lambda module, outputs: (2 * outputs[0],))
        model.b.register_full_backward_hook(
            lambda _, inputs, outputs: seen.extend(inputs + outputs)
        )
        model(x.clone().requires_grad_()).square().sum().backward()
        return seen

    check(script)


def test_the_gradient_of_a_returned_view_can_be_watched(check):
    def script(model, x):
        y, first = model(x)
        first.register_hook(lambda gradient: 2 * gradient), first.retain_grad()
        (first.square().sum() + y.sum()).backward()
        other = model(x)[1]
        return first.grad, *torch.autograd.grad(other.square().sum(), other)

    check(script, lambda net, x: (y := two_layers(net, x), y[:, 0]))


@pytest.mark.parametrize("is_written", [False, True])
def test_a_result_changes_its_shape_in_place(is_written, check):
    def script(model, x):
        y = model(x)
        if is_written:
            y.mul_(2)
        y.unsqueeze_(1)
        model(y[:, 0]).square().sum().backward()
        return [y]

    check(script)


def test_sizes_among_an_operators_arguments_share_a_trace(pair, device, monkeypatch):
    (model, reference), x = pair(), torch.randn(4, 8, device=device)
    with torch.no_grad():
        ours, theirs = model(x), reference(widened(x))
    traced = mock.create_autospec(eager.make_fx, side_effect=eager.make_fx)
    monkeypatch.setattr(eager, "make_fx", traced)
    for end in range(3, 8):
        assert_matches([ours[:, 1:end].exp()], theirs[:, 1:end].exp())
    assert traced.call_count <= 4  # for exp, and for the result's gather, with and without symbols


def test_a_result_becomes_a_trained_input(check):
    def script(model, x):
        y = model(x).detach().requires_grad_()
        for _ in range(2):
            model(y).square().sum().backward()
            with torch.no_grad():
                y -= 0.1 * y.grad
            y.grad.zero_()
        return [y]

    check(script)


def test_a_result_becomes_a_parameter(check):
    def script(model, x):
        prompt = nn.Parameter(model(x))
        model(prompt).square().sum().backward()
        assert type(prompt) is nn.Parameter
        return [prompt, prompt.grad]

    check(script)


def test_a_write_makes_a_result_require_a_gradient(check):
    def script(model, x):
        y = model(x).detach()
        y.mul_(x.clone().requires_grad_())
        model(y).sum().backward()
        return [y]

    check(script)


def test_a_detached_parameter_is_not_the_parameter(check):
    def step(net, x):
        weight = net.a.weight.detach().requires_grad_()
        return two_layers(net, x @ weight), net.b.weight.detach()

    def script(model, x):
        y, detached = model(x)
        (y.sum() + detached.square().sum()).backward()
        return [y]

    check(script, step)


def test_a_step_under_a_dispatch_mode(check):
    def script(model, x):
        with FlopCounterMode(display=False):
            model(x).square().sum().backward()
        return []

    check(script)


def test_an_lstm_on_an_input_without_a_gradient(pair, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    lstm = nn.LSTM(8, 8, batch_first=True)
    models = pair(lambda net, x: two_layers(net, net.extra(x[:, None])[0]), lstm)
    check_step(*models, torch.randn(4, 8, device=device))


def test_batch_norm_outside_a_graph(check):
    def script(model, x):
        model(x).tanh().sum().backward()
        return model.extra.running_mean, model.extra.running_var

    check(
        script, lambda net, x: net.b(net.extra(net.a(x).tanh())), nn.BatchNorm1d(8, momentum=None)
    )


def test_an_annotated_output_stays_an_alias(pair, mesh, device):
    def step(net, x):
        y = net.a(x)
        net.extra(y).mul_(2)
        return net.b(y)

    models = pair(step, nn.Identity(), activations={"extra": mesh.sharding(None, "dp")})
    check_step(*models, torch.randn(4, 8, device=device))


class Batch:
    def __init__(self, rows):
        self.rows = rows


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBatch:
    rows: object


@pytest.mark.parametrize("kind", [Batch, FrozenBatch])
def test_shards_in_an_object_of_the_users(kind, pair, mesh, device):
    model, reference = pair(lambda net, batch: two_layers(net, batch.rows))
    x = torch.randn(4, 8, device=device)
    batch = kind(own := df.distribute(x, mesh.sharding("dp", None)))
    assert_matches([model(batch).detach()], reference(kind(widened(x))).detach())
    assert batch.rows is own


def test_what_some_ranks_ran_alone_leaves_the_shared_traces_alike(communicator, device):
    """A pipeline's stages run operators alone, on sizes that the other ranks never see."""

    def run(ranks, length):
        mesh, x = df.DeviceMesh(ranks, ["dp"]), torch.arange(length, device=device)
        shards = df.distribute(x, mesh.sharding("dp"))
        with on_shards(mesh):
            y = stand_ins.of(Storage(shards, (0,))).bitwise_xor(5)
        assert y.tolist() == (x ^ 5).tolist()

    if communicator.rank() == 0:
        run([0], 6)
    run(range(communicator.size()), 8)
