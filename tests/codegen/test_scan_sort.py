"""The generated scans, top-k, histograms and counting sorts, on both sides of their thresholds."""

import pytest
import torch

import distfuse as df
from tests.support import assert_matches, define, launches, widened, work

SCANS = {
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "cummax": lambda x, dim: x.cummax(dim).values,
    "cummin": lambda x, dim: x.cummin(dim).values,
}


def schedulers(fd, inputs):
    return [launch.kernel.schedule.scheduler for launch in launches(fd, inputs)]


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "dim", "kernels"),
    [
        ("cumsum", torch.bfloat16, (5, 300), 1, 1),
        ("cumsum", torch.bool, (2, 2100, 3), 1, 3),
        ("cumprod", torch.float64, (70, 5), 1, 1),
        ("cummax", torch.float32, (2, 150, 17), 1, 3),
        ("cummin", torch.int32, (9, 33), 0, 1),
    ],
)
def test_a_scan_takes_in_its_casts(name, dtype, shape, dim, kernels, device):
    x = (
        (torch.randn(shape, device=device) * 3)
        .clamp(min=0 if dtype is torch.bool else -9)
        .to(dtype)
    )
    if name == "cummax":
        x[1, 100, 3] = torch.nan
    fd = define(lambda ops, x: getattr(ops, name)(x, dim), [x])
    assert_matches(fd.execute([x]), [SCANS[name](widened(x), dim)])
    assert work(fd, [x]) == ["Launch"] * kernels


@pytest.mark.parametrize(
    ("dtype", "shape", "dim", "k", "largest"),
    [
        (torch.float32, (37, 64), 1, 8, True),
        (torch.bfloat16, (3, 300), 1, 32, False),
        (torch.float64, (7, 2, 5), 0, 7, True),
        (torch.int64, (9, 20), 1, 3, False),
    ],
)
def test_top_k_takes_the_first_of_equals_and_nan_as_the_greatest(
    dtype, shape, dim, k, largest, backend, device
):
    x = torch.randint(-4, 5, shape, device=device).to(dtype)
    if dtype.is_floating_point:
        for number in (torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0):
            x[torch.rand_like(x) < 0.03] = number
    fd = define(lambda ops, x: ops.topk(x, k, dim, largest, True), [x])
    expected = x.cpu().sort(dim=dim, descending=largest, stable=True)
    if backend == "torch":  # On a CPU, PyTorch breaks ties in its own way.
        expected = x.topk(k, dim, largest)
    assert_matches(fd.execute([x]), [y.narrow(dim, 0, k) for y in expected])
    assert "top_k" in schedulers(fd, [x])


@pytest.mark.parametrize(("width", "k"), [(1025, 2), (64, 33)])
def test_a_large_top_k_is_the_librarys(width, k):
    x = torch.randn(3, width)
    assert work(define(lambda ops, x: ops.topk(x, k), [x]), [x]) == ["TopK"]


def test_sizes_may_change_between_calls(device):
    def function(ops, x):
        experts = ops.topk(x, 2, 1, True, True)[1]
        flat = ops.reshape(experts, [ops.size(x, 0) * 2])
        return ops.argsort(flat, 0, False, True), ops.cumsum(flat, 0)

    fd = define(function, [torch.randn(5, 6, device=device)])
    for shape in [(5, 6), (40, 7), (33, 5), (1100, 9)]:
        flat = (x := torch.randn(shape, device=device)).topk(2).indices.flatten()
        assert_matches(fd.execute([x]), [flat.argsort(stable=True), flat.cumsum(0)])
        assert "counting_sort" in schedulers(fd, [x])


def test_bytes_are_sorted_by_counting_unless_their_rows_are_many_and_short(device):
    for shape, is_counted in [((2, 2100), True), ((200, 4), False)]:
        x = torch.randint(256, shape, device=device).byte()
        fd = define(lambda ops, x: ops.argsort(x, 1, False, True), [x], static_sizes=True)
        assert_matches(fd.execute([x]), [x.argsort(dim=1, stable=True)])
        assert ("counting_sort" in schedulers(fd, [x])) == is_counted


@pytest.mark.parametrize(("count", "kernels"), [(10, ["pointwise"]), (11, ["scatter"])])
def test_a_few_values_are_added_to_a_row_of_zeros_without_atomics(count, kernels, device):
    def function(ops, at, x):
        return ops.scatter_add(ops.full([9, 6], 0.0, df.DataType.Float), at, x, 1)

    at, x = torch.randint(-1, 7, (9, count), device=device), torch.randn(9, count, device=device)
    fd = define(function, [at, x], static_sizes=True)
    expected = torch.zeros(9, 8).double().scatter_add(1, at.cpu() + 1, widened(x))[:, 1:-1]
    assert_matches(fd.execute([at, x]), [expected])
    assert schedulers(fd, [at, x])[-1:] == kernels
