import functools
import math
import time

import pytest
import torch
import torch.distributed as dist

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.communicator import Communicator

pytestmark = pytest.mark.mpi

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint32]
DTYPES = [*FLOATS, *INTEGERS, torch.float8_e4m3fn, torch.bool, torch.complex64]
SHAPES = [(), (1,), (3, 5), (2, 0)]
COMBINERS = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, communicator):
    return communicator.device if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["rotated", "solo"])
def group(request, communicator, device):
    """All ranks, in an order that sorting would change; or this rank alone."""
    size = communicator.size()
    team = (size - 1, *range(size - 1)) if request.param == "rotated" else (communicator.rank(),)
    return communicator.groups([team], device)[0]


def draw(shape, dtype):
    """The same on every rank, and small enough that no order of reduction rounds."""
    values = torch.randint(-2 if dtype.is_signed else 0, 3, shape)
    if dtype.is_complex:
        values = values + 1j * torch.randint(-2, 3, shape)
    return values.to(dtype)


def widen(x):
    return x.cpu().to(torch.complex128 if x.is_complex() else torch.float64)


def assert_same(actual, expected):
    torch.testing.assert_close(widen(actual), widen(expected), rtol=0, atol=0, equal_nan=True)


def check_reductions(group, rank, device, parts, combiner):
    """`parts[i]`, whose first extent is the team's size too, is what member i contributes."""
    member = group.team.index(rank)
    expected = functools.reduce(COMBINERS[combiner], widen(parts)).to(parts.dtype)

    x = parts[member].to(device, copy=True)
    out = x.new_empty(x.shape[1:])
    group.reduce_scatter(out, x, combiner).wait()
    assert_same(out, expected[member])
    assert_same(x, parts[member])

    x = parts[member, 0].to(device, copy=True)
    group.all_reduce(x, combiner).wait()
    assert_same(x, expected[0])


def test_ranks_are_those_of_mpi(communicator):
    from mpi4py.MPI import COMM_WORLD as world

    assert Communicator.instance() is communicator
    assert (communicator.rank(), communicator.size()) == (world.rank, world.size)
    assert (communicator.local_rank(), communicator.local_size()) == (world.rank, world.size)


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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_gather_follows_the_teams_order(communicator, group, device, dtype):
    for shape in SHAPES:
        parts = draw((len(group.team), *shape), dtype)
        out = torch.empty_like(parts, device=device)
        group.all_gather(out, parts[group.team.index(communicator.rank())].to(device)).wait()
        assert_same(out, parts)


def test_all_gather_takes_a_lone_element_of_any_stride(communicator, group, device):
    x = torch.full((1, 5), communicator.rank(), dtype=torch.int16, device=device)[:, 2]
    out = x.new_empty(len(group.team), 1)
    group.all_gather(out, x).wait()
    assert tuple(out.flatten().tolist()) == group.team


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_match_pytorch(communicator, group, device, dtype):
    size = len(group.team)
    for combiner in ("sum", "prod") if dtype.is_complex else COMBINERS:
        for shape in SHAPES:
            parts = draw((size, size, *shape), dtype)
            check_reductions(group, communicator.rank(), device, parts, combiner)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("combiner", COMBINERS)
def test_a_nan_from_any_rank_survives(communicator, group, device, dtype, combiner):
    size = len(group.team)
    parts = torch.ones(size, size, size + 1)
    for member in range(size):
        parts[member, :, member] = math.nan
    check_reductions(group, communicator.rank(), device, parts.to(dtype), combiner)


@pytest.mark.parametrize(
    ("dtype", "combiner", "message"),
    [
        (torch.complex64, "max", "max of torch.complex64"),
        (torch.uint64, "min", "min of torch.uint64"),
        (torch.float32, "mean", "Unknown combiner 'mean'"),
    ],
)
def test_impossible_reductions_are_refused(group, device, dtype, combiner, message):
    x = torch.empty(len(group.team), 2, dtype=dtype, device=device)
    with pytest.raises(CommunicatorError, match=message):
        group.all_reduce(x, combiner)
    with pytest.raises(CommunicatorError, match=message):
        group.reduce_scatter(x.new_empty(2), x, combiner)


def test_collectives_in_flight_may_be_awaited_in_any_order(communicator, group, device):
    total, largest = (torch.full((70_001,), communicator.rank() + 1.0, device=device) for _ in "ab")
    pending = [group.all_reduce(total, "sum"), group.all_reduce(largest, "max")]
    for collective in reversed(pending):
        collective.wait()
    assert total.unique().tolist() == [sum(group.team) + len(group.team)]
    assert largest.unique().tolist() == [max(group.team) + 1]


def test_overlapping_teams_connect_whatever_order_they_are_asked_in(communicator, device):
    rank, size = communicator.rank(), communicator.size()
    teams = [(rank, (rank + 1) % size), ((rank - 1) % size, rank)]  # a cycle of waits, if unsorted
    groups = communicator.groups(teams, device)
    assert [group.team for group in groups] == teams
    assert communicator.groups(teams[::-1], device) == groups[::-1]
    assert not dist.is_initialized()

    for group in sorted(groups, key=lambda group: group.team):
        out = torch.empty(2, dtype=torch.int64, device=device)
        group.all_gather(out, torch.tensor(rank, device=device)).wait()
        assert tuple(out.tolist()) == group.team


@pytest.mark.mpi(min_size=4)
def test_only_members_take_part(communicator, device):
    team = (3, 1, 2)
    if communicator.rank() in team:
        out = torch.empty(3, dtype=torch.int64, device=device)
        [group] = communicator.groups([team], device)
        group.all_gather(out, torch.tensor(communicator.rank(), device=device)).wait()
        assert tuple(out.tolist()) == team


def test_bad_teams_and_devices_are_refused(communicator, device):
    rank, size = communicator.rank(), communicator.size()
    with pytest.raises(CommunicatorError, match=rf"ranks \[{size}\], which a job of size {size}"):
        communicator.groups([(rank, size)], device)
    with pytest.raises(CommunicatorError, match="names a rank twice"):
        communicator.groups([(rank, rank)], device)
    with pytest.raises(CommunicatorError, match=f"Rank {rank} is not in the team"):
        communicator.groups([((rank + 1) % size,)], device)
    with pytest.raises(CommunicatorError, match="cannot communicate tensors on cuda:99"):
        communicator.groups([tuple(range(size))], torch.device("cuda", 99))
