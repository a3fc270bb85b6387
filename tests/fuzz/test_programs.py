"""Random programs over all ops. RANDOM_PROGRAMS and FIRST_SEED choose the seeds."""

import faulthandler
import os
import sys
import traceback
from dataclasses import replace

import pytest
import torch

import distfuse as df
from distfuse.frontend.trace.registry import OVERLOADS
from distfuse.planner.passes import peer_collectives
from tests.fuzz import checking, reference, reference_ops
from tests.fuzz.cases import Case, OpCall, Output, Ref, ShardingSpec, TensorInput
from tests.fuzz.comparing import Expectation, LocalResult, Mismatch
from tests.fuzz.generator import generate
from tests.fuzz.shrinking import shrink

FIRST = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("RANDOM_PROGRAMS", 12)))
ELEMENTS = {"torch": 20_000, "emulator": 70_000, "cuda": 1_000_000}
SHARDED_ELEMENTS = 5000
PEER_SEEDS = [2, 5, 6, 10, 13, 29]  # These have few ranks, and collectives that fuse.
HANG_SECONDS = 300
SIZES = {"shape", "tensor_sizes", "size", "at"}  # a `Size` stands for these


@pytest.fixture
def fuzz(record_property):
    """A hang ends the process; pytest-xdist then names the test, and starts another."""

    def fuzz(case, device):
        try:
            record_property("reached", dict(checking.check(case, device)))
        except Exception as error:
            case, smaller = shrink(case, device, error)
            report = "".join(traceback.format_exception(smaller))
            pytest.fail(f"{report}\nTo repeat it:\n\n{case.script(device)}", pytrace=False)

    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    yield fuzz
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("seed", SEEDS)
def test_one_device(seed, backend, device, fuzz):
    fuzz(generate(seed, ELEMENTS[backend], backend=backend), device)


