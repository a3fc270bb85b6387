"""What scripts do with a module works on a parallelised one, or is refused with the reason."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.pytorch.parallel import capture
from tests.pytorch.models import assert_same_gradients, column_then_row, mlp
from tests.pytorch.modules import Function, check_step, rows, with_reference
from tests.support import assert_matches, widened

pytestmark = pytest.mark.mpi


@pytest.fixture
def device(communicator):
    return communicator.device


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.table = nn.Linear(8, 8), 1.0, None
        self.options = {"shifts": [0.0, torch.tensor(1.0)]}

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8, device=x.device)
        y = self.linear(x) * self.scale + self.table + sum(self.options["shifts"])
        self.penalty = y.square().mean()
        return y


def by_row(model, mesh):
    return df.parallelize(model, inputs={"x": mesh.sharding("dp", None)})


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_attributes_and_hooks_that_change(mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(Stateful(), device)
    by_row(model, mesh)
    for change in (
        lambda m: None,
        lambda m: setattr(m, "scale", np.float32(3)),
        lambda m: setattr(m, "scale", np.float32(2)),
        lambda m: m.options["shifts"].__setitem__(0, 5.0),
        lambda m: m.options["shifts"].__setitem__(1, torch.tensor(-4.0)),
        lambda m: setattr(m, "table", m.table.flip(0)),
        lambda m: m.linear.register_forward_hook(lambda module, args, y: -y),
        lambda m: m.linear.register_full_backward_pre_hook(lambda module, dy: (2 * dy[0],)),
    ):
        change(model), change(reference)
        check_step(model, reference, torch.randn(4, 8, device=device))


def test_a_loss_that_is_left_in_an_attribute(mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(Stateful(), device)
    by_row(model, mesh)
    for x in torch.randn(2, 4, 8, device=device):
        for m, argument in ((model, x), (reference, widened(x))):
            (m(argument).sum() + m.penalty).backward()
    assert_same_gradients(model, reference)


def test_arguments_that_forward_writes_to(mesh_of, device):
    class Writer(nn.Linear):
        def forward(self, x, log):
            log.append(x.mul_(2).sum())
            return super().forward(x)

    model, x, log = by_row(Writer(8, 8).to(device), mesh_of(dp=2)), torch.ones(4, 8).to(device), []
    model(x, log)
    assert x.eq(2).all() and [total.item() for total in log] == [64]


def test_a_part_called_alone_a_copy_and_whole_weights(mesh_of, device):
    mesh, x = mesh_of(tp=2), torch.randn(4, 8, device=device)
    model, (other, reference) = mlp().to(device), with_reference(mlp(), device)
    df.parallelize(model, column_then_row(mesh))
    model.load_state_dict(other.state_dict())
    assert_matches([model[0](x).detach()], reference[0](widened(x)).detach())
    check_step(copy.deepcopy(model), reference, x)
    assert model[0].weight.grad is None


def test_a_users_function_on_a_sharded_result(mesh_of, device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -gradient)

    mesh, (model, reference) = mesh_of(dp=2), with_reference(mlp(), device)
    df.parallelize(model, inputs=rows(mesh))
    x = torch.randn(4, 8, device=device)
    for y in (model(x), reference(widened(x))):
        Reversed.apply(y).square().sum().backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("as_buffer", [False, True])
def test_state_that_a_call_leaves_for_the_next(as_buffer, mesh_of, device):
    class Recurrent(nn.Linear):
        def forward(self, x):
            y = super().forward(x if self.h is None else x + self.h)
            self.h = y.detach()
            return y

    model = Recurrent(8, 8)
    model.register_buffer("h", None) if as_buffer else setattr(model, "h", None)
    model, reference = with_reference(model, device)
    by_row(model, mesh_of(dp=2))
    for x in torch.randn(3, 4, 8, device=device):
        check_step(model, reference, x)


def test_a_cache_in_a_dictionary_is_kept(mesh_of, device):
    class Caching(nn.Linear):
        def forward(self, x):
            return super().forward(x + self._cache.setdefault("ones", torch.ones_like(x[0])))

    model = Caching(8, 8)
    model._cache = {}
    model, reference = with_reference(model, device)
    check_step(by_row(model, mesh_of(dp=2)), reference, torch.randn(4, 8, device=device))
    assert model._cache["ones"].tolist() == [1] * 8


def test_hooks_on_parameters_are_kept(mesh_of, device):
    model, reference = with_reference(mlp(), device)
    for m in (model, reference):
        m[0].weight.register_hook(lambda gradient: gradient * 3)
    df.parallelize(model, inputs=rows(mesh_of(dp=2)))
    check_step(model, reference, torch.randn(4, 8, device=device))


def test_replicas_draw_alike_though_seeded_apart(mesh_of, device):
    def noisy(x, w):
        return nn.functional.dropout(x * w) + torch.poisson(x * 50)

    mesh, model = mesh_of(tp=2), Function(noisy, w=torch.ones(64)).to(device)
    df.parallelize(model, {"w": mesh.sharding(None)})
    torch.manual_seed(mesh.coordinate("tp"))
    y = model(torch.ones(64, device=device)).detach()
    both = df.from_local(y[None], mesh.sharding("tp", None)).full_tensor()
    assert torch.equal(*both) and y.std() > 3


def test_habits_that_would_train_wrongly_are_refused(mesh_of, device):
    mesh, model = mesh_of(dp=2), mlp().to(device)
    early = torch.optim.SGD(model.parameters())
    df.parallelize(model, inputs=rows(mesh))
    with pytest.raises(df.DistfuseError, match="distfuse.from_local"):
        model(torch.full((4, 8), 1.0 * mesh.coordinate("dp"), device=device))
    loss = model(torch.ones(4, 8, device=device)).sum()
    with pytest.raises(df.DistfuseError, match="no second derivatives"):
        torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
    with pytest.raises(df.DistfuseError, match="Make the optimizer after parallelize"):
        early.step()


@pytest.mark.parametrize("fully_shard", [None, "dp"])
@pytest.mark.parametrize("kernel", ["loop", "foreach", "fused", "by hand", "foreach by hand"])
def test_a_step_between_forward_and_backward_is_refused(kernel, fully_shard, mesh_of, device):
    mesh, model = mesh_of(dp=2), mlp().to(device)
    df.parallelize(model, inputs=rows(mesh), fully_shard=fully_shard)
    first, second = (model(x).sum() for x in torch.ones(2, 4, 8, device=device))
    first.backward()
    if kernel == "by hand":
        with torch.no_grad():
            model[2].weight.mul_(2)
    elif kernel == "foreach by hand":
        with torch.no_grad():
            torch._foreach_mul_([model[2].weight], 2)
    else:
        options = {"foreach": kernel == "foreach", "fused": kernel == "fused"}
        torch.optim.Adam(model[2].parameters(), **options).step()
    with pytest.raises(df.DistfuseError, match=r"2\.weight, which was modified"):
        second.backward()


class Decayed(nn.Module):
    """It keeps its tensors a second time, in plain containers."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))
        self.groups = {"decayed": [(self.linear.weight, 0.5)], "counters": [self.calls]}
        self.spared = {self.linear.bias}

    def forward(self, x):
        self.groups["counters"][0].add_(1)
        y = self.linear(x) + sum(k * w.square().sum() for w, k in self.groups["decayed"])
        torch._dynamo.graph_break()
        y = y + sum(p.sum() for p in self.parameters() if p not in self.spared)
        return y * self.calls


