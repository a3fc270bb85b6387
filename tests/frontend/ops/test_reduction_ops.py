"""Reductions, statistics, normalisation, scans and sorts."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.ir.dtypes import DType
from tests.support import assert_matches, check, define, widened, work

REAL_DTYPES = [dtype.torch for dtype in DType if not dtype.torch.is_complex]


def assert_identical(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        assert repr(result.tolist()) == repr(wanted.tolist())


def softmax(ops, x, dim):
    weights = ops.exp(x - ops.max(x, dim, True))
    return weights / ops.sum(weights, dim, True)


@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_every_real_dtype(dtype, device):
    x = torch.tensor([[1, 0, 2, 2, 0], [1, 2, 1, 1, 1], [0, 0, 0, 0, 0]]).to(dtype)

    def function(ops, x):
        folds = [f(x, 1) for f in (ops.sum, ops.prod, ops.max, ops.min, ops.argmax, ops.argmin)]
        top = ops.topk(x, 2, sorted=True)[0]
        return [*folds, ops.cumsum(x, 1), top, ops.argsort(x, 1, stable=True)]

    exact, total = x.double(), dtype if dtype.is_floating_point else torch.int64
    expected = [
        *(f(exact, 1).to(total) for f in (torch.sum, torch.prod)),
        *(f(exact, 1).to(dtype) for f in (torch.amax, torch.amin)),
        *(f(exact, 1) for f in (torch.argmax, torch.argmin)),
        exact.cumsum(1).to(total),
        exact.topk(2).values.to(dtype),
        exact.argsort(dim=1, stable=True),
    ]
    assert_identical(define(function, [x.to(device)]).execute([x.to(device)]), expected)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("dim", [0, 1])
def test_complex_numbers(dim, dtype, device):
    x = torch.randn(6, 7, dtype=dtype, device=device)

    def function(ops, x):
        return [ops.sum(x, dim), ops.prod(x, dim), ops.cumsum(x, dim), *ops.var_mean(x, [dim])]

    expected = [x.sum(dim), x.prod(dim), x.cumsum(dim), *torch.var_mean(x, dim)]
    torch.testing.assert_close(define(function, [x]).execute([x]), expected)


def test_an_empty_axis_gives_the_identity(device):
    inputs = [
        torch.empty(2, 0, dtype=t, device=device) for t in (torch.half, torch.int32, torch.bool)
    ]

    def function(ops, *xs):
        return [f(x, 1) for x in xs for f in (ops.sum, ops.prod, ops.max, ops.min)]

    expected = [0, 1, -inf, inf, 0, 1, -(2**31), 2**31 - 1, 0, 1, False, True]
    assert [x.tolist() for x in define(function, inputs).execute(inputs)] == [
        [n] * 2 for n in expected
    ]


@pytest.mark.parametrize("stored", [(1, 1), (4, 1), (1, 5)])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_expanded_axis_counts_in_full(stored, dim, device):
    def function(ops, x):
        folds = [ops.sum(x, dim), ops.prod(x, dim), ops.argmax(x, dim), ops.cumsum(x, dim)]
        return [*folds, *ops.var_mean(x, [dim]), ops.welford(x, [dim])[2]]

    def reference(x):
        folds = [x.sum(dim), x.prod(dim), x.argmax(dim), x.cumsum(dim)]
        return [*folds, *torch.var_mean(x, dim), torch.ones_like(x, dtype=torch.int64).sum(dim)]

    check(function, reference, [torch.randint(1, 9, stored, device=device).float().expand(4, 5)])


def test_a_tensor_without_axes(device):
    def function(ops, x):
        scans = [ops.cumsum(x, 0, 1.5), ops.argsort(x, -1), *ops.topk(x, 1)]
        return [ops.sum(x, [0]), ops.argmax(x), ops.argmin(x, 0), *ops.var_mean(x, [], 0), *scans]

    x = torch.tensor(3.0, device=device)
    assert [y.tolist() for y in define(function, [x]).execute([x])] == [3, 0, 0, 0, 3, 4.5, 0, 3, 0]


@pytest.mark.parametrize(("copies", "dim"), [(1, 1), (64, 1), (64, 0)])
def test_a_large_mean_does_not_cancel_the_variance(copies, dim, device):
    x = (10_000 + torch.arange(4.0, device=device)).repeat(3, copies).movedim(1, dim).contiguous()

    def function(ops, x):
        variance, mean = ops.var_mean(x, [dim], 0, True)
        norm = ops.batch_norm(ops.permute(x, [dim, 1 - dim]), *[None] * 4, 0.1, 0.0, True)[0]
        squares = ops.welford(x, [dim])[1]
        return [ops.var(x, [dim], 0), squares, (x - mean) * ops.rsqrt(variance), norm]

    def reference(x):
        norm, variance = (x - 10_001.5) / 1.25**0.5, torch.full((3,), 1.25)
        return [variance, variance * 4 * copies, norm, norm.movedim(dim, 0)]

    check(function, reference, [x])


@pytest.mark.parametrize(("prefix", "dim"), [(2, 1), (40_000, 1), (700, 0)])
def test_infinities_and_nan(prefix, dim, device):
    tails = torch.tensor(
        [[0, 0], [-inf, -inf], [nan, 4], [4, nan], [nan, nan], [inf, inf], [inf, 1]]
    )
    x = F.pad(tails, (prefix, 0), value=-inf).movedim(1, dim).contiguous().to(device)
    names = ["sum", "argmax", "argmin"]
    check(
        lambda ops, x: [
            softmax(ops, x, dim),
            *(getattr(ops, name)(x, dim) for name in ["max", "min", *names]),
        ],
        lambda x: [x.softmax(dim), *(getattr(x, name)(dim) for name in ["amax", "amin", *names])],
        [x],
    )


def test_statistics_and_their_dtypes(device):
    half = torch.randn(4, 6, 5, dtype=torch.float16, device=device)
    integers = torch.randint(9, (4, 6), device=device)

    def reference(x, n):
        variance, mean = torch.var_mean(x, (0, 2), correction=0)
        unbiased = [x.var((0, 2), keepdim=True), n.double().var(1), torch.full((4,), inf)]
        return [mean, variance * 20, torch.full((6,), 20), *unbiased]

    fd = check(
        lambda ops, x, n: [
            *ops.welford(x, [0, -1]),
            *(ops.var(x, [0, 2], 1, True), ops.var(n, [1], 1), ops.var(n, [1], 7)),
        ],
        reference,
        [half, integers],
    )
    dtypes = [torch.half, torch.half, torch.int64, torch.float32, torch.float64, torch.float64]
    assert [x.dtype for x in fd.execute([half, integers])] == dtypes


def test_argmax_is_one_generated_kernel_and_takes_the_first_of_a_tie(device):
    x = torch.randint(3, (5, 6, 70), device=device).float().permute(2, 0, 1)
    check(
        lambda ops, x: [ops.argmax(x), ops.argmin(x, keepdim=True), ops.argmin(x, -2, True)],
        lambda x: [x.argmax(), x.argmin(keepdim=True), x.argmin(-2, True)],
        [x],
    )
    fd = check(lambda ops, x: ops.argmax(x, 0), lambda x: x.argmax(0), [x])
    assert work(fd, [x]) == ["Launch"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("length", [9, 33, 100, 5000])
def test_a_nan_of_either_sign_sorts_as_the_greatest(length, largest, dtype, device):
    def function(ops, x):
        return [ops.argsort(x, 0, largest, True), *ops.topk(x, length - 1, 0, largest, True)]

    x = torch.randn(length).to(dtype)
    x[1:8:2] = nan
    x.view(torch.uint8).view(length, -1)[1:8:4, -1] |= 0x80
    given = x.to(device)
    fd, leaf = define(function, [given]), given.clone().requires_grad_()
    for order, values, indices in (fd.execute([given]), fd(leaf)):
        expected = widened(x).sort(descending=largest, stable=True)
        assert torch.equal(order.cpu(), expected.indices)
        assert_matches([values.detach(), given[indices]], [expected.values[:-1]] * 2)
    values.sum().backward()
    assert torch.equal(leaf.grad, torch.zeros_like(leaf).index_fill(0, indices, 1))


def test_k_comes_with_the_call(device):
    def function(ops, x, k):
        return [*ops.topk(x, k, 0, largest=False, sorted=True), ops.argsort(x, 0, descending=True)]

    x = torch.randn(3, 6, device=device).T
    fd = define(function, [x, 2])
    for k in (2, 3, 6, 1, 0):
        assert_matches(fd.execute([x, k]), [*x.topk(k, 0, largest=False), x.argsort(0, True)])
    with pytest.raises(df.DistfuseError, match="k is 7, but axis 0 has only 6"):
        fd.execute([x, 7])


@pytest.mark.parametrize(
    ("training", "channels_last"), [(True, False), (True, True), (False, False)]
)
def test_batch_norm(training, channels_last, device):
    x = torch.randn(4, 3, 5, device=device) + 2
    vectors = [torch.rand(3, device=device) + 0.5 for _ in range(4)]
    weight, bias, *running = (widened(vector) for vector in vectors)
    order = (0, 2, 1) if channels_last else (0, 1, 2)
    inputs = [x.permute(order).contiguous(), *vectors, 0.25]
    fd = define(lambda ops, *args: ops.batch_norm(*args, 1e-3, training, channels_last), inputs)
    for _ in range(2):
        result = F.batch_norm(widened(x), *running, weight, bias, training, 0.25, 1e-3)
        variance, mean = torch.var_mean(widened(x), (0, 2), False) if training else running[::-1]
        assert_matches(fd.execute(inputs), [result.permute(order), mean, (variance + 1e-3).rsqrt()])
        assert_matches(vectors[2:], running)


@pytest.mark.parametrize("batch", [6, 0])
def test_running_statistics_behind_a_cast(batch, device):
    x, *running = (torch.rand(shape, device=device).half() for shape in [(batch, 3), (3,), (3,)])
    expected = [widened(vector) for vector in running]
    result = F.batch_norm(widened(x), *expected, training=True)

    def function(ops, x, *running):
        wide = (ops.cast(vector, df.DataType.Float) for vector in running)
        return ops.batch_norm(x, None, None, *wide, 0.1, 1e-5, True)[0]

    results = define(function, [x, *running]).execute([x, *running])
    assert_matches([*results, *running], [result, *expected])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ops, x, v: ops.sum(x, []), "no axis to reduce"),
        (lambda ops, x, v: ops.sum(x, [1, -1]), "twice"),
        (lambda ops, x, v: ops.max(x, df.DataType.Double), "takes no other"),
        (lambda ops, x, v: ops.max(ops.cast(x, df.DataType.ComplexFloat)), "not torch.complex64"),
        (lambda ops, x, v: ops.var(x, [0], -1), "must not be negative"),
        (lambda ops, x, v: ops.argmax(ops.slice(v, [0], [0])), "no element to choose"),
        (lambda ops, x, v: ops.cumsum(v > 0, 0, 0.5), "cannot start from"),
        (lambda ops, x, v: ops.batch_norm(v, v, v, v, v, 0.1, 0.1, True), "a channel axis"),
        (lambda ops, x, v: ops.batch_norm(x, x, v, v, v, 0.1, 0.1, True), "each channel"),
        (lambda ops, x, v: ops.batch_norm(x, v, v, v, None, 0.1, 0.1, True), "together"),
        (lambda ops, x, v: ops.batch_norm(x, v, v, -v, v, 0.1, 0.1, True), "must be an input"),
    ],
)
def test_refusals(function, message):
    inputs = [torch.ones(2, 3), torch.ones(3)]
    with pytest.raises(df.DistfuseError, match=message):
        define(function, inputs).execute(inputs)