@pytest.mark.parametrize("seed", SEEDS)
def test_simulated_meshes(seed, fuzz):
    """One in 16 runs generated kernels, in the emulator."""
    backend = "emulator" if seed % 16 == 11 else "torch"
    fuzz(generate(seed, SHARDED_ELEMENTS, backend=backend, sharded=True), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_ranks_simulated_on_a_gpu(seed, fuzz):
    fuzz(generate(seed, SHARDED_ELEMENTS, sharded=True), "cuda")


@pytest.fixture
def over_peer_memory(seed, monkeypatch):
    """Makes a case's collectives run inside kernels. Odd seeds have two-shot all-reduces."""
    if seed % 2:
        monkeypatch.setattr(peer_collectives, "_MAX_ONE_SHOT_BYTES", 0)
    settings = {"DISTFUSE_PEER": "1", "DISTFUSE_EMULATOR_SEED": str(seed)}
    return lambda case: replace(case, environment=case.environment | settings)


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", SEEDS if "RANDOM_PROGRAMS" in os.environ else PEER_SEEDS)
def test_simulated_peer_memory(seed, backend, fuzz, over_peer_memory):
    case = generate(seed, SHARDED_ELEMENTS, backend=backend, sharded=True)
    fuzz(over_peer_memory(case), "cuda" if backend == "cuda" else "cpu")


@pytest.mark.mpi
@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_real_peer_memory(seed, over_peer_memory, record_property):
    communicator = df.Communicator.instance()
    case = generate(seed, SHARDED_ELEMENTS, sharded=True, ranks=communicator.size())
    reached = checking.check(over_peer_memory(case), communicator.device, simulated=False)
    record_property("reached", dict(reached))


def test_every_op_has_a_reference():
    ops = {name.removeprefix("ops.") for name in OVERLOADS if name.startswith("ops.")}
    assert ops == reference_ops.REFERENCE_OPS.keys() | SIZES


ROUNDING_ALONE = {
    # tanh(9) lies halfway between 1 and the float32 below it, and only at 1 is acos zero.
    "a neighbouring float": {
        "x": TensorInput(torch.int8, [(), ()], seed=7384, kind="ties"),
        "a": OpCall("tanh", (Ref("x"),)),
        "b": OpCall("acos", (Ref("a"),)),
        "out": OpCall("logical_not", (Ref("b"),)),
    },
    # erfc(10) is one and a half times the least float32.
    "a subnormal number": {
        "x": TensorInput(torch.float32, [(24, 2, 24)], seed=6442),
        "y": TensorInput(torch.float32, [(24, 2, 1)], seed=0),
        "a": OpCall("argmax", (Ref("x"), 2, True)),
        "b": OpCall("erfc", (Ref("a"),)),
        "out": OpCall("mul", (Ref("y"), Ref("b"))),
    },
    # The variance of equal numbers is that of their mean's error, however many ops follow.
    "a variance of nothing": {
        "x": TensorInput(torch.float32, [(24, 5, 33), (3, 6, 13)], seed=6999, strided=True),
        "a0": OpCall("var_mean", (Ref("x"), [0], 0, True)),
        **{f"a{k + 1}": OpCall("mul", (Ref(f"a{k}"), 1.5)) for k in range(8)},
        "out": OpCall("neg", (Ref("a8"),)),
    },
    # That of small equal numbers is subnormal, and no op here flushes it.
    "a subnormal variance": {
        "x": TensorInput(
            torch.float32, [(2, 2, 1), (6, 1, 8)], 7253, kind="positive", strided=True
        ),
        "a": OpCall("prod", (Ref("x"), [0, 1, 2], True)),
        "b": OpCall("mul", (Ref("x"), Ref("a"))),
        "c0": OpCall("var_mean", (Ref("b"), [0], 0, True)),
        **{f"c{k + 1}": OpCall("mul", (Ref(f"c{k}"), 1.5)) for k in range(8)},
        "out": OpCall("neg", (Ref("c8"),)),
    },
    # Each channel is constant, so its mean's error is scaled up, and shifts all elements alike.
    "a rounded mean": {
        "x": TensorInput(torch.float32, [(16, 1, 2, 3), (65, 1, 3, 3)], seed=0),
        "v": TensorInput(torch.float32, [(3,), (3,)], seed=2156),
        "w": TensorInput(torch.float32, [(3,), (3,)], seed=2280, kind="positive"),
        "a": OpCall("mul", (Ref("v"), Ref("x"))),
        "b": OpCall("div", (Ref("x"), Ref("a"))),
        "c": OpCall(
            "batch_norm", (Ref("b"), Ref("w"), Ref("w"), None, None, 0.1, 1e-3, True, True)
        ),
        "out": OpCall("welford", (Ref("c"), [0, 1, 2])),
    },
}


@pytest.mark.parametrize("name", ROUNDING_ALONE)
def test_rounding_alone_raises_no_alarm(name, device):
    nodes = ROUNDING_ALONE[name]
    case = Case(nodes, [Output(Ref("out"))], calls=[len(nodes["x"].shapes) - 1])
    assert checking.check(case, device)["elements"]


def test_a_sum_of_deviations_may_be_exactly_zero():
    """The error of their mean far outweighs that of the sum itself."""
    nodes = {
        "x": TensorInput(torch.float32, [(8, 64)], seed=3613, kind="positive"),
        "a": OpCall("var_mean", (Ref("x"), [0], 0, True)),
        "b": OpCall("sub", (Ref("x"), Ref("a", 1))),
        "c": OpCall("sum", (Ref("b"), [0], True)),
        "out": OpCall("reciprocal", (Ref("c"),)),
    }
    expectation = Expectation(Case(nodes, [Output(Ref("out"))], calls=[0]), 0)
    expectation.check("output 0", LocalResult.of(torch.full((1, 64), torch.inf)), "all cancel")
    assert expectation.counts["elements"] == 64


def test_equal_numbers_may_all_round_one_way():
    """Were each one's error its own, the least of these deviations would be negative."""
    nodes = {
        "x": TensorInput(torch.float32, [(128, 8)], seed=0),
        "a": OpCall("isfinite", (Ref("x"),)),
        "b": OpCall("exp", (Ref("a"),)),
        "c": OpCall("var_mean", (Ref("b"), [0], 0, True)),
        "d": OpCall("sub", (Ref("b"), Ref("c", 1))),
        "e": OpCall("min", (Ref("d"), [0, 1], False)),
        "out": OpCall("relu", (Ref("e"),)),
    }
    expectation = Expectation(Case(nodes, [Output(Ref("out"))], calls=[0]), 0)
    expectation.check(
        "output 0", LocalResult.of(torch.tensor(2.0**-21)), "a mean two floats too low"
    )
    with pytest.raises(Mismatch):
        expectation.check("output 0", LocalResult.of(torch.tensor(1e-3)), "a wrong mean")


def test_an_error_of_a_thousandth_in_a_summed_gradient_is_noticed():
    nodes = {
        "x": TensorInput(torch.float32, [(2048, 8)], seed=1),
        "bias": TensorInput(torch.float32, [(8,)], seed=2),
        "a": OpCall("add", (Ref("x"), Ref("bias"))),
        "out": OpCall("tanh", (Ref("a"),)),
    }
    case, name = Case(nodes, [Output(Ref("out"))], [0], differentiates=True), "gradient of bias"
    right, expectation = reference.run(case, 0)[name], Expectation(case, 0)
    expectation.check(name, LocalResult.of(right), "the right gradient")
    with pytest.raises(Mismatch):
        expectation.check(name, LocalResult.of(right * 1.001), "a wrong gradient")


def test_partial_matmuls_that_cancel_exactly_raise_no_alarm():
    """Each rank rounds its part to 16 bits before they are summed."""
    nodes = {
        "x": TensorInput(torch.bfloat16, [(2, 3, 3)], seed=1001),
        "w": TensorInput(
            torch.bfloat16,
            [(31, 3)],
            seed=8024,
            sharding=ShardingSpec([[0, 1], [2, 3]], [[0], [1]]),
        ),
        "y": OpCall("linear", (Ref("x"), Ref("w"), None)),
        "out": OpCall("logical_not", (Ref("y"),)),
    }
    assert checking.check(Case(nodes, [Output(Ref("out"))], calls=[0], ranks=4))["elements"]


def test_a_transposed_tile_of_another_shape_than_its_loops(device):
    """With symbolic sizes, its indices do not simplify on the way there and back."""
    nodes = {
        "x": TensorInput(torch.int64, [(4, 4, 16, 8), (48, 48, 12, 24)], seed=174),
        "w": TensorInput(torch.float64, [(4, 16, 8, 4), (48, 12, 24, 48)], seed=962, static=True),
        "a": OpCall("exp", (Ref("x"),)),
        "b": OpCall("frac", (Ref("a"),)),
        "c": OpCall("sum", (Ref("a"), [0, 3], True)),
        "d": OpCall("mul", (Ref("a"), Ref("c"))),
        "e": OpCall("permute", (Ref("d"), [1, 2, 3, 0])),
        "f": OpCall("mul", (Ref("e"), Ref("w"))),
        "g": OpCall("argsort", (Ref("f"), 0, False, True)),
        "h": OpCall("set", (Ref("b"),)),
    }
    case = Case(nodes, [Output(Ref("h")), Output(Ref("g"))], calls=[0, 1], multiprocessors=2)
    assert checking.check(case, device)["scheduler transpose"]


def test_replicas_agree_on_the_side_of_a_kink():
    """Deviations sum to rounding errors. `w` has the replicas share the backward pass's rows."""
    mesh = [[7, 9, 0], [1, 8, 6], [2, 11, 3], [10, 4, 5]]
    nodes = {
        "x": TensorInput(
            torch.float64, [(16, 48)], 2267, strided=True, sharding=ShardingSpec(mesh, [[], [0]])
        ),
        "w": TensorInput(torch.float64, [(16, 48)], 7133, sharding=ShardingSpec(mesh, [[1], [0]])),
        "a": OpCall("var_mean", (Ref("x"), [0], 0, True)),
        "b": OpCall("sub", (Ref("x"), Ref("a", 1))),
        "c": OpCall("mul", (Ref("b"), Ref("a"))),
        "d": OpCall("mul", (Ref("c"), Ref("w"))),
        "e": OpCall("sum", (Ref("b"), [0], True)),
        "f": OpCall("mul", (Ref("b"), Ref("e"))),
        "g": OpCall("relu", (Ref("f"),)),
    }
    case = Case(nodes, [Output(Ref("d")), Output(Ref("g"))], [0], ranks=12, differentiates=True)
    assert checking.check(case)["elements"]


def test_a_small_fault_is_found_and_shrunk_to_a_script(monkeypatch):
    """The reference stands in for a compiler whose sine is off by a part in a thousand."""
    sine = reference_ops.ReferenceOp(lambda x: x.sin() * 1.001, reference_ops.float_type)
    monkeypatch.setitem(reference_ops.REFERENCE_OPS, "sin", sine)
    nodes = {
        "x": TensorInput(torch.float32, [(9, 33), (5, 7)], seed=0, strided=True),
        "a": OpCall("exp", (Ref("x"),)),
        "b": OpCall("sin", (Ref("a"),)),
        "c": OpCall("sum", (Ref("b"), [0], False)),
    }
    case = Case(nodes, [Output(Ref("a")), Output(Ref("c"))], calls=[0, 1])
    with pytest.raises(Mismatch, match="output 1") as caught:
        checking.check(case)
    case, _ = shrink(case, "cpu", caught.value)
    assert [step.op for step in case.named(OpCall).values()] == ["sin"]
    with pytest.raises(Mismatch):
        exec(case.script("cpu"), {})


def test_a_grouped_matmul_with_a_sharded_k_leaves_partial_sums():
    nodes = {
        "x": TensorInput(torch.float32, [(9, 4)], 1, sharding=ShardingSpec([0, 1], [[], [0]])),
        "w": TensorInput(
            torch.float32, [(3, 4, 5)], 2, sharding=ShardingSpec([0, 1], [[], [0], []])
        ),
        "ends": TensorInput(torch.int32, [(3,)], 3, "index", [9]),
        "y": OpCall("grouped_mm", (Ref("x"), Ref("w"), Ref("ends"))),
    }
    assert checking.check(Case(nodes, [Output(Ref("y"))], calls=[0], ranks=2))["elements"]
