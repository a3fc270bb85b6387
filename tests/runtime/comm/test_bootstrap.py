"""Which local rank and GPU a rank gets, and the rendezvous in a store."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.device_assignment import (
    DeviceAssignment,
    GpuChoice,
    RankInfo,
    assign_devices,
    assign_gpus,
    nccl_settings,
)
from distfuse.runtime.comm.bootstrap.job import join_job, timeout
from distfuse.runtime.comm.bootstrap.rendezvous import StoreRendezvous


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
    assert assign_gpus(visible, may_share) == GpuChoice(indices, shared=False)


def test_too_few_gpus_are_shared_evenly_but_only_on_request():
    visible = [["A", "B"]] * 4
    assert assign_gpus(visible, may_share=True) == GpuChoice((0, 1, 0, 1), shared=True)
    with pytest.raises(CommunicatorError, match=r"ranks \[0, 2\] would .* DISTFUSE_SHARE_GPU=1"):
        assign_gpus(visible, may_share=False)


def test_all_ranks_have_a_gpu_or_none_does():
    assert assign_gpus([[], []], may_share=False) is None
    with pytest.raises(CommunicatorError, match=r"Ranks \[1\] see no GPU"):
        assign_gpus([["A"], []], may_share=True)


@pytest.mark.parametrize("on_one_host", [False, True])
def test_nccl_is_left_alone_unless_ranks_share_a_gpu(on_one_host):
    assert nccl_settings(0, on_one_host, shared=False) == {}


def test_ranks_that_share_a_gpu_pose_as_different_hosts():
    first, second = (nccl_settings(rank, on_one_host=True, shared=True) for rank in (0, 1))
    assert first.pop("NCCL_HOSTID") != second.pop("NCCL_HOSTID")
    assert first == second == {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def test_ranks_are_numbered_on_their_hosts_in_whatever_order_they_were_dealt():
    infos = [RankInfo(host, [host + "0", host + "1"], 0, False) for host in "aba"]
    assert assign_devices(infos) == [
        DeviceAssignment(0, 2, 0, False),
        DeviceAssignment(0, 1, 0, False),
        DeviceAssignment(1, 2, 1, False),
    ]


def test_the_local_rank_of_ranks_that_share_gpus_is_still_a_gpus_number():
    assignments = assign_devices([RankInfo("a", ["A", "B"], 0, True)] * 4)
    assert (
        [assignment.local_rank for assignment in assignments]
        == [assignment.gpu for assignment in assignments]
        == [0, 1, 0, 1]
    )


def test_ranks_keep_the_distinct_gpus_that_the_program_chose():
    infos = [RankInfo("a", ["A", "B", "C"], current, False) for current in (2, 0)]
    assert [assignment.gpu for assignment in assign_devices(infos)] == [2, 0]


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_time_out_is_a_positive_number(text, monkeypatch):
    monkeypatch.setenv("DISTFUSE_TIMEOUT", "1.5")
    assert timeout() == timedelta(seconds=1.5)
    monkeypatch.setenv("DISTFUSE_TIMEOUT", text)
    with pytest.raises(CommunicatorError, match=f"DISTFUSE_TIMEOUT is '{text}'"):
        timeout()


def meet(store, places, info="", seconds=30):
    """The reply or error of each (rank, size). A reply is the message of the rank opposite."""

    def attend(place):
        rendezvous = StoreRendezvous(*place, timedelta(seconds=seconds), None, store)
        try:
            return rendezvous.exchange(f"{info}{place[0]}", lambda infos: infos[::-1])
        except CommunicatorError as error:
            return str(error)

    with ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(attend, places))


def test_a_rendezvous_ignores_what_earlier_attempts_left_in_the_store():
    store, everyone = dist.HashStore(), [(2, 3), (1, 3), (0, 3)]
    assert meet(store, everyone, "old") == ["old0", "old1", "old2"]
    meet(store, everyone[1:], "broken", seconds=0.05)
    assert meet(store, everyone, "new") == ["new0", "new1", "new2"]


@pytest.mark.parametrize(
    ("places", "error"),
    [
        ([(0, 4), (2, 4)], "for ranks [1, 3] to join"),
        ([(1, 2)], "for ranks [0] to join"),
        ([(0, 3), (1, 3), (1, 3)], "Another process has joined this job as rank 1"),
        ([(0, 2), (1, 3)], "Rank 1 of 3 reached the rank 0 of a job of size 2"),
    ],
)
def test_a_rendezvous_says_who_is_absent_or_does_not_belong(places, error):
    assert any(error in reply for reply in meet(dist.HashStore(), places, seconds=0.5))


@pytest.mark.parametrize(
    ("rank", "error"), [(0, "cannot listen on port {}"), (1, r"ranks \[0\], at 127.0.0.1:{},")]
)
def test_a_port_that_does_not_serve_is_named(rank, error, monkeypatch):
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        port = other.getsockname()[1]
        place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": port}
        for name, value in (place | {"DISTFUSE_TIMEOUT": 0.1}).items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(CommunicatorError, match=error.format(port)):
            join_job()
