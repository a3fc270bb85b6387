"""Attention as generated kernels, against float64."""

import math
import re
from dataclasses import replace

import pytest
import torch

import distfuse as df
from distfuse.codegen.schedulers import attention as scheduler
from distfuse.hardware import A100, H100
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.flash import FlashConfig
from distfuse.ir.ops.attention.formulas import apply
from distfuse.ir.ops.attention.kernels import Kernel
from distfuse.ir.ops.leaves import Iota
from distfuse.planner import host_ir
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.jit import planning
from tests.attention import (
    BIAS,
    CAUSAL,
    FULL,
    HEAD_BIAS,
    PADDING,
    SOFT_CAP,
    B,
    H,
    K,
    Problem,
    Q,
    causal,
    fusion_of,
    variant,
    window,
)
from tests.support import assert_matches, backends_with_kernels

KERNELS = ["attention_forward", "attention_dq", "attention_dk_dv"]
# Two documents, whose border lies inside a block.
DOCUMENTS = variant(
    lambda s, i, j, of_query, of_key: apply(fn.EQ, of_query(), of_key()),
    lambda s, i, j, of_query, of_key: of_query[:, None, :, None] == of_key[:, None, None],
    ((B, Q), (B, K)),
    lambda p: [(torch.arange(n) >= 140).long().repeat(p.batch, 1) for n in (p.queries, p.keys)],
)
# Each head has its own keys, and the capture's axes are not in the scores' order.
BY_HEAD = variant(
    lambda s, i, j, kept: kept(),
    lambda s, i, j, kept: kept.T[:, None],
    ((K, H),),
    lambda p: [torch.arange(p.keys)[:, None] // 70 % p.heads == torch.arange(p.heads)],
)


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("DISTFUSE_ATTENTION", "fused")


backend = backends_with_kernels(needs_hopper=True)


@pytest.fixture
def small_gpu(monkeypatch):
    """Its two thread blocks each take several tiles."""
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(H100, multiprocessors=2))


def problem(kind, **options):
    """float16's tolerance shows a single wrong weight."""
    return Problem(kind, **{"batch": 1, "heads": 1, "width": 64, "dtype": torch.float16, **options})


def kernels(fusion, arguments):
    steps = fusion.program_for(arguments).steps
    launched = [step.kernel for step in steps if isinstance(step, host_ir.Launch)]
    return [x for x in launched if x.schedule.scheduler == "attention"]


def check(p, names=KERNELS, *, backward=True):
    fusion = p.check(backward=backward)
    launched = kernels(fusion, p.arguments())
    assert [x.source.name for x in launched] == names[: None if backward else 1]
    return [x.schedule.stages[0].mainloop for x in launched]


def on_meta(p, length):
    """Returns the arguments of a problem with this many queries and keys."""
    shapes = ([length if n == p.queries else n for n in x.shape] for x in p.arguments())
    return [torch.empty(s, dtype=x.dtype, device="meta") for s, x in zip(shapes, p.arguments())]


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize("kind", [CAUSAL, BY_HEAD], ids=["causal", "by head"])
def test_few_tiles_of_keys_share_out_their_query_heads(kind, device, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHARED_QUERIES", 64)
    p = problem(kind, heads=4, key_heads=1, queries=70, keys=150, device=device)
    steps = p.check().program_for(p.arguments()).steps
    launched = {x.kernel.source.name: x for x in steps if isinstance(x, host_ir.Launch)}
    assert [x.shape[1] for x in launched["attention_dk_dv"].segment.outputs] == [2, 2]


@pytest.mark.usefixtures("small_gpu")
def test_results_repeat_bit_for_bit_in_either_thread_order(device, monkeypatch):
    p = problem(window(100), heads=2, key_heads=1, queries=150, width=128, device=device)
    arguments = p.arguments()
    results = p.fusion(arguments).execute(arguments)
    assert_matches([x.half() for x in results], p.expected(), scale=2)
    monkeypatch.setenv("DISTFUSE_EMULATOR_ORDER", "reverse")
    again = p.fusion(arguments).execute(arguments)
    assert all(map(torch.equal, results, again))


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(causal(-130), {"queries": 390, "keys": 260}, id="rows without a key"),
        pytest.param(CAUSAL & DOCUMENTS, {"queries": 400, "width": 32}, id="documents"),
        pytest.param(BY_HEAD, {"heads": 2, "key_heads": 1, "queries": 70, "keys": 140}, id="heads"),
        pytest.param(
            CAUSAL & SOFT_CAP & BIAS, {"batch": 2, "queries": 131, "width": 40}, id="bias"
        ),
        pytest.param(
            SOFT_CAP, {"queries": 66, "dropout": 0.3, "dtype": torch.bfloat16}, id="dropout"
        ),
    ],
)
def test_both_passes(device, kind, options):
    check(problem(kind, device=device, **options))


