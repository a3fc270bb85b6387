"""Matmul, linear and attention."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import check


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(3, 5), (5,)],
        [(5,), (2, 5, 4)],
        [(2, 3, 5), (5, 4)],
        [(2, 1, 3, 5), (6, 5, 4)],
    ],
)
def test_matmul(shapes, device):
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    check(lambda ops, a, b: ops.matmul(a, b), torch.matmul, inputs)


def test_linear_with_a_stack_of_weights(device):
    inputs = [torch.randn(shape, device=device) for shape in [(3, 5), (2, 4, 5), (2, 4)]]
    check(
        lambda ops, *operands: ops.linear(*operands),
        lambda x, w, b: torch.stack([F.linear(x, *pair) for pair in zip(w, b)]),
        inputs,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("causal", "keys", "width"), [(True, 6, 16), (False, 9, 4), (True, 9, 8)])
def test_attention(causal, keys, width, dtype, device):
    inputs = [torch.randn(2, 3, n, width, device=device, dtype=dtype) for n in (6, keys, keys)]

    def reference(q, k, v):
        scores = q @ k.mT * 0.25
        if causal:
            scores = scores.masked_fill(torch.ones(6, keys).triu(1).bool(), -torch.inf)
        return [scores.softmax(-1) @ v, scores.logsumexp(-1)]

    check(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, 0.0, causal, 0.25)[:2], reference, inputs)
