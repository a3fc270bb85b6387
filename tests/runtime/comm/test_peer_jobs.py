"""When peer memory is used, and how it fails: in real jobs on a GPU, and simulated."""

import os
import random
import textwrap

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import CommunicatorError
from distfuse.planner.host_ir import Symmetric
from distfuse.runtime.comm.arena import EmulatedArena
from distfuse.runtime.jit import peer_memory, peer_self_test
from tests.mesh.support import shard
from tests.support import assert_matches, define

SUMS = """
from distfuse.runtime.comm.bootstrap import nvlink
from distfuse.runtime.comm import ipc_arena
from distfuse.runtime.jit import peer_self_test
mesh = df.DeviceMesh(everyone, ["tp"])
whole = torch.arange(len(everyone) * 600.0, device=communicator.device).view(-1, 600)
x = df.distribute(whole, mesh.sharding("tp", None))
with df.FusionDefinition() as fd:
    fd.add_output(fd.ops.neg(fd.ops.sum(fd.from_pytorch(x), [0])))

def summed():
    assert torch.equal(fd.execute([x])[0].local, -whole.sum(0))

def pretend_nvlink(joins=True):
    object.__setattr__(communicator.transport.job, "has_nvlink", True)
    nvlink.joins = lambda *uuids: joins
"""


@pytest.fixture
def run_sums(run):
    return lambda script, **options: run(SUMS + textwrap.dedent(script), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preparation", "explained"),
    [
        ("pretend_nvlink()", "all-reduce over tp in peer memory"),
        ("pretend_nvlink(joins=rank != 1)", "because the ranks do not all have NVLink"),
        ("os.environ['DISTFUSE_PEER'] = '0'", "because DISTFUSE_PEER is 0"),
        (
            "pretend_nvlink(); ipc_arena._HANDLE_BYTES = 8 if rank == 1 else 64",
            "because the ranks could not allocate it, or map",
        ),
        (
            "pretend_nvlink(); peer_self_test._LIMIT_SECONDS = 1\n"
            "if rank == 1: ipc_arena.IpcArena.exchange = lambda *_: None",
            "because it failed its self-test",
        ),
    ],
    ids=["passes", "no NVLink", "off", "unmapped", "a lost signal"],
)
def test_all_ranks_choose_alike_and_say_why(run_sums, preparation, explained):
    script = f"{preparation}\nbegin(); summed(); summed()\nassert {explained!r} in fd.explain([x])"
    environ = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "PYTHONWARNINGS": "ignore"}
    outcome = run_sums(script, ranks=2, **environ)
    assert outcome.statuses == [0, 0], outcome.outputs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("absence", "message"),
    [
        ("die()", "rank 1 died while rank 0 was waiting in a collective over peer memory"),
        ("sys.exit()", "rank 1 (exited|has finished)"),
        ("time.sleep(60)", r"waited 2 s .* over peer memory.\n  absent: rank 1, busy elsewhere"),
    ],
)
def test_a_peer_that_never_signals_ends_the_job(run_sums, absence, message):
    script = f"""
        summed()
        begin(timeout=2)
        if rank == 1:
            {absence}
        summed()
        say("wrongly went on")
    """
    run_sums(script, ranks=2, DISTFUSE_PEER=1).assert_ended(message, but=[1])


def test_an_error_that_one_rank_catches_during_the_setup_ends_the_job(run_sums):
    script = """
        def open_arena(*_, **options):
            if rank == 1:
                raise torch.OutOfMemoryError("no room")
            return ipc_arena.Refusal.UNMAPPED

        communicator.transport.open_arena = open_arena
        begin()
        try:
            summed()
        except torch.OutOfMemoryError:
            time.sleep(20)
        say("wrongly went on")
    """
    outcome = run_sums(script, ranks=2, DISTFUSE_PEER=1, DISTFUSE_BACKEND="emulator")
    outcome.assert_ended("no room")


@pytest.mark.gpu
def test_calls_keep_their_order_across_streams_and_graphs(run_sums):
    """Each rank delays other calls, so that unordered ones would pair with the wrong peers'."""
    script = """
        begin()
        summed()
        inputs = [df.distribute(whole * k, x.sharding) for k in range(8)]
        streams, results = [torch.cuda.Stream() for _ in inputs], {}

        def call(k):
            torch.cuda._sleep(5 * 10**7 * ((k + rank) % 2))
            results[k] = fd.execute([inputs[k]])[0].local

        graphs = {k: torch.cuda.CUDAGraph() for k in (2, 3, 6)}
        for k, graph in graphs.items():
            with torch.cuda.graph(graph):
                streams[7].wait_stream(torch.cuda.current_stream())
                call(k)
                with torch.cuda.stream(streams[7]):
                    call(7) if k == 6 else None
                torch.cuda.current_stream().wait_stream(streams[7])
        torch.cuda.synchronize()
        for _ in range(2):
            for k in range(7):
                with torch.cuda.stream(streams[k]):
                    graphs[k].replay() if k in graphs else call(k)
        torch.cuda.synchronize()
        assert all(torch.equal(results[k], -k * whole.sum(0)) for k in range(8))
    """
    run_sums(script, ranks=2, DISTFUSE_PEER=1).assert_clean()


