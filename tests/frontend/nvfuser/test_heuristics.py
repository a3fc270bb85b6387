"""A `schedule` hook asks about the automatic schedulers, and edits their parameters."""

import contextlib
import operator

import pytest
import torch

import distfuse as df
from tests.frontend.nvfuser.schedules import (
    BIASED,
    COLUMN_SUMS,
    MOMENTS,
    ROW_SUMS,
    SOFTMAX,
    Scheduled,
    check,
    kernel_of,
    matrix_and_row,
)

KIND, TILING = df.SchedulerType, df.MatmulTilingStrategy
pytestmark = pytest.mark.filterwarnings("error:.*no effect")


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (BIASED[0], "pointwise"),
        (ROW_SUMS[0], "reduction"),
        (MOMENTS[0], "reduction"),
        (lambda ops, x, b: [x - ops.var_mean(x, [1], 0, True)[1]], "inner_persistent"),
        (SOFTMAX[0], "inner_persistent"),
        (lambda ops, x, b: [x - ops.sum(x, [0])], "outer_persistent"),
        (lambda ops, x, b: [ops.matmul(x, b)], "expr_eval"),
    ],
)
def test_the_automatic_scheduler_that_applies(function, kind):
    def hook(sched, *_):
        (found,) = sched.find_compatible_schedulers()
        assert [x.name for x in df.SchedulerType if sched.can_schedule(x)[0]] == [kind]
        sched.schedule(found)

    fd = Scheduled(function, inputs := matrix_and_row("cpu"), hook)
    assert fd.explain(inputs) == Scheduled(function, inputs, lambda *_: None).explain(inputs)


@pytest.mark.parametrize("shape", [(2048, 16), (4, 40000)])
@pytest.mark.parametrize(
    ("case", "kind", "vector"),
    [
        (BIASED, "pointwise", "vectorization_factor"),
        (ROW_SUMS, "reduction", "unroll_factor_inner_reduction"),
        (COLUMN_SUMS, "reduction", "unroll_factor_iter_dom"),
    ],
)
def test_edited_heuristics_shape_the_kernel(case, kind, vector, shape, device):
    def hook(sched, *_):
        parameters = getattr(sched, f"compute_{kind}_heuristics")()
        setattr(parameters, vector, 2)
        parameters.lparams.bdimx, parameters.lparams.bdimy = 24, 1
        sched.schedule()

    with pytest.warns(match="bdimy") if case is BIASED else contextlib.nullcontext():
        fd = check(case, matrix_and_row(device, *shape), hook)
    assert "block [24, 1, 1]" in (text := fd.last_scheduled_fusion_ir()) and "vector(2)" in text


def test_parameters_that_mean_nothing_warn_and_bad_ones_are_refused():
    def hook(sched, *_):
        parameters = sched.compute_pointwise_heuristics()
        with pytest.warns(UserWarning, match="maxrregcount has no effect"):
            parameters.cparams.maxrregcount = 64
        with pytest.raises(AttributeError, match="no parameter vectorisation"):
            parameters.vectorisation = 2
        with pytest.raises(df.DistfuseError, match="positive int"):
            parameters.unroll_factor_inner = 0
        with pytest.warns(UserWarning, match="lparams.gdimx has no effect"):
            parameters.lparams = df.LaunchParams(4, -1, -1, 64, -1, -1)
        assert isinstance(parameters, df.PointwiseParams) and parameters.lparams.bdimx == 64
        parameters.vectorization_factor = 3
        sched.schedule()

    with pytest.raises(df.DistfuseError, match="a vector of 3 cannot be aligned"):
        check(BIASED, matrix_and_row("cpu"), hook)


def test_an_empty_input_suits_any_scheduler():
    def hook(sched, *_):
        sched.compute_reduction_heuristics().lparams.bdimx = 64
        sched.schedule()

    check(ROW_SUMS, matrix_and_row("cpu", rows=0), hook)
    with pytest.raises(df.DistfuseError, match="has no reduction"):
        check(BIASED, matrix_and_row("cpu"), hook)


BOTH_WAYS = (
    lambda ops, x, b: [x - ops.sum(x * b, [1], True), ops.sum(x, [0])],
    lambda x, b: [x - (x * b).sum(1, True), x.sum(0)],
)


@pytest.mark.parametrize(
    ("case", "rows", "values", "shown"),
    [
        (
            BIASED,
            6,
            {"threads_per_block_min": 256, "unroll_factor": 3},
            ["[256, 1, 1]", "unroll(3)"],
        ),
        (
            SOFTMAX,
            6,
            {"threads_per_block_max": 32, "vectorize_factor": 2},
            ["[32, 1, 1]", "vector(2)"],
        ),
        (BOTH_WAYS, 2048, {"vectorize_factor": 2, "unroll_factor": 2}, ["vector(2)", "unroll(2)"]),
    ],
)
def test_hyperparameters_shape_the_kernel(case, rows, values, shown, device):
    def hook(sched, *_):
        assert sched.schedule_hyperparameters() == df.SchedulerHyperParameters(1, 1, 1, 1)
        for name, value in values.items():
            setattr(sched.schedule_hyperparameters(), name, value)
        sched.schedule(*sched.find_compatible_schedulers())

    text = check(case, matrix_and_row(device, rows), hook).last_scheduled_fusion_ir()
    assert all(part in text for part in shown)