def test_wide_heads_take_two_kernels_for_the_keys(device):
    p = problem(FULL, queries=65, keys=65, width=256, value_width=136, device=device)
    check(p, [*KERNELS[:2], "attention_dk", "attention_dv"])


def test_three_warpgroups_take_turns(device, monkeypatch):
    monkeypatch.setattr(scheduler, "choose", lambda *_: FlashConfig(192, 32, (2, 2)))
    monkeypatch.setenv("DISTFUSE_EMULATOR_ORDER", "reverse")
    check(problem(CAUSAL, queries=200, keys=100, device=device))


def test_decoding_packs_heads_and_splits_the_keys(device):
    shapes = {"batch": 2, "heads": 3, "key_heads": 1, "queries": 2, "keys": 800}
    p = problem(PADDING & HEAD_BIAS, device=device, **shapes)
    (config,) = check(p, backward=False)
    assert (config.heads, config.splits) == (4, 3)


@pytest.mark.parametrize("kind", [window(20), CAUSAL & DOCUMENTS], ids=["band", "list"])
def test_empty_blocks_are_never_read(device, kind):
    p = problem(kind, queries=400, width=32, device=device)
    expected = p.expected()[0]
    p.v[:, :, :128] = math.nan  # which a weight of 0 would not hide
    output = p.fusion(p.arguments(), backward=False).execute(p.arguments())[0]
    assert_matches([output[:, :, 256:]], [expected[:, :, 256:]], scale=1)


def test_one_plan_serves_many_lengths(device):
    problems = [
        problem(CAUSAL & PADDING, queries=n, width=32, device=device) for n in (70, 141, 263)
    ]
    fusion, programs = problems[0].fusion(problems[0].arguments()), []
    for p in problems:
        results, expected = fusion.execute(p.arguments()), p.expected()
        assert_matches([results[0], *results[2:]], [expected[0], *expected[2:]], scale=4)
        programs.append(fusion.program_for(p.arguments()))
    assert programs[-1] is programs[-2]


def test_queries_may_have_any_positions(device):
    p = problem(CAUSAL, queries=140, width=32, device=device)
    order, (q, k, v, _) = torch.randperm(140, device=device), p.arguments()

    def build(b, q, k, v, positions):
        return b.add_all(p.ops()[0], q, k, v, positions, b.add(Iota(140)))[:1]

    arguments = [q[:, :, order], k, v, order]
    results = fusion_of(build, arguments).execute(arguments)
    assert_matches(results, p.expected()[0][:, :, order.cpu()], scale=1)


def test_the_references_compute_what_the_kernels_do(monkeypatch):
    monkeypatch.delenv("DISTFUSE_BACKEND", raising=False)
    assert check(problem(PADDING & BIAS, batch=2, queries=3, keys=600))[0].splits == 2


