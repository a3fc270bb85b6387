"""The grouped matmul as an op: its forms, types, gradients and errors."""

import pytest
import torch

import distfuse as df
from tests.grouped_reference import grouped_mm
from tests.support import assert_matches, check, define, widened, work, work_in

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
FORMS = {"m": ((24, 16), (4, 16, 32)), "n": ((4, 32, 16), (16, 24)), "k": ((16, 24), (24, 32))}


def operands(form, dtype, device, ends=(8, 8, 19, 22)):
    matrices = [torch.randint(-3, 4, shape, device=device).to(dtype) for shape in FORMS[form]]
    return [*matrices, torch.tensor(ends, dtype=torch.int32, device=device)]


def with_gradients(function, left, right, offsets):
    left, right = (x.detach().requires_grad_() for x in (left, right))
    result = function(left, right, offsets)
    grad = (torch.arange(result.numel()) % 5).view(result.shape).to(result)
    return [result, *torch.autograd.grad(result, (left, right), grad)]


@pytest.mark.parametrize("form", FORMS)
def test_gradients_of_a_definition(form, real_device):
    inputs = operands(form, torch.float32, real_device)
    fd = define(lambda ops, *args: ops.grouped_mm(*args), inputs)
    results = with_gradients(lambda *args: fd(*args)[0], *inputs)
    assert_matches(results, with_gradients(grouped_mm, *map(widened, inputs)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [BF16, torch.float64])
def test_the_library_path_clamps_offsets(form, dtype, real_device, monkeypatch):
    """The layouts are those for which PyTorch has a kernel."""
    monkeypatch.setenv("DISTFUSE_MATMUL", "library")
    for ends in [(-5, 9, 4, 1000), (0, 3, 3, 17)]:
        left, right, offsets = operands(form, dtype, real_device, ends)
        inputs = [left.T.contiguous().T if form == "k" else left, right, offsets]
        fd = check(lambda ops, *args: ops.grouped_mm(*args), grouped_mm, inputs)
        assert "GroupedMatmul" in work(fd, inputs)


@pytest.mark.parametrize("form", FORMS)
def test_pytorchs_operator_is_lowered(form, real_device, compile):
    inputs, compiled = operands(form, BF16, real_device), compile(torch._grouped_mm)
    assert_matches(
        with_gradients(compiled, *inputs), with_gradients(grouped_mm, *map(widened, inputs))
    )
    assert not any("PyTorch" in work_in(plan) for plan in compiled.plans)


def test_the_loop_of_transformers_is_lowered(real_device, compile):
    moe = pytest.importorskip("transformers.integrations.moe")
    inputs, compiled = operands("m", torch.float32, real_device), compile(moe._grouped_mm)
    assert_matches(
        with_gradients(compiled, *inputs), with_gradients(grouped_mm, *map(widened, inputs))
    )
    assert [work_in(plan) for plan in compiled.plans] == [["GroupedMatmul"] * n for n in (1, 2)]


@pytest.mark.parametrize("form", FORMS)
def test_float8_has_a_scale_for_each_row_and_column_of_a_group(form, real_device, compile):
    shapes = {"m": ((32, 16), (4, 16, 48)), "n": ((4, 48, 16), (16, 32)), "k": ((16, 32), (32, 48))}
    left, right = (torch.randint(-3, 4, shape).double() for shape in shapes[form])
    offsets = torch.tensor([16, 16, 19, 30], dtype=torch.int32)
    groups = [4] * (form == "k")
    rows = torch.rand(*groups, *left.shape[:-1])
    columns = torch.rand(*groups, *right.shape[:-2], right.shape[-1])
    if groups:
        expected = grouped_mm(left, right, offsets) * rows[:, :, None] * columns[:, None]
        rows, columns = rows.flatten(), columns.flatten()
    else:
        expected = grouped_mm(left * rows[..., None], right * columns[..., None, :], offsets)
    matrices = left.to(E4M3), right.mT.contiguous().to(E4M3).mT
    *matrices, offsets, rows, columns = inputs = [
        x.to(real_device) for x in (*matrices, offsets, rows, columns)
    ]
    fd = define(lambda ops, *args: ops.grouped_mm(*args), inputs)
    compiled = compile(lambda *args: torch._scaled_grouped_mm(*args, out_dtype=BF16))
    results = [*fd.execute(inputs), compiled(*matrices, rows, columns, offsets)]
    assert_matches(results, [expected] * 2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 8), (2, 9, 8), (2,)], "expected size 8 on axis 1"),
        ([(4, 8), (2, 8, 8), (3,)], "expected size 2 on axis 0"),
        ([(2, 4, 8), (2, 8, 8), (2,)], "not ranks"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message):
    inputs = [
        torch.ones(shapes[0]),
        torch.ones(shapes[1]),
        torch.ones(shapes[2], dtype=torch.int32),
    ]
    with pytest.raises(df.DistfuseError, match=message):
        define(lambda ops, *args: ops.grouped_mm(*args), inputs).execute(inputs)
