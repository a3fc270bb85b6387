"""Context parallelism: attention with a sharded sequence matches eager, and sends what it must."""

import pytest
import torch

import distfuse as df
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import Axis, apply
from distfuse.ir.ops.collectives import AllGather, Coalesced
from distfuse.planner import host_ir as h
from distfuse.planner.inspect.estimates import Estimates
from distfuse.planner.inspect.summary import Summary
from distfuse.planner.inspect.verify import verify
from tests.attention import (
    BIAS,
    CAUSAL,
    DOCUMENTS,
    FULL,
    HEAD_BIAS,
    PADDING,
    Problem,
    causal,
    variant,
    window,
)
from tests.usage import Usage

NEARBY = variant(
    lambda s, i, j: apply(fn.LE, apply(fn.ABS, apply(fn.SUB, i, j)), 2),
    lambda s, i, j: (i - j).abs() <= 2,
)
KEY_BIAS = variant(
    lambda s, i, j, bias: apply(fn.ADD, s, bias()),
    lambda s, i, j, bias: s + bias,
    ((Axis.KEY,),),
    lambda p: [torch.randn(p.keys)],
)


def three_heads(variant, length, **options):
    return Problem(variant, heads=3, key_heads=1, queries=length, width=8, **options)


def exchanges(problem, sharding):
    """Checks both passes, and returns what the ranks exchange within them."""
    program = problem.check(sharding).planned(problem.arguments(sharding)).program
    return [x for x in program.communications if x.startswith("Attention")]


def in_both_passes(exchange):
    return [f"Attention[{exchange}]", f"AttentionBackward[{exchange}]"]


def test_halos_and_stripes_on_every_transport(tp):
    device, sharding = df.Communicator.instance().device, tp.sharding(None, None, "tp", None)
    if len(tp.ranks) in (1, 3):
        pytest.skip("three heads need no exchange of keys")
    narrow = three_heads(NEARBY & PADDING & KEY_BIAS, 23, device=device)
    assert exchanges(narrow, sharding) == in_both_passes("halos [1, -1] over tp")
    wide = three_heads(window(12) & DOCUMENTS, 23, device=device)
    assert exchanges(wide, sharding) == in_both_passes("stripes over tp")


@pytest.mark.parametrize(
    ("shape", "entries", "problem", "expected"),
    [
        ((4,), ("b",), lambda: three_heads(CAUSAL & BIAS, 3), "stripes over b"),
        ((2,), ("b",), lambda: three_heads(causal(4) & KEY_BIAS, 9, keys=13), "stripes over b"),
        ((2,), ("b",), lambda: three_heads(FULL & HEAD_BIAS, 9), "stripes over b"),
        ((2,), ("b",), lambda: three_heads(CAUSAL, 9, dropout=0.3), "stripes over b"),
        ((2,), ("b",), lambda: three_heads(CAUSAL, 8, dtype=torch.float16), "stripes over b"),
        ((7,), ("b",), lambda: three_heads(window(9), 42), "halos [1, 2] over b"),
        ((2, 2), (("b", "a"),), lambda: three_heads(CAUSAL, 12), "stripes over b and a"),
    ],
    ids=["short", "cached", "no mask", "dropout", "float16", "two hops", "two axes"],
)
def test_both_passes_match(shape, entries, problem, expected):
    def script():
        grid = torch.arange(ranks).flip(0).view(shape)
        mesh = df.DeviceMesh(grid.tolist(), ["a", "b"][-len(shape) :])
        return exchanges(problem(), mesh.sharding(None, None, *entries, None))

    ranks = torch.Size(shape).numel()
    assert df.simulate(script, ranks) == [in_both_passes(expected)] * ranks


def test_few_queries_combine_the_results_of_a_sharded_cache():
    def script():
        mesh = df.DeviceMesh(range(2), ["cp"])
        problem = three_heads(causal(3) & PADDING, 2, keys=21)  # One rank's keys are all masked.
        return exchanges(problem, mesh.sharding(None, None, "cp", None))

    assert df.simulate(script, 2) == [["Attention[partial results over cp]"]] * 2


