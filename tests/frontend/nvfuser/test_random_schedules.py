"""Seeded random user schedules give PyTorch's values, or are refused."""

import contextlib
import os
import random

import pytest
import torch

import distfuse as df
from tests.frontend.nvfuser import schedules
from tests.frontend.nvfuser.schedules import P, check

SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", "12")))
POINTWISE = [schedules.BIASED, schedules.TWO_OUTPUTS, schedules.TRANSPOSED]
BY_ROW = [schedules.ROW_SUMS, schedules.SOFTMAX, schedules.MOMENTS]


def inputs_for(rng, device):
    rows, columns = rng.choice([2, 5, 6]), rng.choice([3, 16, 50, 64, 257, 260])
    return [torch.randn(shape, device=device) for shape in [(rows, columns), (columns,)]]


def add_caches(rng, sched, inputs, outputs, *, merges=False):
    """Shared memory cannot hold a block's part of a vector whose axis is merged with the rows."""
    for x in inputs:
        if rng.random() < 0.7:
            cache = sched.cache_after(x)
            if rng.random() < 0.4 and not (merges and x.ndim == 1):
                sched.set_memory_type(cache, df.MemoryType.shared)
    if rng.random() < 0.5:
        sched.cache_before(outputs[-1])


def inline(rng, sched, reference):
    choice = rng.randrange(3)
    if choice == 1:
        sched.inline_most()
    elif choice == 2:
        sched.inline_at(reference, rng.randrange(4), best_effort=True)


def legal(rng, case, columns):
    """A tiling hook. A reduced axis goes on the grid only if no result is broadcast back."""

    def hook(sched, x, bias, *outputs):
        merges = case in POINTWISE and rng.random() < 0.5
        add_caches(rng, sched, [x, bias], outputs, merges=merges)
        reductions = [t for t in sched.tensors() if sched.is_reduction(t)]
        reference = reductions[0] if reductions else outputs[-1]
        if case is schedules.COLUMN_SUMS:
            sched.reorder(reference, {0: 1})
        if merges:
            sched.merge(reference, 0)
            sched.split(reference, 0, rng.choice([64, 128, 256]))
        sched.split(reference, 1, rng.choice([1, 2, 4]))
        sched.split(reference, 1, rng.choice([3, 8, 32, 64]))
        sched.split(reference, 0, rng.choice([1, 2, 3]))
        sched.transform_like(reference)
        choices = [[P.grid_x], [P.block_y, P.unroll], [P.unroll], [P.block_x], [P.unroll]]
        if case in (schedules.ROW_SUMS, schedules.COLUMN_SUMS):
            choices[2].append(P.grid_y)
        if columns % 4 == 0 and case not in (schedules.TRANSPOSED, schedules.COLUMN_SUMS):
            choices[-1] = [P.vectorize]
        for axis, types in enumerate(choices):
            sched.parallelize(reference, axis, rng.choice([*types, *types, P.serial]))
        sched.parallelize_like(reference)
        for reduction in reductions if rng.random() < 0.5 else ():
            sched.rfactor(reduction, [2, 4])
        inline(rng, sched, reference)

    return hook


def arbitrary(rng):
    def hook(sched, x, bias, *outputs):
        add_caches(rng, sched, [x, bias], outputs)
        types = [P.grid_x, P.grid_y, P.block_x, P.block_y, P.unroll, P.vectorize]
        for _ in range(rng.randrange(4, 20)):
            t = rng.choice([t for t in sched.tensors() if t.ndim])
            axis = rng.randrange(t.ndim)
            method, *args = rng.choice(
                [
                    *[(sched.split, axis, rng.choice([2, 3, 4, 32]), rng.random() < 0.7)] * 2,
                    *[(sched.parallelize, axis, rng.choice(types))] * 2,
                    (sched.merge, axis),
                    (sched.reorder, {axis: 0}),
                    (sched.rfactor, [axis]),
                    (sched.set_memory_type, df.MemoryType.shared),
                ]
            )
            with contextlib.suppress(df.DistfuseError):
                method(t, *args)
                if rng.random() < 0.7:
                    (sched.parallelize_like if args[-1] in types else sched.transform_like)(t)
        if rng.random() < 0.6:
            sched.inline_most()

    return hook


def by_tma_tiles(rng):
    """TMA tiles of the matrix. The loops around them may be on the grid, on threads or serial."""

    def hook(sched, x, bias, *outputs):
        tile = sched.cache_after(x, df.LoadStoreOpType.tma)
        sched.set_memory_type(tile, df.MemoryType.shared)
        reference = next(filter(sched.is_reduction, sched.tensors()), outputs[-1])
        sched.split(reference, 1, rng.choice([4, 12, 32, 64]))
        sched.split(reference, 0, rng.choice([1, 2, 4]))
        sched.reorder(reference, {1: 2})
        sched.transform_like(reference)
        choices = [[P.grid_x], [P.unroll, P.block_z], [P.block_y], [P.block_x]]
        for axis, types in enumerate(choices):
            sched.parallelize(reference, axis, rng.choice([*types, P.serial]))
        sched.parallelize_like(reference)
        for axis in rng.choice([[3], [2, 3]]):
            sched.parallelize(tile, axis, P.tma)
        inline(rng, sched, reference)

    return hook


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_tma_tiles_give_the_same_values(seed, device):
    schedules.require_tma(device)
    rng = random.Random(seed)
    case = rng.choice([schedules.BIASED, schedules.TWO_OUTPUTS, *BY_ROW])
    inputs = schedules.matrix_and_row(device, rng.choice([2, 5]), rng.choice([16, 36, 44]))
    check(case, inputs, by_tma_tiles(rng))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_legal_schedule_gives_the_same_values(seed, device):
    rng = random.Random(seed)
    case = rng.choice([*POINTWISE, *BY_ROW, schedules.COLUMN_SUMS])
    check(case, inputs := inputs_for(rng, device), legal(rng, case, len(inputs[1])))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_arbitrary_schedule_is_right_or_is_refused(seed, device):
    rng = random.Random(seed)
    case = rng.choice([*POINTWISE, *BY_ROW, schedules.COLUMN_SUMS])
    try:
        check(case, inputs_for(rng, device), arbitrary(rng))
    except df.DistfuseError as error:
        assert str(error).startswith("The schedule is refused")
