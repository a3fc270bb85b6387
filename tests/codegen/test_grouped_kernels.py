"""Grouped matmuls as generated kernels."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from distfuse.codegen.schedulers import matmul_times
from distfuse.codegen.schedulers.matmul import TileParams
from distfuse.hardware import A100
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.grouped_reference import grouped_mm
from tests.support import assert_matches, backends_with_kernels, define, launches, widened, work

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# Empty groups at the start and in the middle, ragged ones, one of two tiles, and a rest in none.
ENDS, ROWS = (0, 3, 3, 140, 171), 190


backend = backends_with_kernels(needs_hopper=True)
pytestmark = pytest.mark.usefixtures("new_plans")


@pytest.fixture
def use(monkeypatch):
    """Sets the tiles. With few SMs, each block takes several."""

    def use(params, gpu=None):
        gpu = gpu or planning.gpu_for(torch.device("cpu"))
        monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
        monkeypatch.setattr(planning, "gpu_for", lambda _: replace(gpu, multiprocessors=2))
        monkeypatch.setattr(matmul_times, "fastest", lambda *_: matmul_times.Estimate(0, params))

    return use


def integers(*shape, device, dtype=BF16, nan_from=None):
    """Returns small integers, whose matmuls are exact."""
    x = torch.randint(-1, 2, shape, device=device).float()
    if nan_from is not None:
        x[nan_from:] = torch.nan
    return x.to(dtype)


def ends(device, values=ENDS):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check_alone(function, reference, inputs, others=0):
    fd = define(function, inputs)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs)))
    assert work(fd, inputs) == ["Launch"] * (1 + others)
    return launches(fd, inputs)[-1].kernel


def plain(ops, *args):
    return ops.grouped_mm(*args)


@pytest.mark.parametrize(
    ("transposed", "params", "gpu"),
    [
        (True, TileParams(128, 32, 2), None),
        (False, TileParams(64, 64, 3, (2, 1), band=128), None),
        (False, TileParams(64, 64, 2, band=64), A100),
    ],
)
def test_ragged_rows(transposed, params, gpu, use, device):
    use(params, gpu)
    x, w = integers(ROWS, 72, device=device, nan_from=ENDS[-1]), integers(5, 72, 72, device=device)
    check_alone(plain, grouped_mm, [x, w.mT if transposed else w, ends(device)])


@pytest.mark.parametrize(
    ("contiguous_k", "last", "params"),
    [
        (0, 171, TileParams(128, 64, 2)),
        (0, 189, TileParams(64, 64, 3, (2, 1))),
        (1, 171, TileParams(64, 64, 2)),
        (2, 171, TileParams(64, 32, 2, (2, 1))),
    ],
)
def test_ragged_k(contiguous_k, last, params, use, device):
    """K is contiguous in 0, 1 or 2 operands. A NaN spoils only its own group."""
    use(params)
    x, y = (integers(192, n, device=device, dtype=torch.float16, nan_from=last) for n in (72, 24))
    x[2, 5] = y[140, 7] = torch.nan
    y = y.T.contiguous().T if contiguous_k == 2 else y
    inputs = [x.T.contiguous() if contiguous_k else x.T, y, ends(device, (*ENDS[:-1], last))]
    check_alone(plain, grouped_mm, inputs)


@pytest.mark.parametrize("cuts", "mk")
def test_bad_offsets_stay_in_bounds(cuts, device):
    """One plan serves any offsets, since the host never reads them."""
    x = integers(136, 16, device=device)
    left, right = (x, integers(35, 16, 8, device=device)) if cuts == "m" else (x.T, x.clone())
    fd = define(plain, [left, right, ends(device, [0] * 35)])
    for values in ([-(2**31)] * 35, [-7, 90, 20, *range(80, 110), 2**31 - 1, 5]):
        inputs = [left, right, ends(device, values)]
        assert_matches(fd.execute(inputs), grouped_mm(*map(widened, inputs)))
    assert work(fd, inputs) == ["Launch"]


def gathered(table, index):
    return torch.where(((index >= 0) & (index < len(table)))[:, None], table[index % len(table)], 0)


@pytest.mark.parametrize("form", ["rows", "left", "right"])
def test_tokens_are_gathered_in_the_loads(form, use, device):
    def function(ops, tokens, index, other, offsets):
        rows = ops.index_select(tokens, index, 0)
        left, right = (other, rows) if form == "right" else (rows, other)
        return ops.grouped_mm(left if form == "rows" else ops.permute(left, [1, 0]), right, offsets)

    def reference(tokens, index, other, offsets):
        rows = gathered(tokens, index)
        left, right = (other, rows) if form == "right" else (rows, other)
        return grouped_mm(left if form == "rows" else left.T, right, offsets)

    use(TileParams(128, 192 if form == "right" else 64, 2))
    index = torch.randint(-1, 12, [ROWS], dtype=torch.int32, device=device)
    other = integers(*((5, 72, 16) if form == "rows" else (ROWS, 16)), device=device)
    inputs = [
        integers(11, 136 if form == "right" else 72, device=device),
        index,
        other,
        ends(device),
    ]
    assert "gather_panels" in check_alone(function, reference, inputs).source.text


@pytest.mark.parametrize("cuts", "mk")
def test_float8(cuts, use, device):
    def reference(left, right, offsets, of_rows, of_columns):
        if cuts == "k":
            return grouped_mm(left, right, offsets) * of_rows[:, :, None] * of_columns[:, None]
        return grouped_mm(left * of_rows[:, None], right * of_columns[:, None], offsets)

    use(TileParams(128, 32, 2))
    shapes = [(ROWS, 144), (5, 40, 144)] if cuts == "m" else [(70, 192), (40, 192)]
    left, right = (integers(*shape, device=device, dtype=E4M3) for shape in shapes)
    scales = [torch.rand(x, device=device) for x in ([ROWS] if cuts == "m" else [5, 70], [5, 40])]
    check_alone(plain, reference, [left, right.mT, ends(device), *scales])


def test_operands_that_do_not_start_on_whole_vectors_are_copied(device):
    inputs = [
        integers(20, 13, device=device),
        integers(2, 13, 5, device=device),
        ends(device, [7, 18]),
    ]
    check_alone(plain, grouped_mm, inputs, others=1)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_the_gated_activation_and_its_gradient_are_epilogues(is_interleaved, use, device):
    def experts(multiply, tokens, up, down, bias, index, group, offsets):
        z = multiply(tokens[index], up, offsets)
        z = z + bias[group] if is_interleaved else z
        gate, value = (z[:, ::2], z[:, 1::2]) if is_interleaved else z.chunk(2, dim=1)
        return multiply(F.relu(gate) * value, down, offsets)

    def step(function, inputs):
        weights = [x.detach().requires_grad_() for x in inputs[1:3]]
        result = function(inputs[0], *weights, *inputs[3:])
        return [result, *torch.autograd.grad(result, weights, torch.ones_like(result).triu(4))]

    use(TileParams(64, 64, 2))
    up = (
        integers(2, 8, 80, device=device)
        if is_interleaved
        else integers(2, 80, 8, device=device).mT
    )
    inputs = [integers(9, 8, device=device), up, integers(2, 40, 8, device=device)]
    inputs += [
        integers(2, 80, device=device),
        *(torch.randint(n, [70], device=device) for n in (9, 2)),
    ]
    inputs += [ends(device, [3, 70])]
    plans = []
    torch.compiler.reset()
    ours = torch.compile(
        partial(experts, torch._grouped_mm), backend="distfuse", options={"explain": plans.append}
    )
    assert_matches(step(ours, inputs), step(partial(experts, grouped_mm), [*map(widened, inputs)]))
    large = [
        line
        for plan in plans
        for line in plan.splitlines()
        if re.search(r"\[70, \d+\].* = Launch", line)
    ]
    assert len(large) == 3 and all("Launch[matmul_" in line for line in large)


def test_groups_of_a_contiguous_n_need_no_alignment(device):
    inputs = [
        integers(2, 16, 8, device=device),
        integers(8, 24, device=device),
        ends(device, [7, 18]),
    ]
    check_alone(plain, grouped_mm, inputs, others=1)


def gathering(columns):
    def function(ops, x, index, *rest):
        return ops.grouped_mm(ops.index_select(x, index, 0), *rest)

    shapes = {
        (4096, 512): BF16,
        (32768,): torch.int32,
        (16, 512, columns): BF16,
        (16,): torch.int32,
    }
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes.items()]
    return define(function, inputs), inputs


def test_the_widest_tile_with_copy_warps_compiles_without_spills(use):
    use(TileParams(128, 192, 4))
    (launch,) = launches(*gathering(1536))
    assert nvrtc.compile_cubin(launch.kernel.source, "sm_90a").spill_bytes == 0


@pytest.mark.parametrize(("columns", "count"), [(3072, 1), (4096, 2)])
def test_a_wide_matmul_has_its_tokens_gathered_first(columns, count):
    assert len(launches(*gathering(columns))) == count