@pytest.mark.slow(ranks=4)
def test_tensors_that_are_also_kept_in_containers(mesh_of, device):
    with torch.device(device):
        model, reference = Decayed(), Decayed()
    df.parallelize(model, {"linear.weight": mesh_of(tp=2).sharding("tp", None)})
    reference.to("cpu", torch.double).load_state_dict(df.full_state_dict(model))
    reference.groups["counters"] = [reference.calls]  # `to` has replaced the buffer
    torch.manual_seed(0)
    check_step(model, reference, torch.randn(4, 8, device=device))
    assert model.calls == 1 and model.groups["decayed"][0][0] is model.linear.weight


def test_a_parameter_from_before_parallelize_is_refused(mesh_of, device):
    model = Function(lambda x, w: x * w + stale, w=torch.ones(4, device=device))
    stale = model.w
    df.parallelize(model, {"w": mesh_of(tp=2).sharding("tp")})
    with pytest.raises(df.DistfuseError, match="reads w as it was before parallelize"):
        model(torch.ones(4, device=device))


def test_only_a_write_to_what_the_backward_pass_reads_is_refused(mesh_of, device):
    mesh, ones = mesh_of(dp=2), torch.ones(4, device=device)
    model = df.parallelize(
        Function(lambda x, w, b: (x * w + b).sum(), w=ones.clone(), b=ones.clone()),
        inputs={"x": mesh.sharding("dp")},
    )
    x = df.distribute(ones, mesh.sharding("dp")).to_dtensor()
    loss = model(x)
    with torch.no_grad():
        model.b.mul_(2)
    loss.backward(retain_graph=True)
    assert model.w.grad.full_tensor().tolist() == [1] * 4
    x.mul_(2)
    with pytest.raises(df.DistfuseError, match="of x, which was modified"):
        loss.backward()