def test_layers_share_their_block_lists_and_no_mask_is_stored():
    first, second = (problem(x & PADDING, heads=2, queries=24) for x in (CAUSAL, window(512)))

    def build(b, q, *rest):
        for p in (first, second, first, second):
            q = p.build(b, q, *rest, backward=False)[0]
        return [q]

    arguments = on_meta(first, length := 8001)
    fusion = fusion_of(build, arguments)
    steps = fusion.program_for(arguments).steps
    assert len(kernels(fusion, arguments)) == 4
    assert sum(isinstance(step, host_ir.LibraryCall) for step in steps) == 2  # the sorts
    sizes = [step.value.type.nbytes for step in steps if isinstance(step, host_ir.Allocate)]
    assert max(sizes) == length * first.heads * first.width * 2


@pytest.mark.parametrize(
    ("options", "mode", "gpu"),
    [
        ({}, "", H100),  # on a CPU
        ({}, "library", H100),
        ({}, "fused", A100),
        ({"dtype": torch.float32}, "fused", H100),
        ({"width": 20}, "fused", H100),
        ({"width": 264}, "fused", H100),
    ],
)
def test_the_library_keeps_the_rest(monkeypatch, options, mode, gpu):
    monkeypatch.setenv("DISTFUSE_ATTENTION", mode)
    monkeypatch.setattr(planning, "gpu_for", lambda device: gpu)
    p = problem(CAUSAL, **options)
    assert not kernels(p.fusion(p.arguments()), p.arguments())


@pytest.mark.parametrize(
    ("kind", "width", "length", "generated"),
    [
        (CAUSAL, 128, 8192, 1),
        (CAUSAL, 128, 4096, 3),
        (CAUSAL, 64, 8192, 3),
        (SOFT_CAP, 128, 8192, 3),
    ],
)
def test_a_gpu_leaves_only_long_plain_backward_passes_to_cudnn(
    monkeypatch, kind, width, length, generated
):
    monkeypatch.delenv("DISTFUSE_ATTENTION")
    p = problem(kind, width=width, kernels=(Kernel.CUDNN,))
    arguments = on_meta(p, length)
    assert [x.source.name for x in kernels(p.fusion(arguments), arguments)] == KERNELS[:generated]


@pytest.mark.parametrize(
    ("length", "library", "generated"),
    [(49, (Kernel.EFFICIENT,), 0), (49, (), 3), (49, None, 3), (65, (Kernel.EFFICIENT,), 3)],
)
def test_a_gpu_leaves_a_short_bias_to_the_library_if_that_can_run_it(
    monkeypatch, length, library, generated
):
    monkeypatch.delenv("DISTFUSE_ATTENTION")
    p = problem(BIAS, queries=length, keys=length, kernels=library)
    arguments = [x.to("meta") for x in p.arguments()]
    assert len(kernels(p.fusion(arguments), arguments)) == generated


def test_an_unknown_mode_is_an_error(monkeypatch):
    monkeypatch.setenv("DISTFUSE_ATTENTION", "flash")
    with pytest.raises(df.DistfuseError, match="DISTFUSE_ATTENTION is 'flash'"):
        problem(CAUSAL).check()


@pytest.mark.parametrize(("width", "backward"), [(64, False), (128, True)])
def test_the_machine_code_keeps_its_registers_and_its_overlap(monkeypatch, width, backward):
    logs, read = [], nvrtc._read
    monkeypatch.setattr(nvrtc, "_read", lambda *args: logs.append(read(*args)) or logs[-1])
    p = problem(CAUSAL, heads=4, width=width, dtype=torch.bfloat16)
    arguments = on_meta(p, 8192)
    for kernel in kernels(p.fusion(arguments, backward=backward), arguments):
        cubin = nvrtc.compile_cubin(kernel.source, "sm_90a")
        assert "Performance Loss" not in logs[-2].decode()  # as when it serialises wgmmas
        assert cubin.spill_bytes == 0
        # With fewer registers at the launch, the consumers would wait for theirs for ever.
        claimed, kept = map(int, re.findall(r"_registers<(\d+)>", kernel.source.text))
        warpgroups = kernel.source.block[0] // 128
        assert cubin.registers * warpgroups >= kept + claimed * (warpgroups - 1)
