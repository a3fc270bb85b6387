"""Scatters along a sort's order become gathers, and known ranges need no checks or masks."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.pytorch.steps import check_step

EXPERTS, K = 6, 3


def routed(scores):
    weights, experts = scores.softmax(-1).topk(K)
    return weights, *experts.flatten().sort(stable=True)


def unsorted_by_inverse(x, scores):
    weights, keys, order = routed(scores)
    is_sentinel = (keys >= EXPERTS)[:, None]
    rows = x[order // K].masked_fill(is_sentinel, 0) * keys.clamp(0, EXPERTS - 1)[:, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.shape[0], device=x.device)
    rows = rows.sin() * weights.flatten()[order][:, None]
    return rows[inverse].view(-1, K, x.shape[1]).sum(1), inverse, order.argsort()


def unsorted_by_copy(x, scores):
    weights, keys, order = routed(scores)
    rows = (x.index_select(0, order.div(K, rounding_mode="trunc")) + keys[:, None]).sin()
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(-1, K, x.shape[1])
    return (rows * weights[..., None]).sum(1), torch.histc(keys.float(), EXPERTS, 0, EXPERTS - 1)


def added_to_tokens(x, scores):
    weights, keys, order = routed(scores)
    tokens = (order // K)[:, None].expand(-1, x.shape[1])
    rows = (x.gather(0, tokens) + keys[:, None]).sin() * weights.flatten()[order, None]
    return x.scatter_add(0, tokens, rows)


def added_by_index(x, scores):
    weights, keys, order = routed(scores)
    rows = (x[order // K] + keys[:, None]).sin() * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add_(0, order // K, rows)


def with_tokens_innermost(x, scores):
    order = scores.topk(K).indices.t().flatten().argsort(stable=True)
    columns = x.t()[:, order % x.shape[0]]
    return columns.sin() * torch.arange(order.shape[0], device=x.device)


@pytest.mark.parametrize(
    ("layer", "dynamic"),
    [
        (unsorted_by_inverse, True),
        (lambda *xs: checkpoint(unsorted_by_inverse, *xs, use_reentrant=False), False),
        (unsorted_by_copy, False),
        (added_to_tokens, False),
        (added_by_index, False),
        (with_tokens_innermost, False),
    ],
)
def test_tokens_are_combined_without_scatters(layer, dynamic, compile, real_device):
    inputs = [torch.randn(10, n, device=real_device) for n in (8, EXPERTS)]
    torch._dynamo.mark_static(inputs[1], 1)
    if dynamic:
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)
    compiled = compile(layer, fullgraph=True)
    check_step(compiled, layer, inputs, scale=10)
    lines = "\n".join(compiled.plans).splitlines()
    assert [x for x in lines if "Require" in x or "scatter" in x] == []


def test_what_is_no_whole_permutation_is_still_scattered(compile, real_device):
    def function(x, y):
        order = x[:, 0].argsort()
        return (
            y.index_copy(0, order, x),  # The base has more rows.
            x.index_add(0, order // 2, x),
            x[:4].index_add(0, order[1:] // 3, x[1:]),
            x.index_add(0, order % 5, x),
            x.scatter_add(0, order[:8].expand(10, 8), x),
            x.scatter_add(0, order[:, None], x[:, :1]),
            x.index_put((order.argsort(descending=True),), x.cos()),
        )

    inputs = [torch.randn(n, 8, device=real_device) for n in (10, 12)]
    check_step(compile(function), function, inputs)


def test_a_comparison_within_the_range_is_kept(compile, real_device):
    def function(x):
        i = x.topk(2).indices
        tests = [t for n in (-1, 0, 3, 4) for t in (i < n, i <= n, i > n, i >= n)]
        return torch.stack([torch.where(test, i, -i - 1) * 2 for test in tests])

    x = torch.randn(30, 4, device=real_device)
    assert torch.equal(compile(function)(x), function(x))


def test_an_index_past_a_shorter_table_is_still_an_error(compile):
    with pytest.raises(Exception, match="out of range"):
        compile(lambda x, table: table[x.argsort()])(torch.randn(5), torch.randn(4))


def test_the_gradient_of_a_bias_for_each_expert_is_a_grouped_matmul(compile, real_device):
    def layer(x, scores, matrices, biases):
        _, keys, order = routed(scores.detach().float())
        counts = torch.histc(keys.int() if keys.is_cuda else keys.float(), EXPERTS, 0, EXPERTS - 1)
        if x.dtype is torch.float64:
            return (x[order // K, None] @ matrices[keys])[:, 0] + biases[keys]
        offsets = counts.cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(x[order // K], matrices, offsets) + biases[keys]

    shapes = (10, 8), (10, EXPERTS), (EXPERTS, 8, 16), (EXPERTS, 16)
    inputs = [torch.randn(shape, device=real_device).bfloat16() for shape in shapes]
    inputs[1][:, 2] = -99  # This expert gets no token.
    compiled = compile(layer, fullgraph=True)
    check_step(compiled, layer, inputs, scale=10)
    assert "scatter" not in compiled.plans[1]


def test_keys_in_descending_order_are_not_summed_by_ascending_groups(compile, real_device):
    def function(x, scores, matrices):
        keys = scores.topk(1).indices.flatten()
        offsets = torch.histc(keys.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = torch._grouped_mm(x, matrices, offsets)
        return rows, x.new_zeros(EXPERTS, 8).index_add(0, keys.sort(descending=True).values, x)

    shapes = (10, 8), (10, EXPERTS), (EXPERTS, 8, 8)
    x, scores, matrices = (torch.randn(shape, device=real_device) for shape in shapes)
    x = (x * 4).round().bfloat16()  # Its sums are exact.
    _, sums = compile(function)(x, scores, matrices.bfloat16().requires_grad_())
    keys = scores.argmax(1).sort(descending=True).values
    assert torch.equal(sums, x.new_zeros(EXPERTS, 8).index_add(0, keys, x))