def test_edits_that_come_too_late_warn():
    def hook(sched, *_):
        parameters = sched.compute_pointwise_heuristics()
        sched.schedule()
        sched.schedule_hyperparameters().unroll_factor = parameters.unroll_factor_inner = 2

    with pytest.warns(UserWarning, match="have no effect") as caught:
        check(BIASED, matrix_and_row("cpu"), hook)
    assert len(caught) == 2


def bare_linear(ops, x, w):
    return [ops.linear(x, w)]


def rectified(ops, x, w):
    return [ops.relu(ops.linear(x, w))]


def operands(device, dtype=torch.float16):
    """Small integers, whose products are exact."""
    return [torch.randint(-2, 3, (n, 200), device=device).to(dtype) for n in (136, 72)]


def multiplied(inputs, edits):
    def hook(sched, *_):
        parameters = sched.compute_matmul_heuristics()
        for path, value in edits.items():
            group, _, name = path.rpartition(".")
            setattr(operator.attrgetter(group)(parameters) if group else parameters, name, value)
        sched.schedule()

    return kernel_of(check((rectified, lambda x, w: [(x @ w.T).relu()]), inputs, hook))


@pytest.mark.parametrize(
    ("function", "dtype", "listed", "reason"),
    [
        (bare_linear, torch.float16, [KIND.expr_eval], ""),
        (rectified, torch.bfloat16, [KIND.matmul], ""),
        (rectified, torch.float32, [], "linear at .* fp16 or bf16"),
        (lambda ops, x, w: [ops.sum(ops.linear(x, w), [1])], torch.float16, [], "sum at"),
        (
            lambda ops, x, w: [ops.linear(ops.linear(w, w), ops.linear(x, w))],
            torch.float16,
            [KIND.expr_eval],
            "several kernels",
        ),
        (lambda ops, x, w: [-x], torch.float16, [KIND.pointwise], "no matmul or linear"),
    ],
)
def test_where_the_matmul_scheduler_applies(function, dtype, listed, reason):
    def hook(sched, *_):
        assert sched.find_compatible_schedulers() == listed
        assert sched.can_schedule(KIND.matmul)[0] == (not reason)
        sched.schedule(KIND.matmul)

    fd = Scheduled(function, inputs := operands("cpu", dtype), hook)
    with pytest.raises(df.DistfuseError, match=reason) if reason else contextlib.nullcontext():
        fd.execute(inputs)
        assert kernel_of(fd).schedule.scheduler == "matmul"


def test_matmul_parameters_shape_the_kernel(device):
    edits = {
        "tile_sizes.cta_tile": df.GemmTile(64, 32, 64),
        "circular_buffer_options.smem_circular_buffer_stage": 3,
        "splitk_factor": 2,
    }
    kernel = multiplied(operands(device), edits)
    assert kernel.grid == (3 * 3, 2, 1) and kernel.schedule.stages[0].mainloop.num_stages == 3


def test_clusters_tiling_and_swizzle():
    inputs = [torch.zeros(n, 8, dtype=torch.float16) for n in (1024, 768)]
    edits = {"tile_sizes.cta_tile": df.GemmTile(64, 32, 64), "cluster_dims": df.ClusterDims(2)}
    persistent, *others = (
        multiplied(inputs, edits | {"tiling_strategy": tiling, "grid_swizzle_factor": swizzle})
        for tiling, swizzle in [
            (TILING.distribute_tiles_across_sms, 1),
            (TILING.one_tile_per_cta, 1),
            (TILING.one_tile_per_cta, 4),
        ]
    )
    assert persistent.source.cluster == 2 and persistent.grid[0] <= 132
    assert others[0].grid == others[1].grid == (16 * 24, 1, 1)
    assert others[0].source != others[1].source


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"tile_sizes.cta_tile.m": 96}, "does not suit the tensor cores"),
        ({"tile_sizes.cta_tile.k": 32}, "is always 64"),
        ({"tile_sizes.cta_tile": (64, 64, 64)}, "must be a GemmTile"),
        ({"circular_buffer_options.smem_circular_buffer_stage": 1}, "at least 2"),
        ({"circular_buffer_options.smem_circular_buffer_stage": 99}, "bytes of shared memory"),
        ({"cluster_dims": df.ClusterDims(2, 2)}, "a cluster has"),
        ({"cluster_dims.z": 2}, "not z"),
        ({"splitk_factor": 5}, "only 4 steps"),
        ({"splitk_factor": 2, "tiling_strategy": TILING.distribute_tiles_across_sms}, "split-K"),
        ({"tiling_strategy": TILING.distribute_stages_across_sms}, "use splitk_factor"),
        ({"tiling_strategy": 1}, "must be a MatmulTilingStrategy"),
    ],
)
def test_illegal_matmul_parameters_are_refused(edits, message):
    with pytest.raises(df.DistfuseError, match=message):
        multiplied(operands("cpu"), edits)


@pytest.mark.parametrize("path", ["tile_sizes.warp_tile.m", "mma_macro.k", "lparams.bdimx"])
def test_matmul_parameters_that_mean_nothing_warn(path):
    with pytest.warns(UserWarning, match="no effect"):
        multiplied(operands("cpu"), {path: 32})
