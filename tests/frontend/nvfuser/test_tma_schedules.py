"""A `schedule` hook has TMA load tiles of an input, or is refused with the reason."""

import pytest
import torch

import distfuse as df
from distfuse.hardware import A100
from distfuse.runtime.backends import nvrtc
from tests.frontend.nvfuser.schedules import (
    SOFTMAX,
    P,
    check,
    kernel_of,
    matrix_and_row,
    require_tma,
)

NEGATED = (lambda ops, x: [-x], lambda x: [-x])


@pytest.fixture
def device(device):
    require_tma(device)
    return device


def loaded(sched, x):
    cache = sched.cache_after(x, df.LoadStoreOpType.tma)
    sched.set_memory_type(cache, df.MemoryType.shared)
    return cache


def bind(sched, tensor, *types):
    for axis, kind in enumerate(types):
        sched.parallelize(tensor, axis, kind)


def in_tiles(*sides):
    """One block takes the tiles in turn, through one buffer."""

    def hook(sched, x, y):
        tile, n = loaded(sched, x), len(sides)
        for axis in reversed(range(n)):
            sched.split(y, axis, sides[axis])
        sched.reorder(y, {2 * axis: axis for axis in range(n)})
        sched.transform_like(y)
        sched.parallelize(y, -1, P.block_x)
        bind(sched, tile, *[P.serial] * n, *[P.tma] * n)
        sched.inline_most()

    return hook


@pytest.mark.parametrize(
    ("shape", "sides", "dtype"),
    [
        ((1001,), (256,), torch.float16),
        ((21, 44), (8, 16), torch.float32),
        ((3, 2, 3, 5, 6), (2, 2, 2, 3, 4), torch.int64),
    ],
)
def test_ragged_tiles_pass_through_one_buffer(shape, sides, dtype, device):
    x = (100 * torch.randn(shape, device=device)).to(dtype)
    source = kernel_of(check(NEGATED, [x], in_tiles(*sides))).source
    assert [tile.extents for tile in source.tma_tiles] == [sides[::-1]]
    assert source.shared_bytes == torch.Size(sides).numel() * dtype.itemsize + 16  # and an mbarrier


@pytest.mark.parametrize(("side", "issuer"), [(128, P.serial), (20, P.block_x)])
def test_a_row_comes_in_several_tiles(side, issuer, device):
    """Tiles of 80 bytes are padded to 128 bytes apart in shared memory."""

    def hook(sched, x, bias, y):
        caches = [loaded(sched, x), loaded(sched, bias)]
        sched.split(y, 1, 4)
        sched.split(y, 1, 32)
        sched.transform_like(y, [t for t in sched.tensors() if t not in caches])
        bind(sched, y, P.grid_x, P.serial, P.block_x, P.vectorize)
        sched.parallelize_like(y)
        for cache in caches:
            sched.split(cache, -1, side)
            sched.parallelize(cache, -2, issuer)
            sched.parallelize(cache, -1, P.tma)
        sched.inline_most()

    source = kernel_of(check(SOFTMAX, matrix_and_row(device, 3, 500), hook)).source
    assert [tile.extents for tile in source.tma_tiles] == [(side, 1), (side,)]
    assert nvrtc.compile_cubin(source, "sm_90").spill_bytes == 0


def flat(sched, x, y):
    tile = loaded(sched, x)
    sched.merge(y, 0)
    sched.split(y, 0, 64)
    sched.transform_like(y)
    bind(sched, y, P.grid_x, P.block_x)
    bind(sched, tile, P.grid_x, P.tma)


def test_merged_axes_that_are_contiguous_make_one_side(device):
    kernel = kernel_of(check(NEGATED, [torch.randn(7, 33, device=device)], flat))
    assert kernel.grid == (4, 1, 1) and kernel.source.tma_tiles[0].extents == (64,)


def test_a_tile_follows_the_order_of_memory(device):
    def hook(sched, x, y):
        sched.reorder(tile := loaded(sched, x), {0: 1})
        bind(sched, tile, P.tma, P.tma)
        sched.parallelize(y, 1, P.block_x)

    x = torch.randn(9, 24, device=device)[1:, 4:16].T
    assert kernel_of(check(NEGATED, [x], hook)).source.tma_tiles[0].extents == (12, 8)


def bound(*types):
    return lambda sched, x, y: bind(sched, loaded(sched, x), *types)


@pytest.mark.parametrize(
    ("x", "hook", "message"),
    [
        (torch.ones(8, 8), bound(), "needs a tile"),
        (torch.ones(8, 8), bound(P.tma, P.serial), "must be the innermost"),
        (torch.ones(8, 8).T, bound(P.tma, P.tma), r"T2 \(after T0 .* must have stride 1"),
        (torch.ones(8, 12)[:, 1:9], bound(P.tma, P.tma), "starts at a multiple of 16 bytes"),
        (torch.ones(8, 10)[:, :8], bound(P.tma, P.tma), "positive multiples of 16 bytes"),
        (torch.ones(8, 12)[:, :10], flat, "form no tile"),
        (torch.ones(512), bound(P.tma), "256 elements at most"),
        (torch.ones(24), in_tiles(6), "start and end at multiples of 16 bytes"),
        (torch.ones(2, 2, 2, 2, 2, 4), bound(*[P.tma] * 6), "5 axes at most"),
        (torch.ones(8, dtype=torch.complex128), bound(P.tma), "8 bytes at most"),
        (torch.ones(8), lambda s, x, y: s.cache_after(x, df.LoadStoreOpType.tma), "must be shared"),
        (torch.ones(8), lambda s, x, y: loaded(s, s.cache_after(x)), "loads an input"),
        (torch.ones(8), lambda s, x, y: s.cache_before(loaded(s, x)), "must read its input"),
        (torch.ones(8), lambda s, x, y: [loaded(s, x), s.cache_after(x)], "must read T0"),
    ],
)
def test_what_tma_cannot_do_is_refused(x, hook, message):
    with pytest.raises(df.DistfuseError, match=message):
        check(NEGATED, [x], hook)


def test_an_older_gpu_has_no_tma(monkeypatch):
    monkeypatch.setattr(
        "distfuse.frontend.nvfuser.scheduling.scheduled_call.gpu_for", lambda device: A100
    )
    with pytest.raises(df.DistfuseError, match="compute capability 9.0"):
        check(NEGATED, [torch.ones(8)], bound(P.tma))
