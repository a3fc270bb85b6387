import time

import pytest
import torch
import torch.distributed as dist

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.communicator import Communicator

pytestmark = pytest.mark.mpi


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, communicator):
    return communicator.device if request.param == "cuda" else torch.device("cpu")


def test_ranks_are_those_of_mpi(communicator):
    from mpi4py.MPI import COMM_WORLD as world

    assert Communicator.instance() is communicator
    assert (communicator.rank(), communicator.size()) == (world.rank, world.size)
    is_shared = 0 < torch.cuda.device_count() < world.size
    assert communicator.local_rank() == (communicator.device.index if is_shared else world.rank)
    assert communicator.local_size() == world.size


@pytest.mark.gpu
def test_the_ranks_gpu_is_current(communicator):
    assert communicator.device == torch.device("cuda", torch.cuda.current_device())


def test_barrier_waits_for_the_last_rank(communicator, mpi_tmp_path):
    communicator.barrier()
    if communicator.rank() == communicator.size() - 1:
        time.sleep(0.2)
        (mpi_tmp_path / "arrived").touch()
    communicator.barrier()
    assert (mpi_tmp_path / "arrived").exists()


def test_overlapping_groups_connect_whatever_order_they_are_asked_in(communicator, device):
    rank, size = communicator.rank(), communicator.size()
    rank_groups = [
        (rank, (rank + 1) % size),
        ((rank - 1) % size, rank),
    ]  # a cycle of waits, if unsorted
    had_default_group = dist.is_initialized()
    groups = communicator.groups(rank_groups, device)
    assert [group.group_ranks for group in groups] == rank_groups
    assert communicator.groups(rank_groups[::-1], device) == groups[::-1]
    assert dist.is_initialized() == had_default_group

    for group in sorted(groups, key=lambda group: group.group_ranks):
        out = torch.empty(2, dtype=torch.int64, device=device)
        group.all_gather(out, torch.tensor(rank, device=device)).wait()
        assert tuple(out.tolist()) == group.group_ranks


@pytest.mark.mpi(min_size=4)
def test_only_members_take_part(communicator, device):
    group_ranks = (3, 1, 2)
    if communicator.rank() in group_ranks:
        out = torch.empty(3, dtype=torch.int64, device=device)
        [group] = communicator.groups([group_ranks], device)
        group.all_gather(out, torch.tensor(communicator.rank(), device=device)).wait()
        assert tuple(out.tolist()) == group_ranks


def test_bad_groups_and_devices_are_refused(communicator, device):
    rank, size = communicator.rank(), communicator.size()
    with pytest.raises(CommunicatorError, match=rf"ranks \[{size}\], which a job of size {size}"):
        communicator.groups([(rank, size)], device)
    with pytest.raises(CommunicatorError, match="names a rank twice"):
        communicator.groups([(rank, rank)], device)
    with pytest.raises(CommunicatorError, match=f"Rank {rank} is not in the group"):
        communicator.groups([((rank + 1) % size,)], device)
    with pytest.raises(CommunicatorError, match="cannot communicate tensors on cuda:99"):
        communicator.groups([tuple(range(size))], torch.device("cuda", 99))
