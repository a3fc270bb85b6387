"""Every fallback op with a sharding rule gives the values and gradients of one process."""

import copy
import functools
import itertools
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import distfuse as df
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS
from distfuse.pytorch.lower import fallback_rules, graphs
from tests.pytorch.attention_kernels import attention_by, dtype_for, marked
from tests.pytorch.models import whole
from tests.pytorch.modules import Function
from tests.support import as_list, assert_matches, work_in

aten = torch.ops.aten

# Batch, query heads, key heads, and the shape of the mask, whose last axes are 8 queries by 8 keys.
GROUPED = [(2, 4, 1, None), (1, 4, 2, None), (4, 8, 2, None), (2, 6, 3, None), (1, 1, 1, None)]
MASKED = [(4, 4, 4, ()), (4, 4, 4, (1, 4)), (4, 4, 4, (4, 1)), (4, 2, 2, (1, 1)), (1, 4, 4, (1, 4))]
ATTENTION = {
    "flash_attention_for_cpu": [*GROUPED, *MASKED, (4, 4, 1, (4, 1))],
    "flash_attention": GROUPED,
    "efficient_attention": [*MASKED, (3, 1, 1, None)],
    "cudnn_attention": [*GROUPED, *MASKED],
}
# By forward operator: a function of the image [batch, 4, 6, 6], and its other operands' shapes.
BY_SAMPLE = {
    "_adaptive_avg_pool2d": [(lambda x: F.adaptive_avg_pool2d(x, 4),)],
    "avg_pool2d": [(lambda x: F.avg_pool2d(x, 3, 2, 1),), (lambda x: F.avg_pool2d(x[:, 0], 2),)],
    "max_pool2d_with_indices": [  # The small window is generated, and the large one a fallback op.
        (functools.partial(F.max_pool2d, kernel_size=n, stride=2, return_indices=True),)
        for n in (3, 4)
    ],
    "reflection_pad2d": [(lambda x: F.pad(x, (1, 2, 2, 1), "reflect"),)],
    "replication_pad2d": [(lambda x: aten.replication_pad2d(x, (1, 2, 2, 1)),)],
    "convolution": [
        (F.conv2d, (4, 4, 3, 3), (4,)),
        (functools.partial(F.conv2d, groups=2, stride=2), (4, 2, 3, 3), (4,)),
        (functools.partial(F.conv2d, groups=4), (4, 1, 1, 1)),
        (functools.partial(F.conv_transpose2d, groups=2), (4, 1, 2, 2), (2,)),
        (lambda x, w: F.conv1d(x[:, :1, 0], w), (1, 1, 3)),
    ],
}


@pytest.fixture
def device(communicator, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return communicator.device


@pytest.fixture(params=["line", "grid"])
def mesh(request, communicator):
    ranks = torch.arange(communicator.size())
    if request.param == "grid" and len(ranks) != 4:
        pytest.skip("needs 4 ranks")
    return df.DeviceMesh(ranks.view(2, 2) if request.param == "grid" else ranks)


def sharding(mesh, ndim, dims):
    """Each mesh axis shards the tensor axis that `dims` gives for it, if there is one."""
    return mesh.sharding(*([a for a, d in zip(mesh.names, dims) if d == k] for k in range(ndim)))


def anyhow(mesh, tensors, seed):
    """A sharding for each tensor, which favours the leading axes."""
    choose = random.Random(seed).choices
    return [sharding(mesh, x.ndim, choose([0, 0, 1, 1, 2, None], k=2)) for x in tensors]


def check(function, reference, tensors, shardings, device, scale=None):
    """Compares the results and every operand's gradient, and returns the plan."""
    model = Function(None, **{f"p{k}": x.detach() for k, x in enumerate(tensors)})
    for parameter, x in zip(model.parameters(), tensors):
        parameter.requires_grad_(x.requires_grad)
    single = copy.deepcopy(model).double()
    model.function = lambda _, *operands: as_list(function(*operands))
    single.function = lambda _, *operands: as_list(reference(*operands))
    df.parallelize(model.to(device), {f"p{k}": s for k, s in enumerate(shardings)})
    found = []
    for m in (model, single):
        results = [y.clone() for y in m(None)]
        weights = ((torch.arange(y.numel()) % 7 / 4 - 0.5).view(y.shape).to(y) for y in results)
        sum((y * w).sum() for y, w in zip(results, weights) if y.requires_grad).backward()
        gradients = [whole(x.grad) for x in m.parameters() if x.grad is not None]
        found.append([x.detach() for x in (*results, *gradients)])
    assert_matches(*found, scale)
    return model.explain()


def fallbacks_in(plan):
    return set(re.findall(r"PyTorch\[([\w.]+)\]", plan))


def test_every_rule_has_cases():
    """These tests, and those of attention's dropout, have plans that call them in both passes."""
    forward = [*(f"_scaled_dot_product_{kernel}" for kernel in ATTENTION), *BY_SAMPLE]
    covered = {getattr(aten, x + end).default for x in forward for end in ("", "_backward")}
    assert covered == fallback_rules.RULED


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [marked(kernel, sizes) for kernel, cases in ATTENTION.items() for sizes in cases],
    ids=str,
)
@pytest.mark.slow(ranks=4)
def test_attention(kernel, sizes, mesh, device, library_attention):
    batch, heads, key_heads, mask = sizes
    shapes = [(batch, n, 8, 16) for n in (heads, key_heads, key_heads)]
    tensors = [torch.randn(shape, dtype=dtype_for(kernel), requires_grad=True) for shape in shapes]
    if mask is not None:  # only one kernel gives it a gradient
        bias = torch.randn(*mask, 8, 8, dtype=dtype_for(kernel))
        tensors.append(bias.requires_grad_(kernel == "efficient_attention"))
    options = {"is_causal": mask is None, "enable_gqa": heads != key_heads}

    def reference(*operands):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*operands, **options)

    def cut(dims):
        return [sharding(mesh, 4, dims), *(sharding(mesh, x.ndim, []) for x in tensors[1:])]

    with attention_by(kernel, device) as attention:
        for shardings in (cut([1, 1]), cut([0, 1]), anyhow(mesh, tensors, str(sizes))):
            function = functools.partial(attention, **options)
            plan = check(function, reference, tensors, shardings, device, scale=4)
            if df.Communicator.instance().rank() == 0:  # the others' shards may be empty
                assert {"Attention", "AttentionBackward"} <= {*work_in(plan)}
                assert not fallbacks_in(plan)


