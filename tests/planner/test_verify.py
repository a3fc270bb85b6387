"""The verifier passes real plans, and finds faults that are planted in them."""

import dataclasses

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import CommunicatorError
from distfuse.planner.host_ir import Communicate
from distfuse.planner.inspect.verify import verify

STAGES = [df.DeviceMesh(ranks) for ranks in ([0, 1], [2, 3])]


def plans(length=8):
    """Each stage gathers, and sends to the other."""
    with df.FusionDefinition() as fd:
        for ours, theirs in (STAGES, reversed(STAGES)):
            x = fd.define_tensor([-1], sharding=ours.sharding("x"))
            fd.add_output(fd.ops.reshard(x, ours.sharding(None)))
            fd.add_output(fd.ops.reshard(x, theirs.sharding("x")))
    inputs = [torch.empty(length, device="meta")] * 2
    planned = fd._built().fusion.specialiser.for_ranks(inputs, range(4))
    return {p.rank: (p.program, p.evaluate) for p in planned}


def with_communications(change, rank):
    programs = plans()
    program, evaluate = programs[rank]
    steps = change([step for step in program.steps if isinstance(step, Communicate)])
    return programs | {rank: (dataclasses.replace(program, steps=tuple(steps)), evaluate)}


def test_real_plans_pass():
    assert verify(plans()) is None


@pytest.mark.parametrize("change", [reversed, lambda x: x[:-1], lambda x: [*x, x[0]]])
def test_a_reordered_missing_or_extra_communication_is_a_deadlock(change):
    with pytest.raises(CommunicatorError, match=r"wait for ever: rank \d at .* test_verify.py:"):
        verify(with_communications(change, rank=1))


def test_unequal_sizes_are_named():
    with pytest.raises(CommunicatorError, match=r"f32\[5\].* where rank 0 .*f32\[4\]"):
        verify(plans() | {1: plans(10)[1]})
