"""`Communicator`: a rank's place in its job, and its way to the other ranks.

Users ask it for their rank and device. The runtime asks it for the groups that a host program
communicates through, and tells it of each sharded call so that ranks which diverge are caught. The
work is done by a `Transport`, which is real or simulated.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap import exits, launch_order  # noqa: F401  (both act on import)
from distfuse.runtime.comm.fingerprint import Fingerprint, name_ranks
from distfuse.runtime.comm.groups import Group, GroupRanks, SoloGroup

if TYPE_CHECKING:
    from distfuse.runtime.comm.transport import Transport

_CPU = torch.device("cpu")

# The communicator of the simulated rank that this thread runs, if it runs one.
simulated_rank: ContextVar[Communicator | None] = ContextVar("simulated_rank", default=None)
# A simulated rank waits inside these contexts, which set aside what would hold up the other ranks.
around_simulated_waits: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


class Communicator:
    """What one rank knows of its job. `Communicator.instance()` gives it."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self._job = transport, transport.job
        self._groups: dict[tuple[str, GroupRanks], Group] = {}
        self._calling = threading.RLock()
        self._last_checked: GroupRanks | None = None  # since the outermost sharded call began

    @staticmethod
    def instance() -> Communicator:
        """This rank's communicator. The first call waits for every rank to make its own."""
        return simulated_rank.get() or _process_communicator()

    def size(self) -> int:
        """The number of ranks in the job."""
        return self._job.size

    def rank(self) -> int:
        """This rank's number in the job."""
        return self._job.rank

    def local_size(self) -> int:
        """The number of ranks on this host."""
        return self._job.local_size

    def local_rank(self) -> int:
        """This rank's number on its host; or its GPU's, if ranks share GPUs. Prefer `device`."""
        return self._job.local_rank

    @property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU if it has none."""
        return self._job.device

    def barrier(self) -> None:
        """Waits until every rank has called this, and its GPU has finished its queued work."""
        self.transport.barrier()

    def sharded_call(self, ranks: GroupRanks) -> contextlib.AbstractContextManager[None]:
        """A context for a call that all the sorted `ranks` make, its argument checks included."""
        is_alone = len(ranks) == 1 or self._job.size == 1
        return contextlib.nullcontext() if is_alone else _ShardedCall(self, ranks)

    def check_desync(self, ranks: GroupRanks, call: Fingerprint, is_new: bool) -> None:
        """Logs this rank's next call, which all the sorted `ranks` must make too.

        A call that `is_new` to this rank waits until the others are known to agree, and ends the
        job if they do not. Any other call returns at once, and is compared in the background.
        """
        if is_new:
            self.check_ranks(ranks)
        self._last_checked = ranks
        self.transport.check_desync(ranks, call, is_new)

    def groups(self, rank_groups: Sequence[GroupRanks], device: torch.device) -> list[Group]:
        """A group for each tuple of ranks, for tensors on `device`. Each must include this rank.

        The first request for a group waits for its other members, and for no other rank.
        """
        kind = device.type
        # Connecting blocks, so overlapping groups must connect in an order that all ranks share.
        missing = sorted({ranks for ranks in rank_groups if (kind, ranks) not in self._groups})
        for ranks in missing:
            self.check_ranks(ranks)
        if any(len(ranks) > 1 for ranks in rank_groups):
            self._check_device(device)
        for ranks in missing:
            self._groups[kind, ranks] = self._connect(ranks, _CPU if kind == "cpu" else self.device)
        return [self._groups[kind, ranks] for ranks in rank_groups]

    def _connect(self, ranks: GroupRanks, device: torch.device) -> Group:
        if len(ranks) == 1:
            return SoloGroup(ranks, self.rank())
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise CommunicatorError(
                f"A sharded call needs to connect {name_ranks(ranks)}, which waits for the GPU and "
                "cannot be captured in a CUDA graph. Make the call once before capturing it."
            )
        return self.transport.connect(ranks, device)

    def check_ranks(self, ranks: GroupRanks) -> None:
        if outside := [rank for rank in ranks if not 0 <= rank < self.size()]:
            raise CommunicatorError(
                f"The group {list(ranks)} names ranks {outside}, which a job of size {self.size()} "
                "does not have. Use a smaller mesh, or start more ranks with mpirun -np."
            )
        if len(set(ranks)) != len(ranks):
            raise CommunicatorError(f"The group {list(ranks)} names a rank twice.")
        if self.rank() not in ranks:
            raise CommunicatorError(f"Rank {self.rank()} is not in the group {list(ranks)}.")

    def _check_device(self, device: torch.device) -> None:
        is_ours = device.type == self.device.type and device.index in (None, self.device.index)
        if not is_ours and device.type != "cpu":
            raise CommunicatorError(
                f"Rank {self.rank()} cannot communicate tensors on {device}: its device is "
                f"{self.device}. Move them to Communicator.instance().device."
            )


class _ShardedCall:
    """Keeps the ranks' sequences of calls comparable when one raises, or has several threads."""

    __slots__ = ("_communicator", "_ranks")

    def __init__(self, communicator: Communicator, ranks: GroupRanks) -> None:
        self._communicator, self._ranks = communicator, ranks

    def __enter__(self) -> None:
        c = self._communicator
        # Waiting for the lock would not do: other ranks might order the two threads differently,
        # and no check could tell their calls of one definition apart.
        if not c._calling.acquire(blocking=False):
            c.transport.fail(
                f"rank {c.rank()} made sharded calls from two threads at once, so its collectives "
                "might pair with the wrong ones of other ranks. Make them one at a time, in the "
                "same order on every rank."
            )
        if not c.transport.call_depth:
            c._last_checked = None
        c.transport.call_depth += 1

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        c, ranks = self._communicator, self._ranks
        try:
            # The program may catch the error and go on, which is right only if all ranks do.
            is_outermost = c.transport.call_depth == 1
            if error is not None and is_outermost and c.rank() in ranks and ranks[-1] < c.size():
                c.transport.log_error(ranks, Fingerprint.raising(error), c._last_checked == ranks)
        finally:
            c.transport.call_depth -= 1
            c._calling.release()


@functools.cache
def _process_communicator() -> Communicator:
    # These are slow to import, and only a program that asks for its rank needs them.
    from distfuse.runtime.comm.bootstrap.job import join_job
    from distfuse.runtime.comm.process_transport import ProcessTransport

    transport = ProcessTransport(join_job())
    atexit.register(transport.close)
    return Communicator(transport)
