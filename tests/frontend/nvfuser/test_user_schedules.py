"""A `schedule` hook shapes the kernel, or is refused with the reason."""

import pytest
import torch

import distfuse as df
from distfuse.runtime.backends import nvrtc
from tests.frontend.nvfuser.schedules import (
    BIASED,
    ROW_SUMS,
    SOFTMAX,
    P,
    Scheduled,
    check,
    kernel_of,
    matrix_and_row,
)
from tests.support import assert_matches, widened

SHARED, CP_ASYNC = df.MemoryType.shared, df.LoadStoreOpType.cp_async
CENTRED = (lambda ops, x, b: [x - ops.sum(x, [1], True)], None)


def by_row(sched, tensor, threads=32, width=4):
    sched.split(tensor, 1, width)
    sched.split(tensor, 1, threads)
    sched.transform_like(tensor)
    for axis, kind in [(0, P.grid_x), (2, P.block_x), (3, P.vectorize)]:
        sched.parallelize(tensor, axis, kind)
    sched.parallelize_like(tensor)


@pytest.mark.parametrize(("threads", "width"), [(32, 4), (96, 2)])
def test_the_launch_and_the_vectors_are_as_asked(threads, width, device):
    fd = check(BIASED, matrix_and_row(device), lambda s, x, b, y: by_row(s, y, threads, width))
    kernel = kernel_of(fd)
    assert (kernel.grid, kernel.source.block) == ((6, 1, 1), (threads, 1, 1))
    assert f"store_pack<{4 * width}>" in kernel.source.text and kernel.source.shared_bytes == 0


@pytest.mark.parametrize(("position", "elements"), [(1, 512), (2, 128)])
def test_inlining_decides_the_shared_memory(position, elements, device):
    def hook(sched, x, bias, y):
        sched.set_memory_type(sched.cache_after(x), SHARED)
        by_row(sched, y)
        sched.inline_at(y, position)

    assert (
        kernel_of(check(BIASED, matrix_and_row(device), hook)).source.shared_bytes == 4 * elements
    )


@pytest.mark.parametrize("load", [df.LoadStoreOpType.set, df.LoadStoreOpType.cp_async])
def test_a_normalisation_reads_its_row_once(load, device):
    def hook(sched, x, bias, y):
        sched.set_memory_type(sched.cache_after(x, load), SHARED)
        by_row(sched, y, threads=64)
        for tensor in filter(sched.is_reduction, sched.tensors()):
            sched.rfactor(tensor, [1, 3])
        sched.inline_most()

    source = kernel_of(check(SOFTMAX, matrix_and_row(device), hook)).source
    assert sum("in0," in line for line in source.text.splitlines()[6:]) == 1
    assert ("cp_async_pack" in source.text) == (load is df.LoadStoreOpType.cp_async)
    for arch in ("sm_80", "sm_90"):
        assert nvrtc.compile_cubin(source, arch).spill_bytes == 0


def across_the_grid(sched, x, bias, *outputs):
    sched.cache_after(x)
    reference = next(filter(sched.is_reduction, sched.tensors()))
    sched.split(reference, 1, 64)
    sched.split(reference, 1, 3, False)
    sched.transform_like(reference)
    for axis, kind in [(0, P.grid_y), (1, P.grid_x), (3, P.block_x)]:
        sched.parallelize(reference, axis, kind)
    sched.parallelize_like(reference)
    sched.inline_most()


def test_a_reduction_across_the_grid_takes_a_second_kernel(device):
    case = (
        lambda ops, x, b: [ops.tanh(ops.max(x, [1])), ops.sum(y := x * b, [1]), y],
        lambda x, b: [x.amax(1).tanh(), (x * b).sum(1), x * b],
    )
    fd = check(case, matrix_and_row(device, 5, 1000), across_the_grid)
    first, _ = (s.kernel for s in fd._last_programs()[0].steps if hasattr(s, "kernel"))
    assert (first.grid, first.source.block) == ((3, 5, 1), (64, 1, 1))


def test_a_tile_is_written_and_read_by_different_threads(device):
    def hook(sched, x, y):
        sched.set_memory_type(tile := sched.cache_after(x), SHARED)
        for tensor, grid in [(tile, [P.grid_y, P.grid_x]), (y, [P.grid_x, P.grid_y])]:
            sched.split(tensor, 1, 32)
            sched.split(tensor, 0, 32)
            sched.reorder(tensor, {1: 2})
            for axis, kind in zip([0, 1, 3], [*grid, P.block_x]):
                sched.parallelize(tensor, axis, kind)

    case = (lambda ops, x: [ops.permute(x, [1, 0])], lambda x: [x.T])
    kernel = kernel_of(check(case, [torch.randn(70, 40, device=device)], hook))
    assert kernel.grid == (2, 3, 1) and kernel.source.shared_bytes == 32 * 32 * 4


