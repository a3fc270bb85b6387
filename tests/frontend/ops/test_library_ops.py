"""`matmul` and `linear`."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import check, define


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


def test_float8_matmuls_round_once(device):
    x, w = (torch.randint(-4, 5, (n, 5), device=device).to(torch.float8_e4m3fn) for n in (3, 4))
    fd = define(lambda ops, x, w: [ops.linear(x, w), ops.matmul(x, ops.permute(w, [1, 0]))], [x, w])
    for result in fd.execute([x, w]):
        assert result.dtype == x.dtype
        assert torch.equal(result.float(), (x.float() @ w.float().T).to(x.dtype).float())


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 2), (2, 0, 3), (2, 3, 0), (1, 1, 1)])
def test_matmuls_of_empty_and_single_elements(m, k, n, device):
    shapes = [(m, k), (n, k), (n,)]
    check(
        lambda ops, x, w, b: [ops.linear(x, w, b), ops.matmul(x, ops.permute(w, [1, 0]))],
        lambda x, w, b: [x @ w.T + b, x @ w.T],
        [torch.randn(shape, device=device) for shape in shapes],
    )
