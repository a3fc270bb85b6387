"""Ops that move elements, and factories."""

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.codegen.gpu import MAX_PARAMETERS
from distfuse.ir.dtypes import DType
from distfuse.pytorch_utils import torch_dtype_to_nvfuser_dtype
from tests.support import assert_matches, check, define, launches


def test_only_an_expanded_axis_can_be_squeezed(device):
    def squeezed(ops, x):
        return ops.squeeze(ops.exp(x), [0], squeeze_expanded=True)

    row = torch.randn(1, 3, device=device)
    check(squeezed, lambda x: x[0].exp(), [row.expand(2, 3)])
    for x in (row.repeat(2, 1), row[:0]):
        with pytest.raises(RuntimeError, match="axis 0 .* is not expanded"):
            define(squeezed, [x]).execute([x])


@pytest.mark.parametrize("dtype", [dtype.torch for dtype in DType])
def test_every_dtype(dtype, device):
    x, kind = torch.randint(5, (3, 4)).to(dtype), torch_dtype_to_nvfuser_dtype(dtype)

    def function(ops, x):
        left, right = ops.slice(x, [0, 0], [3, 1]), ops.slice(x, [0, 1], [3, 4], [1, 2])
        padded = [ops.pad(left, [3, 0]), ops.pad(right, [0, 2])]
        moved = [ops.triu(x, 1), ops.pad(x, [1, -1], True), ops.repeat(right, [1, 2])]
        joined = [ops.cat([right, left, left], 1), ops.cat(padded, 1, manual_padding=True)]
        return [*moved, *joined, ops.eye(3, 4, kind), ops.full([3, 4], 2, kind)]

    y = x.to(torch.complex128).real
    left, right = y[:, :1], y[:, 1::2]
    moved = [y.triu(1), F.pad(y, [1, -1], value=1), right.repeat(1, 2)]
    joined = [torch.cat([right, middle, left], 1) for middle in (left, left * 0)]
    expected = [*moved, *joined, torch.eye(3, 4), torch.full((3, 4), 2.0)]
    results = define(function, [x.to(device)]).execute([x.to(device)])
    assert [(z.dtype, z.tolist()) for z in results] == [
        (dtype, z.to(dtype).tolist()) for z in expected
    ]


@pytest.mark.parametrize("stored", [(4, 5), (1, 5), (4, 1), (1, 1)])
def test_expanded_and_empty_axes(stored, device):
    def function(ops, x):
        nothing = ops.slice(x, [0, 2], [4, 2])
        joined = [ops.cat([nothing, x, nothing], 1), ops.cat([nothing, nothing]), ops.cat([x, x])]
        padded = [ops.pad(nothing, [1, 2], 7.0), ops.pad(x, [-1, 1, 1, 0])]
        return [*joined, *padded, ops.reshape(x, [2, -1]), ops.triu(x), ops.repeat(x, [2, 0, 1])]

    def reference(x):
        joined = [x, x.new_empty(8, 0), torch.cat([x, x])]
        padded = [x.new_full((4, 3), 7), F.pad(x, [-1, 1, 1, 0])]
        return [*joined, *padded, x.reshape(2, -1), x.triu(), x.repeat(2, 0, 1)]

    check(function, reference, [torch.randn(stored, device=device).expand(4, 5)])


def test_triangles_and_tiles(device):
    diagonals = [-(2**63), -2, 0, 1, 9]
    check(
        lambda ops, x: [*(ops.triu(x, k) for k in diagonals), ops.repeat(x, [2, 1, 3, 2])],
        lambda x: [*(x.triu(max(k, -9)) for k in diagonals), x.repeat(2, 1, 3, 2)],
        [torch.randn(2, 4, 3, device=device)],
    )


def test_a_thousand_tensors_join_in_kernels_of_few_parameters(device):
    pieces = list(torch.randn(1100, 4, device=device))
    fd = check(lambda ops, *xs: ops.cat(xs), lambda *xs: torch.cat(xs), pieces)
    assert max(len(step.segment.inputs) for step in launches(fd, pieces)) <= MAX_PARAMETERS


