"""Every launcher gives a job with the right ranks."""

import os
import re
import shutil
import subprocess
import uuid

import pytest
import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.launcher_detection import MpiLaunch, TcpLaunch, detect_launch
from tests.jobs import by_hand, python, run, run_together, under

TORCH = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[07,09-12],login",
}

# Each job sums its own numbers over its ranks, so ranks of different jobs cannot pass together.
SHARDED_SUM = """
def sharded_sum(seed=0):
    job = df.Communicator.instance()
    rows = df.DeviceMesh(range(job.size())).sharding("x", None)
    x = torch.randn(7, 4, generator=torch.Generator().manual_seed(seed)).to(job.device)
    inputs = [df.distribute(x, rows)]
    with df.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.tanh(fd.from_pytorch(inputs[0])), [0]))
    assert "AllReduce" in fd.explain(inputs)
    torch.testing.assert_close(fd.execute(inputs)[0].full_tensor(), x.tanh().sum(0))
    say(f"rank {job.rank()} of {job.size()}, {job.local_rank()} of {job.local_size()} here")
"""
SHARE_A_GPU = torch.cuda.device_count() == 1
ON_ONE_HOST = [f"rank {k} of 2, {0 if SHARE_A_GPU else k} of 2 here" for k in range(2)]


def places(results):
    assert not any(result.returncode for result in results), [result.stderr for result in results]
    return [
        line for result in results for line in sorted(re.findall("rank .* here", result.stdout))
    ]


