"""`fd(*inputs)` traces once more when a size first changes, and then serves all sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse as df
from distfuse.frontend import gradient_traces
from tests.support import assert_matches, define


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one with each trace."""
    made, compile_graph = [], gradient_traces.compile_graph

    def counted(*arguments):
        made.append(None)
        return compile_graph(*arguments)

    df.FusionCache.reset()
    monkeypatch.setattr(gradient_traces, "compile_graph", counted)
    return made


def check(fd, reference, *arguments):
    """Compares the result and its gradients with eager PyTorch's in float64."""
    ours = [x.requires_grad_() for x in arguments if isinstance(x, torch.Tensor)]
    wide = [x.detach().cpu().double().requires_grad_() for x in ours]
    (y,), expected = fd(*arguments), reference(*wide, *arguments[len(ours) :])
    tangent = torch.randn(expected.shape)
    assert_matches(
        [y.detach(), *torch.autograd.grad(y, ours, tangent.to(y), materialize_grads=True)],
        [expected.detach(), *torch.autograd.grad(expected, wide, tangent.double())],
        scale=1,
    )


def normalised(ops, x, w):
    variance, mean = ops.var_mean(x, [2], 0, True)
    return ops.tanh(ops.linear((x - mean) * ops.rsqrt(variance + 1e-5), w))


def by_position(ops, x, w):
    rows = ops.reshape(x, [-1, ops.size(x, 2)])
    return ops.sum(ops.linear(rows, w), [1]) * ops.iota(ops.size(rows, 0)) / ops.size(x, 1)


def attention(ops, x, w):
    heads = (ops.reshape(y, [ops.size(x, 0), -1, 2, 4]) for y in (x, ops.linear(x, w), x))
    return ops.sdpfa_fwd(*(ops.permute(y, [0, 2, 1, 3]) for y in heads), 0.0, True)[0]


def shifted(ops, x, w):
    both = ops.cat([x, ops.pad(ops.linear(x, w), [0, 0, 1, -1])], 1)
    return ops.max(ops.cumsum(both, 1), [0])


REFERENCES = {
    normalised: lambda x, w: F.linear(F.layer_norm(x, [8]), w).tanh(),
    by_position: lambda x, w: (
        F.linear(x, w).sum(2).flatten() * torch.arange(x[..., 0].numel()) / x.shape[1]
    ),
    attention: lambda x, w: F.scaled_dot_product_attention(
        *(y.unflatten(2, (2, 4)).transpose(1, 2) for y in (x, F.linear(x, w), x)), is_causal=True
    ),
    shifted: lambda x, w: torch.cat([x, F.pad(F.linear(x, w), [0, 0, 1, -1])], 1).cumsum(1).amax(0),
}


@pytest.mark.parametrize("function", REFERENCES, ids=lambda function: function.__name__)
def test_one_trace_serves_all_batches_and_lengths(function, traces, real_device):
    w = torch.randn(8, 8, device=real_device) / 4
    fd = define(function, [torch.empty(2, 3, 8, device=real_device), w])
    for batch, length in [(2, 3), (5, 5), (3, 7), (4, 16), (6, 3), (2, 3)]:
        check(fd, REFERENCES[function], torch.randn(batch, length, 8, device=real_device), w)
    assert len(traces) == 2
    check(fd, REFERENCES[function], torch.randn(1, 4, 8, device=real_device), w)


def test_sizes_that_fail_a_guard_get_a_trace_of_their_own(traces, real_device):
    fd = define(
        lambda ops, x, end: ops.exp(ops.slice(x, [0], [end])),
        [torch.ones(4, device=real_device), 2],
    )
    for length, end in [(4, 2), (9, 5), (20, 7), (6, 50), (3, 8), (7, -2), (5, 1), (12, 3)]:
        check(fd, lambda x, end: x[:end].exp(), torch.randn(length, device=real_device), end)
    assert len(traces) == 5


def test_a_size_that_does_not_fit_is_named_as_a_number(traces):
    fd = define(lambda ops, x: ops.reshape(x, [-1, 4]), [torch.ones(8)])
    for length in (8, 12):
        check(fd, lambda x: x.view(-1, 4), torch.randn(length))
    with pytest.raises(df.DistfuseError, match=r"\[14\]"):
        fd(torch.ones(14, requires_grad=True))


def test_backward_passes_of_several_sizes_wait_together(traces, device):
    xs = [torch.randn(n, 3, device=device, requires_grad=True) for n in (2, 5, 7, 4)]
    fd = define(lambda ops, x: ops.sum(x * x) / ops.size(x, 0), xs[:1])
    sum(checkpoint(fd, x, use_reentrant=False)[0] + fd(x)[0] for x in xs).backward()
    assert_matches([x.grad for x in xs], [4 * x.detach().double() / len(x) for x in xs])


