import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.bootstrap import GpuAssignment, assign_gpus, nccl_settings
from distfuse.runtime.launcher import Launcher, detect_launcher

ROOT = Path(__file__).parents[2]
PRELUDE = """
import sys, time, torch
from distfuse.runtime.communicator import Communicator
"""


def run_python(*arguments, ranks=None, **environ):
    launcher = [ROOT / "launch/mpirun.sh", "-np", str(ranks)] if ranks else []
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [*launcher, sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": path, "DISTFUSE_SHARE_GPU": "1"} | environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.terminate()  # mpirun passes this on to its ranks, as it could not a kill
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_script(script, **options):
    return run_python("-c", PRELUDE + textwrap.dedent(script), **options)


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (["AB", "AB"], (0, 1)),
        (["A", "B"], (0, 0)),  # each task was given its own GPU
        (["AB", "AB", "CD", "CD"], (0, 1, 0, 1)),
        (["AB", "CD", "AB", "CD"], (0, 0, 1, 1)),
        (["AB", "A"], (1, 0)),
    ],
)
@pytest.mark.parametrize("may_share", [False, True])
def test_ranks_get_distinct_gpus_when_there_are_enough(visible, indices, may_share):
    visible = [list(gpus) for gpus in visible]
    assert assign_gpus(visible, may_share) == GpuAssignment(indices, shared=False)


def test_too_few_gpus_are_shared_evenly_but_only_on_request():
    visible = [["A", "B"]] * 4
    assert assign_gpus(visible, may_share=True) == GpuAssignment((0, 1, 0, 1), shared=True)
    with pytest.raises(CommunicatorError, match=r"ranks \[0, 2\] would .* DISTFUSE_SHARE_GPU=1"):
        assign_gpus(visible, may_share=False)


def test_all_ranks_have_a_gpu_or_none_does():
    assert assign_gpus([[], []], may_share=False) is None
    with pytest.raises(CommunicatorError, match=r"Ranks \[1\] see no GPU"):
        assign_gpus([["A"], []], may_share=True)


def test_nccl_stays_on_loopback_on_one_host_unless_told_otherwise():
    assert nccl_settings({}, 0, on_one_host=True, shared=False) == {"NCCL_SOCKET_IFNAME": "lo"}
    assert nccl_settings({}, 0, on_one_host=False, shared=False) == {}
    assert nccl_settings({"NCCL_SOCKET_IFNAME": "ib0"}, 0, on_one_host=True, shared=False) == {}


def test_ranks_that_share_a_gpu_pose_as_different_hosts():
    first, second = (nccl_settings({}, rank, on_one_host=True, shared=True) for rank in (0, 1))
    assert first.pop("NCCL_HOSTID") != second.pop("NCCL_HOSTID")
    assert first == second == {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.mark.parametrize(
    ("environ", "launcher"),
    [
        ({}, None),
        ({"PMI_SIZE": "1", "PMI_RANK": "0"}, None),
        ({"WORLD_SIZE": "1"}, None),
        ({"SLURM_NTASKS": "8"}, None),  # plain python in a batch script
        ({"OMPI_COMM_WORLD_SIZE": "4", "WORLD_SIZE": "4"}, Launcher("OMPI_COMM_WORLD_SIZE", 4)),
        ({"PMI_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2"}, Launcher("PMI_SIZE", 8)),
        ({"SLURM_STEP_NUM_TASKS": "2"}, Launcher("SLURM_STEP_NUM_TASKS", 2)),
        ({"PMIX_RANK": "3"}, Launcher("PMIX_RANK", None)),
    ],
)
def test_launchers_are_recognised(environ, launcher):
    assert detect_launcher(environ) == launcher


@pytest.mark.parametrize("outer", [{}, {"SLURM_STEP_NUM_TASKS": "2"}])
def test_torchrun_is_refused(outer):
    with pytest.raises(CommunicatorError, match="WORLD_SIZE=8 shows that torchrun"):
        detect_launcher({"WORLD_SIZE": "8", "RANK": "0"} | outer)


def test_plain_python_is_a_job_of_one_without_mpi():
    result = run_script("""
        assert not torch.cuda.is_initialized()
        communicator = Communicator.instance()
        communicator.barrier()
        print(communicator.rank(), communicator.size(), "mpi4py" in sys.modules)
    """)
    assert (result.returncode, result.stdout) == (0, "0 1 False\n"), result.stderr


def test_a_launcher_that_mpi4py_does_not_see_is_an_error():
    result = run_script(
        """
        import os
        from mpi4py import MPI
        os.environ["OMPI_COMM_WORLD_SIZE"] = "2"
        Communicator.instance()
        """,
        UCX_TLS="self,sm",
        OMPI_MCA_btl="self",
        OMPI_MCA_ess_singleton_isolated="1",
    )
    assert result.returncode != 0
    assert "The launcher started 2 processes" in result.stderr


def test_a_job_ends_cleanly_even_if_rank_0_is_first_to_finish():
    result = run_script(
        """
        communicator = Communicator.instance()
        communicator.groups([(0, 1, 2)], communicator.device)
        if communicator.rank() != 0:
            time.sleep(1)
            x = torch.ones(1, device=communicator.device)
            communicator.groups([(1, 2)], x.device)[0].all_reduce(x, "sum").wait()
            sys.stdout.write(f"sum={x.item()}\\n")
        """,
        ranks=3,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("sum=2.0") == 2


@pytest.mark.parametrize("failure", ["raise ValueError('out of luck')", "sys.exit('out of luck')"])
def test_a_failing_rank_ends_the_job(failure):
    result = run_script(
        f"""
        communicator = Communicator.instance()
        communicator.barrier()
        if communicator.rank() == 1:
            {failure}
        communicator.barrier()
        """,
        ranks=2,
    )
    assert result.returncode != 0
    assert "out of luck" in result.stderr


def test_a_test_that_fails_on_one_rank_ends_the_run(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_uneven.py").write_text(
        "def test_uneven(communicator):\n"
        "    assert communicator.rank() == 0\n"
        "    communicator.barrier()\n"
    )
    result = run_python("-m", "pytest", tmp_path, "--rootdir", tmp_path, ranks=2)
    assert result.returncode != 0
    assert "FAILED on rank 1 of 2: test_uneven.py::test_uneven" in result.stderr
    assert "assert 1 == 0" in result.stderr


@pytest.mark.gpu
def test_every_rank_is_told_when_gpus_are_too_few():
    result = run_script(
        """
        try:
            Communicator.instance()
        except RuntimeError as error:
            sys.stdout.write(f"{error}\\n")
        """,
        ranks=2,
        CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        DISTFUSE_SHARE_GPU="0",
    )
    assert result.stdout.count("set DISTFUSE_SHARE_GPU=1") == 2, result.stderr


def test_a_job_on_one_host_listens_on_loopback_only():
    result = run_script(
        """
        from pathlib import Path
        from mpi4py import MPI

        def listening():
            ours = {fd.resolve().name for fd in Path("/proc/self/fd").iterdir()}
            lines = [line for table in Path("/proc/net").glob("tcp*") for line in table.open()]
            rows = [line.split() for line in lines]
            return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours}

        of_the_launcher = listening()
        Communicator.instance().barrier()
        for address in listening() - of_the_launcher:
            sys.stdout.write(f"listens={address.partition(':')[0]}\\n")
        """,
        ranks=2,
    )
    loopback = "0100007F"  # 127.0.0.1, as /proc writes it
    assert set(re.findall(r"listens=(\w+)", result.stdout)) == {loopback}, result.stderr
