import itertools
import signal
import sys
import threading
import time
from dataclasses import dataclass

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import ArgumentError, CommunicatorError
from distfuse.runtime.comm.fingerprint import Fingerprint
from tests.processes import run_script


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def simulate(script, ranks):
    """Passes `script` its rank and a group of all ranks."""

    def run():
        communicator = df.Communicator.instance()
        [group] = communicator.groups([tuple(range(ranks))], communicator.device)
        return script(communicator.rank(), group)

    return df.simulate(run, ranks=ranks)


def test_each_rank_of_each_simulation_has_its_own_communicator():
    first, second = (df.simulate(df.Communicator.instance, ranks=3) for _ in range(2))
    assert [(c.rank(), c.size(), c.device.type) for c in first] == [(r, 3, "cpu") for r in range(3)]
    assert len({*first, *second, df.Communicator.instance()}) == 7


def test_shards_follow_the_meshs_order():
    def script():
        mesh = df.DeviceMesh([2, 0, 1])
        own = torch.tensor([df.Communicator.instance().rank()])
        return df.from_local(own, mesh.sharding("x")).full_tensor().tolist()

    assert df.simulate(script, ranks=3) == [[2, 0, 1]] * 3


def test_each_rank_has_its_own_random_numbers_and_the_caller_keeps_its_own():
    def script(rank, group):
        inherited = torch.rand(()).item()
        torch.manual_seed(rank)
        df.Communicator.instance().barrier()
        return inherited, torch.rand(()).item()

    results = simulate(script, 3)
    inherited = torch.rand(()).item()
    seeded = [torch.rand((), generator=torch.Generator().manual_seed(r)).item() for r in range(3)]
    assert results == [(inherited, value) for value in seeded]


def test_a_barrier_waits_for_the_last_rank():
    arrived = []

    def script(rank, group):
        arrived.append(rank)
        df.Communicator.instance().barrier()
        return len(arrived)

    assert simulate(script, 4) == [4] * 4


def test_results_are_poisoned_until_the_wait_even_on_the_last_rank():
    def script(rank, group):
        x = torch.ones(2)
        pending = group.all_reduce(x, "sum")
        assert x.isnan().all()
        pending.wait()
        pending.wait()
        return x.tolist()

    assert simulate(script, 2) == [[2, 2]] * 2


@pytest.mark.parametrize("culprit", [0, 1])
def test_changing_an_operand_before_the_wait_is_an_error(culprit):
    def script(rank, group):
        x = torch.ones(2)
        pending = group.all_gather(torch.empty(2, 2), x, "the gather")
        x += rank == culprit
        pending.wait()

    with pytest.raises(CommunicatorError, match=f"Rank {culprit} changed a tensor of the gather"):
        simulate(script, 2)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (lambda g: g.all_reduce(torch.ones(9), "sum"), r"0: float32\[8\]\n  rank 2: float32\[9\]"),
        (lambda g: g.all_reduce(torch.ones(8).int(), "sum"), r"rank 2: int32\[8\]"),
        (lambda g: g.all_reduce(torch.ones(8), "max"), r"rank 2: all-reduce \(max\)"),
        (lambda g: g.broadcast(torch.ones(8), 1), "rank 2: broadcast from rank 1"),
    ],
)
def test_a_mismatch_names_both_sides_and_cannot_be_swallowed(odd, message):
    def script(rank, group):
        try:
            (odd(group) if rank == 2 else group.all_reduce(torch.ones(8), "sum")).wait()
        except Exception:
            return

    with pytest.raises(CommunicatorError, match=f"(?s)Ranks 0 and 2 disagree.*{message}"):
        simulate(script, 3)


@pytest.mark.parametrize("failing", [{1}, {0, 1}])
def test_a_caught_error_is_fine_only_on_all_ranks(failing):
    rows = df.DeviceMesh([0, 1]).sharding("x")
    with df.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([-1], sharding=rows)))

    def script():
        if df.Communicator.instance().rank() in failing:
            with pytest.raises(df.DistfuseError, match="expected dtype"):
                fd.execute([torch.ones(2, dtype=torch.int64)])
        return fd.execute([torch.ones(2)])[0].local.item()

    if len(failing) == 2:
        assert df.simulate(script, ranks=2) == [4, 4]
    else:
        with pytest.raises(df.DistfuseError, match="rank 1 raised an error .* rank 0 went on"):
            df.simulate(script, ranks=2)