@pytest.mark.gpu
def test_graph_replays_stay_right_while_ranks_are_delayed_at_random(monkeypatch):
    """Every replay has new data, and three exchanges. REPLAYS sets how many there are."""
    monkeypatch.setenv("DISTFUSE_PEER", "1")
    ranks, replays = 4, int(os.environ.get("REPLAYS", 2000))
    mesh = df.DeviceMesh(range(ranks), ["tp"])

    def function(ops, x):
        total = ops.sum(x, [0], True)
        return ops.sum(ops.sub(x, ops.max(ops.add(x, total), [0], True)), [0])

    def capture():
        whole = torch.randint(1000, (ranks, 20_000), device="cuda")
        x, wrong = shard(whole.clone(), mesh, "tp", None), torch.zeros((), device="cuda")
        fd, graphs, stream = define(function, [x]), [], torch.cuda.Stream()
        fd.execute([x])
        for cycles in (0, 20_000, 200_000):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], stream=stream):
                for y in (whole, x.local):
                    y.mul_(31).add_(7).remainder_(10_007)
                torch.cuda._sleep(cycles)
                expected = (whole - (whole + whole.sum(0)).amax(0)).sum(0)
                wrong += (fd.execute([x])[0].local != expected).sum()
        return graphs, stream, wrong, (df.Communicator.instance(), whole, x)

    captured, choices = df.simulate(capture, ranks, "cuda"), random.Random(0)
    torch.cuda.synchronize()
    for _ in range(replays):
        for graphs, stream, _, _ in choices.sample(captured, ranks):
            with torch.cuda.stream(stream):
                choices.choice(graphs).replay()
    torch.cuda.synchronize()
    assert [wrong.item() for _, _, wrong, _ in captured] == [0] * ranks


@pytest.fixture
def tested_in_the_emulator(monkeypatch, new_plans):
    """The simulated ranks choose as those of a machine with NVLink would."""
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    monkeypatch.setattr(peer_memory, "_is_tried", lambda device, _: device.type == "cpu")
    monkeypatch.setattr(EmulatedArena, "needs_test", True)
    monkeypatch.setattr(peer_self_test, "_ROUNDS", 2)
    monkeypatch.setattr(peer_self_test, "_BYTES", 1024)


def break_the_self_test(monkeypatch, on_rank):
    """That rank sees a wrong result."""
    compile_program = peer_self_test.compile_host_function

    def compile_wrongly(program, *more):
        run, own = compile_program(program, *more), df.Communicator.instance().rank()
        is_wrong = own == on_rank and any(isinstance(x, Symmetric) for x in program.steps)
        return lambda *arguments: [x + is_wrong for x in run(*arguments)]

    monkeypatch.setattr(peer_self_test, "compile_host_function", compile_wrongly)


def sum_over_both_axes():
    mesh, whole = df.DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"]), torch.randn(4, 6)
    inputs = [shard(whole, mesh, "dp", "tp")]
    fd = define(lambda ops, x: ops.sum(ops.tanh(ops.sum(x, [1])), [0]), inputs)
    before = fd.explain(inputs)
    assert_matches(fd.execute(inputs), whole.double().sum(1).tanh().sum())
    return before, fd.explain(inputs)


def test_peer_memory_is_used_only_after_its_self_test(tested_in_the_emulator):
    for before, after in df.simulate(sum_over_both_axes, 4):
        assert "only set up, and tested, in the mesh's first call" in before
        assert "over dp in peer memory" in after and "over tp in peer memory" in after


def test_a_self_test_that_is_interrupted_has_not_passed(tested_in_the_emulator, monkeypatch):
    attempts = []

    def self_test(mesh, axis, group, device):
        attempts.append(group.position)
        if attempts.count(group.position) == 1:
            raise torch.OutOfMemoryError
        return True

    def script():
        inputs = [shard(torch.ones(2), df.DeviceMesh(range(2), ["tp"]), "tp")]
        fd = define(lambda ops, x: ops.neg(x), inputs)
        with pytest.raises(torch.OutOfMemoryError):
            fd.execute(inputs)
        fd.execute(inputs)

    monkeypatch.setattr(peer_memory, "passes_self_test", self_test)
    df.simulate(script, 2)
    assert sorted(attempts) == [0, 0, 1, 1]


def test_pipeline_stages_agree_on_the_plan(tested_in_the_emulator, monkeypatch):
    """A stage's ranks do not know whether the other stage has peer memory."""
    monkeypatch.setenv("DISTFUSE_MATMUL", "fused")
    monkeypatch.setattr(EmulatedArena, "needs_test", False)
    first, second = df.DeviceMesh([0, 1], ["tp"]), df.DeviceMesh([2, 3], ["tp"])
    x, w = (torch.randint(-1, 2, (n, 16)).bfloat16() for n in (4, 16))

    def stages(ops, x, w):
        y = ops.linear(ops.reshard(x, first.sharding(None, None)), w)
        return ops.reshard(y, second.sharding(None, None))

    def script():
        inputs = [shard(y, first, "tp", None) for y in (x, w)]
        fd = define(stages, inputs)
        return fd.execute(inputs)[0].local, fd.explain(inputs)

    (_, plan), _, (result, _), _ = df.simulate(script, 4)
    assert torch.equal(result, x @ w.T) and "all-gather over tp in peer memory" in plan


def test_a_failed_self_test_on_one_rank_sends_all_to_nccl(tested_in_the_emulator, monkeypatch):
    break_the_self_test(monkeypatch, on_rank=3)
    with pytest.warns(UserWarning, match="uses NCCL: ranks .* failed peer memory's self-test"):
        plans = df.simulate(sum_over_both_axes, 4)
    for _, after in plans:
        assert "PeerExchange" not in after and "over tp because it failed its self-test" in after
    monkeypatch.setenv("DISTFUSE_PEER", "1")
    with pytest.raises(CommunicatorError, match="DISTFUSE_PEER is 1, but axis dp .* self-test"):
        df.simulate(sum_over_both_axes, 4)
