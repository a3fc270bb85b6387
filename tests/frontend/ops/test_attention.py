"""Attention and its gradients, by each of the kernels that can run them."""

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.ir.ops.attention.kernels import with_aligned_strides
from distfuse.pytorch_utils import torch_dtype_to_nvfuser_dtype
from tests.support import assert_matches, define, widened

SCALE = 0.25


def by_autograd(q, k, v, grad, causal, factors=1):
    q, k, v = (widened(x).requires_grad_() for x in (q, k, v))
    scores = q @ k.mT * SCALE
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    output = (scores.softmax(-1) * factors) @ v
    gradients = torch.autograd.grad(output, (q, k, v), widened(grad))
    return [output.detach(), scores.logsumexp(-1).detach(), *gradients]


def both_passes(dropout, causal):
    def function(ops, q, k, v, grad):
        output, log_sum_exp, *state = ops.sdpfa_fwd(q, k, v, dropout, causal, SCALE)
        gradients = ops.sdpfa_bwd(
            grad, q, k, v, output, log_sum_exp, dropout, causal, *state, SCALE
        )
        return [output, log_sum_exp, *gradients]

    return function


def operands(batch, queries, keys, width, value_width, **options):
    shapes = [(queries, width), (keys, width), (keys, value_width), (queries, value_width)]
    return [torch.randn(*batch, *shape, **options) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("causal", "sizes"),
    [
        (True, ((2, 3), 6, 6, 16, 16)),
        (False, ((2, 3), 6, 9, 4, 4)),
        (True, ((2, 1, 3), 35, 9, 8, 8)),
        (True, ((2, 3), 6, 9, 8, 5)),
    ],
)
def test_both_passes(causal, sizes, dtype, device):
    inputs = operands(*sizes, dtype=dtype, device=device)
    results = define(both_passes(0.0, causal), inputs).execute(inputs)
    expected = by_autograd(*inputs, causal)
    assert_matches(results[:2], expected[:2])
    # A gradient sums products of rounded terms that largely cancel, the largest of them near 4.
    assert_matches(results[2:], expected[2:], scale=4)


def odd(x):
    return x.as_strided(x.shape, [1 if n == 1 else s for n, s in zip(x.shape, x.stride())])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "sizes", [((1, 1), 2, 1, 8, 8), ((1, 2), 1, 3, 8, 8), ((2, 1), 3, 3, 8, 8)]
)
def test_an_axis_of_one_may_have_any_stride(sizes, dtype, device):
    *qkv, grad = inputs = [*map(odd, operands(*sizes, dtype=dtype, device=device))]
    output, _, *gradients = expected = by_autograd(*inputs, True)
    assert_matches(define(both_passes(0.0, True), inputs).execute(inputs), expected, scale=4)
    fd = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, 0.0, True, SCALE)[0], qkv)
    (result,) = fd(*(x.requires_grad_() for x in qkv))
    found = [result.detach(), *torch.autograd.grad(result, qkv, grad)]
    assert_matches(found, [output, *gradients], scale=4)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_kernel_gets_aligned_strides(is_compiled):
    """The CPU's kernel takes any, so what CUDA's would refuse shows only in its operands."""
    strides, name = [], "_scaled_dot_product_flash_attention_for_cpu"

    def spy(keys, *args, **options):
        strides.extend(x.stride() for x in args[:3] if type(x) is torch.Tensor)
        return kernel.call_boxed(keys, *args, **options)

    qkv = [*map(odd, operands((1, 2), 1, 3, 8, 8, dtype=torch.float32, device="cpu")[:3])]
    if is_compiled:
        attention = torch.compile(F.scaled_dot_product_attention, backend="distfuse")
    else:
        attention = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, 0.0, False, SCALE)[0], qkv)
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, spy, "CPU", with_keyset=True)
        attention(*qkv)
    assert len(strides) == 3 and all(s % 8 == 0 for x in strides for s in x[:3])


def test_a_padded_mask_of_one_row_stays_aligned():
    mask = torch.randn(2, 3, 1, 12)[..., :5]
    aligned = with_aligned_strides(mask)
    assert aligned.stride() == (36, 12, 16, 1) and torch.equal(aligned, mask)


@pytest.mark.parametrize(
    "sizes", [((0, 3), 6, 6, 8, 8), ((2, 3), 0, 6, 8, 8), ((2, 3), 6, 0, 8, 8)]
)
def test_empty_operands(sizes, device):
    inputs = operands(*sizes, device=device)
    results = define(both_passes(0.0, False), inputs).execute(inputs)
    assert_matches(results, by_autograd(*inputs, False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("carrier", ["device", "cpu", "number"])
def test_a_later_backward_pass_draws_the_same_mask(carrier, dtype, device):
    q, k, v, grad = operands((2, 3), 12, 12, 12, 12, dtype=dtype, device=device)
    forward = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, 0.25, False, SCALE), [q, k, v])
    torch.manual_seed(1)
    identity = torch.eye(12, dtype=dtype, device=device).expand_as(v).contiguous()
    kept = forward.execute([q, k, identity])[0].cpu() != 0  # the output is the dropped weights
    assert 0.65 < kept.float().mean() < 0.85
    torch.manual_seed(1)
    output, log_sum_exp, *state = forward.execute([q, k, v])
    assert not torch.equal(forward.execute([q, k, v])[0], output)

    state = [{"device": x, "cpu": x.cpu(), "number": x.item()}[carrier] for x in state]
    with df.FusionDefinition() as fd:
        kind = torch_dtype_to_nvfuser_dtype(dtype)
        tensors = [fd.define_tensor([-1] * 4, dtype=kind) for _ in range(5)]
        tensors.append(fd.define_tensor([-1] * 3))
        pair = [
            fd.define_scalar(df.DataType.Int)
            if carrier == "number"
            else fd.define_tensor([], dtype=df.DataType.Int, is_cpu=carrier == "cpu")
            for _ in state
        ]
        for gradient in fd.ops.sdpfa_bwd(*tensors, 0.25, False, *pair, SCALE):
            fd.add_output(gradient)
    gradients = fd.execute([grad, q, k, v, output, log_sum_exp, *state])
    expected = by_autograd(q, k, v, grad, False, kept.double() / 0.75)
    assert_matches([output, log_sum_exp, *gradients], expected, scale=4)


def test_without_dropout_the_seed_and_offset_are_zero(device):
    inputs = operands((1, 2), 4, 4, 8, 8, dtype=torch.float16, device=device)[:3]
    state = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv)[2:], inputs).execute(inputs)
    assert [(x.dtype, x.tolist()) for x in state] == [(torch.int64, 0)] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ops, x, rows: ops.sdpfa_fwd(x, x, x, 1.0), "dropout_p is 1.0"),
        (lambda ops, x, rows: ops.sdpfa_fwd(x, x, rows), "three tensors"),
        (lambda ops, x, rows: ops.sdpfa_bwd(x, x, x, x, x, x), "log_sumexp must have the shape"),
        (lambda ops, x, rows: ops.sdpfa_bwd(x, x, x, x, x, rows, 0.5), "philox_seed"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(df.DistfuseError, match=message):
        define(function, [torch.ones(2, 3, 4, 8), torch.ones(2, 3, 4)])