def test_a_layer_that_is_added_later_takes_the_first_ranks_values(mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(mlp(), device)
    df.parallelize(model, inputs=rows(mesh), fully_shard="dp")
    x = torch.randn(4, 8, device=device)
    for m, seed in ((model, mesh.coordinate("dp")), (reference, 0)):
        torch.manual_seed(seed)
        m[2] = nn.Sequential(nn.Linear(16, 2), nn.BatchNorm1d(2)).eval()
        m[2][1].running_mean.normal_()
    model[2].to(device), reference.double()
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, foreach=True) for m in (model, reference)]
    with model.no_sync():
        model(x).sum().backward()
    with pytest.raises(df.DistfuseError, match="not summed a gradient yet"):
        model[2][0].weight.grad.norm()
    reference(widened(x)).sum().backward()
    check_step(model, reference, x)
    for m, optimizer, seed in zip((model, reference), optimizers, (mesh.coordinate("dp"), 0)):
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            m[2][0].bias.fill_(seed)
    check_step(model, reference, x)


def test_a_copy_of_a_part_does_not_copy_the_model(mesh_of, device):
    mesh, (model, reference) = mesh_of(tp=2), with_reference(mlp(), device)
    df.parallelize(model, column_then_row(mesh))
    copied = {}
    part = copy.deepcopy(model[0], copied)
    assert id(model[2].weight) not in copied
    check_step(part, reference[0], torch.randn(4, 8, device=device))
    assert model[0].weight.grad is None


def test_a_shallow_copy_has_its_own_attributes(mesh_of, device):
    model, reference = with_reference(Stateful(), device)
    by_row(model, mesh_of(dp=2))
    ours, theirs = copy.copy(model), copy.copy(reference)
    ours.scale = theirs.scale = 3.0
    x = torch.randn(4, 8, device=device)
    check_step(ours, theirs, x)
    assert "AllReduce" in ours.explain() and model.table is None
    check_step(model, reference, x)


def test_a_value_that_pytorchs_own_layer_reads(mesh_of, device):
    model, reference = with_reference(nn.BatchNorm1d(8, momentum=None), device)
    df.parallelize(model, inputs=rows(mesh_of(dp=2)))
    for x in torch.randn(2, 4, 8, device=device):
        assert_matches([model(x).detach()], reference(widened(x)).detach())
    assert_matches([*model.buffers()], [*reference.buffers()])


def test_a_plan_with_a_factory_is_explained(mesh_of, device):
    model = Function(lambda x, w: x @ (w + torch.eye(8, device=x.device)), w=torch.randn(8, 8))
    model, reference = with_reference(model, device)
    check_step(by_row(model, mesh_of(dp=2)), reference, torch.randn(4, 8, device=device))
    assert "AllReduce" in model.explain()


def test_a_model_that_holds_its_loss_is_freed_with_its_graph(mesh, monkeypatch):
    references, make = [], capture.ShardedGraph

    def recording(*arguments, **options):
        references.append(weakref.ref(graph := make(*arguments, **options)))
        return graph

    monkeypatch.setattr(capture, "ShardedGraph", recording)
    model = torch.nn.Linear(4, 4).to(df.Communicator.instance().device)
    df.parallelize(model, {"weight": mesh.sharding(None, "x")})
    model.last_loss = model(torch.ones(4, device=model.weight.device)).sum()
    model.last_loss.backward()
    references.append(weakref.ref(model))
    del model
    gc.collect(), gc.collect()  # The first frees the model, which lets go of its graph.
    assert [reference() for reference in references] == [None, None]
