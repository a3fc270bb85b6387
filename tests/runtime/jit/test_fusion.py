"""One definition over many calls: which share a plan, and what a fusion caches."""

import gc
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from benchmarks.workloads import WORKLOADS
from distfuse.planner.host_ir import Launch
from distfuse.runtime.jit import fusion
from tests.support import assert_matches, define, widened


@pytest.fixture(autouse=True)
def empty_cache():
    df.FusionCache.reset()


def plans(fd):
    return len(fd._built().fusion._executables)


def test_a_size_that_changes_becomes_symbolic(device):
    fd = define(lambda ops, x: ops.sum(x, [1]), [torch.ones(2, 24)])
    for rows in range(2, 40):
        x = torch.randn(rows, 24, device=device)
        assert_matches(fd.execute([x]), widened(x).sum(1))
    assert plans(fd) == 2


def test_scalars_are_kernel_arguments(device):
    x = torch.ones(4, device=device)
    fd = define(lambda ops, x, scale: x * scale, [x, 0.5])
    assert [fd.execute([x, s])[0][0].item() for s in (0.5, 2.0, 3, -0.25)] == [0.5, 2, 3, -0.25]
    assert plans(fd) == 1


def test_a_scalar_that_decides_a_shape_is_guarded(device):
    x = torch.arange(12.0, device=device)
    fd = define(lambda ops, x, rows: ops.sum(ops.reshape(x, [rows, -1]), [1]), [x, 2])
    for rows in (2, 3, 1, 4, 12, 2):
        assert_matches(fd.execute([x, rows]), widened(x).reshape(rows, -1).sum(1))


def test_only_the_strides_or_the_alignment_change(device):
    base = torch.randn(16, 17, device=device).bfloat16()
    fd = define(lambda ops, x: x + x, [base])
    flat = base.flatten()
    dense, shifted = flat[:256].view(16, 16), flat[1:257].view(16, 16)
    for x in (dense, shifted, dense.T, base[:, :16], base[:, 1:], dense[:1].expand(16, 16)):
        assert_matches(fd.execute([x]), widened(x) * 2)


def test_gradients_and_autocast_do_not_reach_library_calls(device):
    x = torch.nn.Parameter(torch.randn(8, 8, device=device))
    fd = define(lambda ops, x: [ops.tanh(ops.linear(x, x)), ops.permute(x, [1, 0])], [x])
    with torch.autocast(device.type, torch.bfloat16):
        results = fd.execute([x])
    assert_matches(results, [F.linear(widened(x), widened(x)).tanh(), widened(x).T])
    assert not any(result.requires_grad for result in results)


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulate")
    with pytest.raises(df.DistfuseError, match="'emulate'.*torch or emulator"):
        define(lambda ops, x: -x, [torch.ones(2)]).execute([torch.ones(2)])


@pytest.mark.gpu
def test_launches_follow_the_current_stream_and_can_be_captured():
    x = torch.ones(1000, device="cuda")
    fd = define(lambda ops, x: ops.sum(x * x), [x])
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (total,) = fd.execute([x])
    x.fill_(2)
    graph.replay()
    assert total.item() == 4000


def test_negative_indices_share_a_plan(device):
    x = torch.randn(50, device=device)
    fd = define(lambda ops, x, start: -ops.slice(x, [start], [99]), [x, 0])
    for start in range(-2, -40, -1):
        assert_matches(fd.execute([x, start]), -widened(x)[start:])
    assert plans(fd) == 2


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_lengths_of_a_layer_norm_take_few_kernels(order, dtype, device, backend):
    workload, lengths = WORKLOADS["layer_norm"], list(range(1, 513))
    lengths = {
        "rising": lengths,
        "falling": lengths[::-1],
        "shuffled": random.Random(0).sample(lengths, 512),
    }[order]
    fd = workload.define(workload.make_inputs(3, 2, dtype, "meta"))
    for length in lengths[:: 7 if backend == "emulator" else 1]:
        inputs = workload.make_inputs(3, length, dtype, device)
        assert_matches(fd.execute(inputs)[:2], workload.pytorch(*map(widened, inputs))[:2], scale=1)
    executables = fd._built().fusion._executables.items()
    steps = (step for each, _ in executables for step in each.plan.program.steps)
    assert len({step.kernel.source for step in steps if isinstance(step, Launch)}) <= 8


def test_a_fusion_remembers_a_bounded_number_of_calls_and_plans(monkeypatch):
    monkeypatch.setattr(fusion, "_MAX_EXECUTABLES", 3)
    monkeypatch.setattr(fusion, "_MAX_BOUND_CALLS", 5)
    x = torch.arange(20.0)
    fd = define(lambda ops, x, step: -ops.slice(x, [0], [20], [step]), [x, 1])
    for step in [*range(1, 9)] * 2:
        for length in (20, 19, 18):
            assert_matches(fd.execute([x[:length], step]), -x[:length:step])
    assert plans(fd) == 3
    assert len(fd._built().fusion._calls) <= 5


def test_nothing_that_a_result_depends_on_is_missing_from_a_key(device):
    def clamped(ops, x, limit):
        return ops.minimum(x, limit)

    x = torch.tensor([[10.0, 0.5], [2.5, 10]], device=device)
    fd = define(clamped, [x, 1.0])
    variants = [x, x[:1].expand(2, 2), x.cpu(), x.clone().requires_grad_(), x.T, x]
    for limit, argument in itertools.product([1.0, 2.0, 3.0], variants):
        constant = define(lambda ops, x, limit=limit: clamped(ops, x, limit), [x])
        for (result,) in (fd.execute([argument, limit]), constant.execute([argument])):
            assert torch.equal(result, argument.clamp(max=limit))


@pytest.mark.parametrize("first", [0, 1])
def test_misaligned_rows_between_two_kernels(first, device):
    def function(ops, x, y):
        cut = ops.slice(ops.segment_set(-x), [0, first], [64, first + 64])
        return [cut + ops.permute(y, [1, 0]), ops.sum(ops.cast(cut, df.DataType.Float), [1])]

    inputs = [torch.randn(64, n, device=device).bfloat16() for n in (65, 64)]
    x, y = map(widened, inputs)
    cut = -x[:, first : first + 64]
    assert_matches(define(function, inputs).execute(inputs), [cut + y.T, cut.sum(1)])


@pytest.mark.parametrize("enabled", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was(enabled):
    with df.FusionDefinition() as fd:
        fd.add_output(fd.ops.reshape(fd.define_tensor([-1]), [2, 3]))
    if not enabled:
        gc.disable()
    try:
        fd.execute([torch.ones(6)])
        with pytest.raises(df.DistfuseError, match="reshape"):
            fd.execute([torch.ones(7)])
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
