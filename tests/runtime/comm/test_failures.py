"""Disagreements, time-outs and deaths in real jobs, mostly with no launcher to end the others."""

import pytest

from tests import jobs

MISMATCH = r"Ranks [01] and 2 disagree on argument 0.\n  rank [01]: f32\[8\]\n  rank 2: f32\[9\]"


@pytest.mark.parametrize(
    ("is_new", "environ"),
    [("True", {}), ("rank == 2", {}), ("rank != 2", {}), ("False", {"DISTFUSE_CHECK": 1})],
)
def test_a_mismatch_is_named_before_any_result(run, is_new, environ):
    script = f"""
        begin()
        length = 9 if rank == 2 else 8
        call(length, {is_new})
        add_up(length)
        say("wrongly went on")
    """
    run(script, **environ).assert_ended(MISMATCH)


def test_a_mismatch_is_found_on_ranks_that_are_calls_ahead_and_have_finished(run):
    script = """
        begin()
        time.sleep(0.3 * (rank == 2))
        for number in range(100):
            is_odd = (rank, number) == (2, 40)
            call(8 + is_odd, is_new=is_odd)
    """
    run(script).assert_ended(MISMATCH)


def test_a_mismatch_between_warm_calls_is_noticed_in_the_background(run):
    run("begin(); call(9 if rank == 2 else 8); time.sleep(60)").assert_ended(MISMATCH)


def test_a_call_through_pytorch_is_named_by_the_programs_own_line(run):
    script = """
        layer = torch.nn.Identity()
        layer.forward = communicator.check_desync
        begin(timeout=1)
        time.sleep(60 * rank)
        layer(everyone, Fingerprint.of([("the communication", "")]), True)
    """
    run(script, ranks=2).assert_ended(r"a call at (?!module\.py)\S+:\d+(?!\d| with)")


def test_ranks_that_differ_on_who_takes_part_are_told(run):
    outcome = run("begin(); call(is_new=True, ranks=everyone if rank else (0, 1))")
    outcome.assert_ended("next call together.\n  rank 0: ranks 0, 1\n  rank 1: ranks 0, 1, 2")


def test_a_barrier_is_not_paired_with_a_call(run):
    outcome = run("begin(); call() if rank else communicator.barrier(); add_up()", ranks=2)
    outcome.assert_ended(
        r"0: the call is Communicator.barrier\(\)\n  rank 1: the communication is a sum"
    )


def test_gathering_the_weights_on_one_rank_alone_is_named(run):
    script = """
        rows = df.DeviceMesh(everyone, ["tp"]).sharding("tp", None)
        model = df.parallelize(torch.nn.Linear(4, 4).to(communicator.device), {"weight": rows})
        begin()
        communicator.barrier() if rank else df.full_state_dict(model)
    """
    run(script, ranks=2).assert_ended("0: full_state_dict, which every rank must call")


def test_ranks_that_miss_their_caches_at_different_calls_agree_and_leave_no_keys(run):
    script = """
        begin()
        store = communicator.transport.job.store

        def count_keys():
            add_up()  # which holds all ranks still, and uses no key
            count = store.num_keys()
            add_up()
            return count

        keys = count_keys()
        for number in range(16):
            call(number, is_new=bool(number >> rank & 1))
            assert add_up(number) == [3] * number
        communicator.barrier()
        assert count_keys() == keys
    """
    run(script).assert_clean()


def test_a_warm_call_waits_for_nobody(run, tmp_path):
    script = f"""
        begin()
        while rank and not os.path.exists("{tmp_path}/done"):
            time.sleep(0.01)
        for number in range(40_000):  # more than a rank remembers
            call(number, is_new=(rank, number) == (1, 5))
        open("{tmp_path}/done", "w").close()
    """
    run(script, ranks=2).assert_clean()


