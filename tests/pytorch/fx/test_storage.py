"""Programs that write to their inputs or address storage, against eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import distfuse as df
from tests.pytorch.steps import step


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.k = nn.Buffer(torch.arange(1.0, 5))

    def forward(self, x):
        return self.function(self, x)


def read_then_update(m, x):
    y = m.linear(x) * m.k.rsqrt()
    m.k.mul_(4)
    return y


def update_then_read(m, x):
    m.k[1:].add_(1)
    return m.linear(x) * m.k.clone()


def read_views(m, x):
    y = m.linear(x)[:, :2] * (m.k[::2] * 1) * m.k.view(2, 2).t()[1].exp()
    m.k.data.mul_(0.5)
    return y


def update_past_a_graph_break(m, x):
    y = m.linear(x) * m.k.rsqrt() * m.k.clone()
    torch._dynamo.graph_break()
    m.k.data.mul_(4)
    return y


def update_an_argument(m, x):
    y = m.linear.bias * x.exp()
    return y + x.mul_(m.linear.bias)


def update_a_parameter(m, x):
    y = x * m.linear.bias.exp()
    with torch.no_grad():
        m.linear.bias.mul_(2)
    return y


def checkpoint_the_old_value(m, x):
    y = checkpoint(lambda k: (m.linear(x) * k).sin(), m.k.rsqrt(), use_reentrant=False)
    m.k.mul_(4)
    return y


def spectral_norm(m, x):
    return m.normed(x.tanh())


UPDATES = [
    *(read_then_update, update_then_read, read_views, update_past_a_graph_break),
    *(update_an_argument, update_a_parameter, checkpoint_the_old_value, spectral_norm),
]


def test_an_argument_without_a_gradient_may_change_before_the_backward_pass(compile):
    x, k = torch.ones(4, requires_grad=True), torch.full((4,), 4.0)
    y = compile(lambda x, k: (x * k.rsqrt()).sum())(x, k)
    k.data.mul_(4)
    y.backward()
    assert x.grad.tolist() == [0.5] * 4


def after_two_calls(model, run, x):
    """Each call's backward pass needs the values of its own time."""
    x = x.clone().requires_grad_()
    sum(run(y).square().sum() + y.sum() for y in (x * 1, x * 2)).backward()
    results = [x.grad, *(p.grad for p in model.parameters()), *model.buffers()]
    return [y.full_tensor() if hasattr(y, "full_tensor") else y for y in results]


def assert_same_steps(model, run, eager, x):
    ours, theirs = after_two_calls(model, run, x), after_two_calls(eager, eager, x)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", UPDATES)
def test_gradients_use_the_values_from_before_an_update(function, compile, real_device):
    model, x = Stateful(function).to(real_device), torch.randn(3, 4, device=real_device)
    eager = copy.deepcopy(model)
    assert_same_steps(model, compile(model), eager, x)


@pytest.mark.parametrize("function", [x for x in UPDATES if x is not update_a_parameter])
@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.mpi)])
def test_a_parallelised_model_also_uses_the_values_from_before(function, tp, mesh_of, communicator):
    model, x = Stateful(function).to(communicator.device), torch.randn(3, 4).to(communicator.device)
    eager = copy.deepcopy(model)
    df.parallelize(model, {"linear.weight": mesh_of(tp=tp).sharding("tp", None)})
    assert_same_steps(model, model, eager, x)


def test_a_parallelised_checkpoint_updates_its_buffers_as_eager_does(mesh_of, communicator):
    model = Stateful(lambda m, x: checkpoint(m.norm, m.linear(x), use_reentrant=False).sin())
    model.norm, x = nn.BatchNorm1d(4), torch.randn(8, 4, device=communicator.device)
    eager = copy.deepcopy(model.to(x.device))
    df.parallelize(model, {"linear.weight": mesh_of().sharding("tp", None)})
    assert_same_steps(model, model, eager, x)


@pytest.mark.filterwarnings("ignore:distfuse leaves a graph")
def test_a_parallelised_model_follows_its_arguments_storage(mesh_of, communicator):
    function = PLANNED["a slice of an input"]
    model = Stateful(lambda m, x: function(x)).to(communicator.device)
    df.parallelize(model, {"linear.weight": mesh_of().sharding("tp", None)})
    x = torch.randn(6, 6, device=communicator.device)
    assert_close(model(x[2:]), function(x[2:]))
    assert_close(model(x.t()[2:]), function(x.t()[2:]))


