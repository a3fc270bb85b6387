"""The plugin, as another project's tests meet it."""

import os
import re
import sys
import textwrap

import pytest

from tests.jobs import by_hand, run, run_together, under

SUM_OVER_RANKS = """
import pytest, torch

def sum_over_ranks(communicator, value):
    x = torch.full([1], value, device=communicator.device)
    [group] = communicator.groups([(0, 1)], x.device)
    group.all_reduce(x, "sum").wait()
    return x.item()
"""
LATER_TEST = """
def test_later(communicator):
    open(__file__ + ".ran", "w").close()
    assert sum_over_ranks(communicator, 100) == 200
"""


@pytest.fixture
def project(tmp_path):
    """Makes a project of the given tests, and returns the command that runs them."""

    def make(tests, *options):
        (tmp_path / "pytest.ini").write_text("[pytest]\n")
        (tmp_path / "test_it.py").write_text(textwrap.dedent(tests))
        return [sys.executable, "-m", "pytest", "-rA", "-p", "pytest_distfuse", *options, tmp_path]

    return make


def outcomes(result):
    return {name: word for word, name in re.findall(r"^([A-Z]+) \S*::(\S+)", result.stdout, re.M)}


def test_a_project_that_does_not_use_it_loads_nothing(project):
    command = project("""
        import sys, pytest

        @pytest.fixture
        def communicator():
            return "its own"

        def test_nothing(communicator):
            assert not {"distfuse", "torch", "mpi4py"} & set(sys.modules)
    """)
    result = run(command, OMPI_COMM_WORLD_SIZE=2)
    assert outcomes(result) == {"test_nothing": "PASSED"}, result.stdout


def test_ranks_agree_on_each_outcome_and_go_on(project):
    tests = """
@pytest.fixture
def only_rank_0(communicator):
    if communicator.rank() == 1:
        pytest.skip("no room")

def test_fails_on_one(communicator):
    assert sum_over_ranks(communicator, 1) == 2
    assert communicator.rank() == 0

def test_skips_in_setup(communicator, only_rank_0):
    sum_over_ranks(communicator, 1)

def test_skips_in_body(communicator):
    if communicator.rank() == 1:
        pytest.skip("not needed")

@pytest.mark.xfail
def test_fails_as_expected(communicator):
    assert communicator.rank() == 1

def test_default_mesh(mesh, communicator):
    assert (mesh.size, mesh.coordinate("x")) == (2, communicator.rank())

@pytest.mark.parametrize("mesh", [{"dp": 1, "tp": -1}, {"x": 3}, {"x": 0}], indirect=True)
def test_mesh(mesh):
    assert (mesh.shape, mesh.names) == ((1, 2), ("dp", "tp"))
"""
    first, second = run_together(by_hand(project(SUM_OVER_RANKS + tests + LATER_TEST)))
    assert (first.returncode, second.returncode) == (1, 1), first.stderr
    assert outcomes(first) == {
        "test_fails_on_one": "FAILED",
        "test_fails_as_expected": "XFAIL",
        "test_default_mesh": "PASSED",
        "test_mesh[mesh0]": "PASSED",
        "test_mesh[mesh2]": "ERROR",
        "test_later": "PASSED",
    }
    for shown in (
        "Failed on rank 1",
        "assert 1 == 0",
        "on rank 1: no room",
        "on rank 1: not needed",
        "a job of size 2 does not make the mesh {'x': 3}",
        "maps axis names to positive sizes",
    ):
        assert shown in first.stdout
    assert not outcomes(second)


@pytest.mark.parametrize(
    ("leave", "wait", "shown"),
    [
        ("pytest.skip('no luck')", "sum_over_ranks(communicator, 1)", "SKIPPED"),
        ("raise ValueError('no luck')", "__import__('time').sleep(600)", "FAILED"),
    ],
)
def test_a_rank_that_leaves_another_waiting_ends_the_run(project, tmp_path, leave, wait, shown):
    test = f"""
def test_uneven(communicator):
    sum_over_ranks(communicator, 1)
    if communicator.rank() == 1:
        {leave}
    {wait}
"""
    command = project(SUM_OVER_RANKS + test + LATER_TEST, "-p", "distfuse.pytest_plugin")
    result = run(under("mpirun", command))
    assert result.returncode != 0
    assert re.search(f"{shown} on rank 1: test_it.py::test_uneven.*no luck", result.stderr, re.S)
    assert not os.path.exists(tmp_path / "test_it.py.ran")


def test_ranks_with_different_tests_are_told(project):
    tests = """
        import os, pytest

        @pytest.mark.parametrize("rank", [os.environ["RANK"]])
        def test_own(communicator, rank):
            pass
    """
    for result in run_together(by_hand(project(tests))):
        assert result.returncode != 0
        assert re.search(r"not run the same tests: .*test_own\[\d\].*test_own\[\d\]", result.stderr)