def test_a_schedule_is_made_for_each_shape_and_each_number_that_decides_one(device):
    class Reshaped(df.FusionDefinition):
        def definition(self):
            x, rows = self.define_tensor([-1]), self.define_scalar(df.DataType.Int)
            self.y = self.ops.reshape(x, [rows, -1]) * self.define_scalar()
            self.add_output(self.y)

        def schedule(self):
            self.sched.parallelize(self.y, 0, P.grid_x)

    fd = Reshaped()
    for length, rows, factor in [
        (12, 3, 2.0),
        (12, 3, 5.0),
        (12, 4, 2.0),
        (8, 4, 2.0),
        (0, 4, 1.0),
    ]:
        inputs = [x := torch.randn(length, device=device), rows, factor]
        assert fd._exist_schedule(inputs) == (factor == 5)
        assert_matches(fd.execute(inputs), widened(x).view(rows, length // rows) * factor)
        assert not length or kernel_of(fd).grid == (rows, 1, 1)


def test_outputs_that_repeat_or_are_inputs_or_have_an_order(device):
    def function(ops, x):
        return [x, y := -x, y, ops.stride_order(x + 1, [0, 1]), x * 2]

    def hook(sched, x, *outputs):
        sched.reorder(outputs[-1], {0: 1})
        sched.split(outputs[-1], 0, 2)
        sched.set_allocation_as_loop(outputs[-1])

    inputs = [torch.randn(3, 4, device=device)]
    fd = check((function, lambda x: [x, -x, -x, x + 1, x * 2]), inputs, hook)
    assert [y.stride() for y in fd.execute(inputs)] == [(4, 1)] * 3 + [(1, 3)] * 2


@pytest.mark.parametrize("widths", [(1, -1), (-1, 1), (2, 2)])
def test_a_vector_that_hangs_over_the_end_of_shared_memory(widths, device):
    def hook(sched, x, y):
        sched.set_memory_type(sched.cache_after(x), SHARED)
        sched.split(y, 1, 4)
        sched.parallelize(y, 2, P.vectorize)

    case = (lambda ops, x: [ops.pad(x, widths)], lambda x: [torch.nn.functional.pad(x, widths)])
    check(case, [torch.randn(4, 24, device=device)], hook)


@pytest.mark.parametrize("case", [BIASED, ROW_SUMS])
@pytest.mark.parametrize("shape", [(0, 512), (6, 0)])
def test_an_empty_input_keeps_its_axes_and_hides_no_mistake(case, shape):
    def hook(sched, x, bias, y):
        sched.cache_after(x)
        by_row(sched, y)
        sched.inline_most()

    check(case, inputs := matrix_and_row("cpu", *shape), hook)
    with pytest.raises(df.DistfuseError, match="no loop axis 2"):
        check(case, inputs, lambda s, x, b, y: s.split(y, 2, 4))


def test_the_profile_and_an_override(device):
    inputs = matrix_and_row(device)
    fd = Scheduled(BIASED[0], inputs, lambda s, x, b, y: by_row(s, y))
    for override, name in [(False, "user"), (True, "pointwise")]:
        fd.execute(inputs, profile=True, override_user_schedule=override)
        assert fd.profile().kernel_profiles[0].scheduler == name


def across_threads(sched, x, bias, y):
    by_row(sched, y)
    sched.parallelize(sched.tensors()[2], 2, P.block_y)


def cache_across_threads(sched, x, bias, y):
    sched.parallelize(sched.cache_after(x), 0, P.block_x)


def whole_in_shared_memory(sched, x, bias, y):
    sched.set_memory_type(sched.cache_after(x), SHARED)


def whole_in_registers(sched, x, bias, y):
    sched.split(sched.cache_after(x), 0, 2)


def narrow_async(sched, x, bias, y):
    sched.set_memory_type(sched.cache_after(x, CP_ASYNC), SHARED)
    by_row(sched, y, width=2)


def twice_on_the_grid(sched, x, bias, y):
    for axis in range(2):
        sched.parallelize(y, axis, P.grid_x)


def after_inlining(sched, x, bias, y):
    sched.inline_most()
    sched.split(y, 0, 2)


@pytest.mark.parametrize(
    ("case", "hook", "message"),
    [
        (BIASED, across_threads, "local to each thread, but .* reads across block_y"),
        (BIASED, cache_across_threads, r"T4 \(mul .* reads T5 \(after T0 .* across block_x"),
        (BIASED, lambda s, x, b, y: by_row(s, y, threads=2048), "the limit is 1024"),
        (BIASED, whole_in_shared_memory, "needs 1048576 bytes of shared memory"),
        (BIASED, whole_in_registers, "each thread would hold 262144 elements"),
        (BIASED, narrow_async, "aligned vectors of 16 bytes"),
        (BIASED, after_inlining, "inlined already"),
        (BIASED, lambda s, x, b, y: s.parallelize(y, 0, P.vectorize), "must be innermost"),
        (BIASED, lambda s, x, b, y: s.parallelize(y, 0, P.mma), "not to <ParallelType.mma"),
        (BIASED, lambda s, x, b, y: s.set_memory_type(y, SHARED), "inputs and outputs are global"),
        (BIASED, lambda s, x, b, y: s.parallelize(y, 1, P.tma), "is not from cache_after"),
        (BIASED, lambda s, x, b, y: s.cache_after(x, CP_ASYNC), "so it must be shared"),
        (BIASED, twice_on_the_grid, r"T4 \(mul .* has two loops on grid_x"),
        (CENTRED, across_the_grid, "only pointwise work on its results"),
        (SOFTMAX, across_the_grid, "cannot wait for another reduction"),
        (ROW_SUMS, lambda s, x, b, y: s.merge(y, 0), "only one is reduced"),
        (ROW_SUMS, lambda s, x, b, y: s.rfactor(y, [1]), "some, not all"),
    ],
)
def test_an_illegal_schedule_is_refused(case, hook, message):
    with pytest.raises(df.DistfuseError, match=message):
        check(case, matrix_and_row("cpu", 64, 4096), hook)


@pytest.mark.parametrize(
    ("columns", "stride", "offset"), [(511, 511, 0), (512, 514, 0), (512, 512, 1)]
)
def test_a_vector_that_cannot_be_aligned_is_refused(columns, stride, offset):
    x = torch.randn(4000).as_strided((6, columns), (stride, 1), offset)
    with pytest.raises(df.DistfuseError, match="cannot be aligned"):
        check(BIASED, [x, torch.randn(columns)], lambda s, x, b, y: by_row(s, s.cache_after(x)))
