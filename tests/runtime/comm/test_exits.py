"""However one rank ends, no other is left waiting."""

import re

import pytest

from tests.jobs import assert_all_ended, by_hand, python, run, run_together, under

# The other rank is in no collective, so nothing but the end of the job will wake it.
ONE_RANK_FAILS = """
def main():
    say(f"pid={{os.getpid()}}")
    job = df.Communicator.instance()
    job.barrier()
    if job.rank() == {rank}:
        {failure}
    time.sleep(600)

sys.exit(main())
"""


@pytest.mark.parametrize(
    ("launcher", "rank", "failure", "shown"),
    [
        ("mpirun", 1, "raise ValueError('no luck')", "rank 1 of 2 failed: ValueError: no luck"),
        ("mpirun", 1, "return 3", r"rank 1 of 2 called sys.exit\(3\)"),
        ("mpirun", 1, "os.kill(os.getpid(), 9)", "signal 9|EXIT CODE: 9"),
        ("torchrun", 0, "sys.exit('no luck')", r"rank 0 of 2 called sys.exit\('no luck'\)"),
    ],
)
def test_a_failing_rank_ends_the_job(launcher, rank, failure, shown):
    result = run(under(launcher, python(ONE_RANK_FAILS.format(rank=rank, failure=failure))))
    assert_all_ended(result)
    assert re.search(shown, result.stdout + result.stderr)


def test_a_rank_that_fails_before_joining_ends_the_job():
    script = """
        say(f"pid={os.getpid()}")
        assert "0" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")), "no luck"
        df.Communicator.instance()
    """
    result = run(under("mpirun", python(script)))
    assert_all_ended(result)
    assert "AssertionError: no luck" in result.stderr


def test_a_rank_that_never_joins_under_mpirun_ends_the_job_at_the_time_out():
    script = """
        if "0" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
            df.Communicator.instance()
        time.sleep(600)
    """
    result = run(under("mpirun", python(script)), DISTFUSE_TIMEOUT="0.2")
    assert result.returncode != 0
    assert "Waited 0.2 s (DISTFUSE_TIMEOUT) for the other ranks to join" in result.stderr


def test_ranks_that_all_exit_keep_their_status_and_their_exit_handlers():
    script = """
        import atexit
        atexit.register(say, "tidied")
        df.Communicator.instance()
        try:
            sys.exit(5)
        except SystemExit as caught:
            assert caught.code == 5
        sys.exit(2)
    """
    for result in run_together(by_hand(python(script))):
        assert (result.returncode, result.stdout, result.stderr) == (2, "tidied\n", "")


def test_a_job_ends_cleanly_even_if_rank_0_is_first_to_finish():
    script = """
        job = df.Communicator.instance()
        job.groups([(0, 1, 2)], job.device)
        if job.rank() != 0:
            time.sleep(1)
            x = torch.ones(1, device=job.device)
            job.groups([(1, 2)], x.device)[0].all_reduce(x, "sum").wait()
            say(f"sum={x.item()}")
        sys.exit(0)
    """
    result = run(under("mpirun", python(script), ranks=3))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("sum=2.0") == 2
