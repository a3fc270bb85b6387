"""`fd(*inputs)`, whose gradients PyTorch derives from the primitives."""

import pytest
import torch

import distfuse as df
from tests.mesh.support import here, rank
from tests.support import assert_matches, define

SMOOTH = """
    abs acos asin asinh atan atanh ceil cos cosh erf erfc erfcinv erfinv exp exp2 expm1 floor frac
    lgamma log log10 log1p log2 neg reciprocal relu round rsqrt segment_set set sigmoid sign silu
    sin sinh sqrt tan tanh trunc
"""
BINARY = "add atan2 div fmod maximum minimum mul pow remainder sub truediv"
# These give no floats, or take none.
CONSTANT = """
    argmax argmin argsort at bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor eq eye full gcd ge gt iota isfinite isinf isnan isneginf
    isposinf isreal le logical_and logical_not logical_or logical_right_shift lt mod ne rand_like
    randn_like shape signbit size tensor_sizes
"""
# A step of one unit in the last place, a gradient itself, one that is tested on meshes, and one
# that has tests of its own.
OTHERS = "nextafter sdpfa_bwd reshard grouped_mm"


def heads(ops, x):
    return ops.reshape(x, [1, 1, 3, 4])


def row(ops, x):
    return ops.select(x, 0, 0)


# Each takes two floats [3, 4] in (0, 1), and integers [3, 4] below 3.
CALLS = {
    **{name: lambda ops, x, y, i, name=name: getattr(ops, name)(x) for name in SMOOTH.split()},
    **{name: lambda ops, x, y, i, name=name: getattr(ops, name)(x, y) for name in BINARY.split()},
    **{
        name: lambda ops, x, y, i, name=name: getattr(ops, name)(x, [1])
        for name in ("sum", "prod", "max", "min")
    },
    "acosh": lambda ops, x, y, i: ops.acosh(x + 1),
    "add_alpha": lambda ops, x, y, i: ops.add_alpha(x, y, 2.0),
    "addcmul": lambda ops, x, y, i: ops.addcmul(x, y, x, 2.0),
    "batch_norm": lambda ops, x, y, i: ops.batch_norm(
        x, row(ops, y), row(ops, x), None, None, 0.1, 0.1, True
    )[0],
    "broadcast": lambda ops, x, y, i: ops.broadcast(x, [False, True, False]),
    "broadcast_in_dim": lambda ops, x, y, i: ops.broadcast_in_dim(x, [3, 2, 4], [0, 2]),
    "cast": lambda ops, x, y, i: ops.abs(ops.cast(x, df.DataType.ComplexDouble) + 1j),
    "cat": lambda ops, x, y, i: ops.cat([x, y], 1),
    "clamp": lambda ops, x, y, i: ops.clamp(x, 0.3, 0.6),
    **{
        name: lambda ops, x, y, i, name=name: getattr(ops, name)(x, 1)
        for name in ("cummax", "cummin", "cumprod", "cumsum")
    },
    "embedding_fwd": lambda ops, x, y, i: ops.embedding_fwd(i, x),
    "expand": lambda ops, x, y, i: ops.expand(ops.sum(x, [0], True), [2, 4]),
    "gather": lambda ops, x, y, i: ops.gather(x, i, 0),
    "imag": lambda ops, x, y, i: ops.imag(ops.exp(x * 1j + y)),
    "in_chunks": lambda ops, x, y, i: ops.in_chunks(x, 1, 2) * y,
    "index_select": lambda ops, x, y, i: ops.index_select(x, row(ops, i), 1),
    "lerp": lambda ops, x, y, i: ops.lerp(x, y, x),
    "linear": lambda ops, x, y, i: ops.linear(x, y, ops.sum(x, [1])),
    "matmul": lambda ops, x, y, i: ops.matmul(x, ops.permute(y, [1, 0])),
    "normal": lambda ops, x, y, i: x * ops.normal(0, 1, [4], rng_seed=1, rng_offset=2),
    "pad": lambda ops, x, y, i: ops.pad(x, [1, -1, 2, 0], 3.0),
    "permute": lambda ops, x, y, i: ops.permute(x, [1, 0]),
    "real": lambda ops, x, y, i: ops.real(ops.exp(x * 1j + y)),
    "repeat": lambda ops, x, y, i: ops.repeat(x, [2, 1]),
    "reshape": lambda ops, x, y, i: ops.reshape(x, [2, 6]),
    "scatter": lambda ops, x, y, i: ops.scatter(x, ops.slice(i, [0, 0], [1, 4]), y, 0),
    "scatter_add": lambda ops, x, y, i: ops.scatter_add(x, i, y, 0),
    "sdpfa_fwd": lambda ops, x, y, i: ops.sdpfa_fwd(
        *(heads(ops, z) for z in (x, y, x * y)), 0.0, True
    )[0],
    "select": lambda ops, x, y, i: ops.select(x, -1, 1),
    "slice": lambda ops, x, y, i: ops.slice(x, [1, 0], [3, 4], [1, 2]),
    "squeeze": lambda ops, x, y, i: ops.squeeze(heads(ops, x), [0]),
    "stride_order": lambda ops, x, y, i: ops.stride_order(x, [0, 1]),
    "sub_alpha": lambda ops, x, y, i: ops.sub_alpha(x, y, 2.0),
    "take_along_axis": lambda ops, x, y, i: ops.take_along_axis(x, i, 1),
    "threshold": lambda ops, x, y, i: ops.threshold(x, 0.5, 2.0),
    "topk": lambda ops, x, y, i: ops.topk(x, 2, 1, True, True)[0],
    "triu": lambda ops, x, y, i: ops.triu(x, 1),
    "uniform": lambda ops, x, y, i: x * ops.uniform(0, 1, [4], rng_seed=1, rng_offset=2),
    "var": lambda ops, x, y, i: ops.var(x, [0], 1),
    "var_mean": lambda ops, x, y, i: ops.mul(*ops.var_mean(x, [1])),
    "welford": lambda ops, x, y, i: ops.mul(*ops.welford(x, [1])[:2]),
    "where": lambda ops, x, y, i: ops.where(x > y, x * x, y),
}