def test_a_buffer_that_eager_saves_is_not_copied(compile):
    model, saved = Stateful(lambda m, x: m.linear(x) * m.k), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compile(model)(torch.ones(3, 4))
    assert model.k.data_ptr() in [x.data_ptr() for x in saved]


def written_through_a_view(x):
    y = x.t().sin().clone()
    y[1:, ::2].mul_(2)
    return y


def filled_with_gaps(x):
    y = x.new_empty_strided((2, 3), (8, 2)).fill_(1).add_(x[:2, :3])
    return y.as_strided((2,), (10,), 2) * 2


PLANNED = {
    "past a slice": lambda x: (x * 2)[:, ::2].as_strided((2, 3), (1, 1)) + 1,
    "past a row": lambda x: (x * 2)[1].as_strided((2, 6), (6, 1)).sin(),
    "from an offset": lambda x: (x * 2)[2:].as_strided((3,), (2,), 13).sin(),
    "before a slice": lambda x: (x * 2)[2:].as_strided((3,), (2,), 1).sin(),
    "transposed": lambda x: x.t().exp().as_strided((4, 3), (3, 2)).sin(),
    "expanded": lambda x: x[1].exp().expand(5, 6).as_strided((2, 2), (3, 1)).sin(),
    "a slice of an input": lambda x: x[1:, ::2].as_strided((2, 3), (1, 1)).sin(),
    "an offset in an input": lambda x: x.as_strided((2, 3), (1, 1), 7).sin(),
    "a returned view": lambda x: (x * 2)[1:, ::2].as_strided((2, 3), (1, 1)),
    "returned windows": lambda x: (x * 2).unfold(1, 3, 1),
    "copy": lambda x: torch.as_strided_copy((x * 2)[1:, ::2], (2, 3), (1, 1)),
    "scatter": lambda x: (x * 2).as_strided_scatter(x[0, :3], (3,), (5,), 2),
    "a write": written_through_a_view,
}
UNPLANNED = {
    "a scatter with gaps": lambda x: (x * 2)[:, ::2].as_strided_scatter(x[0, :3], (3,), (1,)),
    "a factory with gaps": filled_with_gaps,
    "gaps that are returned": lambda x: x.new_empty_strided((4, 6), (16, 2)).copy_(x),
}


@pytest.mark.filterwarnings("error:distfuse leaves")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PLANNED)
def test_as_strided_reads_the_storage(name, dynamic, compile, real_device):
    function, x = PLANNED[name], torch.randn(4, 6, device=real_device)
    assert_close(step(compile(function, dynamic=dynamic), [x]), step(function, [x]))


@pytest.mark.parametrize("name", UNPLANNED)
def test_storage_that_no_plan_keeps_is_left_to_pytorch(name, compile, real_device):
    function, x = UNPLANNED[name], torch.randn(4, 6, device=real_device)
    with pytest.warns(UserWarning, match="the storage around"):
        assert_close(compile(function)(x), function(x), check_stride=True)


@pytest.mark.filterwarnings("ignore:distfuse leaves")
@pytest.mark.parametrize("name", ["a slice of an input", "an offset in an input"])
def test_as_strided_of_inputs_within_larger_tensors(name, compile, real_device):
    whole, compiled = torch.randn(8, 12, device=real_device), compile(PLANNED[name])
    rows = whole.view(-1)[:80]
    for x in (*(rows[k : k + 24].view(4, 6) for k in (3, 0, 16)), whole[::2, 1::2], whole.t()):
        assert_close(compiled(x), PLANNED[name](x))


def test_overlapping_arguments_of_which_one_is_written(compile, real_device):
    def function(a, b):
        return a.mul_(3) + b

    compiled = compile(function)
    ours, theirs = (torch.arange(9.0, device=real_device) for _ in range(2))
    assert_close(
        [compiled(ours[1:4], ours[2:5]), ours], [function(theirs[1:4], theirs[2:5]), theirs]
    )


def test_a_returned_counter_beside_a_write_with_a_gradient(compile):
    def step(h, count):
        count += 1
        return h.mul_(2).sum(), h.tanh(), count

    found = []
    for function in (compile(step), step):
        x, count = torch.ones(3, requires_grad=True), torch.zeros(())
        total, squashed, returned = function(h := x * 1, count)
        (total + squashed.sum()).backward()
        found.append([total, squashed, returned, h, count, x.grad])
    assert_close(*found)