def test_fingerprints_are_compared_even_when_no_call_is_new():
    def script(rank, group):
        for shape in ("[8]", f"[{8 + rank}]"):
            fields = (("the definition", "3fa9"), ("argument 0", shape))
            df.Communicator.instance().check_desync((0, 1), Fingerprint.of(fields), is_new=False)

    with pytest.raises(CommunicatorError, match=r"argument 0.\n  rank 0: \[8\]\n  rank 1: \[9\]"):
        simulate(script, 2)


def test_a_deadlock_names_who_waits_for_whom():
    def script(rank, group):
        if rank != 4:
            group.all_reduce(torch.ones(1), "sum", "the sum").wait()

    message = "ranks 0-3, 5: waiting in the sum, not started by rank 4\n  rank 4: returned"
    with pytest.raises(CommunicatorError, match=message):
        simulate(script, 6)


def test_sending_first_on_both_sides_deadlocks_as_on_nccl():
    def script(rank, group):
        send = group.exchange([(torch.ones(1), 1 - rank)], [])
        group.exchange([], [(torch.ones(1), 1 - rank)]).wait()
        send.wait()

    with pytest.raises(CommunicatorError, match="queued behind an earlier communication on rank 1"):
        simulate(script, 2)


def test_a_collective_that_only_some_start_is_an_error_even_if_none_waits():
    with pytest.raises(CommunicatorError, match="rank 0 began all-gather, not started by rank 1"):
        simulate(lambda rank, group: rank or group.all_gather(torch.ones(2), torch.ones(1)), 2)


def test_an_error_reaches_the_caller_after_the_other_ranks_have_unwound():
    unwound = []

    def script(rank, group):
        try:
            if rank == 2:
                raise ValueError("out of luck")
            df.Communicator.instance().barrier()
        finally:
            unwound.append(rank)

    with pytest.raises(ValueError, match="out of luck\nRaised on rank 2 of 4"):
        simulate(script, 4)
    assert unwound == [2, 0, 1]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("slots", [False, True])
def test_an_error_that_cannot_be_changed_is_raised(slots):
    @dataclass(frozen=True, slots=slots)
    class Frozen(Exception):
        code: int

    def script():
        raise Frozen(7)

    with pytest.raises(Frozen) as caught:
        df.simulate(script, 2)
    assert caught.value.code == 7


def test_an_interrupt_stops_every_rank(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # "&" would ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def script(rank, group):
        for step in range(10**6):
            if (rank, step) == (1, 3):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.05)
            df.Communicator.instance().barrier()

    with pytest.raises(KeyboardInterrupt):
        simulate(script, 3)


def test_an_interrupt_at_any_line_of_a_handover_stops_every_rank():
    def interrupted_at(line, outcomes):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_name in ("_go_round", "_resume") else None

        sys.settrace(trace)
        try:
            outcomes.append(df.simulate(lambda: df.Communicator.instance().barrier(), 2))
        except KeyboardInterrupt:
            outcomes.append("interrupted")

    outcomes, threads = [], set(threading.enumerate())
    while len(outcomes) == outcomes.count("interrupted"):
        caller = threading.Thread(
            target=interrupted_at, args=(len(outcomes), outcomes), daemon=True
        )
        caller.start()
        caller.join(30)
        assert set(threading.enumerate()) <= threads
    assert len(outcomes) > 20 and outcomes[-1] == [None, None]


@pytest.mark.parametrize("options", [{"ranks": 0}, {"ranks": 2.0}, {"ranks": 2, "device": "meta"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ArgumentError, match="simulate: "):
        df.simulate(list, **options)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
def test_tracing_outlives_the_first_ranks_thread_on_a_machine_with_no_gpu():
    script = """
        import torch
        import distfuse as df

        def gradient(n):
            with df.FusionDefinition() as fd:
                fd.add_output(fd.ops.sum(fd.ops.mul(fd.define_tensor([n]), float(n))))
            x = torch.ones(n, requires_grad=True)
            return torch.autograd.grad(fd(x), x)[0].tolist()

        for n in (2, 3, 4):
            assert df.simulate(lambda: gradient(n), 2) == [[n] * n] * 2
    """
    run_script(script, CUDA_VISIBLE_DEVICES="", MALLOC_PERTURB_="165")
