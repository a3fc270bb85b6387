"""The verifier passes real plans, and finds faults that are planted in them."""

import dataclasses

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import CommunicatorError
from distfuse.planner.host_ir import Communicate, Launch
from distfuse.planner.inspect.verify import representatives, verify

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


@pytest.fixture
def peer_plans(monkeypatch):
    """A softmax over a sharded axis, whose three kernels have two exchanges between them."""
    monkeypatch.setenv("DISTFUSE_PEER", "1")
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], sharding=STAGES[0].sharding(None, "x"))
        e = fd.ops.exp(fd.ops.sub(x, fd.ops.max(x, [1], True)))
        fd.add_output(fd.ops.div(e, fd.ops.sum(e, [1], True)))
    planned = fd._built().fusion.specialiser.for_ranks([torch.empty(4, 8, device="meta")], (0, 1))
    return {p.rank: (p.program, p.evaluate) for p in planned}


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ((1, 2, 3, 4), "Rank 1 has set no flag for PeerExchange"),
        ((0, 1, 4, 2, 3), "Rank 1 reads too early or too late"),
        ((0, 1, 2, 3, 2, 4), "Rank 1 reads too early or too late"),
        ((0, 1), r"wait for ever: rank 0 at PeerExchange\[AllReduce\[x, sum"),
    ],
)
def test_faults_with_flags_are_found(peer_plans, kept, message):
    assert verify(peer_plans) is None
    program, evaluate = peer_plans[1]
    work = [step for step in program.steps if isinstance(step, Communicate | Launch)]
    faulty = dataclasses.replace(program, steps=tuple(work[k] for k in kept))
    with pytest.raises(CommunicatorError, match=message):
        verify(peer_plans | {1: (faulty, evaluate)})


def test_representatives_keep_one_slice_of_each_kind():
    mesh = df.DeviceMesh(torch.arange(12).view(4, 3))
    assert representatives(mesh, ["even"] * 12) == [0]
    assert representatives(mesh, [*"aabaabaabccd"]) == [0, 2, 9, 11]
    assert representatives(mesh, [*"aaaabaaaaaaa"]) == [0, 1, 3, 4]  # One odd rank meets its peers.