def test_every_op_is_accounted_for():
    ops = {name for name in dir(df.FusionDefinition().ops) if not name.startswith("_")}
    assert ops == {*CALLS, *CONSTANT.split(), *OTHERS.split()}


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name, real_device):
    x, y = (torch.rand(3, 4, dtype=torch.float64, device=real_device) * 0.8 + 0.1 for _ in range(2))
    inputs = [x.requires_grad_(), y.requires_grad_(), torch.randint(3, (3, 4), device=real_device)]
    fd = define(CALLS[name], inputs)
    assert_matches([y.detach() for y in fd(*inputs)], fd.execute(inputs))
    assert torch.autograd.gradcheck(lambda *xs: tuple(fd(*xs)), inputs, nondet_tol=1e-12)


def test_numbers_change_without_tracing_again(device):
    x = torch.randn(5, device=device, requires_grad=True)
    fd = define(lambda ops, x, scale: ops.sum(x * x * scale), [x, 1.0])
    for scale in (2.0, -3):
        (y,) = fd(x, scale)
        assert_matches(torch.autograd.grad(y, x), [2 * scale * x.detach().double()])


def test_an_unused_output_and_a_transposed_gradient(device):
    x, w = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))
    used, _ = define(lambda ops, x, w: [x * x, ops.exp(w) * x], [x, w])(x, w)
    tangent = torch.randn(4, 3, device=device).t()
    used.backward(tangent)
    assert_matches([x.grad], [2 * x.detach().double() * tangent])
    assert w.grad is None


def test_dropout_draws_what_execute_does_and_again_for_the_gradient(device):
    x = torch.ones(16, 8, device=device).t().requires_grad_()
    fd = define(lambda ops, x: ops.where(ops.rand_like(x) < 0.5, x * 2, 0.0), [x])
    torch.manual_seed(3)
    (expected,) = fd.execute([x])
    torch.manual_seed(3)
    (y,) = fd(x)
    y.sum().backward()
    assert torch.equal(y, expected) and torch.equal(x.grad, y)


def test_the_gradient_sees_an_updated_inputs_old_value(device):
    x, state = (
        torch.ones(4, device=device, requires_grad=True),
        torch.full((4,), 3.0, device=device),
    )
    with df.FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(state)
        fd.add_output(b + a, b)
        fd.add_output(a * b)
    fd(x, state)[0].sum().backward()
    assert (x.grad.tolist(), state.tolist()) == ([3] * 4, [4] * 4)
    with pytest.raises(df.DistfuseError, match="writes to must neither require"):
        fd(x, state.requires_grad_())


def test_a_backward_pass_can_start_from_an_empty_output():
    x = torch.randn(1, 4, requires_grad=True)
    (y,) = define(lambda ops, x: ops.slice(ops.exp(x), [1, 0], [1, 4]), [x])(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, materialize_grads=True)
    assert torch.equal(gradient, torch.zeros(1, 4))