# Each takes a vector and two integers, through the values that change a graph's structure.
DYNAMIC = {
    "slice": (
        lambda ops, x, a, b: ops.slice(x, [a - 2], [b - 1]),
        lambda x, a, b: x[a - 2 : b - 1],
    ),
    "stride": (
        lambda ops, x, a, b: ops.slice(x, [a], x.shape(), [b + 1]),
        lambda x, a, b: x[a :: b + 1],
    ),
    "pad": (
        lambda ops, x, a, b: ops.pad(x, [a, ops.maximum(b - 2, -x.size(0))], 3.0),
        lambda x, a, b: F.pad(x, [a, max(b - 2, -len(x))], value=3),
    ),
    "expand and reshape": (
        lambda ops, x, a, b: ops.reshape(
            ops.broadcast_in_dim(x, [a, b, x.size(0)], [2]), [b * x.size(0), a]
        ),
        lambda x, a, b: x.expand(a, b, -1).reshape(b * len(x), a),
    ),
    "repeat": (lambda ops, x, a, b: ops.repeat(x, [a, b]), lambda x, a, b: x.repeat(a, b)),
    "factories": (
        lambda ops, x, a, b: ops.eye(a, x.size(0)) + ops.iota(x.size(0), b, 2) * x,
        lambda x, a, b: torch.eye(a, len(x)) + (b + 2 * torch.arange(len(x))) * x,
    ),
    "full": (
        lambda ops, x, a, b: ops.full([a, b, 1], x.size(0), df.DataType.Float) + x,
        lambda x, a, b: torch.full((a, b, 1), len(x)) + x,
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_extents_that_come_with_the_call(name, backend, device):
    function, reference = DYNAMIC[name]
    calls = [(6, 2, 3), (5, 3, 6), (7, 4, 5), (1, 1, 4), (3, 0, 1), (0, 2, 0)]
    if backend == "torch":  # where no plan needs compiling
        calls += torch.randint(6, (60, 3)).tolist()
    fd = define(lambda ops, *args: function(ops, *args) + 1, [torch.ones(2), 0, 0])
    for length, a, b in calls:
        x = torch.randn(length)
        assert_matches(fd.execute([x.to(device), a, b]), reference(x.double(), a, b) + 1)


def test_a_computed_extent_of_one_broadcasts(device):
    x = torch.randn(4, device=device)
    fd = define(lambda ops, x, end: ops.slice(x, [0], [end]) + x, [x, 1])
    for end in (4, 1, 9):
        assert_matches(fd.execute([x, end]), x[:end] + x)
    with pytest.raises(df.DistfuseError, match=r"\[2\] and \[4\] do not fit"):
        fd.execute([x, 2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ops, x: ops.reshape(x, [4, -1]), "cannot reshape"),
        (lambda ops, x: ops.reshape(x, [-1, -1]), "ambiguous"),
        (lambda ops, x: ops.expand(x, [2, 4]), "expected size 4 on axis 1"),
        (lambda ops, x: ops.squeeze(ops.sum(x), [0]), "no axis 0"),
        (lambda ops, x: ops.slice(x, [0, 0], [2, 2], [1, 0]), "positive integer"),
        (lambda ops, x: ops.pad(x, [-2, -2]), "crop more than"),
        (lambda ops, x: ops.pad(x, [1, 1], x.size(0)), "cannot be padded with"),
        (lambda ops, x: ops.cat([x, ops.permute(x, [1, 0])]), "expected size 2 on axis 1"),
        (lambda ops, x: ops.cat([x, x > 0]), "one dtype"),
        (lambda ops, x: ops.triu(ops.sum(x, 0)), "two axes"),
        (lambda ops, x: ops.repeat(x, [2]), "too few"),
        (lambda ops, x: ops.eye(-1), "below 0"),
        (lambda ops, x: ops.iota(3, 0, 0), "step not zero"),
    ],
)
def test_refusals(function, message):
    x = torch.ones(2, 3)
    with pytest.raises(df.DistfuseError, match=message):
        define(function, [x]).execute([x])