@pytest.mark.parametrize(
    ("wait", "what"),
    [
        ("add_up()", "the sum at train.py:12"),
        ("call(is_new=True)", r"a call at <string>:\d+ with a sum"),
        ("connect((2, 1, 0))", "connecting ranks 0, 1, 2"),
        ("communicator.barrier()", r"Communicator.barrier\(\) at <string>:\d+"),
    ],
)
def test_a_time_out_names_the_wait_and_the_absent(run, wait, what):
    outcome = run(f"begin(timeout=1); time.sleep(60) if rank == 1 else {wait}")
    outcome.assert_ended(
        rf"waited 1 s \(DISTFUSE_TIMEOUT\) in {what}.\n  absent: rank 1, busy elsewhere\n$"
    )
    assert outcome.seconds > 1


def test_a_time_out_says_what_the_absent_wait_for(run):
    script = """
        begin(timeout=60 if rank else 1)
        x = torch.ones(1, device=communicator.device)
        if rank == 0:
            connect().exchange([], [(x, 1)], "the receive").wait()
        else:
            add_up()
        x.item()
    """
    outcome = run(script)
    outcome.assert_ended("in the receive.\n  absent: rank 1, waiting in the sum at train.py:12\n$")


@pytest.mark.parametrize(
    ("frozen", "message"), [(1, "absent: rank 1, not answering"), (0, "rank 0, .* does not answer")]
)
def test_a_frozen_rank_times_out_even_if_it_serves_the_store(run, frozen, message):
    script = f"""
        begin(timeout=1)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGSTOP) if rank == {frozen} else add_up()
    """
    run(script, ranks=2, frozen=[frozen]).assert_ended(message, but=[frozen])


@pytest.mark.parametrize(
    ("victim", "wait", "what"),
    [
        (1, "add_up()", "the sum at train.py:12"),
        (2, "call(is_new=True)", r"a call at <string>:\d+ with a sum"),
        (0, "communicator.barrier()", "Communicator.barrier"),
    ],
)
def test_a_death_ends_waiting_and_busy_ranks_alike(run, victim, wait, what):
    script = f"""
        begin()
        time.sleep(0.1)
        [die, lambda: time.sleep(60), lambda: {wait}, lambda: time.sleep(60)][rank - {victim}]()
    """
    message = f"rank {victim} died while rank {(victim + 2) % 4} was waiting in {what}"
    run(script, ranks=4).assert_ended(message, but=[victim])


def test_a_death_is_seen_past_a_dead_neighbour_and_a_surviving_worker(run):
    script = """
        pids = torch.empty(3, dtype=torch.int64)
        [group] = communicator.groups([everyone], pids.device)
        group.all_gather(pids, torch.tensor(os.getpid())).wait()
        begin()
        if rank == 2 and os.fork() == 0:
            while os.path.exists(f"/proc/{pids[0]}"):
                time.sleep(0.05)
            os._exit(0)
        die() if rank else call(is_new=True, ranks=(0, 2))
    """
    run(script).assert_ended("rank 2 died while rank 0 was waiting", but=[1, 2])


@pytest.mark.parametrize("leaver", [0, 1])
def test_an_early_exit_with_status_0_ends_the_ranks_that_need_it(run, leaver):
    outcome = run(f"begin(); sys.exit(0) if rank == {leaver} else add_up()")
    outcome.assert_ended(f"rank {leaver} exited while rank . was waiting in the sum at train.py:12")


def test_an_error_is_shown_by_every_rank(run):
    outcome = run("begin(); 1 / (rank - 1); add_up() if rank else time.sleep(60)")
    outcome.assert_ended("rank 1 of 3 failed: ZeroDivisionError")


def test_busy_and_finished_ranks_are_not_taken_for_dead(run):
    script = """
        begin()
        if rank == 3:
            os._exit(0)
        if rank == 0:
            call(ranks=(0, 1, 2))
        else:
            hold_the_gil(2 * (rank == 1))
            call(is_new=True, ranks=(0, 1, 2))
            connect((1, 2))
            hold_the_gil(2 * (rank == 2))
            assert add_up(1, ranks=(1, 2)) == [2]
    """
    run(script, ranks=4).assert_clean()


