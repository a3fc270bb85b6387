"""The type that an op computes in, and operators on handles."""

import itertools
import operator

import numpy as np
import pytest
import torch

import distfuse as df
from tests.support import define, program

F8, OTHER_F8 = torch.float8_e4m3fn, torch.float8_e5m2


def evaluate(function, *inputs):
    return define(function, inputs).execute(list(inputs))


def tensor(dtype, *shape):
    return torch.ones(shape).to(dtype)


def test_tensors_have_pytorchs_common_type():
    dtypes = [t.value.torch for t in df.DataType if t.value and t.value.torch not in (F8, OTHER_F8)]
    results = evaluate(
        lambda ops, mask, *xs: [ops.where(mask, a, b) for a, b in itertools.product(xs, xs)],
        *(tensor(dtype, 2) for dtype in [torch.bool, *dtypes]),
    )
    expected = itertools.starmap(torch.promote_types, itertools.product(dtypes, dtypes))
    assert [result.dtype for result in results] == list(expected)


@pytest.mark.parametrize(
    ("left", "right", "kept", "added"),
    [
        (tensor(F8, 2), tensor(F8, 2), F8, torch.float32),
        (tensor(F8, 2), tensor(OTHER_F8, 2), torch.float32, torch.float32),
        (tensor(F8, 2), tensor(torch.bfloat16, 2), torch.bfloat16, torch.float32),
        (tensor(F8, 2), tensor(torch.int64, 2), F8, torch.float32),
        (tensor(F8, 2), tensor(torch.complex64, 2), torch.complex64, torch.complex64),
        (tensor(torch.float16, 2), tensor(torch.float64), torch.float16, torch.float32),
        (tensor(torch.int64, 2), tensor(torch.float16), torch.float16, torch.float32),
        (tensor(torch.float32), 1.5, torch.float32, torch.float32),
        (tensor(torch.int8, 2), 1, torch.int8, torch.int8),
        (tensor(torch.bool, 2), 1, torch.int64, torch.int64),
        (tensor(torch.int32, 2), 1.5, torch.float64, torch.float64),
        (tensor(torch.float32, 2), 1j, torch.complex128, torch.complex128),
        (tensor(torch.complex64, 2), 1j, torch.complex64, torch.complex64),
    ],
)
def test_a_lower_tier_counts_only_with_a_higher_category(left, right, kept, added):
    def both(ops, left, right=right):
        return ops.where(True, left, right), ops.add(right, left)

    results = evaluate(both, *(x for x in (left, right) if isinstance(x, torch.Tensor)))
    assert [result.dtype for result in results] == [kept, added]


def test_a_full_reduction_ranks_as_a_tensor_with_axes():
    (result,) = evaluate(
        lambda ops, x, y: ops.sum(x) + y, tensor(torch.float64, 2), tensor(torch.float32, 2)
    )
    assert result.dtype is torch.float64


def test_a_scalar_is_rounded_to_the_tensors_type_first(device):
    x = torch.tensor([0.1], device=device)
    assert [r.item() for r in evaluate(lambda ops, x, s: [x == s, x == 0.1], x, 0.1)] == [True] * 2


def test_integer_ops_and_scalars_get_the_right_type(device):
    def divisions(ops, x, y, two):
        return (
            (x - ops.remainder(x, two)) / two,
            x / two,
            ops.truediv(x, two),
            x * (7 / two),
            x * ops.truediv(7, two),
            ops.where(x > 0, 1.5, 2.5),
            ops.where(x > 0, y, 2.5),
        )

    x = torch.tensor([7, -7], device=device)
    assert [(r.dtype, r.tolist()) for r in evaluate(divisions, x, x.half(), 2)] == [
        (torch.int64, [3, -4]),
        (torch.int64, [3, -3]),
        (torch.float32, [3.5, -3.5]),
        (torch.int64, [21, -21]),
        (torch.float32, [24.5, -24.5]),
        (torch.float64, [1.5, 2.5]),
        (torch.float16, [7, 2.5]),
    ]


OPERATORS = ["add", "sub", "mul", "pow", "mod", "and_", "or_", "xor", "lshift", "rshift"]
OPERATORS += ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("number", [3, np.int32(3), None], ids=["int", "numpy", "handle"])
def test_operators_work_from_either_side(number):
    def all_of(x, s):
        functions = [getattr(operator, name) for name in OPERATORS]
        return [-x, abs(x - s), *(f(x, s) for f in functions), *(f(s, x) for f in functions)]

    x = torch.tensor([1, 2, 3, 5])
    results = evaluate(lambda ops, x, s: all_of(x, number or s), x, 3)
    torch.testing.assert_close(results, all_of(x, 3))


def test_division_operators_round_toward_zero():
    results = evaluate(lambda ops, x: [x / 4, -9 / x, x % 4, -9 % x], torch.tensor([7, -7]))
    assert [r.tolist() for r in results] == [[1, -1], [-1, 1], [3, -3], [-2, -2]]


def test_handles_of_one_kind_compare_by_identity():
    with df.FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        assert [a == a, a != a, a == b, a != b, a == "a"] == [True, False, False, True, False]
        fd.add_output(a)


def test_arithmetic_on_sizes_needs_no_new_plan():
    def shaped(ops, x):
        n = x.size(0)
        extents = [n % 8 + 2, abs(3 - n), -((1 - n) / 2), 2 - (-n) % 5, ops.remainder(-n, 4) + 2]
        return [ops.full([extent], 1, df.DataType.Int) for extent in extents]

    fd, plans = define(shaped, [torch.ones(9)]), set()
    for n in range(20, 60):
        lengths = [len(result) for result in fd.execute([torch.ones(n)])]
        assert lengths == [n % 8 + 2, n - 3, (n - 1) // 2, 2 + n % 5, -n % 4 + 2]
        plans.add(program(fd, [torch.ones(n)]).outputs)
    assert len(plans) <= 8


def test_a_large_number_computed_from_a_size_does_not_overflow(device):
    def scaled(ops, x):
        cube = x.size(0) * x.size(0) * x.size(0)
        return [x + cube, x + cube % 1009]

    fd = define(scaled, [torch.zeros(2, dtype=torch.int64, device=device)])
    for n in (3000, 3001, 3003):
        results = fd.execute([torch.zeros(n, dtype=torch.int64, device=device)])
        assert [r[-1].item() for r in results] == [n**3, n**3 % 1009]
