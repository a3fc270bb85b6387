"""Ranks whose caches are swapped, or differ: nothing in a cache may belong to one rank."""

import shutil

import pytest
import torch

import distfuse as df
from distfuse.runtime.comm.bootstrap.launcher_detection import mpi_world
from tests.processes import run_script
from tests.support import assert_matches, work

pytestmark = pytest.mark.usefixtures("empty_cache")


def run(device, rows=8):
    """Returns its result and its collectives. Its kernel reads `factors` at this rank's offset."""
    mesh = df.DeviceMesh(range(df.Communicator.instance().size()))
    sharded, whole = mesh.sharding("x", None), mesh.sharding(None, None)
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([-1, 6], sharding=sharded)
        y = fd.ops.reshard(x * fd.define_tensor([-1, 6], sharding=whole), sharded)
        fd.add_output(fd.ops.reshard(y, whole))
        fd.add_output(fd.ops.sum(y, [0]))
    x, factors = torch.randn(2, rows, 6, generator=torch.Generator().manual_seed(rows)).to(device)
    inputs = [df.distribute(x, sharded), df.distribute(factors, whole)]
    results = fd.execute(inputs)
    expected = x.double() * factors.double()
    assert_matches(results, [expected, expected.sum(0)])
    return results[0].local, [step for step in work(fd, inputs) if step != "Launch"]


def stamps(directory):
    return {path: path.stat().st_ino for path in directory.rglob("*")}


@pytest.mark.mpi
def test_a_rank_runs_from_its_neighbours_cache(device, communicator, tmp_path, monkeypatch):
    shared = mpi_world().bcast(tmp_path)
    own, neighbours = (
        shared / str((communicator.rank() + k) % communicator.size()) for k in (0, 1)
    )
    own.mkdir(exist_ok=True)
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(own))
    cold, collectives = run(device)
    df.FusionCache.get().serialize(own / "saved")
    communicator.barrier()

    before = stamps(neighbours)
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(neighbours))
    df.FusionCache.reset()
    df.FusionCache.get().deserialize(neighbours / "saved")
    warm, warm_collectives = run(device)
    assert torch.equal(warm, cold)
    assert "AllGather" in collectives and warm_collectives == collectives
    assert df.FusionCache.get().num_fusions() == 1
    assert " 0 compiled" in df.FusionCache.get().stats() and stamps(neighbours) == before
    communicator.barrier()


def delete_everything(directory):
    df.FusionCache.reset()
    shutil.rmtree(directory, ignore_errors=True)


def evict(directory):
    df.FusionCache.get(max_fusions=1)
    with df.FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([1]))


@pytest.mark.mpi
@pytest.mark.parametrize("lose", [delete_everything, evict])
def test_one_rank_misses_where_the_others_hit(lose, device, communicator, empty_cache):
    for rows in (8, 8, 12, 7, 8):
        _, collectives = run(device, rows)
        assert mpi_world().allgather(collectives) == [collectives] * communicator.size()
        if communicator.rank() == 1:
            lose(empty_cache)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_job_runs_warm_with_its_gpus_swapped():
    script = """
        import sys, distfuse as df
        from tests.runtime.cache.test_caches_on_ranks import run

        df.enable_automatic_serialization()
        run(df.Communicator.instance().device)
        assert sys.argv[1] == "cold" or " 0 compiled" in df.FusionCache.get().stats()
    """
    first, second = (f"GPU-{torch.cuda.get_device_properties(k).uuid}" for k in (0, 1))
    run_script(script, "cold", ranks=2, CUDA_VISIBLE_DEVICES=f"{first},{second}")
    run_script(script, "warm", ranks=2, CUDA_VISIBLE_DEVICES=f"{second},{first}")