@pytest.mark.mpi
@pytest.mark.parametrize(("key_heads", "is_fallback"), [(1, False), (2, False), (1, True)])
def test_attention_stays_split_by_heads_with_fewer_key_heads_than_ranks(
    key_heads, is_fallback, mesh, device, library_attention
):
    """A kernel stays a fallback op if the program reads its log-sum-exp, or it has dropout."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    shapes = [(1, n, 8, 16) for n in (8, key_heads, key_heads)]
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    shardings = [sharding(mesh, 4, dims) for dims in ([1, 1], [], [])]
    attention = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    name = "_scaled_dot_product_flash_attention" + "_for_cpu" * (device.type == "cpu")

    def by_kernel(*qkv):
        output, log_sum_exp, *_ = getattr(aten, name)(*qkv)
        return output + (0 * log_sum_exp[..., None]).to(dtype)

    plan = check(
        by_kernel if is_fallback else attention, attention, tensors, shardings, device, scale=4
    )
    assert not {"AllGather", "AllToAll", "Coalesced"} & {*work_in(plan.partition("backward:")[0])}
    call = f"PyTorch[{name}" if is_fallback else "= Attention"
    calls = [line for line in plan.splitlines() if call in line]
    assert len(calls) == 2 and all(f"[1, {8 // mesh.size}, 8, 16]" in x for x in calls), plan


@pytest.mark.mpi
@pytest.mark.parametrize("batch", [1, 3, 4])
@pytest.mark.parametrize("name", BY_SAMPLE)
@pytest.mark.slow(ranks=4)
def test_operators_on_each_sample(name, batch, mesh, device):
    cases = BY_SAMPLE[name]
    shapes = [shape for _, *others in cases for shape in ((batch, 4, 6, 6), *others)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def function(*operands):
        rest = iter(operands)
        calls = (f(next(rest), *(next(rest) for _ in others)) for f, *others in cases)
        return [y for results in calls for y in as_list(results)]

    by_sample = [sharding(mesh, x.ndim, [0, 0] if x.shape[2:] == (6, 6) else []) for x in tensors]
    for shardings in (anyhow(mesh, tensors, f"{name}{batch}"), by_sample):
        plan = check(function, function, tensors, shardings, device, scale=4)
    if batch % mesh.size == 0:
        assert {name, f"{name}_backward"} <= fallbacks_in(plan) and "AllGather" not in plan


SIMPLER_SHAPES = [((4, 4), (4,)), ((4, 1), (1, 4))]


def pointwise_fallbacks():
    """Those of ATen's overloads that get the pointwise rule, as the installed PyTorch has them."""
    for full_name in sorted(torch._C._dispatch_get_all_op_names()):
        space, name, overload = re.fullmatch(r"(.*)::([^.]*)\.?(.*)", full_name).groups()
        op = space == "aten" and getattr(getattr(aten, name), overload or "default")
        if (
            fallback_rules.is_pointwise(op)
            and [str(x.type) for x in op._schema.returns] == ["Tensor"]
            and not op._schema.is_mutable
            and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
            and not {op, op.overloadpacket} & {*graphs.RULES, *DECOMPOSITIONS}
        ):
            yield op