def test_random_numbers_and_writes_at_changing_sizes(traces, device):
    with df.FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(b + 1, b)
        fd.add_output(fd.ops.where(fd.ops.rand_like(a) < 0.5, a * b, 0.0))
    for length in (20, 33, 64):
        x = torch.ones(length, device=device, requires_grad=True)
        state = torch.full([length], 3.0, device=device)
        (y,), (stale,) = fd(x, state), torch.autograd.grad((x * state).sum(), x)
        y.sum().backward()
        assert torch.equal(x.grad, y) and {*y.tolist()} == {0, 3} and {*stale.tolist()} == {4}
    assert len(traces) == 2
    earlier = (x * state).sum()
    fd(x, state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def sharded_step(mesh, batch, length, device):
    """Defines a data- and tensor-parallel layer afresh, and checks it on this size."""
    by_batch, by_row = mesh.sharding("dp", None, None), mesh.sharding("tp", None)
    with df.FusionDefinition() as fd:
        x, w = (
            fd.define_tensor([-1, -1, 8], sharding=by_batch),
            fd.define_tensor([6, 8], sharding=by_row),
        )
        fd.add_output(fd.ops.sum(fd.ops.tanh(fd.ops.linear(x, w)), [1, 2]) / fd.ops.size(x, 1))
    wide = [
        torch.randn(s, dtype=torch.float64).requires_grad_() for s in ([batch, length, 8], [6, 8])
    ]
    shards = [
        df.distribute(x.detach().float().to(device), s) for x, s in zip(wide, (by_batch, by_row))
    ]
    leaves = [x.local.requires_grad_() for x in shards]
    (y,), expected = fd(*shards), F.linear(*wide).tanh().sum([1, 2]) / length
    gradients = torch.autograd.grad(y.local.square().sum(), leaves)
    gathered = [df.DistributedTensor(g, x.sharding, x.shape) for g, x in zip(gradients, shards)]
    assert_matches(
        [x.full_tensor().detach() for x in (y, *gathered)],
        [expected.detach(), *torch.autograd.grad(expected.square().sum(), wide)],
        scale=1,
    )


def test_one_trace_serves_even_and_uneven_shards(traces, real_device):
    def script():
        for batch, length in [(4, 3), (6, 5), (5, 9), (2, 2), (3, 16)]:
            sharded_step(df.DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"]), batch, length, real_device)

    df.simulate(script, ranks=4, device=real_device)
    assert len(traces) == 2


@pytest.mark.mpi
def test_ranks_agree_after_one_has_emptied_its_cache(mesh_of, communicator):
    mesh = mesh_of(dp=2)
    for batch, length in [(4, 3), (6, 5), (8, 7), (4, 3)]:
        sharded_step(mesh, batch, length, communicator.device)
        if communicator.rank() == 1:
            df.FusionCache.reset()


@pytest.mark.mpi
def test_dtensors_get_dtensor_gradients_and_writes_to_them_are_noticed(mesh_of, communicator):
    rows = mesh_of(dp=2).sharding("dp")
    with df.FusionDefinition() as fd:
        a = fd.define_tensor([-1], sharding=rows)
        fd.add_output(a * a)
    for length in (4, 7, 10):
        whole = torch.randn(length, device=communicator.device)
        x = df.distribute(whole, rows).to_dtensor().requires_grad_()
        fd(x)[0].sum().backward()
        assert_matches([x.grad.full_tensor()], [2 * whole.double()])
    (y,) = fd(x)
    x.detach().mul_(2)
    with pytest.raises(df.DistfuseError, match="argument 0, which was modified"):
        y.sum().backward()


def test_a_saved_shard_whose_layout_depends_on_the_batch(traces, real_device):
    """Flattening [batch, length] that is sharded by length gives a rank `batch` separate runs."""
    by_length = df.DeviceMesh(range(2), ["sp"]).sharding(None, "sp", None)

    def script():
        with df.FusionDefinition() as fd:
            a, b = fd.define_tensor([-1, -1, 8], sharding=by_length), fd.define_tensor([8, 8])
            fd.add_output(
                fd.ops.sum(fd.ops.sin(fd.ops.linear(fd.ops.tanh(fd.ops.linear(a, b)), b)))
            )
        w = (torch.randn(8, 8, device=real_device) / 4).requires_grad_()
        for batch, length in [(2, 4), (3, 6), (5, 6), (3, 10), (4, 4), (2, 8), (3, 5)]:
            x = torch.randn(batch, length, 8, device=real_device)
            (y,), wide = fd(df.distribute(x, by_length), w), w.detach().double().requires_grad_()
            expected = F.linear(F.linear(x.double(), wide).tanh(), wide).sin().sum()
            assert_matches(torch.autograd.grad(y.local, w), torch.autograd.grad(expected, wide))

    df.simulate(script, ranks=2, device=real_device)
    assert len(traces) == 2


def test_traces_with_the_same_operators_and_other_guards(traces):
    """PyTorch's formulas for this reshape depend on whether the batch divides 8."""
    whole = df.DeviceMesh(range(2)).sharding(None, None, None)

    def script():
        with df.FusionDefinition() as fd:
            a = fd.define_tensor([-1, 8, 5], sharding=whole)
            fd.add_output(fd.ops.reshape(a, [5, 8, fd.ops.size(a, 0)]))
            fd.add_output(fd.ops.permute(a, [2, 1, 0]))
        for batch in (6, 3, 2):
            x, tangent = torch.ones(batch, 8, 5, requires_grad=True), torch.randn(5, 8, batch)
            torch.autograd.backward(fd(x), [tangent, tangent])
            assert_matches([x.grad], [tangent.double().view(x.shape) + tangent.permute(2, 1, 0)])

    df.simulate(script, ranks=2)


def test_an_empty_tensor_after_guards_that_divide_by_its_size(traces):
    def swapped(ops, x):
        return ops.reshape(ops.exp(x), [ops.size(x, 1), ops.size(x, 0)])

    fd = define(swapped, [torch.ones(2, 3)])
    for shape in [(2, 3), (5, 7), (0, 4), (4, 0)]:
        check(fd, lambda x: x.exp().reshape(x.shape[::-1]), torch.randn(shape))