def test_a_graph_can_be_kept_but_not_differentiated_twice():
    x = torch.ones(3, requires_grad=True)
    (y,) = define(lambda ops, x: ops.sum(x * x * x), [x])(x)
    y.backward(retain_graph=True)
    with pytest.raises(df.DistfuseError, match="no second derivatives"):
        torch.autograd.grad(y, x, create_graph=True)
    (gradient,) = torch.autograd.grad(y, x)
    assert gradient.tolist() == x.grad.tolist() == [3] * 3


@pytest.mark.parametrize("kind", ["bare", "distributed"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_replicas_gradient_is_summed_once(ranks, kind):
    mesh = df.DeviceMesh(range(ranks), ["dp"])

    def script():
        w, x = here(1.0).requires_grad_(), df.distribute(here([1.0, 2, 3, 4]), mesh.sharding("dp"))
        with df.FusionDefinition() as fd:
            product = fd.define_tensor([]) * fd.define_tensor([4], sharding=x.sharding)
            fd.add_output(fd.ops.sum(product))
            fd.add_output(product)
        results = fd(w, x.local if kind == "bare" else x)
        total, part = results if kind == "bare" else (y.local for y in results)
        return [torch.autograd.grad(y.sum(), w, retain_graph=True)[0].item() for y in (total, part)]

    assert df.simulate(script, ranks=ranks) == [[10, 10]] * ranks


def test_ranks_that_are_seeded_apart_still_redraw_their_masks():
    mesh = df.DeviceMesh(range(2), ["tp"])
    rows, columns = mesh.sharding("tp", None), mesh.sharding(None, "tp")

    def script():
        torch.manual_seed(rank())
        x = df.distribute(here(torch.ones(8, 8)), rows)
        x.local.requires_grad_()
        fd = define(
            lambda ops, x: ops.reshard(ops.where(ops.rand_like(x) < 0.5, x, 0.0), columns), [x]
        )
        (y,) = fd(x)
        y.local.sum().backward()
        assert torch.equal(df.from_local(x.local.grad, rows).full_tensor(), y.full_tensor())

    df.simulate(script, ranks=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x, y: t.maximum(x, y),
        lambda t, x, y: t.minimum(x, y),
        lambda t, x, y: t.relu(x) + y,
        lambda t, x, y: t.clamp(x, -1.0, 0.0) + t.clamp(y, 0.0, 1.0),
    ],
)
def test_ties_share_their_gradient_as_in_pytorch(function):
    inputs = [torch.tensor([-2.0, -1, 0, 1, 2], requires_grad=True) for _ in range(2)]
    (result,) = define(function, inputs)(*inputs)
    expected = torch.autograd.grad(function(torch, *inputs).sum(), inputs)
    assert_matches(torch.autograd.grad(result.sum(), inputs), expected)


def test_attention_on_operands_whose_rows_are_not_contiguous(real_device):
    wide = [torch.randn(2, 8, 2, 5, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    inputs = [x.detach().to(real_device, torch.float32).requires_grad_() for x in wide]
    order = [0, 2, 3, 1]
    fd = define(lambda ops, *xs: ops.sdpfa_fwd(*(ops.permute(x, order) for x in xs))[0], inputs)
    (result,) = fd(*inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.permute(order) for x in wide))
    assert_matches(
        [result.detach(), *torch.autograd.grad(result.square().sum(), inputs)],
        [expected.detach(), *torch.autograd.grad(expected.square().sum(), wide)],
        scale=1,
    )


@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_is_found_again_by_its_gradient(name, device):
    """The backward pass must not look for it among sums that it has rounded otherwise."""

    def function(ops, x):
        terms = ops.exp(x)
        return [terms, getattr(ops, name)(ops.sum(terms, [1], True), [0])]

    wide = torch.randn(4, 4, 32).double().requires_grad_()
    x = wide.detach().to(device, torch.float32).requires_grad_()
    _, extreme = define(function, [x])(x)
    expected = getattr(wide.exp().sum(1, True), f"a{name}")(0)
    assert_matches(torch.autograd.grad(extreme.sum(), x), torch.autograd.grad(expected.sum(), wide))


def test_a_definition_whose_results_have_no_gradient(device):
    x, state = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    with df.FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(state)
        fd.add_output(b + a, b)
    assert fd(x, state) == [] and state.tolist() == [2] * 4
    (positive,) = define(lambda ops, x: x > 0, [x])(x)
    assert positive.all() and not positive.requires_grad


def test_outputs_that_are_an_input_a_view_or_each_other(device):
    x = torch.randn(3, 3, device=device, requires_grad=True)
    fd = define(lambda ops, x: [x, y := ops.exp(x), ops.permute(y, [1, 0]), y], [x])
    sum(k * y.sum() for k, y in enumerate(fd(x), 1)).backward()
    assert_matches([x.grad], [1 + 9 * x.detach().double().exp()])
