"""A seeded slice of the random models, and checks that the fuzzer tells the outcomes apart."""

import pytest
import torch

from distfuse import DistfuseError
from tests.fuzz.models import cases
from tests.fuzz.models.blocks import BLOCKS
from tests.fuzz.models.cases import Case, Edit, Step
from tests.fuzz.models.checking import Outcome, agreed, check, reseeded
from tests.fuzz.models.edits import EDITS
from tests.fuzz.models.generator import generate
from tests.fuzz.models.shrinking import shrink

SEEDS = [
    0,
    *(pytest.param(seed, marks=pytest.mark.slow(ranks=4)) for seed in range(1, 6)),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 20)),
]


@pytest.mark.mpi
@pytest.mark.parametrize("model_seed", SEEDS)
def test_a_random_model_does_what_eager_does(model_seed, communicator):
    case = generate(model_seed, communicator.size())
    verdict = agreed(check(case, communicator.device))
    assert verdict.outcome == Outcome.PASS, f"{verdict.summary}\n{verdict.details}\n{case}"


def case_of(*blocks, edits=()):
    steps = (Step(3, 4, edits=edits), Step(3, 4, changes=True), Step(3, 4))
    return Case(0, "Features", {"width": 6, "loops": True}, blocks, "sgd", steps, [0], {}, {}, {})


def faulty(fault):
    """Returns a subject that is eager PyTorch, but for a fault in the model's last block."""
    return lambda script: fault(script.build().blocks[-1])


def misses_changes(block):
    block.change = lambda script: None


def test_every_block_and_edit_passes_in_eager():
    edits = [case_of("Dense", edits=(Edit(name, "blocks.0.linear.weight"),)) for name in EDITS]
    for case in [*(case_of("Dense", name) for name in BLOCKS), *edits]:
        verdict = check(case, "cpu", reseeded)
        assert verdict.outcome == Outcome.PASS, f"{verdict.summary}\n{case}"


@pytest.mark.parametrize("name", [name for name, x in BLOCKS.items() if "change" in vars(x)])
def test_a_missed_change_is_a_difference(name):
    verdict = check(case_of("Dense", name), "cpu", faulty(misses_changes))
    assert verdict.outcome == Outcome.DIFFERENCE


def test_a_gradient_that_is_off_by_a_thousandth_is_a_difference():
    subject = faulty(lambda block: block.linear.weight.register_hook(lambda grad: grad * 1.001))
    assert "gradient.blocks.0.linear.weight" in check(case_of("Dense"), "cpu", subject).summary


def test_a_lost_write_is_a_difference():
    subject = faulty(lambda block: block.register_forward_hook(lambda m, *_: m.log.clear()))
    assert "log (length) is 0" in check(case_of("Statistics"), "cpu", subject).summary


def test_frozen_random_numbers_are_a_difference():
    def freeze(*_):
        torch.manual_seed(0)

    subject = faulty(lambda block: block.register_forward_pre_hook(freeze))
    assert check(case_of("Noise"), "cpu", subject).summary.endswith("are equal")


@pytest.mark.parametrize(
    ("error", "outcome"), [(DistfuseError, Outcome.REFUSAL), (RuntimeError, Outcome.CRASH)]
)
def test_only_our_own_errors_are_refusals(error, outcome):
    def fail(*_):
        raise error("no")

    subject = faulty(lambda block: block.register_forward_hook(fail))
    assert check(case_of("Dense"), "cpu", subject).outcome == outcome


def test_a_failure_shrinks_to_its_cause():
    def judge(case):
        return check(case, "cpu", faulty(misses_changes))

    case = case_of("Mlp", "Counter", "Config", edits=(Edit("clip_norm", "blocks.0.up.bias"),))
    smallest, _ = shrink(case, judge(case), judge)
    assert smallest.habits() == ["Features", "Config"] and len(smallest.steps) == 1


def test_a_case_follows_from_its_seed_and_from_its_text():
    case = generate(3, ranks=4)
    assert generate(3, ranks=4) == case == eval(str(case), vars(cases).copy())
