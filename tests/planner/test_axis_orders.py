"""Values keep the memory order of what they come from, so that kernels read and write alike."""

from dataclasses import replace

import torch

from distfuse import DataType
from distfuse.runtime.jit import planning
from tests.support import check, define, launches

NHWC, NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def image(device, *shape):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def test_patches_that_are_put_back_stay_channels_last(device):
    def restored(ops, patches):
        x = ops.permute(ops.reshape(patches, [2, 3, 3, 2, 2, 8]), [0, 5, 1, 3, 2, 4])
        return ops.neg(ops.reshape(x, [2, 8, 6, 6]))

    def reference(patches):
        return -patches.view(2, 3, 3, 2, 2, 8).permute(0, 5, 1, 3, 2, 4).reshape(2, 8, 6, 6)

    inputs = [torch.randn(18, 32, device=device)]
    (result,) = check(restored, reference, inputs).execute(inputs)
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_a_permuted_broadcast_has_no_say_in_the_order(device):
    def scaled(ops, pooled, x):
        return ops.permute(ops.broadcast_in_dim(pooled, [2, 8, 3, 5], [0, 1]), NHWC) * x

    inputs = [torch.randn(2, 8, device=device), torch.randn(2, 3, 5, 8, device=device)]
    (result,) = check(scaled, lambda p, x: p[:, None, None] * x, inputs).execute(inputs)
    assert result.is_contiguous()


def test_a_norm_over_channels_stores_its_image_in_the_same_kernel(device):
    def normalised(ops, x):
        x = ops.permute(x, NHWC)
        return ops.neg(ops.permute(x - ops.sum(x, [3], True), NCHW))

    inputs = [image(device, 2, 16, 3, 5)]
    fd = check(normalised, lambda x: x.sum(1, True) - x, inputs)
    assert len(launches(fd, inputs)) == 1


def test_a_transposed_table_is_stored_narrow_and_as_its_readers_run(device):
    def rotated(ops, q, k, angles):
        sines = ops.cast(ops.sin(ops.permute(angles, [1, 0])), DataType.BFloat16)
        wide = ops.cast(sines, DataType.Float)
        return [x * ops.broadcast_in_dim(wide, x.shape(), [1, 2]) for x in (q, k)]

    def reference(q, k, angles):
        return [x * angles.T.sin().bfloat16() for x in (q, k)]

    inputs = [torch.randn(heads, 64, 32, device=device) for heads in (128, 130)]
    inputs.append(torch.randint(4, (32, 64), device=device).float())
    read = launches(check(rotated, reference, inputs), inputs)[-1].segment.inputs
    tables = [(x.dtype.itemsize, at.layout.strides) for x, at in read.items() if x.ndim == 2]
    assert [(size, strides[1]) for size, strides in tables] == [(2, 1)]


def both_ways(ops, g, x, scale):
    """The sum of two images is what both passes over a row need, and it reads a statistic."""
    total = ops.permute(g + ops.permute(x * scale, NCHW), NHWC)
    return total - ops.sum(total, [3], True), ops.sum(total, [0, 1, 2])


def test_a_prefetched_row_may_depend_on_its_statistics(device, monkeypatch):
    def reference(g, x, scale):
        total = g.permute(NHWC) + x * scale
        return total - total.sum(3, True), total.sum([0, 1, 2])

    small = replace(planning.gpu_for(device), multiprocessors=2)  # so that each block loops
    monkeypatch.setattr(planning, "gpu_for", lambda device: small)
    x, scale = (torch.randn(2, 13, 13, n, device=device) for n in (96, 1))
    inputs = [image(device, 2, 96, 13, 13), x, scale]
    assert len(launches(check(both_ways, reference, inputs), inputs)) == 2


def test_a_few_partial_sums_do_not_limit_the_blocks_that_take_the_rows():
    shapes = (96, 96, 56, 56), (96, 56, 56, 96), (96, 56, 56, 1)
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    for step in launches(define(both_ways, inputs), inputs):
        ranks = {x.ndim for x in step.segment.outputs}
        assert not ranks >= {2, 4}
