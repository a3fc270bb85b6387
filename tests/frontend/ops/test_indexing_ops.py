"""Gathers and scatters."""

import pytest
import torch
import torch.nn.functional as F

from distfuse import DataType
from tests.support import assert_matches, check, define, launches, widened, work


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gathers_over_changing_sizes(dim, device):
    def function(ops, x, index, rows):
        h = ops.tanh(x)
        return [
            ops.gather(h, index, dim) * 2.0,
            ops.index_select(x, rows, dim),
            ops.select(h, -1, dim),
        ]

    for shape, picked in [((4, 5, 8), (3, 2, 8)), ((6, 3, 16), (5, 3, 7)), ((2, 2, 2), (1, 0, 1))]:
        x = torch.randn(shape, device=device)
        index, rows = (torch.randint(shape[dim], s, device=device) for s in (picked, [7]))
        check(
            function,
            lambda x, i, r: [
                x.tanh().gather(dim, i) * 2,
                x.index_select(dim, r.long()),
                x.tanh().select(dim, -1),
            ],
            [x, index, rows.int()],
        )


@pytest.mark.parametrize("shapes", [[(4, 6), (1, 3)], [(1, 6), (4, 9)]])
def test_take_along_axis_broadcasts(shapes, device):
    inputs = [torch.randn(shapes[0], device=device), torch.randint(6, shapes[1], device=device)]
    check(
        lambda ops, x, i: ops.take_along_axis(x, i, 1), lambda x, i: x.take_along_dim(i, 1), inputs
    )


def test_indices_out_of_range_touch_no_memory(device):
    x = torch.tensor([1.0, 2, 3], device=device)
    index = torch.tensor([2, -1, 3, 2**32, -(2**63), 2**63 - 1, 0], device=device)
    fd = define(
        lambda ops, x, i: [
            ops.gather(x, i, 0),
            ops.scatter(x, i, 9.0, 0),
            ops.scatter_add(x, i, 1.0, 0),
        ],
        [x, index],
    )
    results = [y.tolist() for y in fd.execute([x, index])]
    assert results == [[3, 0, 0, 0, 0, 0, 1], [9, 2, 9], [2, 2, 4]]
    assert x.tolist() == [1, 2, 3]


def test_a_gather_of_a_gather(device):
    inputs = [torch.randn(50, device=device), *torch.randint(50, (2, 50), device=device)]
    fd = check(
        lambda ops, x, i, j: ops.gather(ops.gather(x, i, 0), j, 0), lambda x, i, j: x[i][j], inputs
    )
    assert work(fd, inputs) == ["Launch"]


def test_an_embedding_fuses_with_its_normalisation_and_reads_whole_vectors(device):
    inputs = [torch.randint(30, (3, 5), device=device), torch.randn(30, 64, device=device)]
    fd = check(
        lambda ops, tokens, table: ops.embedding_fwd(tokens, table, None, 8.0),
        lambda tokens, table: F.embedding(tokens, table, max_norm=8.0),
        inputs,
    )
    (launch,) = launches(fd, inputs)
    assert "load_pack<16>" in launch.kernel.source.text


def test_cross_entropy_is_one_kernel(device):
    def loss(ops, logits, labels):
        shifted = logits - ops.max(logits, [1], True)
        return ops.log(ops.sum(ops.exp(shifted), [1], True)) - ops.gather(shifted, labels, 1)

    inputs = [torch.randn(6, 100, device=device), torch.randint(100, (6, 1), device=device)]
    fd = check(loss, lambda x, y: F.cross_entropy(x, y[:, 0], reduction="none")[:, None], inputs)
    assert work(fd, inputs) == ["Launch"]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int8, torch.complex64]
)
def test_scatters(dtype, device):
    base, values = (torch.randint(-9, 9, s).to(device, dtype) for s in [(6, 40), (9, 45)])
    distinct = torch.rand(6, 33, device=device).argsort(0)[:4]
    repeated = torch.randint(6, (9, 40), device=device)
    inputs = [base, values, distinct, repeated]
    fd = define(
        lambda ops, x, v, i, j: [ops.scatter(x, i, v, 0), ops.scatter_add(x, j, v, 0)], inputs
    )
    x, v, i, j = map(widened, inputs)
    assert_matches(fd.execute(inputs), [x.scatter(0, i, v), x.scatter_add(0, j, v)])
    assert torch.equal(widened(base), x)


@pytest.mark.parametrize(
    ("counts", "scatters"), [([1 << 13], 1), ([9001, 9002, 9015], 2)], ids=["static", "symbolic"]
)
def test_many_adds_into_a_small_table_go_to_copies_of_it(counts, scatters, device):
    def function(ops, index, values):
        return ops.scatter_add(ops.full([5, 3], 0.0, DataType.Float), index, values, 0)

    fd = None
    for count in counts:
        index = torch.randint(-1, 6, (count, 2), device=device)
        inputs = [index, torch.randint(-9, 9, (count, 2)).float().to(device)]
        fd = fd or define(function, inputs, static_sizes=len(counts) == 1)
        expected = torch.zeros(7, 3).scatter_add(0, index.cpu() + 1, inputs[1].cpu())[1:6]
        assert torch.equal(fd.execute(inputs)[0].cpu(), expected)
    kernels = [x.segment for x in launches(fd, inputs) if x.kernel.schedule.scheduler == "scatter"]
    assert [x.shape for k in kernels for x in k.outputs] == [(5, 16, 3), (5, 3)][:scatters]


@pytest.mark.parametrize("joins", [False, True])
def test_a_gather_decides_whether_another_is_needed(joins, device):
    """The inner gather reads its index only where the outer gather misses the padding."""

    def function(ops, table, rows, index):
        picked = ops.embedding_fwd(rows, table)
        wider = ops.cat([picked, picked], 1) if joins else ops.pad(picked, [0, 2], 0.5)
        return ops.gather(wider, index, 1)

    def reference(table, rows, index):
        picked = table[rows]
        wider = torch.cat([picked, picked], 1) if joins else F.pad(picked, [0, 2], value=0.5)
        return wider.gather(1, index)

    rows, index = (torch.randint(4, shape, device=device) for shape in ([9], [9, 4]))
    check(function, reference, [torch.randn(4, 2, device=device), rows, index])


def test_a_gather_from_a_normalised_row_waits_for_its_sum(device):
    """Later passes need the gathered values, but they cannot be held from the start."""

    def function(ops, x, y, index):
        shares = x / ops.sum(x, [1], True) + y
        picked = ops.gather(ops.pad(shares, [0, 1], 0.0), index, 1)
        mixed = ops.pad(picked, [0, 124], 0.0) + shares
        return mixed - ops.sum(mixed, [1], True)

    def reference(x, y, index):
        shares = x / x.sum(1, True) + y
        mixed = F.pad(F.pad(shares, [0, 1]).gather(1, index), [0, 124]) + shares
        return mixed - mixed.sum(1, True)

    index = torch.randint(133, (6, 8), device=device)
    check(function, reference, [*torch.rand(2, 6, 132, device=device), index])