def planned(variant, mesh, entries, heads=(3, 1), length=1 << 15, queries=None, backward=True):
    """Each rank's plan for a long sequence."""
    problem = Problem(variant, heads=heads[0], key_heads=heads[1], dtype=torch.bfloat16)
    shapes = [(2, n, size, 128) for n, size in zip(heads, (queries or length, length))]
    q, k = (torch.empty(x, dtype=problem.dtype, device="meta") for x in shapes)
    for x in (q, k):
        x.sharding = mesh.sharding(*entries)
    fusion = problem.fusion([q, k, k, q], backward=backward)
    plans = [*fusion.specialiser.for_ranks([q, k, k, q], mesh.ranks)]
    verify({x.rank: (x.program, x.evaluate) for x in plans})
    return plans


def summary(plan):
    return Summary.of(plan.program, Estimates(plan.program, plan.evaluate, plan.rank))


CP, BY_SEQUENCE = df.DeviceMesh(range(4), ["cp"]), (None, None, "cp", None)
TOKEN = 2 * 2 * 128 * 2  # the bytes of one token's key and value, in a batch of two


def test_heads_that_divide_need_only_all_to_alls():
    mesh = df.DeviceMesh(torch.arange(8).view(2, 2, 2).tolist(), ["dp", "cp", "tp"])
    first, *_ = planned(CAUSAL, mesh, ("dp", "tp", "cp", None), heads=(8, 4))
    assert [*summary(first).calls] == ["all-to-all over cp"]


def test_a_window_sends_only_the_keys_that_it_reaches():
    plans = planned(window(1024), CP, BY_SEQUENCE)
    assert summary(plans[1]).payloads == {"shift over cp": 3 * 1023 * TOKEN}
    assert len({id(x.plan) for x in plans}) == 1


def test_decoding_sends_nothing_of_the_cache():
    first, *_ = planned(FULL, CP, BY_SEQUENCE, heads=(8, 4), queries=4, backward=False)
    rows = 2 * 8 * 4  # The queries are gathered, and then each rank's output and log-sum-exp.
    assert summary(first).payloads.total() == rows * (128 * 2 + 4 * (128 * 2 + 4))


def test_each_stripe_travels_unrepeated_while_the_one_before_is_in_use():
    plans = planned(CAUSAL, CP, BY_SEQUENCE, backward=False)
    assert summary(plans[0]).payloads["all-gather over cp"] == (1 << 15) * TOKEN
    assert len({id(x.plan) for x in plans}) == 1
    in_flight, counts = set(), []
    for step in plans[0].program.steps:
        op = step.node.op if isinstance(step, h.Communicate | h.Wait) else None
        if isinstance(op, Coalesced) and isinstance(op.members[0], AllGather):
            in_flight ^= {step.node}
        elif isinstance(step, h.Launch) and step.kernel.schedule.scheduler == "attention":
            counts.append(len(in_flight))
    assert all(counts[:-1]) and len(counts) == 4


def busiest(variant, length, ranks):
    """The most scores that a rank computes in both passes, and the most bytes that one holds."""

    def script():
        sharding = df.DeviceMesh(range(ranks), ["cp"]).sharding(*BY_SEQUENCE)
        arguments = problem.arguments(sharding)
        with Usage() as usage:
            problem.fusion(arguments).execute(arguments)
        return usage.scores, usage.peak

    problem = three_heads(variant, length, batch=1)
    return [*map(max, zip(*df.simulate(script, ranks)))]


@pytest.mark.parametrize("width", [200, 500, 2000], ids=["halos", "stripes", "causal"])
def test_the_busiest_rank_does_its_share_of_the_arithmetic(width):
    (alone, _), (shared, _) = (busiest(window(width), 1001, ranks) for ranks in (1, 4))
    assert 0 < shared <= 1.15 / 4 * alone


def test_memory_is_linear_in_the_length():
    (_, short), (_, long) = (busiest(window(n // 2), n, 2) for n in (1024, 4096))
    assert long <= 4 * short


def test_one_plan_serves_changing_lengths():
    def script():
        sharding = df.DeviceMesh(range(2), ["cp"]).sharding(*BY_SEQUENCE)
        problems = [three_heads(CAUSAL, length) for length in (21, 27, 29, 39, 45)]
        fusion, plans = problems[0].fusion(problems[0].arguments(sharding)), []
        for problem in problems:
            arguments = problem.arguments(sharding)
            for x, expected in zip(fusion.execute(arguments), problem.expected(), strict=True):
                torch.testing.assert_close(x.full_tensor(), expected.float())
            plans.append(fusion.planned(arguments).program)
        return len({id(x.steps) for x in plans[1:]})

    assert df.simulate(script, 2) == [1, 1]