def call_pointwise(op, x, y):
    """Calls the operator with arguments that suit its schema, made from floats in (0.1, 0.9)."""
    name = op.overloadpacket.__name__
    if "shift" in name or name == "lcm":
        x, y = (x * 8).long(), (y * 8).long()
    tensors, args, kwargs = iter([x, y]), [], {}
    for argument in op._schema.arguments:
        if not argument.has_default_value():
            value = next(tensors) if str(argument.type) == "Tensor" else 1
            kwargs.update({argument.name: value}) if argument.kwarg_only else args.append(value)
    return op(*args, **kwargs)


def has_gradient(op):
    x, y = (torch.full((1,), 0.5, requires_grad=True) for _ in range(2))
    try:
        call_pointwise(op, x, y).backward()
    except RuntimeError:
        return False
    return True


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("shapes", "takes_all"),
    [
        (((1, 3), (4, 1, 1)), True),  # Both operands are broadcast, and a shard is empty.
        *((shapes, False) for shapes in SIMPLER_SHAPES),
        *(pytest.param(shapes, True, marks=pytest.mark.slow) for shapes in SIMPLER_SHAPES),
    ],
    ids=str,
)
@pytest.mark.slow(ranks=4)
def test_pointwise_operators(shapes, takes_all, mesh, device):
    """The rule is the same for all, so the GPU, which would compile each, gets only a few."""
    few = [aten.hypot.default, aten.i0.default]
    ops = [*pointwise_fallbacks()] if takes_all and device.type == "cpu" else few
    smooth = {op: has_gradient(op) for op in ops}
    # Float64 and the same rounding: some of these functions are steep, or jump.
    tensors = [(torch.rand(s, dtype=torch.float64) * 0.8 + 0.1).requires_grad_() for s in shapes]

    def function(x, y):
        pairs = {True: (x, y), False: (x.detach(), y.detach())}
        return [call_pointwise(op, *pairs[smooth[op]]) for op in ops]

    shardings = [sharding(mesh, x.ndim, [0, 1]) for x in tensors]
    plan = check(function, function, tensors, shardings, device, scale=4)
    assert "hypot" in fallbacks_in(plan)


@pytest.mark.mpi
def test_a_pointwise_call_on_a_type_that_kernels_lack_is_not_sharded(mesh, device):
    def function(x):
        return x * aten.copysign(x.detach(), (x.detach() * 9).abs().to(torch.uint16))

    tensors = [torch.randn(4, 4, requires_grad=True)]
    check(function, function, tensors, [sharding(mesh, 2, [0, 1])], device)


@pytest.mark.mpi
def test_clipping_with_empty_shards(mesh, device):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).to(device)
    reference, x = copy.deepcopy(model), torch.randn(4, 4, device=device)
    df.parallelize(model, {"0.bias": sharding(mesh, 1, [0, 0])}, fully_shard=mesh.names[0])
    for order, foreach in itertools.product([math.inf, -math.inf, 2, -1], [False, True]):
        found = []
        for m in (model, reference):
            m.zero_grad()
            m(x).sum().backward()
            norm = nn.utils.clip_grad_norm_(m.parameters(), 1e-3, order, foreach=foreach)
            found.append([whole(norm), *(whole(x.grad) for x in m.parameters())])
        assert_matches(*found)


@pytest.mark.mpi
@pytest.mark.parametrize("rows", [1, 5])
def test_extremes_with_empty_shards(rows, mesh, device):
    def extremes(x):
        overall = [x.max(), x.min(), x.abs().max(), x.norm(math.inf), *torch._foreach_max([x])]
        along = [f(x, d) for f in (torch.amax, torch.amin, torch.argmax) for d in (0, 1)]
        return [*overall, *along, x.argmin(), *x.max(0), *x.min(1)]

    weight = torch.randn(rows, 3, device=device) - 5
    model = Function(None, w=weight.clone(), empty=torch.ones(1, device=device))
    df.parallelize(model, {"w": sharding(mesh, 2, [0, 0]), "empty": sharding(mesh, 1, [0])})
    assert_matches([whole(x).detach() for x in extremes(model.w)], extremes(weight))
