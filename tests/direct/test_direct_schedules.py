"""Schedules that are written on the handles of `distfuse.direct`, run as generated kernels."""

import pytest
import torch
from torch.testing import assert_close

from distfuse.direct import (
    FusionDefinition,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
    schedule,
)
from distfuse.ir.errors import ScheduleError

P = ParallelType


def bind(tensor, *kinds):
    for axis, kind in zip(tensor.get_loop_domain(), kinds, strict=True):
        axis.parallelize(kind)


def row_sums():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        product = fd.ops.mul(x, y)
        fd.add_output(out := fd.ops.div(product, fd.ops.sum(product, [1], keepdim=True)))
        cache = y.cache_after()
        fd.sched.transform_like(out.split(1, 32))
        tensors = [v for v in fd.fusion.vals() if v.is_tensor()]
        (total,) = [t for t in tensors if any(a.is_reduction() for a in t.get_logical_domain())]
        total.rfactor([1])
        bind(out, P.grid_x, P.serial, P.block_x)
        fd.sched.parallelize_like(out)
        fd.sched.inline_most()
    assert str(cache).endswith("[?@grid_x, ?, 32@block_x]")
    return fd


def test_a_schedule_serves_each_size(device):
    fd = row_sums()
    for shape in [(3, 70), (3, 1)]:  # The second has no reduction left to schedule.
        x, y = (torch.rand(shape, device=device) for _ in range(2))
        assert_close(fd.manual_execute([x, y])[0], x * y / (x * y).sum(1, keepdim=True))
    with pytest.raises(AssertionError, match="manual_execute"):
        fd.execute([x, y])


def test_a_kernel_is_printed_before_there_are_inputs():
    assert "threadIdx.x" in row_sums().fusion.print_kernel()


def test_tiles_through_shared_memory(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(out := fd.ops.permute(x, [1, 0]))
        loaded, stored = x.cache_after(LoadStoreOpType.tma), out.cache_before(LoadStoreOpType.tma)
        for cache in (loaded, stored):
            cache.set_memory_type(MemoryType.shared)
        out.split(1, 8).split(0, 8).merge(2, 0)
        bind(out, P.grid_x, P.tma, P.tma)
        fd.sched.bounded_transform_backward(out, -1, [x], propagate_parallel_type=True)
        stored.axis(2).parallelize(P.block_x)
        bind(loaded.reorder({1: 2}), P.grid_x, P.tma, P.tma)
    x = torch.randn(20, 12, device=device)
    assert_close(fd.manual_execute([x])[0], x.T)
    assert "tma_load" in fd.fusion.print_kernel()


def test_fewer_tiles_than_threads(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(out := fd.ops.neg(x))
        (cache := x.cache_after(LoadStoreOpType.tma)).set_memory_type(MemoryType.shared)
        fd.sched.transform_like(out.split(0, 32).split(0, 2))
        bind(cache, P.grid_x, P.block_x, P.tma)
        bind(out, P.grid_x, P.serial, P.block_x)
    x = torch.randn(150, device=device)
    assert_close(fd.manual_execute([x])[0], -x)


def test_a_cache_that_is_broadcast_across_blocks(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1, -1])
        fd.add_output(out := fd.ops.add(fd.ops.broadcast(x, [True, False, False]), y))
        caches = [z.cache_after(LoadStoreOpType.tma) for z in (x, y)]
        fd.sched.transform_like(out.merge(0, 1))
        for cache in caches:
            cache.set_memory_type(MemoryType.shared)
            bind(cache, P.grid_x, P.tma)
        bind(out, P.grid_x, P.block_x)
        fd.sched.inline_most()
    x, y = torch.randn(2, 32, device=device), torch.randn(3, 2, 32, device=device)
    assert_close(fd.manual_execute([x, y])[0], x + y)


@pytest.mark.parametrize("method", ["execute", "manual_execute"])
def test_an_allocation_domain_gives_strides(method):
    with FusionDefinition() as fd:
        fd.add_output(out := fd.ops.neg(fd.define_tensor([-1, -1, -1])))
        out.set_allocation_domain([out.axis(2), out.axis(0), out.axis(1)], True)
    (y,) = getattr(fd, method)([x := torch.randn(2, 3, 4)])
    assert_close(y, -x)
    assert y.stride() == (3, 1, 6)


def test_a_refused_call_changes_nothing():
    with FusionDefinition() as fd:
        fd.add_output(total := fd.ops.sum(fd.define_tensor([2, 3, 2000]), [2]))
        with pytest.raises(ScheduleError, match="only one is reduced"):
            total.merge(2, 0)
        assert str(total) == "T1[2, 3, r2000]"
        total.axis(-1).parallelize(P.block_x)
    with pytest.raises(ScheduleError, match="refused"):
        fd.manual_execute([torch.ones(2, 3, 2000)])


def test_edited_heuristics_shape_the_kernel(device):
    x = torch.randn(500, device=device)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.from_pytorch(x)))
    assert schedule.find_compatible_schedulers(fd.fusion, [x]) == [SchedulerType.pointwise]
    with pytest.raises(ScheduleError, match="no reduction"):
        schedule.schedule(fd.fusion, SchedulerType.reduction, [x])
    parameters = schedule.compute_heuristics(fd.fusion, SchedulerType.pointwise, [x])
    parameters.lparams.bdimx = 96
    schedule.schedule(fd.fusion, SchedulerType.pointwise, parameters)
    assert_close(fd.manual_execute([x], parameters)[0], x.exp())
    assert "__launch_bounds__(96" in fd.fusion.print_kernel()
    assert fd.ke.is_programmatic_dependent_launch_enabled()
