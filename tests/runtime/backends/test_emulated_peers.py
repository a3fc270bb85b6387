"""Faults planted in the protocol of peer memory are each caught by the emulator."""

import dataclasses

import pytest
import torch

import distfuse as df
from distfuse.codegen.source import INCLUDE_DIR
from distfuse.ir.errors import CommunicatorError, KernelError
from distfuse.runtime.backends import emulator
from tests.mesh.support import shard
from tests.support import assert_matches, define

FAULTS = {
    "a signal without a release": (
        ("flag_release(", "emulator::flag_store("),
        ("peers.member, exchange);", "peers.member, exchange, false);"),
        "race on a read.*member \\d wrote there",
    ),
    "an arrival before the block's barrier": (
        ("  block_barrier();\n", ""),
        "race on a",
    ),
    "a buffer reused too early": (
        ("(exchange & 1 ? peers.half_bytes : 0)", "0"),
        "race on a (write.*member \\d read|read.*member \\d wrote) there",
    ),
    "no wait": (("    peer_wait(peers, epoch + 1, member);", ";"), "race on a read|stale read"),
    "the wrong half": (
        ("half_of(peers, epoch) +", "half_of(peers, epoch + 1) +"),
        "stale read|race",
    ),
    "a lost signal": (
        ("if (member != peers.member) peer_signal", "if (member > peers.member) peer_signal"),
        "deadlocked.\n.*rank 0: waiting in kernel \\w+_send, for rank 1 to signal exchange 1",
    ),
}


@pytest.fixture(autouse=True)
def emulated(monkeypatch, new_plans):
    monkeypatch.setenv("DISTFUSE_PEER", "1")
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")


def plant(monkeypatch, *changes):
    header, load = (INCLUDE_DIR / "peer.cuh").read_text(), emulator.load
    for right, wrong in changes:
        assert header.count(right) == 1
        header = header.replace(right, wrong)

    def load_faulty(source):
        text = source.text.replace("#include <peer.cuh>", header.replace("#pragma once", ""))
        return load(dataclasses.replace(source, text=text))

    monkeypatch.setattr(emulator, "load", load_faulty)


def all_reduces():
    """Each kernel has several blocks."""
    mesh = df.DeviceMesh(range(2), ["tp"])
    for _ in range(3):
        x = torch.randn(2, 600)
        inputs = [shard(x, mesh, "tp", None)]
        (y,) = define(lambda ops, x: ops.tanh(ops.sum(x, [0])), inputs).execute(inputs)
        assert_matches([y.local], x.double().sum(0).tanh())


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_in_any_order(monkeypatch, name):
    *changes, message = FAULTS[name]
    plant(monkeypatch, *changes)
    for seed in range(4):
        monkeypatch.setenv("DISTFUSE_EMULATOR_SEED", str(seed))
        with pytest.raises((KernelError, CommunicatorError), match=message):
            df.simulate(all_reduces, 2)


def test_seeds_shuffle_the_ranks_and_the_true_protocol_passes(monkeypatch):
    load, ended, orders = emulator.load, [], set()

    def load_logging(source):
        kernel = load(source)
        return lambda *x: (kernel(*x), ended.append(df.Communicator.instance().rank()))

    monkeypatch.setattr(emulator, "load", load_logging)
    for seed in range(4):
        monkeypatch.setenv("DISTFUSE_EMULATOR_SEED", str(seed))
        df.simulate(all_reduces, 2)
        orders.add(tuple(ended))
        ended.clear()
    assert len(orders) > 2
