"""The order of a pipeline's passes and transfers."""

import itertools

import pytest

from distfuse.ir.errors import CommunicatorError
from distfuse.pytorch.parallel.pipeline import schedule
from distfuse.pytorch.parallel.pipeline.schedule import Exchange, programs, timeline


def passes(owners, microbatches, mesh):
    return [x.action for x in timeline(owners, microbatches) if owners[x.action.stage] == mesh]


def most_held(actions):
    return max(itertools.accumulate(-1 if x.is_backward else 1 for x in actions))


def test_1f1b_alternates_after_its_warm_up():
    shown = [
        " ".join(f"{'Fb'[x.is_backward]}{x.microbatch}" for x in passes((0, 1, 2), 4, mesh))
        for mesh in range(3)
    ]
    assert shown == [
        "F0 F1 F2 b0 F3 b1 b2 b3",
        "F0 F1 b0 F2 b1 F3 b2 b3",
        "F0 b0 F1 b1 F2 b2 F3 b3",
    ]


@pytest.mark.parametrize(("meshes", "turns"), [(2, 1), (4, 1), (2, 2), (4, 2), (4, 3)])
def test_the_bubble_is_megatrons_and_memory_does_not_grow(meshes, turns):
    owners = (*range(meshes),) * turns
    for microbatches in (2 * meshes, 8 * meshes):
        end = max(x.end for x in timeline(owners, microbatches))
        assert end == 3 * (microbatches * turns + meshes - 1)
    for mesh in range(meshes):
        few, many = (most_held(passes(owners, n * meshes, mesh)) for n in (4, 16))
        assert few == many
        assert turns > 1 or few == meshes - mesh


@pytest.mark.parametrize(
    "owners",
    [(0,), (0, 1, 2, 3), (1, 0, 1), (0, 1, 2, 0, 1, 2), (0, 1, 2, 2, 1, 0), (0, 1, 0, 2, 1)],
)
@pytest.mark.parametrize("microbatches", [1, 2, 3, 7])
def test_any_stages_with_any_skips_pass_the_verifier(owners, microbatches):
    links = (*itertools.combinations(range(len(owners)), 2),)
    steps = [x for own in programs(owners, links, microbatches).values() for x in own]
    actions = [x for x in steps if not isinstance(x, Exchange)]
    assert sorted(actions) == [*itertools.product(range(len(owners)), range(microbatches), (0, 1))]


def test_the_verifier_refuses_transfers_that_cross():
    steps = {mesh: [*own] for mesh, own in programs((0, 1), ((0, 1),), 2).items()}
    steps[1].reverse()
    with pytest.raises(CommunicatorError):
        schedule._verify((0, 1), steps)
