"""Profiles of a call, and its name on other profilers' timelines."""

import contextlib
import math

import pytest
import torch

from distfuse.frontend.inspect import ranges
from distfuse.frontend.inspect.timeline import work_by_step
from tests.support import assert_matches, define


def layer(ops, x, w):
    return ops.tanh(ops.matmul(ops.matmul(x, w), w))


@pytest.mark.parametrize("in_segments", [False, True])
def test_a_profile_has_each_step_with_this_calls_sizes(device, in_segments):
    w = (torch.randn(64, 64) / 8).to(device)
    fd = define(layer, [w, w])
    if in_segments:
        fd.segment([w, w])
    for rows in (8, 16, 24):  # the last two share a plan
        x = torch.randn(rows, 64).to(device)
        outputs = fd.execute([x, w], profile=True)
    assert_matches(outputs, (x.double() @ w.double() @ w.double()).tanh())
    profile = fd.profile()
    steps = profile.kernel_profiles
    assert (profile.fusion_id, profile.segments) == (fd.id(), 3)
    assert (profile.input_bytes, profile.output_bytes) == (x.nbytes + w.nbytes, x.nbytes)
    assert [(k.segment_id, k.scheduler, k.input_bytes, k.output_bytes) for k in steps] == [
        (0, "expr_eval", x.nbytes + w.nbytes, x.nbytes),
        (1, "expr_eval", x.nbytes + w.nbytes, x.nbytes),
        (2, "pointwise", x.nbytes, x.nbytes),
    ]
    assert "tanh" in steps[2].name
    assert min(profile.host_time_ms, profile.compile_time_ms) > 0
    if device.type == "cuda":
        assert all(k.time_ms > 0 and k.registers > 0 and k.grid_str for k in steps)
        assert profile.kernel_time_ms == pytest.approx(sum(k.time_ms for k in steps))
        assert min(profile.cuda_evt_time_ms, profile.percentage_peak_bandwith) > 0
    else:
        assert all(map(math.isnan, [profile.kernel_time_ms, *(k.time_ms for k in steps)]))
    fd.execute([x, w])
    with pytest.raises(ValueError, match="profile=True"):
        fd.profile()


def test_gpu_work_goes_to_the_step_that_launched_it():
    def op(start, duration):
        return {"cat": "cpu_op", "name": "aten::op", "ts": start, "dur": duration}

    def launched(name, time):
        args = {"correlation": time}
        launch = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": time, "args": args}
        return [{"cat": "kernel", "name": name, "ts": 1000 - time, "args": args}, launch]

    work = {"gemm": 12, "split_k": 16, "gemm2": 22, "copy": 32, "ours": 40, "ours2": 50}
    events = [op(11, 2), op(10, 9), op(15, 2), op(20, 9), op(30, 9)]
    events += (event for pair in reversed(work.items()) for event in launched(*pair))
    found = work_by_step(events, [None, None, "ours", "never_launched", "ours2"])
    names = [[event["name"] for event in step] for step in found]
    assert names == [["gemm", "split_k"], ["gemm2", "copy"], ["ours"], [], ["ours2"]]


def test_torch_profiler_sees_the_fusion_by_name(device):
    fd = define(lambda ops, x: ops.tanh(x), [x := torch.ones(4, device=device)])
    with torch.profiler.profile(acc_events=True) as trace:
        fd.execute([x])
        with pytest.raises(RuntimeError, match="running already"):
            fd.execute([x], profile=True)
    names = [event.name for event in trace.events()]
    assert f"distfuse_fusion_id{fd.id()}" in names
    assert device.type == "cpu" or "pointwise_tanh" in " ".join(names)


def test_nvtx_ranges_are_made_only_while_a_tool_is_attached(monkeypatch):
    names = []
    monkeypatch.setattr(torch.cuda.nvtx, "range", lambda x: contextlib.nullcontext(names.append(x)))
    fd = define(lambda ops, x: -x, [x := torch.ones(4)])
    for listens in (False, True):
        monkeypatch.setattr(ranges, "NVTX_TOOL_ATTACHED", listens)
        fd.execute([x])
    assert names == [f"distfuse_fusion_id{fd.id()}"]