def test_a_mismatch_under_mpirun_is_shown_and_leaves_no_process():
    script = (
        jobs.HELPERS + "say(f'pid={os.getpid()}'); begin(); call(8 + rank, rank == 1); add_up()"
    )
    result = jobs.run(jobs.under("mpirun", jobs.python(script)))
    jobs.assert_all_ended(result)
    assert result.stdout.count("pid=") == 2
    assert "Ranks 0 and 1 disagree on argument 0." in result.stderr


CAPTURE = """
        group, x = connect(), torch.ones(8, device=communicator.device)
        add_up()
        group.all_reduce(x, "sum").wait()  # in flight as the capture begins
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            group.all_reduce(x, "sum", "the captured sum").wait()
            time.sleep(1)  # for the watchdog to do its rounds
        graph.replay()
        assert x.tolist() == [4] * 8
        begin()
"""


@pytest.mark.gpu
def test_a_job_exits_cleanly_while_a_graph_holds_a_collective(run):
    outcome = run(CAPTURE, ranks=2)
    outcome.assert_clean()
    assert outcome.seconds < 10  # which is when we give up on closing NCCL


@pytest.mark.gpu
def test_a_death_ends_a_rank_that_replays_a_graph(run):
    ending = """
        time.sleep(1)  # until the watchdog has seen the last ordinary sum finish
        die() if rank else (graph.replay(), x.tolist())
    """
    outcome = run(CAPTURE + ending, ranks=2)
    outcome.assert_ended("rank 1 died .* a CUDA graph that holds the captured sum", but=[1])


def executing(length="8", dtype="torch.float32", axis="'x'", scale="2"):
    """The last call is new to rank 2 alone."""
    return f"""
        mesh = df.DeviceMesh(everyone)

        def total(length=8, dtype=torch.float32, axis="x", scale=2):
            whole = torch.ones(3, length, dtype=dtype, device=communicator.device)
            x = df.distribute(whole, mesh.sharding(axis, None if axis else "x"))
            with df.FusionDefinition() as fd:
                fd.add_output(fd.ops.sum(fd.from_pytorch(x) * scale))
            return fd.execute([x])[0].local.item()

        assert total() == 48
        begin()
        total({length}, {dtype}, {axis}, {scale}) if rank == 2 else total()
        say("wrongly went on")
    """


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"length": 9}, r"argument 0.\n.*f32\[3, 8\].*\n  rank 2: f32\[3, 9\]"),
        ({"dtype": "torch.float64"}, r"argument 0.\n.*f32.*\n  rank 2: f64"),
        ({"axis": None}, r"argument 0.\n.*\('x', None\).*\n  rank 2: .*\(None, 'x'\)"),
        ({"scale": 3}, "the definition"),
    ],
)
def test_ranks_that_execute_different_things_are_told_the_difference(run, difference, message):
    run(executing(**difference)).assert_ended(f"Ranks [01] and 2 disagree on {message}")


def test_a_time_out_names_the_line_of_the_definition(run):
    script = """
        sharding = df.DeviceMesh(everyone).sharding("x")
        x = df.distribute(torch.ones(3).to(communicator.device), sharding)
        with df.FusionDefinition() as fd:
            fd.add_output(fd.ops.sum(fd.from_pytorch(x)))
        fd.execute([x])
        begin(timeout=2)
        time.sleep(60) if rank == 1 else fd.execute([x])[0].local.item()
    """
    run(script).assert_ended(r"in AllReduce.* for sum at <string>:\d+.\n  absent: rank 1, busy")


def test_a_rank_whose_own_plan_does_not_communicate_is_checked_too(run):
    script = """
        rows = df.DeviceMesh(everyone).sharding("x", None)
        with df.FusionDefinition() as fd:
            fd.add_output(fd.ops.sum(fd.define_tensor([-1, 2], sharding=rows), [0]))
        begin()
        for count in (0 if rank == 1 else 1, 1):
            batch = torch.ones(count, 2).to(communicator.device)
            fd.execute([df.from_local(batch, rows)])[0].local.tolist()
    """
    run(script).assert_ended(r"(?s)disagree on argument 0.*rank 1: f32\[0, 2\]")