@pytest.mark.parametrize(
    ("environ", "launch"),
    [
        ({}, None),
        ({"PMI_SIZE": "1", "PMI_RANK": "0"}, None),
        ({"WORLD_SIZE": "1"}, None),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # plain python in a batch script
        ({"PMIX_RANK": "3"}, MpiLaunch("PMIX_RANK", None)),
        (TORCH | {"OMPI_COMM_WORLD_SIZE": "8"}, MpiLaunch("OMPI_COMM_WORLD_SIZE", 8)),
        (SRUN | {"PMI_SIZE": "8"}, MpiLaunch("PMI_SIZE", 8)),
        (SRUN | {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "1"}, MpiLaunch("PMI_SIZE", 2)),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": "1"}, None),
        (TORCH, TcpLaunch(5, 8, "head", 1234)),
        (TORCH | SRUN, TcpLaunch(5, 8, "head", 1234)),
        (TORCH | {"OMPI_COMM_WORLD_SIZE": "2"}, TcpLaunch(5, 8, "head", 1234)),
        (TORCHRUN | SRUN | {"PMIX_RANK": "1"}, TcpLaunch(5, 8, "head", 1234, "", True)),
        (TORCHRUN | SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, None),
        (
            SRUN | {"WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "1234"},
            TcpLaunch(1, 2, "head", 1234, "77.0"),
        ),
    ],
)
def test_the_innermost_launcher_counts(environ, launch):
    assert detect_launch(environ) == launch


@pytest.mark.parametrize("pmi", [{}, {"PMI_SIZE": "2", "PMI_RANK": "1"}, {"PMIX_RANK": "1"}])
def test_a_slurm_step_meets_on_its_first_host_at_a_port_of_its_own(pmi):
    launch, next_step = (detect_launch(SRUN | pmi | {"SLURM_STEP_ID": step}) for step in "01")
    assert (launch.rank, launch.size, launch.host) == (1, 2, "rack1-gpu07")
    assert launch.port != next_step.port


@pytest.mark.parametrize(
    ("environ", "error"),
    [
        ({"WORLD_SIZE": "2", "RANK": "0"}, "without MASTER_ADDR and MASTER_PORT"),
        (TORCH | {"RANK": "8"}, "RANK is 8, but must be below WORLD_SIZE"),
        (TORCH | {"WORLD_SIZE": "many"}, "WORLD_SIZE is 'many'"),
        (TORCH | {"MASTER_PORT": "0"}, "MASTER_PORT is '0', but must be .* from 1 to 65535"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "SLURM_PROCID or SLURM_STEP_NODELIST is not set"),
    ],
)
def test_faulty_variables_are_named(environ, error):
    with pytest.raises(CommunicatorError, match=error):
        detect_launch(environ)


def test_plain_python_is_a_job_of_one_without_mpi():
    script = """
        assert not torch.cuda.is_initialized()
        job = df.Communicator.instance()
        job.barrier()
        print(job.rank(), job.size(), "mpi4py" in sys.modules, type(sys.exit) is type(len))
    """
    result = run(python(script))
    assert (result.returncode, result.stdout) == (0, "0 1 False True\n"), result.stderr


def test_a_launcher_that_mpi4py_does_not_see_is_an_error():
    script = """
        from mpi4py import MPI
        for variable in ("PMIX_RANK", "OMPI_COMM_WORLD_SIZE"):
            os.environ[variable] = "2"
            try:
                df.Communicator.instance()
            except RuntimeError as error:
                say(error)
    """
    alone = {"UCX_TLS": "self,sm", "OMPI_MCA_btl": "self", "OMPI_MCA_ess_singleton_isolated": 1}
    result = run(python(script), **alone)
    assert "The launcher started this process as rank 2" in result.stdout, result.stderr
    assert "The launcher started 2 processes" in result.stdout


def test_torchrun_restarts_a_job_whose_rank_failed():
    script = """
sharded_sum()
df.Communicator.instance().barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    assert os.environ["RANK"] == "0", "out of luck"
    time.sleep(600)
assert "mpi4py" not in sys.modules
"""
    result = run(
        under("torchrun", python(SHARDED_SUM + script)), TORCHRUN_OPTIONS="--max-restarts 1"
    )
    assert places([result]) == sorted(2 * ON_ONE_HOST)
    assert "rank 1 of 2 failed: AssertionError: out of luck" in result.stderr


def test_two_slurm_steps_on_one_host_keep_apart():
    command = python(SHARDED_SUM + "sharded_sum(int(os.environ['SLURM_STEP_ID']))")
    job = SRUN | {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_NUM_NODES": 1}
    tasks = [{"SLURM_STEP_ID": step, "SLURM_PROCID": rank} for step in (0, 1) for rank in (0, 1)]
    assert places(run_together([(command, job | task) for task in tasks])) == 2 * ON_ONE_HOST


def test_an_existing_process_group_lends_its_ranks_and_may_then_go(tmp_path):
    script = f"""
rank = 1 - int(os.environ["RANK"])
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
df.Communicator.instance()
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
sharded_sum()
"""
    ranks = by_hand(python(SHARDED_SUM + script), GLOO_SOCKET_IFNAME="lo")
    assert places(run_together(ranks)) == ON_ONE_HOST[::-1]


def test_a_job_on_one_host_listens_on_loopback_only_and_gives_master_port_back():
    script = """
from pathlib import Path
from distfuse.runtime.comm.default_group import ensure_default_group

sharded_sum()
ensure_default_group(df.Communicator.instance().transport.job)
total = torch.ones(1, device=df.Communicator.instance().device)
dist.all_reduce(total)
assert total.item() == 2

ours = {fd.resolve().name for fd in Path("/proc/self/fd").iterdir()}
for row in (line.split() for table in Path("/proc/net").glob("tcp*") for line in table.open()):
    if row[3] == "0A" and f"socket:[{row[9]}]" in ours:
        say(f"listens={row[1]}")
"""
    ranks = by_hand(python(SHARDED_SUM + script))
    results = run_together(ranks)
    assert places(results) == ON_ONE_HOST
    sockets = dict(re.findall(r"listens=(\w+):(\w+)", results[0].stdout + results[1].stdout))
    assert set(sockets) == {"0100007F"}  # 127.0.0.1, as /proc writes it
    assert f":{ranks[0][1]['MASTER_PORT']:04X}" not in results[0].stdout


@pytest.fixture
def two_hosts():
    """The command prefixes for two network namespaces, linked as 10.77.0.1 and 10.77.0.2."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2's ip")
    first, second = names = [f"distfuse-test-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add wire netns {first} type veth peer name wire netns {second}")
    for number, name in enumerate(names, 1):
        steps.append(f"-n {name} address add 10.77.0.{number}/24 dev wire")
        steps += [f"-n {name} link set {device} up" for device in ("lo", "wire")]
    steps.append(f"netns exec {first} true")
    try:
        for step in steps:
            result = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if result.returncode:
                pytest.skip(f"cannot make network namespaces here: {result.stderr.strip()}")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_run_one_job(two_hosts):
    job = {"MASTER_ADDR": "10.77.0.1", "GLOO_SOCKET_IFNAME": "wire", "CUDA_VISIBLE_DEVICES": ""}
    ranks = by_hand(python(SHARDED_SUM + "sharded_sum()"), ranks=3, **job)
    hosts = [*two_hosts, two_hosts[0]]
    results = run_together([(host + command, env) for host, (command, env) in zip(hosts, ranks)])
    assert places(results) == [
        "rank 0 of 3, 0 of 2 here",
        "rank 1 of 3, 0 of 1 here",
        "rank 2 of 3, 1 of 2 here",
    ]


@pytest.mark.gpu
def test_every_rank_is_told_when_gpus_are_too_few():
    script = """
        try:
            df.Communicator.instance()
        except RuntimeError as error:
            say(error)
    """
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    result = run(
        under("mpirun", python(script)), CUDA_VISIBLE_DEVICES=one_gpu, DISTFUSE_SHARE_GPU=0
    )
    assert result.stdout.count("set DISTFUSE_SHARE_GPU=1") == 2, result.stderr
