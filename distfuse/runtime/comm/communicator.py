"""A rank's view of its job, and the groups through which it reaches the other ranks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NoReturn

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap import (
    exits,  # noqa: F401  (both must act from `import distfuse` on)
    launch_order,  # noqa: F401  (both must act from `import distfuse` on)
)
from distfuse.runtime.comm.fingerprint import Fingerprint, name_ranks
from distfuse.runtime.comm.groups import Group, GroupRanks, SoloGroup

_CPU = torch.device("cpu")

simulated_rank: ContextVar[Communicator | None] = ContextVar("simulated_rank", default=None)


class Communicator(ABC):
    """What one rank knows of its job."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, GroupRanks], Group] = {}
        self._calling, self._depth = threading.RLock(), 0  # of nested sharded calls

    @staticmethod
    def instance() -> Communicator:
        """This rank's communicator. The first call waits for every rank to make its own."""
        return simulated_rank.get() or _process_communicator()

    @abstractmethod
    def size(self) -> int:
        """The number of ranks in the job."""

    @abstractmethod
    def rank(self) -> int:
        """This rank's number in the job."""

    @abstractmethod
    def local_size(self) -> int:
        """The number of ranks on this host."""

    @abstractmethod
    def local_rank(self) -> int:
        """This rank's number on its host; or its GPU's, if ranks share GPUs. Prefer `device`."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU if it has none."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait until every rank has got here, and its GPU has finished its queued work."""

    def sharded_call(self, ranks: GroupRanks) -> contextlib.AbstractContextManager[None]:
        """A context for a call that all the sorted `ranks` make, its argument checks included."""
        is_alone = len(ranks) == 1 or self.size() == 1
        return contextlib.nullcontext() if is_alone else ShardedCall(self, ranks)

    @abstractmethod
    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        """Declare this rank's next call, which all the sorted `ranks` must make too.

        A call that `is_new` to this rank waits until the others are known to agree, and ends the
        job if they do not. Any other call is only noted, for a rank to which it is new.
        """

    def groups(self, rank_groups: Sequence[GroupRanks], device: torch.device) -> list[Group]:
        """A group per team, for tensors on `device`. Every team must include this rank.

        The first request for a team waits for its other members, and for no other rank.
        """
        kind = device.type
        # Connecting blocks, so overlapping teams must connect in an order that all ranks share.
        missing = sorted(
            {group_ranks for group_ranks in rank_groups if (kind, group_ranks) not in self._groups}
        )
        for group_ranks in missing:
            self._check_team(group_ranks)
        if any(len(group_ranks) > 1 for group_ranks in rank_groups):
            self._check_device(device)
        if kind == "cuda" and (
            unconnected := [group_ranks for group_ranks in missing if len(group_ranks) > 1]
        ):
            self._check_not_capturing(unconnected[0])
        for group_ranks in missing:
            self._groups[kind, group_ranks] = (
                SoloGroup(group_ranks, self.rank())
                if len(group_ranks) == 1
                else self._connect(group_ranks, _CPU if kind == "cpu" else self.device)
            )
        return [self._groups[kind, group_ranks] for group_ranks in rank_groups]

    @abstractmethod
    def _connect(self, group_ranks: GroupRanks, device: torch.device) -> Group:
        """A new group of several ranks."""

    @abstractmethod
    def _fail(self, problem: str) -> NoReturn:
        """End the job."""

    def _check_not_capturing(self, group_ranks: GroupRanks) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise CommunicatorError(
                f"A sharded call needs to connect {name_ranks(group_ranks)}, which waits for the GPU and "
                "cannot be captured in a CUDA graph. Make the call once before capturing it."
            )

    def _check_team(self, group_ranks: GroupRanks) -> None:
        if outside := [rank for rank in group_ranks if not 0 <= rank < self.size()]:
            raise CommunicatorError(
                f"The group {list(group_ranks)} names ranks {outside}, which a job of size "
                f"{self.size()} does not have. Use a smaller mesh, or start more ranks with "
                "mpirun -np."
            )
        if len(set(group_ranks)) != len(group_ranks):
            raise CommunicatorError(f"The group {list(group_ranks)} names a rank twice.")
        if self.rank() not in group_ranks:
            raise CommunicatorError(f"Rank {self.rank()} is not in the group {list(group_ranks)}.")

    def _check_device(self, device: torch.device) -> None:
        is_ours = device.type == self.device.type and device.index in (None, self.device.index)
        if not is_ours and device.type != "cpu":
            raise CommunicatorError(
                f"Rank {self.rank()} cannot communicate tensors on {device}: its device is "
                f"{self.device}. Move them to Communicator.instance().device."
            )


class ShardedCall:
    """Keeps the ranks' sequences of calls comparable when one raises, or has several threads."""

    __slots__ = ("_communicator", "_ranks")

    def __init__(self, communicator: Communicator, ranks: GroupRanks) -> None:
        self._communicator, self._ranks = communicator, ranks

    def __enter__(self) -> None:
        c = self._communicator
        # Taking turns would not do: other ranks might take them in another order, and no check
        # could tell two threads' calls of one definition apart.
        if not c._calling.acquire(blocking=False):
            c._fail(
                f"rank {c.rank()} made sharded calls from two threads at once, so its collectives "
                "might pair with the wrong ones of other ranks. Make them one at a time, in the "
                "same order on every rank."
            )
        c._depth += 1

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        c, ranks = self._communicator, self._ranks
        try:
            # The program may catch the error and go on, which is right only if all ranks do.
            if error is not None and c._depth == 1 and c.rank() in ranks and ranks[-1] < c.size():
                c.check_desync(ranks, Fingerprint.raising(error), is_new=False)
        finally:
            c._depth -= 1
            c._calling.release()


@functools.cache
def _process_communicator() -> Communicator:
    from distfuse.runtime.comm.bootstrap.job import (
        join_job,  # only a program that has ranks needs these
    )
    from distfuse.runtime.comm.process_communicator import ProcessCommunicator

    communicator = ProcessCommunicator(join_job())
    atexit.register(communicator.close)
    return communicator
